"""Target: the small fused kernels of Qwen3-Next and Qwen3.5, and their order of layers.

Reason: the kernels are written in Triton. SGLang assumes that full attention recurs at a fixed interval.
"""

import torch
from sglang.srt.configs.qwen3_next import HybridLayerType, Qwen3NextConfig
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn.functional import rms_norm

KERNELS = "sglang.kernels.ops"

_by_interval = Qwen3NextConfig.layers_block_type.fget


def _layer_types(config: Qwen3NextConfig) -> list[str]:
    saved = getattr(config, "saved_layer_types", None)
    return [HybridLayerType[name].value for name in saved] if saved else _by_interval(config)


Qwen3NextConfig.layers_block_type = property(_layer_types)


@plugin_hook(f"{KERNELS}.attention.fla.layernorm_gated.RMSNorm.forward", HookType.REPLACE)
def gated_norm(norm: torch.nn.RMSNorm, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    gate = z.float().sigmoid() * (1 if norm.activation == "sigmoid" else z)
    return (rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * gate).to(x.dtype)


@plugin_hook(f"{KERNELS}.elementwise.elementwise.fused_sigmoid_mul", HookType.REPLACE)
def gate_output(x: torch.Tensor, gate: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    return x * gate.sigmoid().reshape(x.shape)


@plugin_hook("sglang.srt.models.qwen3_5.fused_qkvzba_split_reshape_cat_contiguous", HookType.REPLACE)
def split_projections(
    qkvz: torch.Tensor, ba: torch.Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[torch.Tensor, ...]:
    gate_start = qkvz.shape[1] - value_heads * value_width
    gate = qkvz[:, gate_start:].unflatten(1, (value_heads, value_width))
    return qkvz[:, :gate_start], gate, ba[:, :value_heads], ba[:, value_heads:]
