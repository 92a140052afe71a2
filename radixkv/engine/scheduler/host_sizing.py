"""Sizes SGLang's host pools from `kv-cache.host-memory`, in place of SGLang's own sizer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sglang.srt.mem_cache.host_memory import available_host_memory_bytes
from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope, ranks_per_host
from sglang.srt.runtime_context import get_context, get_parallel

from radixkv.cache import sizes
from radixkv.config import KvCache, runtime
from radixkv.config.size import format_bytes
from radixkv.engine.scheduler.parallel import Placement

# Without a size, the pools get this share of the free memory, after a quarter of it or 10 GiB is set aside.
_DEFAULT_SHARE = 0.8
_MOST_RESERVE_BYTES = 10 << 30
_LEAST_DEFAULT_PART = 8  # a pool of the default size is refused below one part in this many of the GPU's
_UNLIMITED = 1 << 62


def host_tokens(cache: KvCache, gpu: sizes.GpuPools, place: Placement) -> int:
    """How many tokens one group's host pool gets. It refuses a size that is too small or does not fit."""
    free_bytes = min(place.world.all_gather(available_host_memory_bytes() + _free_huge_page_bytes()))
    # The GPU pools of those ranks on this node that are about to allocate with us.
    local_bytes = gpu.size_bytes * ranks_per_host() // gpu.ranks
    # Plain data-parallel groups allocate apart, and may all see the same free memory.
    rivals = 1 if get_parallel().attn_dp_enabled else gpu.groups
    spare_bytes = _DEFAULT_SHARE * (free_bytes - min(free_bytes // 4, _MOST_RESERVE_BYTES)) / rivals
    tokens = sizes.host_pool_tokens(cache, gpu, min(sizes.DEFAULT_HOST_RATIO, spare_bytes / local_bytes))
    is_set = cache.host_memory.size or cache.host_memory.ratio
    least_tokens = max(gpu.layout.block_tokens, 0 if is_set else gpu.tokens // _LEAST_DEFAULT_PART)
    if tokens < least_tokens:
        given = "holds" if is_set else f"is not set, and {format_bytes(free_bytes)} of free memory holds"
        raise runtime.refusal(
            f"kv-cache.host-memory.size {given} {tokens:,} tokens, but must hold at least {least_tokens:,}"
        )
    if (needed_bytes := local_bytes * tokens * gpu.stored_bytes // gpu.size_bytes // gpu.tokens) > free_bytes:
        key = "host-memory.size" if "host-memory" in cache.tiers else "gpu.size"
        raise runtime.refusal(
            f"kv-cache.{key}: the host pool needs {format_bytes(needed_bytes)} of this node's memory, "
            f"and {format_bytes(free_bytes)} is free now that the model has loaded"
        )
    return tokens


@contextmanager
def allocating(tokens: int, gpu: sizes.GpuPools) -> Iterator[None]:
    """While this lasts, SGLang builds host pools of `tokens`, and keeps no reserve of its own."""
    # SGLang takes a ratio, rounds down to pages and adds one.
    get_context().override("radixkv", hicache_ratio=(tokens - gpu.layout.block_tokens / 2) / gpu.tokens)
    has_huge_page_budget = "budget" in inspect.signature(host_memory_budget_scope).parameters  # since 1.0
    with host_memory_budget_scope((_UNLIMITED, _UNLIMITED) if has_huge_page_budget else _UNLIMITED):
        yield


def _free_huge_page_bytes() -> int:
    """Reserved huge pages do not count as available memory, but SGLang can put its pools on them."""
    fields = {
        line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()
    }
    return fields.get("HugePages_Free", 0) * fields.get("Hugepagesize", 0) * 1024
