"""Reads a model's layout from the pools that SGLang has built."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.runtime_context import mamba_checkpoint_grid

from radixkv.cache.sizes import GpuPools
from radixkv.core import packing
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.engine.scheduler import packed_pool
from radixkv.engine.scheduler.parallel import Placement

WINDOW, STATE, DRAFT = "window", "state", "draft"
Pool = Any  # one of SGLang's `KVCache`s


def full_pool(pool: Pool) -> Pool:
    """The pool of the layers that attend to every token."""
    return getattr(pool, "full_kv_pool", None) or pool


def measure(
    params: Any, drafts: Sequence[Pool], block_tokens: int, place: Placement, packs: bool = False
) -> GpuPools:
    """`params` is SGLang's `CacheInitParams`. Every rank must call this, since their shares are added up.

    It refuses a model whose KV cannot be packed, if the server `packs` it.
    """
    pool = params.token_to_kv_pool_allocator.get_kvcache()
    sizes = [_token_bytes(each) for each in (pool, *drafts)]
    gpu = _measured(params, sizes, block_tokens, place)
    savings, problem = [], None
    packed_tokens = block_tokens if packs else max(block_tokens, packing.MOST_GROUP_TOKENS)
    for each in (pool, *drafts):
        try:
            savings.append(_saved_bytes(each, packed_tokens))
        except packed_pool.UnpackableError as error:
            savings.append((0, 0))  # a draft then stays exact
            problem = str(error) if each is pool else problem
    if problem := next(filter(None, place.world.all_gather(problem)), None):
        if packs:
            raise packed_pool.refusal(problem)
        return gpu
    sizes = [(size[0] - saved[0], size[1] - saved[1]) for size, saved in zip(sizes, savings, strict=True)]
    packed = _measured(params, sizes, block_tokens, place)
    gpu = gpu._replace(int8_parts=packed.layout.parts)
    if not packs:
        return gpu
    return gpu._replace(
        layout=replace(gpu.layout, packed=packed.layout.parts),
        saved_point_pool_bytes=gpu.point_pool_bytes - packed.point_pool_bytes,
    )


def _measured(params: Any, sizes: Sequence[tuple[int, int]], block_tokens: int, place: Placement) -> GpuPools:
    """`sizes` are as `_token_bytes` gives them: the model's, then each draft's."""
    allocator = params.token_to_kv_pool_allocator
    pool, tokens = allocator.get_kvcache(), getattr(allocator, "size_full", allocator.size)
    (kv_bytes, window_bytes), *of_drafts = sizes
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


def _saved_bytes(pool: Pool, block_tokens: int) -> tuple[int, int]:
    """What packing takes off each figure of `_token_bytes`. An index stays exact. Raises UnpackableError."""

    def saved(part: Pool) -> int:
        layers = packed_pool.layers_of(part, block_tokens)
        exact, packed = packed_pool.token_bytes(layers, block_tokens)
        return exact - packed

    full, window = full_pool(pool), getattr(pool, "swa_kv_pool", None)
    # MiniMax's sparse pool wraps a plain one.
    return saved(getattr(full, "main_pool", full)), 0 if window is None else saved(window)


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
