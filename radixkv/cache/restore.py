"""Brings a waiting request's prefix from the stores into host memory. SGLang takes it on to the GPU."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from radixkv.cache.planner import Chooser
from radixkv.cache.tiers.base import Source
from radixkv.cache.writeback import Demotion
from radixkv.engine.scheduler.host_pool import HostPool
from radixkv.engine.scheduler.requests import Tracked
from radixkv.engine.scheduler.tree import CONDEMNED, Node
from radixkv.store import Transfer


@dataclass(slots=True)
class _Waiter:
    req: Any
    reading: bool = False
    deferred_tokens: int = 0  # the size of a restore that waits for room in the host pool
    behind_writes: bool = False  # the room that it needs is held by writes
    gives_up_s: float = 0.0
    restored_from: int | None = None
    restored_to: int = 0
    pins: list[tuple[int, Any, int]] = field(default_factory=list)  # node id, lock, tokens


@dataclass(slots=True)
class _Read:
    source: Source
    tag: int
    transfer: Transfer
    keys: np.ndarray
    tokens: RadixKey
    start_token: int
    indices: torch.Tensor
    anchor: Node
    anchor_lock: Any
    queued_bytes: int
    started_s: float
    deadline_s: float
    waiters: list[_Waiter]
    void: bool = False  # its blocks were invalidated meanwhile


class Promotion:
    def __init__(self, cache: Any, host: HostPool, demotion: Demotion, restore: str) -> None:
        self._cache, self._tree, self._ranks = cache, cache.tree_core, cache.ranks
        self._host, self._demotion = host, demotion
        self.chooser = Chooser(cache, restore, self._queued_bytes)
        self._waiters: dict[str, _Waiter] = {}
        self._reads: dict[bytes, _Read] = {}  # by first key: requests for one prefix share one read
        # Restores hold host pages until their request runs. Together they get the part of the pool that
        # does not repeat the GPU's contents, so a long queue cannot stop new blocks from being copied down.
        self._room_tokens = host.pool.size - cache.token_to_kv_pool_allocator.size
        self._held_tokens = 0

    def __len__(self) -> int:
        return len(self._reads) + len(self._waiters)

    def begin(self, req: Any) -> None:
        waiter = self._waiters.setdefault(req.rid, _Waiter(req))
        if not waiter.reading and req.rid not in self.chooser.lookups:
            self._plan(waiter)

    def ready(self, rid: str) -> bool:
        waiter = self._waiters.get(rid)
        if waiter is None:
            return True
        if waiter.behind_writes and not (
            self._demotion.frees_pages_soon() and self._ranks.least([time.monotonic() < waiter.gives_up_s])[0]
        ):
            self._plan(waiter)
        if waiter.deferred_tokens and self._has_room(waiter.deferred_tokens):
            self._plan(waiter)
        waits = waiter.reading or waiter.deferred_tokens or waiter.behind_writes
        return not waits and rid not in self.chooser.lookups

    def restored(self, rid: str) -> tuple[int, int | None]:
        """How many of the request's tokens came from a store, and where they start."""
        waiter = self._waiters.get(rid)
        if waiter is None or waiter.restored_from is None:
            return 0, None
        return waiter.restored_to - waiter.restored_from, waiter.restored_from

    def end(self, rid: str) -> None:
        """The request runs, or was aborted. Its read goes on, for whoever asks next."""
        self.chooser.forget(rid)
        waiter = self._waiters.pop(rid, None)
        if waiter is not None:
            self._unpin(waiter)

    def poll(self, idle: bool) -> None:
        for rid in self.chooser.poll(idle) if self.chooser.lookups else ():
            self._plan(self._waiters[rid])
        if not self._reads:
            return
        reads = list(self._reads.values())
        if idle:
            reads[0].transfer.wait(0.001)  # a spinning scheduler would keep the GIL from the readers
        now_s = time.monotonic()
        seen = [n for r in reads for n in (r.transfer.done, r.transfer.blocks, now_s < r.deadline_s)]
        agreed = self._ranks.least(seen)
        for position, read in enumerate(reads):
            done, blocks, in_time = agreed[3 * position : 3 * position + 3]
            if done or not in_time:
                self._land(read, blocks, bool(done))

    def void(self, tag: int, mask: int) -> None:
        """Blocks with such tags are being invalidated, so no read that has begun may land."""
        for read in self._reads.values():
            read.void |= read.tag & mask == tag
        for rid, waiter in self._waiters.items():
            if waiter.req.radixkv.tag & mask == tag:
                self.chooser.forget(rid)  # or it would read what the remote server has yet to delete
                waiter.restored_from = None
                self._unpin(waiter)

    def abandon(self) -> None:
        """Before a flush drops the tree. Pages that a read may still fill go to quarantine."""
        for read in self._reads.values():
            read.transfer.cancel()
            self._host.free_after([read.transfer], read.indices)
        self._reads.clear()
        for rid in self._waiters:
            self.chooser.forget(rid)
        self._waiters.clear()
        self._held_tokens = 0

    def _has_room(self, tokens: int) -> bool:
        return not self._held_tokens or self._held_tokens + tokens <= self._room_tokens

    def _unpin(self, waiter: _Waiter) -> None:
        for node_id, lock, tokens in waiter.pins:
            self._tree.dec_host_lock_ref(node_id, lock)
            self._held_tokens -= tokens
        waiter.pins.clear()

    def _plan(self, waiter: _Waiter) -> None:
        req, size = waiter.req, self._tree.page_size
        tracked: Tracked = req.radixkv
        may_wait = not waiter.behind_writes
        waiter.deferred_tokens, waiter.behind_writes = 0, False
        req.init_next_round_input(self._cache, cow_mamba=False)
        # SGLang asks again if this match shrinks while the request waits.
        matched = req.storage_prefetch_last_match_len = req.prefix_len + req.host_hit_length
        tokens = req.full_untruncated_fill_ids
        start, stop = matched // size, req._compute_max_prefix_len(len(tokens)) // size
        if start >= stop or req.skip_radix_cache_insert:
            return
        anchor = self._tree.node_by_id(req.last_host_node)
        tracked.adopt(self._tree.path(anchor))
        head = tracked.first_keys(tokens, start + 1)
        if read := self._reads.get(head[start].tobytes()):
            read.source.shared += 1
            waiter.reading = True
            read.waiters.append(waiter)
            return

        if (choice := self.chooser.choose(req, start, stop)) is None:
            return
        source, blocks, patience_s = choice
        if not waiter.pins and not self._has_room(blocks * size):
            waiter.deferred_tokens = blocks * size
            return
        # A host copy can only hang below another, and a full pool may have left this one out.
        fitting = self._make_room(req, anchor, blocks * size) // size if anchor.backuped or not start else 0
        if fitting < blocks:
            if may_wait and self._demotion.frees_pages_soon():
                waiter.behind_writes, waiter.gives_up_s = True, time.monotonic() + patience_s
                return
            tracked.miss_reason = "no_room"
        if fitting:
            self._read(source, waiter, anchor, start, start + fitting, patience_s)

    def _queued_bytes(self, source: Source) -> int:
        reads = [read for read in self._reads.values() if read.source is source]
        return sum(len(read.keys) - read.transfer.blocks for read in reads) * source.block_bytes

    def _make_room(self, req: Any, anchor: Node, tokens: int) -> int:
        pool = self._host.pool
        if pool.available_size() < tokens:
            lock = self._cache.lock(anchor.id)
            self._cache.evict_host(tokens - pool.available_size())
            # What is left repeats the GPU's contents. The restore is bound for the GPU and needs room there
            # too, so that eviction is only brought forward.
            while (short := tokens - pool.available_size()) > 0:
                if not self._cache.evict(EvictParams(num_tokens=short)).num_tokens_evicted:
                    break
                self._cache.evict_host(short)
            self._cache.unlock(lock)
        return min(tokens, pool.available_size())

    def _read(
        self, source: Source, waiter: _Waiter, anchor: Node, start: int, stop: int, patience_s: float
    ) -> None:
        req, size = waiter.req, self._tree.page_size
        keys = req.radixkv.keys[start:stop]
        indices = self._host.pool.alloc(len(keys) * size)
        tokens = req.full_untruncated_fill_ids[start * size : stop * size]
        now_s = time.monotonic()
        self._reads[keys[0].tobytes()] = _Read(
            source=source,
            tag=req.radixkv.tag,
            queued_bytes=self._queued_bytes(source),
            transfer=source.read(keys, self._host.pages(indices), req.radixkv.tag),
            keys=keys,
            tokens=RadixKey(tokens, req.extra_key, cache_salt=req.cache_salt),
            start_token=start * size,
            indices=indices,
            anchor=anchor,
            anchor_lock=self._tree.inc_host_lock_ref(anchor.id).to_dec_params(),
            started_s=now_s,
            deadline_s=now_s + patience_s,
            waiters=[waiter],
        )
        self._held_tokens += len(indices)
        waiter.reading = True

    def _land(self, read: _Read, blocks: int, done: bool) -> None:
        """Puts the leading blocks that every rank has verified into the tree, and lets the waiters go on."""
        del self._reads[read.keys[0].tobytes()]
        self._held_tokens -= len(read.indices)
        source, complete = read.source, blocks == len(read.keys)
        void = read.void or read.anchor.tag == CONDEMNED
        good, reason = 0 if void else blocks * self._tree.page_size, "evicted" if void else None
        waited_s = read.transfer.elapsed_s if done else time.monotonic() - read.started_s
        if complete or not done:
            # A read that was cut off is priced as if it had gone on at the pace that it kept.
            whole_s = waited_s * min(len(read.keys) / max(blocks, 1), 4)
            source.speed.observe(read.queued_bytes + len(read.keys) * source.block_bytes, whole_s)
        if not complete:
            source.timed_out += not done
            cause = source.fell_short(read.keys[read.transfer.blocks :], read.transfer.error)
            reason = reason or (cause if done else "deadline")
        if reason:
            read.transfer.cancel()
            self._host.free_after([read.transfer], read.indices[good:])
        node_id = self._insert(read, good) if good else None

        remote = self._cache.remote
        waiters = [w for w in read.waiters if self._waiters.get(w.req.rid) is w]
        if node_id is not None and waiters:
            waiters[0].pins.append((node_id, self._tree.inc_host_lock_ref(node_id).to_dec_params(), good))
            self._held_tokens += good
        self._tree.dec_host_lock_ref(read.anchor.id, read.anchor_lock)
        for waiter in waiters:
            tracked: Tracked = waiter.req.radixkv
            waiter.reading = False
            tracked.disk_wait_s += waited_s
            if node_id is not None:
                if waiter.restored_from is None:
                    waiter.restored_from = read.start_token
                waiter.restored_to = read.start_token + good
                tracked.remote_tokens += good * (source is remote)
            if reason or node_id is None:
                tracked.miss_reason = reason or "no_room"
            elif waiter is not read.waiters[0] or (remote not in (None, source) and not tracked.miss_reason):
                self._plan(waiter)  # its prompt may leave a shared read, or go on in the remote tier

    def _insert(self, read: _Read, tokens: int) -> int | None:
        tree, key = self._tree, read.tokens[:tokens]
        # SGLang needs its own hashes only to publish KV events.
        last_hash = read.anchor.get_last_hash_value()
        hashes = get_storage_hash_str(key, last_hash, tree.page_size) if tree.kv_events.enabled else []
        result = tree.insert_host(read.anchor.id, key, read.indices[:tokens], hashes)
        self._cache._apply_cache_actions(result.cache_actions)
        # Another request may have computed the leading blocks meanwhile.
        self._host.pool.free(read.indices[: tokens if result.host_insert_dropped else result.prefix_len])
        if result.host_insert_dropped:
            return None
        node, end = tree.node_by_id(result.inserted_host_node), tokens // tree.page_size
        if node.keys is None:
            node.keys = read.keys[end - len(node.key) // tree.page_size : end].copy()
        tree.note_use(node, read.tag, True, self._cache.now_s)
        return node.id
