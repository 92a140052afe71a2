"""The arithmetic of layers that keep a state in place of KV, for one sequence at a time.

Tokens come first in every input. A state is (heads, value width, key width), as in SGLang's pool.
"""

import torch
from torch.nn.functional import conv1d, silu

CHUNK_TOKENS = 64  # SGLang takes a delta net's resume points from the states at these boundaries


def convolve(
    inputs: torch.Tensor, history: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A causal convolution of each channel, then SiLU. Moves `history`, (channels, tokens), forward."""
    padded = torch.cat([history.to(inputs.dtype), inputs.T], dim=1)
    history.copy_(padded[:, len(inputs) :])
    outputs = conv1d(padded.float(), weight.float()[:, None], groups=len(weight)).T
    return silu(outputs if bias is None else outputs + bias).to(inputs.dtype)


def _decayed_products(left: torch.Tensor, right: torch.Tensor, log_decay: torch.Tensor) -> torch.Tensor:
    """Each `left[i] . right[j]` for j <= i, with `right[j]` faded by the decay between the two tokens."""
    fade = (log_decay[:, :, None] - log_decay[:, None]).clamp_(max=0).exp_()
    if log_decay.shape[-1] == 1:
        return (left @ right.mT * fade[..., 0]).tril_()
    return torch.einsum("hid,hijd->hij", left, fade * right[:, None]).tril_()


def delta_rule(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decay: torch.Tensor,
    rates: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The gated delta rule. Updates `state`, and returns the outputs and the state before each chunk.

    Each token fades the state, then moves what it recalls for its key towards its value, by its rate.
    `log_decay` is (tokens, heads, 1), or has one value for each key channel. `rates` is (tokens, heads).
    """

    def unit(vectors: torch.Tensor) -> torch.Tensor:
        vectors = vectors.float().repeat_interleave(values.shape[1] // vectors.shape[1], dim=1)
        return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    inputs = unit(queries) * keys.shape[-1] ** -0.5, unit(keys), values, log_decay, rates[..., None]
    chunks = zip(*(part.float().transpose(0, 1).split(CHUNK_TOKENS, dim=1) for part in inputs), strict=True)
    outputs, states = [], [state.to(torch.float32, copy=True)]
    for query, key, value, steps, rate in chunks:
        before, decay = states[-1], steps.cumsum(dim=1)
        # A token's correction depends on those before it in the chunk: a triangular system.
        corrections = torch.linalg.solve_triangular(
            rate * _decayed_products(key, key, decay),
            rate * (value - (key * decay.exp()) @ before.mT),
            upper=False,
            unitriangular=True,
        )
        outputs.append((query * decay.exp()) @ before.mT + _decayed_products(query, key, decay) @ corrections)
        whole = decay[:, -1:]
        states.append(before * whole.exp() + corrections.mT @ (key * (whole - decay).exp()))
    state.copy_(states.pop())
    return torch.cat(outputs, dim=1).transpose(0, 1).to(values.dtype), states
