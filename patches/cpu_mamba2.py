"""Target: Mamba2's kernels, and the experts of Nemotron-H.

Reason: they are written in Triton, and without CUDA the mixer imports no convolution at all. Torch's
fallback for experts knows only gated activations.
"""

from itertools import pairwise

import torch
from radixkv_patches.cpu_states import convolve_decode, convolve_prefill
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn.functional import softplus

from radixkv.engine.cpu.recurrent import state_space

mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolve_prefill
mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolve_decode


@plugin_hook(f"{mamba.__name__}.mamba_chunk_scan_combined", HookType.REPLACE)
def scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    *,
    chunk_size: int,
    **options: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Writes the outputs, and returns the states from which SGLang takes its resume points.

    These are the state before each chunk, counted along the whole batch; the state after each request; and
    the state before each position in `track_end_locs`.
    """
    x, b, c, out = x[0], b[0], c[0], options["out"][0]
    steps = softplus(dt[0].float() + options["dt_bias"])
    initial, track = options["initial_states"], options["track_end_locs"]
    grid, tracked = range(0, len(x), chunk_size), [] if track is None else track.tolist()
    before, finals = {}, []
    for request, (first, last) in enumerate(pairwise(options["cu_seqlens"].tolist())):
        state = torch.zeros(*x.shape[1:], b.shape[-1]) if initial is None else initial[request].float()
        cuts = sorted({first, last, *(cut for cut in (*grid, *tracked) if first < cut < last)})
        for start, end in pairwise(cuts):
            before[start], span = state, slice(start, end)
            read, state = state_space(
                c[span], b[span], x[span] * steps[span, :, None], steps[span] * a, state
            )
            out[span] = read + x[span] * options["D"][:, None]
        finals.append(state)
    return (
        torch.stack([before[cut] for cut in grid])[None],
        torch.stack(finals).to(options["state_dtype"]),
        torch.stack([before[cut] for cut in tracked])[None] if tracked else None,
    )


@plugin_hook(f"{mamba.__name__}.selective_state_update", HookType.REPLACE)
def step(
    states: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    d: torch.Tensor,
    **options: torch.Tensor,
) -> None:
    """One token of each request. The mixer has repeated each head's parameters for all of its channels."""
    steps = softplus(dt.float() + options["dt_bias"])
    for request, slot in enumerate(options["state_batch_indices"].tolist()):
        one = slice(request, request + 1)
        log_decay = steps[one, :, 0] * a[:, 0, 0]
        read, states[slot] = state_space(c[one], b[one], x[one] * steps[one], log_decay, states[slot])
        options["out"][one] = read + x[one] * d


@plugin_hook("sglang.srt.layers.moe.fused_moe_native.moe_forward_native", HookType.REPLACE)
def squared_relu_experts(
    layer: torch.nn.Module, x: torch.Tensor, routing: tuple[torch.Tensor, ...], config: object
) -> torch.Tensor:
    weights, chosen, _ = routing
    output = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = (x[tokens] @ layer.w13_weight[expert].T).relu().square()
        output[tokens] += inner @ layer.w2_weight[expert].T * weights[tokens, ranks, None]
    return output * (layer.moe_runner_config.routed_scaling_factor or 1)


@torch.library.impl("aten::mm.dtype", "cpu")
def multiply_in(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The experts' router asks for a product in a wider type, which torch offers only with CUDA."""
    return left.to(dtype) @ right.to(dtype)
