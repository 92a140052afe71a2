"""Reads a model's layout from the pools that SGLang has built."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.runtime_context import mamba_checkpoint_grid

from radixkv.cache.sizes import GpuPools
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.engine.scheduler.parallel import Placement

WINDOW, STATE, DRAFT = "window", "state", "draft"
Pool = Any  # one of SGLang's `KVCache`s


def full_pool(pool: Pool) -> Pool:
    """The pool of the layers that attend to every token."""
    return getattr(pool, "full_kv_pool", None) or pool


def measure(params: Any, drafts: Sequence[Pool], block_tokens: int, place: Placement) -> GpuPools:
    """`params` is SGLang's `CacheInitParams`. Every rank must call this, since their shares are added up."""
    allocator = params.token_to_kv_pool_allocator
    pool, tokens = allocator.get_kvcache(), getattr(allocator, "size_full", allocator.size)
    (kv_bytes, window_bytes), of_drafts = _token_bytes(pool), [_token_bytes(draft) for draft in drafts]
    parts = [Part(KV, place.group_sum(kv_bytes))]
    if draft_bytes := place.group_sum(sum(size for size, _ in of_drafts)):
        parts.append(Part(DRAFT, draft_bytes))
    points, point_pool_bytes, grid_tokens = [], 0, 0

    if window_bytes := place.group_sum(window_bytes + sum(size for _, size in of_drafts)):
        pool_tokens = pool.swa_kv_pool.size
        point_pool_bytes += pool_tokens * window_bytes
        if params.sliding_window_size and params.swa_gates_prefix_match:
            window = -(-params.sliding_window_size // block_tokens) * block_tokens
            parts.append(Part(WINDOW, point_bytes=window * window_bytes, window_tokens=window))
            points.append(pool_tokens // window)
    states = getattr(params.req_to_token_pool, "mamba_pool", None)
    if states is not None:
        cache = states.mamba_cache
        one_state = sum(tensor[:, 0].nbytes for tensor in (*cache.conv, cache.temporal) if tensor.numel())
        parts.append(Part(STATE, point_bytes=place.group_sum(one_state)))
        points.append(states.size)
        point_pool_bytes += states.size * parts[-1].point_bytes
        grid_tokens = mamba_checkpoint_grid(block_tokens)

    # A tree with states keeps plain keys under EAGLE too.
    layout = KvLayout(block_tokens, tuple(parts), grid_tokens, int(params.is_eagle and states is None))
    ranks = place.group_sum(1)
    return GpuPools(layout, tokens, min(points, default=0), point_pool_bytes, ranks, place.ranks.groups)


def _token_bytes(pool: Pool) -> tuple[int, int]:
    """One rank's bytes for a token in the layers that attend to all tokens, and in those with a window."""
    full, window = full_pool(pool), getattr(pool, "swa_kv_pool", None)
    window_bytes = 0 if window is None else _size_bytes(window)
    full_bytes = _size_bytes(full) - window_bytes * (full is pool)
    # Buffers are one page longer than their pool. DeepSeek V4's `size` is that of its window pool.
    full_tokens = (getattr(full, "full_size", None) or full.size) + full.page_size
    return full_bytes // full_tokens, 0 if window is None else window_bytes // (
        window.size + window.page_size
    )


def _size_bytes(pool: Pool) -> int:
    try:
        sizes = pool.get_kv_size_bytes()
    except (AttributeError, NotImplementedError):  # as with DeepSeek V4's
        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in _tensors(pool, set())}
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())
    return int(sum(sizes) if isinstance(sizes, tuple) else sizes)


def _tensors(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """Every tensor in a pool and in the pools that it is made of."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, seen)
    elif type(value).__name__.endswith("Pool"):
        yield from _tensors(vars(value), seen)
