"""Target: what all state models share: the convolution, the decode's snapshots and the host pool.

Reason: they are Triton or CUDA kernels, and pin memory. SGLang still decides which states to keep.
"""

from collections.abc import Sequence

import torch
from radixkv_patches.cpu_host_pool import unpin
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.cpu.copies import copy_rows
from radixkv.engine.cpu.recurrent import convolve

CONVOLUTION = "sglang.kernels.ops.mamba.causal_conv1d_triton"
BACKEND = "sglang.srt.layers.attention.hybrid_linear_attn_backend"
HOST_POOL = "sglang.srt.mem_cache.pool_host.mamba.MambaPoolHost"

plugin_hook(f"{HOST_POOL}.__init__", HookType.BEFORE)(unpin)


@plugin_hook("torch.Tensor.pin_memory", HookType.REPLACE)
def leave_unpinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@plugin_hook(f"{CONVOLUTION}.causal_conv1d_fn", HookType.REPLACE)
def convolve_prefill(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    conv_states: torch.Tensor,
    has_initial_state: torch.Tensor,
    cache_indices: torch.Tensor,
    query_start_loc: torch.Tensor,
    **_: object,
) -> torch.Tensor:
    conv_states[cache_indices[~has_initial_state]] = 0
    requests = zip(x.T.split(query_start_loc.diff().tolist()), cache_indices.tolist(), strict=True)
    return torch.cat([convolve(inputs, conv_states[slot], weight, bias) for inputs, slot in requests]).T


@plugin_hook(f"{CONVOLUTION}.causal_conv1d_update", HookType.REPLACE)
def convolve_decode(
    x: torch.Tensor,
    conv_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str,
    *,
    conv_state_indices: torch.Tensor,
) -> torch.Tensor:
    requests = zip(x.split(1), conv_state_indices.tolist(), strict=True)
    return torch.cat([convolve(inputs, conv_states[slot], weight, bias) for inputs, slot in requests])


@plugin_hook(f"{BACKEND}.track_mamba_states_if_needed", HookType.REPLACE)
def snapshot_layer(
    conv_states: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    due: torch.Tensor,
    snapshot_slots: torch.Tensor,
    *_: object,
    **__: object,
) -> None:
    for pool in (conv_states, states):
        pool[snapshot_slots[due]] = pool[slots[due]]


@plugin_hook(f"{BACKEND}.track_mamba_states_all_layers", HookType.REPLACE)
def snapshot_layers(
    conv_states: torch.Tensor, states: torch.Tensor, *where: torch.Tensor, **_: object
) -> None:
    snapshot_layer(conv_states.transpose(0, 1), states.transpose(0, 1), *where)


@plugin_hook(f"{HOST_POOL}._copy_tensor_pf_lf", HookType.REPLACE)
def load(
    src: torch.Tensor,
    dst: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    **_: object,
) -> None:
    copy_rows([dst], dst_indices, [src[:, layer_id, 0]], src_indices)


@plugin_hook(f"{HOST_POOL}._copy_tensor_all_layers_lf_pf", HookType.REPLACE)
def back_up(
    src_layers: Sequence[torch.Tensor],
    dst: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    **_: object,
) -> None:
    copy_rows(dst[:, :, 0].unbind(1), dst_indices, list(src_layers), src_indices)
