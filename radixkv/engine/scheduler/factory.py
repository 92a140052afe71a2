"""Builds the prod cache, or refuses a model that it cannot cache safely.

SGLang builds its cache in three steps, and `Assembly` follows them: it sizes the host pools, it builds the
tree, and once the scheduler exists it makes the manager and opens the tiers.
"""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from msgspec.structs import replace
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.mem_cache.unified_radix_cache import COMPONENT_REGISTRY
from sglang.srt.runtime_context import get_context

from radixkv.cache import history_file, sizes, tenants
from radixkv.cache.base import Tier
from radixkv.cache.manager import CacheManager
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.tiers.disk import DiskTier
from radixkv.cache.tiers.remote import RemoteTier
from radixkv.config import KvCache, roles, runtime
from radixkv.core import packing
from radixkv.core.keys import digest
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.core.sizes import tier_writes_per_day
from radixkv.engine.scheduler import events, host_sizing, identity, overrides, parallel, pools
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.components import StateComponent, WindowComponent
from radixkv.engine.scheduler.host_pool import HostPools, UnstorableError
from radixkv.engine.scheduler.packed_pool import PackedHostPool, refusal
from radixkv.engine.scheduler.port import SglangEngine
from radixkv.engine.scheduler.tree import KvComponent, PolicyTree
from radixkv.policy import History
from radixkv.store import NvmeStore, StoreError, StoreLocked, StoreUnusable
from radixkv.store.admin import empty_spare_ranks

logger = logging.getLogger(__name__)

_COMPONENTS = (KvComponent, WindowComponent, StateComponent)
_STORES = ("nvme", "remote")


def use_index(params: Any, index: MemoryIndex) -> None:
    """Makes a cache that is built from `params` use our tree."""
    name = f"radixkv-{id(index)}"
    register_tree_core_backend(name, lambda params, components: PolicyTree(params, components, index))
    params.tree_core_backend = name
    # The registry's keys differ between releases.
    params.component_registry_override = {
        key: ours
        for key, stock in COMPONENT_REGISTRY.items()
        for ours in _COMPONENTS
        if issubclass(ours, stock)
    }


def _draft_runners(scheduler: Any) -> list[Any]:
    """The runners of the draft models. NGRAM has none."""
    runners = getattr(scheduler.draft_worker, "_draft_model_runners", None)
    return list(runners()) if runners else []


def draft_pools(scheduler: Any) -> list[pools.Pool]:
    """The KV pools that the draft models have to themselves."""
    target = scheduler.tp_worker.model_runner.token_to_kv_pool
    found = dict.fromkeys(runner.token_to_kv_pool for runner in _draft_runners(scheduler))
    return [pool for pool in found if pool is not None and pool is not target]


