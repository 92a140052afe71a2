"""Target: the methods of `LoRAManager` that set up its layers and each batch.

Reason: they ask for pinned tensors in many places, even with the `torch_native` LoRA back end.
"""

from collections.abc import Callable

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.overrides import TorchFunctionMode

MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"


class _Unpinned(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


@plugin_hook(f"{MANAGER}.init_lora_modules", HookType.AROUND)
@plugin_hook(f"{MANAGER}.update_lora_info", HookType.AROUND)
@plugin_hook(f"{MANAGER}.prepare_lora_batch", HookType.AROUND)
def without_pinning(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with _Unpinned():
        return original(*args, **kwargs)
