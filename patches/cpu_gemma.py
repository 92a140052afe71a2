"""Target: the cap on Gemma 4's logits, and its router.

Reason: the cap is written in Triton. The router folds its scale into a norm whose torch form ignores it.
"""

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("sglang.kernels.ops.activation.softcap._softcap_logits", HookType.REPLACE)
def cap_logits(logits: torch.Tensor, cap: float | None, output: torch.Tensor | None = None) -> torch.Tensor:
    target = logits if output is None else output.copy_(logits)
    return target if cap is None else target.div_(cap).tanh_().mul_(cap)


@plugin_hook("sglang.srt.models.gemma4_causal.Gemma4Router.forward", HookType.REPLACE)
def route(router: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return router.proj(router.norm(x) * router.scale * router.root_size)[0]
