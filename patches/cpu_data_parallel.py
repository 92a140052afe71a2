"""Target: how data-parallel attention pads its groups' batches, gathers their tokens and idles.

Reason: it uses pinned memory, a Triton copy, collectives that are registered for CUDA alone, and a padding
length that only back ends with CUDA graphs define.
"""

from typing import Any

import torch
from radixkv_patches.cpu_lora import without_pinning
from sglang.srt.layers.dp_attention import memcpy_cpu
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
BATCH = "sglang.srt.model_executor.forward_batch_info.ForwardBatch"
GROUP = "sglang.srt.distributed.parallel_state.GroupCoordinator"
_IDLE_MS = 10

plugin_hook(f"{BATCH}.prepare_mlp_sync_batch", HookType.AROUND)(without_pinning)
plugin_hook("sglang.srt.layers.dp_attention.memcpy", HookType.REPLACE)(memcpy_cpu)


@plugin_hook(f"{ATTENTION}.get_cuda_graph_seq_len_fill_value", HookType.REPLACE)
def length_of_padding(_backend: object) -> int:
    return 1


@plugin_hook(f"{GROUP}.all_gather_into_tensor", HookType.REPLACE)
def all_gather(group: Any, output: torch.Tensor, input: torch.Tensor) -> None:
    # Gloo, unlike NCCL, takes neither an input that is part of the output nor an output of another shape.
    group._all_gather_into_tensor(output.view(-1), input.flatten().clone())


@plugin_hook(f"{GROUP}.reduce_scatter_tensor", HookType.REPLACE)
def reduce_scatter(group: Any, output: torch.Tensor, input: torch.Tensor) -> None:
    group._reduce_scatter_tensor(output.view(-1), input.flatten().clone())


@plugin_hook(
    "sglang.srt.managers.scheduler_components.idle_sleeper.IdleSleeper.maybe_sleep", HookType.REPLACE
)
def doze(sleeper: Any) -> None:
    """All groups step together, so stock's sleep of a second in one would hold up a request to another."""
    sleeper.poller.poll(_IDLE_MS)
