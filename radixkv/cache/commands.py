"""What the HTTP process can ask of the prod cache. Every rank runs each command at the same step."""

import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from radixkv.cache import tenants
from radixkv.core import keys
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.tree import FULL
from radixkv.policy import Shares, Signals

_SETTLE_TIMEOUT_S = 10.0

Result = dict[str, Any]


def answered(cache: TieredCache, first_request_id: str, time_s: float, **signals: Any) -> Result:
    cache.answered(first_request_id, time_s, Signals(**signals))
    return {}


def tick(cache: TieredCache, time_s: float) -> Result:
    cache.now_s = max(cache.now_s, time_s)
    cache.lifetimes.enforce(cache.now_s)
    cache.poll_stores()
    return {}


def hold(cache: TieredCache, name: str, block_id: int, until_s: float, tier: str | None = None) -> Result:
    cache.hold(name, block_id, until_s, tier)
    _end_leases(cache)
    return {}


def release(cache: TieredCache, name: str) -> Result:
    cache.tree_core.holds.release(name)
    _end_leases(cache)
    return {}


def _end_leases(cache: TieredCache) -> None:
    """A leaf that is still held is leased again when it next comes up for eviction."""
    for leaves in cache.tree_core.tiers:
        leaves.policy.end_leases(math.inf)


def invalidate(
    cache: TieredCache, namespace: str | None = None, adapter: str | None = None, prefix: Result | None = None
) -> Result:
    """Nothing that matches hits from here on. `erasing` says when its bytes have left the stores."""
    tag, mask = (0, 0) if namespace is None else (tenants.tag(namespace), tenants.PARTITION_MASK)
    if prefix is not None:
        tokens, lora_id = prefix["input_ids"], prefix.get("lora_id")
        if len(tokens) < cache.page_size:
            raise ValueError(f"a prefix needs at least one block of {cache.page_size} tokens")
        space = prefix.get("extra_key") or "", prefix.get("cache_salt"), lora_id
        path_keys = keys.chain(cache.namespace(*space), array("q", tokens), cache.page_size)
        tag = tenants.tag(namespace or "", cache.adapters.digest(cache.scheduler, lora_id))
        mask = tenants.PARTITION_MASK | tenants.ADAPTER_MASK
        cache.lifetimes.invalidate(tag, mask, (cache.matched_path(tokens, *space), path_keys))
    elif adapter is not None:
        digests = cache.adapters.named(cache.scheduler, adapter)
        if not digests:
            raise ValueError("no adapter of that name is loaded, or has served a request since start-up")
        for content in digests:
            cache.lifetimes.invalidate(tag | tenants.tag("", content), mask | tenants.ADAPTER_MASK)
    else:
        cache.lifetimes.invalidate(tag, mask)
    return {}


def erasing(cache: TieredCache) -> Result:
    cache.poll_stores()
    result: Result = {"pending": 0}
    for name, source in (("nvme", cache.disk), ("remote", cache.remote)):
        if source is not None and source.erasures:
            result["pending"] += len(source.erasures)
            if source.erasures.error:
                result["problem"] = (
                    f"the {name} tier has not confirmed the deletion ({source.erasures.error})"
                )
    return result


def tiers(cache: TieredCache) -> Result:
    """Each configured tier's fill and counters, in tokens."""
    tree, size = cache.tree_core, cache.page_size
    allocator = cache.token_to_kv_pool_allocator
    cache.poll_stores()

    def partitions(shares: Shares) -> dict[str, int]:
        return {name: shares.used[number] * size for number, name in tree.tenants.names.items()}

    usage: Result = {
        "gpu": {
            "used_tokens": allocator.size - allocator.available_size(),
            "evicted_tokens_total": tree.gpu_evicted_tokens,
            "partitions": partitions(tree.evictable_device_leaves.shares),
        }
    }
    if "host-memory" in cache.capacities:
        pool = cache.full_kv_pool_host
        usage["host-memory"] = {
            "used_tokens": pool.size - pool.available_size(),
            "evicted_tokens_total": tree.host_evicted_tokens,
            "partitions": partitions(tree.evictable_host_leaves.shares),
        }
    if "nvme" in cache.capacities:
        usage["nvme"] = {"state": "bypassed"}
    if cache.lower is not None and (disk := cache.disk) is not None:
        usage["nvme"] = {
            **disk.store.stats(),
            **disk.restore_counts(),
            "used_tokens": disk.store.used_blocks * size,
            "evicted_tokens_total": disk.evicted_blocks * size,
            "refused_tokens_total": disk.budget.refused_blocks * size,
            "refused_then_missed_tokens_total": disk.budget.missed_blocks * size,
            "quarantined_tokens": cache.lower.host.quarantined_tokens,
            "partitions": partitions(disk.wanted.shares),
        }
    if cache.remote is not None:
        usage["remote"] = cache.remote.store.stats() | cache.remote.restore_counts()
    return usage


