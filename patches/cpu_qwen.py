"""Target: the small fused kernels of Qwen3-Next and Qwen3.5.

Reason: they are written in Triton. SGLang's Qwen3-Next also builds a layer on the device that torch was
compiled for, and gives experts to every layer.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from sglang.srt.models.qwen2_moe import Qwen2MoeMLP
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

ELEMENTWISE = "sglang.kernels.ops.elementwise.elementwise"
PROJECTIONS = "sglang.kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat"


@plugin_hook(f"{ELEMENTWISE}.fused_sigmoid_mul", HookType.REPLACE)
def gate_output(x: torch.Tensor, gate: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    return x * gate.sigmoid().reshape(x.shape)


@plugin_hook(f"{PROJECTIONS}_contiguous", HookType.REPLACE)
def split_projections(
    qkvz: torch.Tensor, ba: torch.Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[torch.Tensor, ...]:
    gate_start = qkvz.shape[1] - value_heads * value_width
    gate = qkvz[:, gate_start:].unflatten(1, (value_heads, value_width))
    return qkvz[:, :gate_start], gate, ba[:, :value_heads], ba[:, value_heads:]


@plugin_hook(PROJECTIONS, HookType.REPLACE)
def split_grouped_projections(
    qkvz: torch.Tensor, ba: torch.Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[torch.Tensor, ...]:
    """Qwen3-Next keeps all that belongs to one key head together."""
    group = value_heads // key_heads

    def ungroup(rows: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return torch.cat([part.flatten(1) for part in rows.unflatten(1, (key_heads, -1)).split(widths, 2)], 1)

    qkvz, ba = ungroup(qkvz, [key_width] * 2 + [group * value_width] * 2), ungroup(ba, [group] * 2)
    return split_projections(qkvz, ba, key_heads, value_heads, key_width, value_width)


@plugin_hook(f"{ELEMENTWISE}._launch_fused_gate_sigmoid_mul", HookType.REPLACE)
def gate_shared_expert(
    x: torch.Tensor, weight: torch.Tensor, shared: torch.Tensor, output: torch.Tensor, do_add: bool
) -> None:
    gated = (x @ weight).sigmoid()[:, None] * shared
    output.copy_(output + gated if do_add else gated)


@plugin_hook("torch.get_device_module", HookType.AROUND)
def default_to_cpu(stock: Callable[[object], ModuleType], device: object = None) -> ModuleType:
    return stock(device or "cpu")


@plugin_hook("sglang.srt.models.qwen3_next.Qwen3HybridLinearDecoderLayer.__init__")
@plugin_hook("sglang.srt.models.qwen3_next.Qwen3HybridAttentionDecoderLayer.__init__")
def make_dense(_: None, layer: torch.nn.Module, *args: object, **kwargs: object) -> None:
    config, index = layer.config, layer.layer_id
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        layer.mlp = Qwen2MoeMLP(
            config.hidden_size, config.intermediate_size, config.hidden_act, reduce_results=False
        )
