"""Verifies drafts on a gated delta net, whose state cannot be rolled back.

So a verify step leaves the requests' states alone, and keeps the state after each proposed token in scratch
memory, one row a request. Once the accepted tokens are known, their last state is committed.
"""

import torch
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import MambaPool

from radixkv.engine.cpu.recurrent import convolve, delta_rule


def verify(
    backend: gdn_backend.GDNAttnBackend,
    layer: RadixLinearAttention,
    inputs: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> torch.Tensor:
    """One layer's outputs for the requests' chains, which follow one another in `inputs`, `a` and `b`."""
    of_layer = getattr(backend, "state_layer_cache", None) or backend.req_to_token_pool.mamba2_layer_cache
    pool, slots = of_layer(layer.layer_id), backend.forward_metadata.mamba_cache_indices.tolist()
    log_decays, rates = gdn_backend.fused_gdn_gating(layer.A_log, a, b, layer.dt_bias)
    width, outputs = len(inputs) // len(slots), []
    for row, slot in enumerate(slots):
        history, state = pool.conv[0][slot].clone(), pool.temporal[slot].clone()
        for step in range(width):
            token = slice(row * width + step, row * width + step + 1)
            mixed = convolve(inputs[token], history, layer.conv_weights, layer.bias)
            query, key, value = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=-1)
            output, _ = delta_rule(
                query.view(1, layer.num_q_heads, -1),
                key.view(1, layer.num_k_heads, -1),
                value.view(1, layer.num_v_heads, -1),
                log_decays[0, token, :, None],
                rates[0, token],
                state,
            )
            outputs.append(output)
            pool.intermediate_conv_window[0][row, step] = history
            pool.intermediate_ssm[row, step] = state
    return torch.cat(outputs)[None]


def commit(pool: MambaPool.SpeculativeState, slots: torch.Tensor, steps: torch.Tensor) -> None:
    """Copies every layer's state after each request's step to its slot. A negative step copies nothing."""
    rows = (steps >= 0).nonzero().flatten()
    scratch = [pool.intermediate_ssm, *pool.intermediate_conv_window]
    for states, by_step in zip([pool.temporal, *pool.conv], scratch, strict=True):
        states[:, slots[rows]] = by_step[:, rows, steps[rows]]
