"""Turns the configured sizes into tokens, once the engine's own pools are known.

Sizes of host memory and NVMe are the whole replica's. Results are one data-parallel group's.
"""

from typing import NamedTuple

from radixkv.config.geometry import STAGING_RATIO
from radixkv.config.settings import KvCache
from radixkv.core.layout import KvLayout, Part
from radixkv.store import capacity_blocks, size_for

DEFAULT_HOST_RATIO = 2.0
_HISTORY_SHARE = 256  # one part in this many of the NVMe tier is kept for the policy's history


class GpuPools(NamedTuple):
    """What the engine has built for one group."""

    layout: KvLayout
    tokens: int
    points: int = 0  # how many resume points its window and state pools have room for
    point_pool_bytes: int = 0
    ranks: int = 1
    groups: int = 1
    saved_point_pool_bytes: int = 0  # what compression takes off the window pool's contents
    int8_parts: tuple[Part, ...] = ()  # as they would be under compression; none if they cannot be packed

    @property
    def size_bytes(self) -> int:
        return self.tokens * self.layout.token_bytes + self.point_pool_bytes

    @property
    def stored_bytes(self) -> int:
        """What the contents of these pools take in host memory."""
        point_bytes = self.point_pool_bytes - self.saved_point_pool_bytes
        return self.tokens * self.layout.stored.token_bytes + point_bytes


def as_configured(cache: KvCache, gpu: GpuPools) -> GpuPools:
    """In shadow mode: the pools that prod would have with `gpu.size`, which the engine's own need not
    follow."""
    if (size := cache.gpu.size) is None:
        return gpu
    tokens = size.amount if size.unit == "tokens" else size.tokens(gpu.layout.token_bytes) // gpu.groups
    return gpu._replace(
        tokens=tokens,
        points=gpu.points * tokens // gpu.tokens,
        point_pool_bytes=gpu.point_pool_bytes * tokens // gpu.tokens,
        saved_point_pool_bytes=gpu.saved_point_pool_bytes * tokens // gpu.tokens,
    )


def host_pool_tokens(cache: KvCache, gpu: GpuPools, default_ratio: float = DEFAULT_HOST_RATIO) -> int:
    """Host memory has a pool for each of the GPU's, all in one ratio. A size in bytes covers them all.

    A configured ratio is one of bytes, so it holds more tokens under compression.
    """
    size = cache.host_memory.size
    if "host-memory" not in cache.tiers:
        tokens = int(gpu.tokens * STAGING_RATIO)
    elif size is None:
        ratio = cache.host_memory.ratio or default_ratio
        tokens = int(gpu.tokens * ratio) * gpu.size_bytes // gpu.stored_bytes
    elif size.unit == "bytes":
        tokens = size.amount // gpu.groups * gpu.tokens // gpu.stored_bytes
    else:
        tokens = size.amount // gpu.groups
    return tokens - tokens % gpu.layout.block_tokens


def nvme_rank_bytes(cache: KvCache, gpu: GpuPools) -> int:
    """A size in bytes includes the store's metadata and the history. A size in tokens is met exactly."""
    size, layout = cache.nvme.size, gpu.layout.stored
    if size.unit == "bytes":
        return (size.amount - size.amount // _HISTORY_SHARE) // (gpu.ranks * gpu.groups)
    return size_for(size.amount // gpu.groups // layout.block_tokens, layout.block_bytes // gpu.ranks)


def history_room_bytes(cache: KvCache) -> float:
    capped = "nvme" in cache.tiers and cache.nvme.size.unit == "bytes"
    return cache.nvme.size.amount // _HISTORY_SHARE if capped else float("inf")


def planned_tokens(cache: KvCache, gpu: GpuPools, host_tokens: int) -> dict[str, int]:
    """What each configured tier holds."""
    tokens = {"gpu": gpu.tokens}
    if "host-memory" in cache.tiers:
        tokens["host-memory"] = host_tokens
    if "nvme" in cache.tiers:
        blocks = capacity_blocks(nvme_rank_bytes(cache, gpu), gpu.layout.stored.block_bytes // gpu.ranks)
        tokens["nvme"] = blocks * gpu.layout.block_tokens
    if cache.mode == "prod" and "remote" in cache.tiers:
        tokens["remote"] = 0  # its server decides
    return tokens


def planned_points(gpu: GpuPools, tokens: dict[str, int]) -> dict[str, int]:
    """How many resume points the GPU and host memory have room for."""
    levels = [tier for tier in ("gpu", "host-memory") if tier in tokens and gpu.points]
    return {tier: gpu.points * tokens[tier] // gpu.tokens for tier in levels}