class Assembly:
    """Exists in shadow mode too, where it only measures the pools."""

    def __init__(self, params: Any) -> None:
        self._params = params
        self.place = parallel.placement(params.tp_cache_group)
        self.settings = _with_page_size(runtime.settings().kv_cache, params.page_size)
        self.notices: list[str] = []
        self._host_tokens = 0
        self._copied_drafts: int | None = None  # how many draft models have their KV copied to host memory
        if len(set(self.place.world.all_gather(runtime.shared_digest()))) > 1:
            raise runtime.refusal(
                "the nodes' settings differ; give each the same kv-cache and tenants sections, "
                "with an explicit nvme.size"
            )

    def measure(self, drafts: Sequence[pools.Pool]) -> sizes.GpuPools:
        settings = self.settings
        self.gpu = pools.measure(
            self._params, drafts, settings.block_size, self.place, packing.is_on(settings)
        )
        return self.gpu

    @contextmanager
    def sizing_host_pools(self, drafts: Sequence[pools.Pool], has_host_pools: bool) -> Iterator[None]:
        gpu = self.measure(drafts)
        self._copied_drafts = len(drafts) if has_host_pools else None
        if has_host_pools:
            self._host_tokens = host_sizing.host_tokens(self.settings, gpu, self.place)
        with host_sizing.allocating(self._host_tokens, gpu) if has_host_pools else nullcontext():
            yield

    def build_tree(self, ctx: Any) -> TieredCache:
        if found := overrides.problems(TieredCache, PolicyTree, PackedHostPool, *_COMPONENTS):
            raise runtime.refusal(f"radixkv cannot attach to this SGLang: {'; '.join(found)}")
        if kind := unsupported_kind(ctx, roles.role(runtime.settings())):
            raise runtime.refusal(f"mode: prod cannot cache {kind} safely; use mode: stock")
        settings, gpu = self.settings, self.gpu
        largest_tokens = max(sizes.planned_tokens(settings, gpu, self._host_tokens).values())
        history = History(settings.eviction, largest_tokens // settings.block_size)
        history_file.load(history, settings.nvme.path, self.place.world)
        rules = tenants.configured(runtime.settings(), gpu.layout, gpu.groups)
        use_index(ctx.params, MemoryIndex(gpu.layout, history, rules, gpu.tokens // settings.block_size))
        if "nvme" in settings.tiers:
            # SGLang then puts the host pool on transparent huge pages, which direct reads fill much faster.
            os.environ.setdefault("SGLANG_HICACHE_HOST_PARALLEL_ALLOC_THREADS", "4")
        cache = create_unified_radix_cache(ctx, cache_class=TieredCache)
        host_pool = cache.full_kv_pool_host if gpu.layout.packed else None
        if host_pool is not None and host_pool.size_per_token and not isinstance(host_pool, PackedHostPool):
            raise refusal(f"SGLang gives it a host pool of its own kind, a {type(host_pool).__name__}")
        return cache

    def build_manager(self, scheduler: Any) -> CacheManager:
        """SGLang adds a draft model's host pool after the tree is built, so the tiers are opened only now."""
        cache: TieredCache = scheduler.tree_cache
        settings, ranks, index = self.settings, self.place.ranks, cache.tree_core.index
        host = self._host_pools(scheduler) if set(_STORES) & set(settings.tiers) else None
        drafts = draft_pools(scheduler)
        if self._copied_drafts is not None and 0 < self._copied_drafts < len(drafts):
            raise runtime.refusal(
                "SGLang copies the KV of only one of this model's draft layers to host memory; "
                "set kv-cache.tiers to [gpu], or turn speculation off"
            )
        self.measure(drafts)
        if host is not None:
            self.gpu = self.gpu._replace(layout=_stored_layout(self.gpu.layout, host, ranks.count))
        self._tell_tree(cache.tree_core)

        capacities = sizes.planned_tokens(settings, self.gpu, self._host_tokens)
        capacities = {tier: tokens for tier, tokens in capacities.items() if host or tier not in _STORES}
        nonce = self.place.world.all_gather(secrets.token_bytes(16))[0]
        cache.ranks_keep_step = not self.place.out_of_step
        engine = SglangEngine(scheduler, cache, ranks)
        manager = cache.manager = CacheManager(
            index, engine, ranks, time, self._identity(scheduler), nonce, capacities
        )
        if host is not None and (tiers := self._open_tiers(manager, host)):
            host_points = self.gpu.points * self._host_tokens // self.gpu.tokens
            manager.add_tiers(tiers, host, settings.restore, host_points)
            events.announce(cache.tree_core.kv_events, manager)
            # With this set, the scheduler asks the cache whether a waiting request's prefix has arrived.
            scheduler.enable_hicache_storage = True
        return manager

    def _tell_tree(self, tree: PolicyTree) -> None:
        """Gives the tree its layout, less any window that the tree does not keep with a prefix."""
        by_kind = {pools.WINDOW if part.window_tokens else pools.STATE: part for part in tree.point_parts}
        parts, packed, int8_parts = (
            tuple(part for part in found if part.token_bytes or part.name in by_kind)
            for found in (self.gpu.layout.parts, self.gpu.layout.packed, self.gpu.int8_parts)
        )
        layout = replace(self.gpu.layout, parts=parts, packed=packed, lookahead_tokens=int(tree.is_eagle))
        self.gpu = self.gpu._replace(layout=layout, int8_parts=packed or int8_parts)
        tree.index.set_layout(layout)
        stored = {part.name: part.point_bytes for part in layout.stored.parts}
        for part in parts:
            if part.point_bytes:
                units = part.window_tokens or 1
                by_kind[part.name].unit_bytes = part.point_bytes // units, stored[part.name] // units

    def _identity(self, scheduler: Any) -> bytes:
        """It is the same on every rank, so that all ranks' policies see the same blocks."""
        flags, worker = get_context().resolved_server_args_dict(), scheduler.tp_worker
        shard = identity.model(worker.model_runner, flags, getattr(worker, "tokenizer", None))
        if drafts := [identity.draft(runner, flags) for runner in _draft_runners(scheduler)]:
            shard = digest(shard, *drafts)
        if self.gpu.layout.packed:
            shard = digest(shard, packing.FORMAT)
        return digest(*self.place.world.all_gather(shard), *filter(None, [self.settings.secret]))

    def _host_pools(self, scheduler: Any) -> HostPools | None:
        """None, with a notice, if the stores could not hold this model or would not be safe."""
        flags, host = get_context().resolved_server_args_dict(), None
        reason = identity.hidden_weights(scheduler.tp_worker.model_runner, flags)
        if self.place.out_of_step:
            reason = f"under {self.place.out_of_step} the ranks cannot agree on what they have read"
        try:
            host = None if reason else HostPools(scheduler.tree_cache)
        except UnstorableError as error:
            reason = str(error)
        if reason := next(filter(None, self.place.world.all_gather(reason)), None):
            self.notices += [
                f"the {tier} tier is off: {reason}" for tier in _STORES if tier in self.settings.tiers
            ]
            return None
        return host

    def _open_tiers(self, manager: CacheManager, host: HostPools) -> list[Tier]:
        tiers: list[Tier] = []
        if "nvme" in self.settings.tiers and (disk := self._open_disk(manager, host)):
            tiers.append(disk)
        if "remote" in self.settings.tiers:
            tiers.append(self._open_remote(manager, host))
        return tiers

    def _open_disk(self, manager: CacheManager, host: HostPools) -> DiskTier | None:
        settings, ranks, store, problem = self.settings, self.place.ranks, None, None
        if self.place.first_on_node:
            empty_spare_ranks(settings.nvme.path, ranks.count * ranks.groups)
        try:
            store = NvmeStore(
                settings.nvme.path / f"rank-{ranks.place}",
                identity=digest(manager.identity, str(ranks.index)),
                block_bytes=host.block_bytes,
                size_bytes=sizes.nvme_rank_bytes(settings, self.gpu),
            )
        except StoreUnusable as error:
            logger.error("radixkv: serving without the nvme tier: %s", error)
            problem = str(error)
        except (StoreLocked, ValueError) as error:
            raise runtime.refusal(f"kv-cache.nvme: {error}") from error
        if problem := next(filter(None, ranks.all_gather(problem)), None):
            self.notices.append(f"the nvme tier is off: {problem}")
            if store is not None:
                store.close(0)
            return None
        assert store is not None
        writes_per_day = tier_writes_per_day(settings, manager.layout.stored.token_bytes)
        return DiskTier(store, manager.index, time, settings.nvme.read_timeout_s, writes_per_day)

    def _open_remote(self, manager: CacheManager, host: HostPools) -> RemoteTier:
        from radixkv.engine.scheduler.sglang_store import open_store

        everything, remote, ranks = runtime.settings(), self.settings.remote, self.place.ranks
        assert remote is not None
        replica = f"{socket.gethostname()}:{everything.port}" if self.settings.share == "replica" else None
        try:
            store = open_store(
                remote,
                identity=digest(manager.identity, str(ranks.index), replica),
                block_bytes=host.block_bytes,
                owed_path=everything.state / f"owed-purges-{ranks.place}",
            )
        except (StoreError, ValueError) as error:
            raise runtime.refusal(f"kv-cache.remote: {error}") from error
        return RemoteTier(store, host.block_bytes, time, remote.timeout_s)


def _with_page_size(settings: KvCache, page_tokens: int) -> KvCache:
    """In shadow mode SGLang keeps its own page size, which matters only if prod could not make it smaller."""
    if settings.mode != "prod" and (settings.block_size_is_set or page_tokens <= settings.block_size):
        return settings
    try:
        return settings.with_page_size(page_tokens)
    except ValueError as error:
        raise runtime.refusal(str(error)) from error


def unsupported_kind(ctx: Any, role: str | None) -> str | None:
    kinds = {
        "embedding and reward models": not ctx.model_config.is_generation,
        "models for which SGLang turns its prefix cache off": ctx.disable_radix_cache,
        "models whose every layer has a sliding window": ctx.is_hybrid_swa and ctx.full_tokens_per_layer == 0,
    }
    if role:
        apart = "with prefill and decode apart"
        kinds |= {
            f"sliding-window models {apart}": ctx.is_hybrid_swa,
            f"hybrid state models {apart}": ctx.is_hybrid_ssm,
            f"sparse-attention models {apart}": ctx.is_dsa,
            f"models that take images, audio or video {apart}": ctx.model_config.is_multimodal,
        }
    return next((kind for kind, applies in kinds.items() if applies), None)


def _stored_layout(measured: KvLayout, host: HostPools, ranks: int) -> KvLayout:
    """The layout with the sizes that the host pools have, since those are what the tiers store."""
    size = measured.block_tokens

    def parts(page_bytes: Mapping[str, Mapping[str, int]]) -> tuple[Part, ...]:
        found = [Part(name, each * ranks // size) for name, each in page_bytes[KV].items()]
        for name, component in host.parts.items():
            unit_bytes, window = sum(page_bytes[name].values()) * ranks, component.window_tokens
            kind = pools.WINDOW if window else pools.STATE
            found.append(Part(kind, point_bytes=unit_bytes * (window // size or 1), window_tokens=window))
        return tuple(found)

    exact = parts({name: each.exact_page_bytes for name, each in host.sets.items()})
    packed = parts({name: each.page_bytes for name, each in host.sets.items()})
    return replace(measured, parts=exact, packed=packed if measured.packed else ())


current: Assembly | None = None


def build(ctx: Any) -> TieredCache:
    """SGLang's factory for the cache back end "radixkv"."""
    assert current is not None, "SGLang sizes its host pools first"
    return current.build_tree(ctx)
