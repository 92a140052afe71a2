"""The tensor work of speculative decoding, in place of SGLang's CUDA and Triton kernels.

On a CPU every draft is a chain: each proposed token follows the one before it. Verifying a chain is an
ordinary prefill of its tokens, and the accepted ones already lie in their final slots.
"""

import numpy as np
import torch
from numpy.typing import NDArray


def next_slots(table: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
    """The pool slots of the `count` tokens that follow each request's `lengths`, request by request."""
    columns = lengths.long().unsqueeze(1) + torch.arange(count)
    return table[rows.long()].gather(1, columns).flatten().long()


def assign_slots(
    table: torch.Tensor, rows: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, slots: torch.Tensor
) -> None:
    """Deals `slots` out to the requests, each of which takes them for its positions from start to end."""
    taken = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        table[row, start:end] = slots[taken : taken + end - start]
        taken += end - start


def link_chains(
    lengths: torch.Tensor,
    positions: torch.Tensor,
    indices: torch.Tensor,
    first_children: torch.Tensor,
    next_siblings: torch.Tensor,
) -> None:
    """Fills SGLang's tables of a draft tree, each of shape (requests, width), for one chain a request."""
    steps = torch.arange(indices.shape[1])
    positions.copy_((lengths.unsqueeze(1) + steps).flatten())
    indices.copy_(torch.arange(indices.numel()).view_as(indices))
    first_children.copy_(steps + 1)
    first_children[:, -1] = -1
    next_siblings.fill_(-1)


def longest_chains(
    tokens: NDArray[np.int64], mask: NDArray[np.int64], width: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cuts each request's tree of `width` tokens down to its deepest path, padded with token 0.

    Row i of a tree's `mask` marks node i and its ancestors. Both arrays are flat, and so are the results.
    """
    trees = mask.reshape(-1, width, width).astype(bool)
    chains = np.zeros((len(trees), width), tokens.dtype)
    for chain, nodes, tree in zip(chains, tokens.reshape(-1, width), trees, strict=True):
        path = nodes[tree[tree.sum(axis=1).argmax()]]
        chain[: len(path)] = path
    return chains.ravel(), np.tile(np.tri(width, dtype=mask.dtype).ravel(), len(trees))


def accept(
    proposed: torch.Tensor,
    chosen: torch.Tensor,
    predictions: torch.Tensor,
    accepted_indices: torch.Tensor,
    accepted_counts: torch.Tensor,
) -> None:
    """Accepts each chain for as long as it agrees with the target model, and fills the last three tensors.

    `proposed` and `chosen` are (requests, width). A chain starts with the last token that is already
    certain, and `chosen[r, i]` is the token that the target puts after `proposed[r, i]`.
    """
    agrees = proposed[:, 1:] == chosen[:, :-1]
    accepted_counts.copy_(agrees.cumprod(dim=1).sum(dim=1))
    kept = torch.arange(proposed.shape[1]) <= accepted_counts.unsqueeze(1)
    predictions.copy_(torch.where(kept, chosen, 0).flatten())
    accepted_indices.copy_(torch.where(kept, torch.arange(kept.numel()).view_as(kept), -1))


def draw(probabilities: torch.Tensor, coins: torch.Tensor) -> torch.Tensor:
    """Samples a token from each distribution in the last dimension, with one coin in [0, 1) for each."""
    totals = probabilities.double().cumsum(dim=-1)
    return torch.searchsorted(totals, coins.unsqueeze(-1) * totals[..., -1:], right=True).squeeze(-1)


def keep_top_k(probabilities: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Renormalises each row over its `counts` likeliest tokens."""
    ranked = probabilities.sort(dim=1, descending=True).values
    return _keep_from(probabilities, ranked, counts.long() - 1)


def keep_top_p(probabilities: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
    """Renormalises each row over the fewest likeliest tokens that together reach its mass."""
    ranked = probabilities.sort(dim=1, descending=True).values
    return _keep_from(probabilities, ranked, (ranked.cumsum(dim=1) < masses.unsqueeze(1)).sum(dim=1))


def _keep_from(probabilities: torch.Tensor, ranked: torch.Tensor, last_ranks: torch.Tensor) -> torch.Tensor:
    least = ranked.gather(1, last_ranks.clamp(max=ranked.shape[1] - 1).unsqueeze(1))
    kept = torch.where(probabilities >= least, probabilities, 0)
    return kept / kept.sum(dim=1, keepdim=True)
