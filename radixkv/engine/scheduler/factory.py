"""Builds the prod cache, or refuses a model that it cannot cache safely."""

import logging
import os
import socket
from typing import Any

from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache.components.full import FullComponent
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.mem_cache.unified_radix_cache import COMPONENT_REGISTRY
from sglang.srt.runtime_context import get_context, get_memory

from radixkv.cache import history_file, sizes, tenants
from radixkv.cache.tiers.disk import Disk
from radixkv.cache.tiers.remote import Remote
from radixkv.config import runtime
from radixkv.config.settings import KvCache
from radixkv.config.size import format_bytes
from radixkv.core.keys import digest
from radixkv.core.sizes import tier_writes_per_day
from radixkv.engine.scheduler import identity
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.host_pool import HostPool
from radixkv.engine.scheduler.ranks import Ranks
from radixkv.engine.scheduler.tree import PolicyComponent, PolicyTree
from radixkv.policy import History
from radixkv.store import NvmeStore, StoreError, StoreLocked, StoreUnusable
from radixkv.store.admin import empty_spare_ranks

logger = logging.getLogger(__name__)


def use_policy(params: Any, history: History, tenancy: tenants.Tenants = tenants.NONE) -> None:
    """Makes a cache built from `params` use our tree."""
    name = f"radixkv-{id(history)}"
    register_tree_core_backend(
        name, lambda params, components: PolicyTree(params, components, history, tenancy)
    )
    params.tree_core_backend = name
    # The registry's keys differ between releases.
    stock = [key for key, component in COMPONENT_REGISTRY.items() if component is FullComponent]
    params.component_registry_override = dict.fromkeys(stock, PolicyComponent)


def build(ctx: Any) -> TieredCache:
    settings, params = runtime.settings().kv_cache, ctx.params
    pool = params.token_to_kv_pool_allocator.get_kvcache()
    if kind := unsupported_kind(ctx, pool):
        raise runtime.refusal(f"mode: prod cannot cache {kind} safely; use mode: stock")
    ranks = Ranks(params.tp_cache_group)
    bytes_per_token = sizes.rank_bytes_per_token(pool) * ranks.count
    default_ratio = get_memory().hicache_ratio or 2.0  # SGLang has fitted it to the free memory
    if ctx.enable_hierarchical_cache:
        host_tokens = sizes.host_pool_tokens(settings, pool.size, bytes_per_token, default_ratio)
        if host_tokens <= pool.size:
            raise runtime.refusal(
                f"kv-cache.host-memory.size holds {host_tokens:,} tokens, but must be larger than the GPU "
                f"pool, which it repeats: {pool.size:,} tokens, {format_bytes(pool.size * bytes_per_token)}"
            )
        # SGLang takes a ratio, rounds down to pages and adds one.
        ratio = (host_tokens - settings.block_size / 2) / pool.size
        get_context().override("radixkv", hicache_ratio=ratio)

    planned = sizes.planned_tokens(settings, pool.size, bytes_per_token, ranks.count, default_ratio)
    history = History(settings.eviction, max(planned.values()) // settings.block_size)
    history_file.load(history, settings.nvme.path, ranks)
    use_policy(params, history, tenants.configured(runtime.settings(), bytes_per_token))
    if "nvme" in settings.tiers:
        # SGLang then puts the host pool on transparent huge pages, which direct reads fill much faster.
        os.environ.setdefault("SGLANG_HICACHE_HOST_PARALLEL_ALLOC_THREADS", "4")
    cache = create_unified_radix_cache(ctx, cache_class=TieredCache)
    if [type(component) for component in cache.components.values()] != [PolicyComponent]:
        raise runtime.refusal("mode: prod cannot cache a model whose tree holds more than full-attention KV")
    cache.capacities = planned
    flags = get_context().resolved_server_args_dict()
    shard = identity.model(ctx.tp_worker.model_runner, flags, getattr(ctx.tp_worker, "tokenizer", None))
    # Keys are the same on every rank, so that all ranks' policies see the same blocks.
    cache.identity = digest(*ranks.gather(shard), *filter(None, [settings.secret]))
    if {"nvme", "remote"} & set(settings.tiers):
        _add_stores(cache, settings, bytes_per_token)
    return cache


def unsupported_kind(ctx: Any, pool: Any) -> str | None:
    kinds = {
        "sliding-window models": ctx.is_hybrid_swa,
        "hybrid state-space models": ctx.is_hybrid_ssm,
        "sparse-attention models": ctx.is_dsa,
        "models that take images, audio or video": ctx.model_config.is_multimodal,
        "embedding and reward models": not ctx.model_config.is_generation,
        "models for which SGLang turns its prefix cache off": ctx.disable_radix_cache,
        f"KV pools of type {type(pool).__name__}": type(pool) not in sizes.POOL_TYPES,
    }
    return next((kind for kind, applies in kinds.items() if applies), None)


def _add_stores(cache: TieredCache, settings: KvCache, bytes_per_token: int) -> None:
    host = HostPool(cache.full_kv_pool_host, cache.ranks)
    whole = host.spans * host.span_bytes == host.pool.size_per_token * settings.block_size
    if len(cache.host_pool_group.entry_map) > 1 or not whole:
        raise runtime.refusal(f"the lower tiers cannot store host pools of type {type(host.pool).__name__}")
    disk = _disk(cache, host, settings, bytes_per_token) if "nvme" in settings.tiers else None
    remote = _remote(cache, host, settings) if "remote" in settings.tiers else None
    if disk or remote:
        cache.add_stores(host, disk, remote, settings.restore)


def _remote(cache: TieredCache, host: HostPool, settings: KvCache) -> Remote:
    from radixkv.engine.scheduler.sglang_store import open_store

    assert settings.remote is not None
    replica = f"{socket.gethostname()}:{runtime.settings().port}" if settings.share == "replica" else None
    try:
        store = open_store(
            settings.remote,
            identity=digest(cache.identity, str(cache.ranks.index), replica),
            block_bytes=host.spans * host.span_bytes,
        )
    except (StoreError, ValueError) as error:
        raise runtime.refusal(f"kv-cache.remote: {error}") from error
    return Remote(store, host.spans, host.span_bytes, settings.remote.timeout_s)


def _disk(cache: TieredCache, host: HostPool, settings: KvCache, bytes_per_token: int) -> Disk | None:
    ranks = cache.ranks
    settings.nvme.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if ranks.index == 0:
        empty_spare_ranks(settings.nvme.path, ranks.count)
    store = None
    try:
        store = NvmeStore(
            settings.nvme.path / f"rank-{ranks.index}",
            identity=digest(cache.identity, str(ranks.index)),
            block_bytes=host.spans * host.span_bytes,
            size_bytes=sizes.nvme_rank_bytes(settings, bytes_per_token, ranks.count),
        )
    except StoreUnusable as error:
        logger.error("radixkv: serving without the nvme tier: %s", error)
    except (StoreLocked, ValueError) as error:
        raise runtime.refusal(f"kv-cache.nvme: {error}") from error
    if not ranks.least([store is not None])[0]:
        if store is not None:
            store.close(0)
        return None
    assert store is not None
    return Disk(
        store,
        cache.tree_core.history,
        cache.tree_core.tenants,
        host.spans,
        host.span_bytes,
        settings.nvme.read_timeout_s,
        tier_writes_per_day(settings, bytes_per_token),
    )
