"""SGLang's scheduler as a `cache.base.Engine`."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.utils import get_storage_hash_str

from radixkv.cache.base import GPU, Found, Match, Node, Request, Slots, path_to
from radixkv.cache.ranks import RankGroup
from radixkv.core.commands import Checksums, Result, TokenPrefix
from radixkv.core.keys import digest
from radixkv.core.layout import KV
from radixkv.engine.scheduler import transfer
from radixkv.engine.scheduler.adapters import Adapters
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.pools import full_pool
from radixkv.engine.scheduler.tree import FULL, PolicyTree, TreeNode


def _extra_key(client_key: str, root_key: bytes, lora_id: str | None) -> str:
    """SGLang reads both ends of this string, so the root key goes in the middle."""
    return f"{client_key}{root_key.hex()}{lora_id or ''}"


def resumed_blocks(tree: PolicyTree, req: Any) -> int:
    """Where the request's last match lets it resume.

    SGLang's own counts leave out KV that is on the GPU while its resume point is in host memory.
    """
    return sum(len(node.key) for node in path_to(tree.node_by_id(req.best_match_node))) // tree.page_size


class SglangEngine:
    def __init__(self, scheduler: Any, cache: TieredCache, ranks: RankGroup) -> None:
        self._scheduler, self._cache, self._tree = scheduler, cache, cache.tree_core
        self._size: int = cache.page_size
        self._adapters = Adapters(scheduler, ranks)
        allocator = cache.token_to_kv_pool_allocator
        host_pool = None if cache.cache_controller is None else cache.full_kv_pool_host
        self._pools = getattr(allocator, "full_attn_allocator", allocator), host_pool  # by level
        if host_pool is not None:
            scheduler.enable_hicache_storage = True  # it then asks the cache whether a request may run

    @property
    def is_idle(self) -> bool:
        return self._scheduler.last_batch is None

    @property
    def request_count(self) -> int:
        return len(self._scheduler.waiting_queue) + len(self._scheduler.running_batch.reqs)

    @property
    def evictable_blocks(self) -> int:
        return self._tree.full_evictable_size() // self._size

    @property
    def loading_blocks(self) -> int:
        controller = self._cache.cache_controller
        queued = sum(len(load.host_indices) for load in controller.load_queue)
        return (queued + sum(load.num_tokens for load in controller.ack_load_queue)) // self._size

    @property
    def chunk_blocks(self) -> float:
        return (self._scheduler.chunked_prefill_size or math.inf) / self._size

    @property
    def half_done_blocks(self) -> int:
        req = self._scheduler.chunked_req
        tokens = 0 if req is None else len(req.full_untruncated_fill_ids) - req.kv.kv_committed_len
        return -(-tokens // self._size)

    def first_waiting(self) -> str | None:
        return next((req.rid for req in self._scheduler.waiting_queue), None)

    def retry_admission(self) -> None:
        self._scheduler.running_batch.batch_is_full = False

    def waiting_requests(self) -> list[Request]:
        return [req for req in self._scheduler.waiting_queue if hasattr(req, "radixkv")]

    def started_requests(self) -> list[Request]:
        scheduler = self._scheduler
        # A pipeline has several batches under way.
        batches = [scheduler.running_batch, scheduler.last_batch]
        batches += [*getattr(scheduler, "running_mbs", ()), *getattr(scheduler, "mbs", ())]
        reqs = [req for batch in batches if batch is not None for req in batch.reqs]
        return [req for req in (*reqs, scheduler.chunked_req, *transfer.paired) if hasattr(req, "radixkv")]

    def adapter_digest(self, lora_id: str | None) -> bytes | None:
        return None if lora_id is None else self._adapters.digest(lora_id)

    def adapters_named(self, name: str) -> list[bytes]:
        return self._adapters.named(name)

    def adapter_digests(self) -> dict[str, bytes]:
        return self._adapters.digests

    def assign_root(self, request: Request) -> None:
        request.extra_key = _extra_key(request.radixkv.client_key, request.radixkv.root_key, request.lora_id)
        if self._tree.kv_events.enabled and request.lora_id:  # events find an adapter's name by this key
            self._tree.kv_events.lora_names.register(request, self._adapters.names[request.lora_id])

    def match(self, request: Any) -> Match:
        request.init_next_round_input(self._cache, cow_mamba=False)
        # SGLang asks again if this match shrinks while the request waits.
        tokens = request.storage_prefetch_last_match_len = request.prefix_len + request.host_hit_length
        most_tokens = request._compute_max_prefix_len(len(request.full_untruncated_fill_ids))
        limit, node = (
            request.radixkv.layout.blocks_in(most_tokens),
            self._tree.node_by_id(request.last_host_node),
        )
        if not self._tree.extras:
            return Match(tokens // self._size, tokens // self._size, limit, node)
        path = self._kv_path(
            request.full_untruncated_fill_ids[:most_tokens], request.extra_key, request.cache_salt
        )
        kv = sum(len(step.key) for step in path) // self._size
        return Match(resumed_blocks(self._tree, request), kv, limit, path[-1] if path else self._tree.root)

    def find(self, request: Request) -> Found:
        tokens = (request.origin_input_ids + request.output_ids)[:-1]
        return self._find(tokens, request.extra_key, request.cache_salt)

    def match_prefix(self, prefix: TokenPrefix, root_key: bytes) -> list[Node]:
        extra_key = _extra_key(prefix.extra_key, root_key, prefix.lora_id)
        return self._kv_path(array("q", prefix.input_ids), extra_key, prefix.cache_salt)

    def inserter(self, request: Request, start: int, stop: int) -> Callable[[Node, Slots], Node | None]:
        tree, ahead = self._tree, request.radixkv.layout.lookahead_tokens
        tokens = request.full_untruncated_fill_ids[start * self._size : stop * self._size + ahead]
        whole = RadixKey(tokens, request.extra_key, is_bigram=bool(ahead), cache_salt=request.cache_salt)

        def insert(anchor: TreeNode, slots: Slots) -> Node | None:
            indices = torch.from_numpy(slots[KV])
            key = whole[: len(indices)]
            # SGLang needs its own hashes only to publish KV events.
            last_hash = anchor.get_last_hash_value()
            hashes = get_storage_hash_str(key, last_hash, self._size) if tree.kv_events.enabled else []
            result = tree.insert_host(anchor.id, key, indices, hashes)
            self._cache._apply_cache_actions(result.cache_actions)
            # Another request may have computed the leading blocks meanwhile.
            self._cache.full_kv_pool_host.free(
                indices[: None if result.host_insert_dropped else result.prefix_len]
            )
            if result.host_insert_dropped:
                return None
            # SGLang names the last node only if that has a copy in host memory.
            node, done = anchor, 0
            while done < len(key):
                node = node.children[key.child_key_at(done, self._size)]
                done += len(node.key)
            return node

        return insert

    def back_up(self, node: Node, *, kv_only: bool = False) -> None:
        self._tree.copies_kv_only = kv_only
        self._cache._execute_and_commit_kv_backup(BackupKV([node.id]))
        self._tree.copies_kv_only = False

    def finish_back_ups(self) -> None:
        self._cache.writing_check(write_back=True)

    def finish_copies(self) -> None:
        if (controller := self._cache.cache_controller) is not None:
            self.finish_back_ups()
            self._cache.loading_check(finish_count=len(controller.ack_load_queue))

    def evict(self, level: int, blocks: int) -> int:
        tokens = blocks * self._size
        if level == GPU:
            return self._cache.evict(EvictParams(num_tokens=tokens)).num_tokens_evicted // self._size
        return self._cache.evict_host(tokens) // self._size

    def capacity_blocks(self, level: int) -> int:
        return 0 if (pool := self._pools[level]) is None else pool.size // self._size

    def free_blocks(self, level: int) -> int:
        return 0 if (pool := self._pools[level]) is None else pool.available_size() // self._size

    def used_tokens(self, level: int) -> int:
        return 0 if (pool := self._pools[level]) is None else _used(pool)

    def used_points(self, level: int) -> int:
        return min(
            (part.used_units(level) // (part.window_tokens or 1) for part in self._tree.point_parts),
            default=0,
        )

    def check(self) -> Result:
        cache, nodes = self._cache, self._tree.nodes()
        cache.sanity_check()
        locked = [n for n in nodes if any(data.lock_ref or data.host_lock_ref for data in _data(n))]
        leaked = 0
        if cache.cache_controller is not None:
            pools = {part.component_type: getattr(part, "host_pool", None) for part in self._tree.extras}
            for kind, pool in {FULL: cache.full_kv_pool_host, **pools}.items():
                values = [_data(node)[kind].host_value for node in nodes]
                leaked += (
                    _used(pool) - sum(len(value) for value in values if value is not None) if pool else 0
                )
        return {"locked_tokens": sum(len(node.key) for node in locked), "leaked_tokens": leaked}

    def checksums(self, path: Sequence[Node]) -> Checksums:
        """A checksum in host memory covers the sidecars too, but no window or state."""
        cache, size = self._cache, self._size
        sums: Checksums = {"gpu": [], "host-memory": []}
        blocks_above = 0
        gpu_pool = full_pool(cache.token_to_kv_pool_allocator.get_kvcache())
        for node in path:
            data = _data(node)[FULL]
            if data.value is not None:
                sums["gpu"] += [
                    _checksum(gpu_pool.get_cpu_copy(block)).hex() for block in data.value.split(size)
                ]
            if data.host_value is not None:
                sums["host-memory"] += [None] * (blocks_above - len(sums["host-memory"]))
                sidecars = [s.pool_name for s in cache.sidecar_pool_specs if str(s.indices_from_pool) == KV]
                pools = [
                    cache.full_kv_pool_host,
                    *(cache.host_pool_group.entry_map[s].host_pool for s in sidecars),
                ]
                for index in data.host_value[::size].tolist():
                    pages = [pool.get_data_page(index) for pool in pools if pool.size_per_token]
                    sums["host-memory"].append(_checksum(pages if sidecars else pages[0]).hex())
            blocks_above += len(node.key) // size
        return sums

    def _kv_path(self, tokens: array, extra_key: str | None, salt: str | None) -> list[Node]:
        return path_to(self._find(tokens, extra_key, salt).kv)

    def _find(self, tokens: array, extra_key: str | None, salt: str | None) -> Found:
        key = RadixKey(tokens, extra_key, cache_salt=salt)
        return self._cache.found(self._cache.match_prefix(MatchPrefixParams(key=key)))


def _data(node: TreeNode) -> Any:
    return node.component_data


def _used(pool: Any) -> int:
    return pool.size - pool.available_size()


def _checksum(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        return xxhash.xxh3_128_digest(value.contiguous().view(torch.uint8).numpy())
    return digest(*map(_checksum, value.values() if isinstance(value, dict) else value))
