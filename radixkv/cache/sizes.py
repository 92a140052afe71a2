"""Turns the configured sizes into tokens, once the engine's own pool is known."""

from typing import Any

from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from radixkv.config.geometry import STAGING_RATIO
from radixkv.config.settings import KvCache
from radixkv.store import capacity_blocks, size_for

# Exactly these: their subclasses add buffers, such as scales, that a block would have to carry.
POOL_TYPES = (MHATokenToKVPool, MLATokenToKVPool)

_HISTORY_SHARE = 256  # one part in this many of the NVMe tier is kept for the policy's history


def rank_bytes_per_token(pool: Any) -> int:
    """Of one rank's device pool, whose buffers are one page longer than its size."""
    sizes = pool.get_kv_size_bytes()
    return int(sum(sizes) if isinstance(sizes, tuple) else sizes) // (pool.size + pool.page_size)


def host_pool_tokens(cache: KvCache, gpu_tokens: int, bytes_per_token: int, default_ratio: float) -> int:
    if "host-memory" not in cache.tiers:
        tokens = int(gpu_tokens * STAGING_RATIO)
    elif cache.host_memory.size is None:
        tokens = int(gpu_tokens * default_ratio)
    else:
        tokens = cache.host_memory.size.tokens(bytes_per_token)
    return tokens // cache.block_size * cache.block_size


def nvme_rank_bytes(cache: KvCache, bytes_per_token: int, ranks: int) -> int:
    """A size in bytes includes the store's metadata and the history. A size in tokens is met exactly."""
    size = cache.nvme.size
    if size.unit == "bytes":
        return (size.amount - size.amount // _HISTORY_SHARE) // ranks
    return size_for(size.amount // cache.block_size, bytes_per_token // ranks * cache.block_size)


def history_room_bytes(cache: KvCache) -> float:
    capped = "nvme" in cache.tiers and cache.nvme.size.unit == "bytes"
    return cache.nvme.size.amount // _HISTORY_SHARE if capped else float("inf")


def planned_tokens(
    cache: KvCache, gpu_tokens: int, bytes_per_token: int, ranks: int, default_ratio: float = 2.0
) -> dict[str, int]:
    """What each configured tier holds. `bytes_per_token` counts all ranks."""
    tokens = {"gpu": gpu_tokens}
    if "host-memory" in cache.tiers:
        tokens["host-memory"] = host_pool_tokens(cache, gpu_tokens, bytes_per_token, default_ratio)
    if "nvme" in cache.tiers:
        block_bytes = bytes_per_token // ranks * cache.block_size
        blocks = capacity_blocks(nvme_rank_bytes(cache, bytes_per_token, ranks), block_bytes)
        tokens["nvme"] = blocks * cache.block_size
    if cache.mode == "prod" and "remote" in cache.tiers:
        tokens["remote"] = 0  # its server decides
    return tokens