def switch_nvme(cache: TieredCache, enabled: bool) -> Result:
    if cache.disk is None:
        raise ValueError("this server has no nvme tier")
    cache.disk.store.set_enabled(enabled)
    return {"state": cache.disk.store.stats()["state"]}


def evict(cache: TieredCache, tier: str) -> Result:
    """Drops every copy that is not in use from `tier` and the tiers above it."""
    cache.settle(_SETTLE_TIMEOUT_S)
    tokens = cache.evict(EvictParams(num_tokens=cache.evictable_size())).num_tokens_evicted
    if cache.cache_controller is not None and (
        tier == "host-memory" or "host-memory" not in cache.capacities
    ):
        tokens = cache.evict_host(cache.full_kv_pool_host.size)
    return {"evicted_tokens": tokens}


def check(cache: TieredCache) -> Result:
    """Runs the invariant checkers. On an idle server nothing is locked, leaked or on its way."""
    cache.settle(1.0)
    tree, nodes = cache.tree_core, cache.tree_core.nodes()
    result: Result = {"ok": True, "transfers": 0, "leaked_tokens": 0}
    try:
        tree.check()
        cache.sanity_check()
        if cache.disk is not None:
            cache.disk.wanted.check()
            cache.disk.store.check()
    except AssertionError as error:
        result |= {"ok": False, "problem": str(error)}
    held = [n for n in nodes if n.component_data[FULL].lock_ref or n.component_data[FULL].host_lock_ref]
    result["locked_tokens"] = sum(len(node.key) for node in held)
    if cache.cache_controller is not None:
        pool = cache.full_kv_pool_host
        result["leaked_tokens"] = (
            pool.size - pool.available_size() - sum(len(n.key) for n in nodes if n.backuped)
        )
    if cache.lower is not None:
        result["transfers"] = len(cache.lower.promotion) + len(cache.lower.demotion)
    return result


def _checksum(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        return xxhash.xxh3_128_digest(value.contiguous().view(torch.uint8).numpy())
    return keys.digest(*map(_checksum, value))


def digest(cache: TieredCache, input_ids: list[int]) -> Result:
    """Checksums of the bytes that the GPU and host memory hold for a prompt's leading blocks."""
    cache.settle(_SETTLE_TIMEOUT_S)
    size, pool = cache.page_size, cache.token_to_kv_pool_allocator.get_kvcache()
    sums: dict[str, list[str]] = {"gpu": [], "host-memory": []}
    for node in cache.matched_path(input_ids):
        data = node.component_data[FULL]
        if data.value is not None:
            sums["gpu"] += [_checksum(pool.get_cpu_copy(block)).hex() for block in data.value.split(size)]
        if data.host_value is not None:
            pages = map(cache.full_kv_pool_host.get_data_page, data.host_value[::size].tolist())
            sums["host-memory"] += [_checksum(page).hex() for page in pages]
    return sums


BY_NAME: dict[str, Callable[..., Result]] = {
    "Answered": answered,
    "Tick": tick,
    "PutHold": hold,
    "ReleaseHold": release,
    "Invalidate": invalidate,
    "CountErasures": erasing,
    "ReportTiers": tiers,
    "SwitchNvme": switch_nvme,
    "Evict": evict,
    "Check": check,
    "Digest": digest,
}
