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


def _accumulate(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, log_decay: torch.Tensor, state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Adds each token's value under its key to a fading state. Returns what the queries read, and the state.

    Here heads come first, and `log_decay` is summed from the chunk's start.
    """
    outputs = (query * log_decay.exp()) @ state.mT + _decayed_products(query, key, log_decay) @ value
    whole = log_decay[:, -1:]
    return outputs, state * whole.exp() + value.mT @ (key * (whole - log_decay).exp())


def _per_head(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    return grouped.float().repeat_interleave(heads // grouped.shape[1], dim=1)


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
        vectors = _per_head(vectors, values.shape[1])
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
        output, after = _accumulate(query, key, corrections, decay, before)
        outputs.append(output)
        states.append(after)
    state.copy_(states.pop())
    return torch.cat(outputs, dim=1).transpose(0, 1).to(values.dtype), states


def state_space(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decay: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One chunk of Mamba2, whose C and B are the queries and keys. Returns the outputs and the new state.

    `log_decay` is (tokens, heads).
    """
    heads = values.shape[1]
    inputs = _per_head(queries, heads), _per_head(keys, heads), values, log_decay.cumsum(dim=0)[..., None]
    query, key, value, decay = (part.float().transpose(0, 1) for part in inputs)
    outputs, after = _accumulate(query, key, value, decay, state.float())
    return outputs.transpose(0, 1), after
