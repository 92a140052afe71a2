"""Sparse attention's indexer: keys kept as FP8 in SGLang's pages, and the choice of tokens to attend to.

CUDA's kernel also rotates queries and keys by a Hadamard matrix. That changes only the rounding.
"""

import torch

FP8 = torch.float8_e4m3fn
_SCALE_BYTES = 4


def quantize(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the keys as FP8, and for each the factor that restores its size."""
    scales = keys.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / torch.finfo(FP8).max
    return (keys / scales).to(FP8), scales


class KeyPages:
    """One layer's pages. Each holds its tokens' keys, followed by their scales."""

    def __init__(self, pages: torch.Tensor, width: int) -> None:
        self._page_tokens = pages.shape[1] // (width + _SCALE_BYTES)
        keys, scales = pages.split(self._page_tokens * width, dim=1)
        self._keys = keys.unflatten(1, (self._page_tokens, width))
        self._scales = scales.view(torch.float32).unsqueeze(-1)

    def write(self, slots: torch.Tensor, keys: torch.Tensor) -> None:
        places = slots // self._page_tokens, slots % self._page_tokens
        rounded, self._scales[places] = quantize(keys)
        self._keys[places] = rounded.view(torch.uint8)

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        places = slots // self._page_tokens, slots % self._page_tokens
        return self._keys[places].view(FP8).float() * self._scales[places]


def select(queries: torch.Tensor, head_weights: torch.Tensor, keys: torch.Tensor, count: int) -> torch.Tensor:
    """For each of the last tokens of a sequence, the positions of the `count` keys that score best.

    `queries` is (tokens, heads, width). Where a token has fewer keys, the rest name later positions, which
    the causal mask removes. The earlier key wins a tie, so the choice does not depend on the prefill's cuts.
    """
    new, total = len(queries), len(keys)
    scores = torch.zeros(new, total)
    for query, weight in zip(queries.float().unbind(1), head_weights.float().unbind(1), strict=True):
        scores.addcmul_((query @ keys.T).relu_(), weight[:, None])
    scores.masked_fill_(torch.ones(new, total, dtype=torch.bool).triu_(total - new + 1), -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.cat([best, best[:, :1].expand(new, count - best.shape[1])], dim=1)
