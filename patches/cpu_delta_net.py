"""Target: the kernels of the gated delta net, and its gated norm.

Reason: they are written in Triton.
"""

import torch
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn.functional import rms_norm, softplus

from radixkv.engine.cpu.recurrent import delta_rule

FLA = "sglang.kernels.ops.attention.fla"
LINEAR = "sglang.srt.layers.attention.linear"

TritonGDNKernel.supports_packed_decode = False


@plugin_hook(f"{LINEAR}.gdn_backend.fused_gdn_gating", HookType.REPLACE)
def gates(
    a_log: torch.Tensor, a: torch.Tensor, b: torch.Tensor, dt_bias: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's log decay and rate."""
    return -a_log.float().exp() * softplus(a.float() + dt_bias)[None], b.float().sigmoid()[None]


@plugin_hook(f"{LINEAR}.kernels.gdn_triton.TritonGDNKernel.extend", HookType.REPLACE)
def extend(
    kernel: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    ssm_states: torch.Tensor,
    cache_indices: torch.Tensor,
    query_start_loc: torch.Tensor,
    **_: object,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    """Updates the requests' states. Returns the outputs, and the state before each chunk of each request."""
    outputs, states = [], []
    g = g.reshape(*v.shape[:3], -1)
    bounds = query_start_loc.tolist()
    for slot, start, end in zip(cache_indices.tolist(), bounds[:-1], bounds[1:], strict=True):
        span = 0, slice(start, end)
        output, before_chunks = delta_rule(q[span], k[span], v[span], g[span], beta[span], ssm_states[slot])
        outputs.append(output)
        states += before_chunks
    return torch.cat(outputs)[None], None, torch.stack(states)[None]


@plugin_hook(f"{LINEAR}.kernels.gdn_triton.TritonGDNKernel.decode", HookType.REPLACE)
def decode(
    kernel: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    **options: torch.Tensor,
) -> torch.Tensor:
    return extend(kernel, q, k, v, *gates(options["A_log"], a, b, options["dt_bias"]), **options)[0]


@plugin_hook(f"{FLA}.layernorm_gated.RMSNorm.forward", HookType.REPLACE)
@plugin_hook(f"{FLA}.fused_norm_gate.FusedRMSNormGated.forward", HookType.REPLACE)
def gated_norm(norm: torch.nn.Module, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    gate = z.float().sigmoid() * (1 if norm.activation == "sigmoid" else z)
    return (rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * gate).to(x.dtype)
