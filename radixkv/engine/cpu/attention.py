"""Causal attention over a paged pool that computes only the new rows."""

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


class _Gatherer:
    """Gathers into one reused buffer, to spare every layer the page faults of fresh memory."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def __call__(self, pool: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # As bytes, since torch cannot index every 8-bit float type on a CPU.
        rows = pool.view(torch.uint8)
        size_bytes = len(slots) * rows[0].numel()
        if len(self._buffer) < size_bytes:
            self._buffer = torch.empty(2 * size_bytes, dtype=torch.uint8)
        gathered = self._buffer[:size_bytes].view(len(slots), *rows.shape[1:])
        torch.index_select(rows, 0, slots, out=gathered)
        return gathered.view(pool.dtype).to(dtype).transpose(0, 1)[None]


_gather_keys, _gather_values = _Gatherer(), _Gatherer()


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    scale: float | None,
    *,
    window: int | None = None,
    selected: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`query` is (tokens, heads, width) for the last tokens of the sequence that lies at `slots`.

    A token sees itself and the `window` tokens before it, and of those only the positions that its row of
    `selected` names. `sinks` has a score for each head, which takes part in the softmax and adds no value.
    """
    new, total = len(query), len(slots)
    is_plain = window is None and selected is None and sinks is None
    mask = None
    if 1 < new < total or not is_plain:
        mask = torch.ones(new, total, dtype=torch.bool).tril_(total - new)
        if window is not None:
            mask.triu_(total - new - window)
        if selected is not None:
            mask &= torch.zeros_like(mask).scatter_(1, selected, True)
    query = query.transpose(0, 1)[None]
    keys, values = _gather_keys(keys, slots, query.dtype), _gather_values(values, slots, query.dtype)
    if mask is not None and sinks is not None:
        # A sink is one more key and value, both zero, whose score comes from the mask.
        keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        allowed = pad(mask, (0, 1))
        mask = torch.where(allowed, 0.0, -torch.inf).to(query.dtype).repeat(1, len(sinks), 1, 1)
        mask[..., -1] = sinks[:, None]
    output = scaled_dot_product_attention(
        query,
        keys,
        values,
        attn_mask=mask,
        is_causal=is_plain and new == total,
        scale=scale,
        enable_gqa=query.shape[1] != keys.shape[1],
    )
    return output[0].transpose(0, 1)
