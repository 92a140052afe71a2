"""Reads a waiting request's prefix from a tier into host memory. The engine takes it on to the GPU."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from radixkv.cache.base import (
    HOST,
    PENDING_DELETE,
    Clock,
    Engine,
    HostMemory,
    Match,
    Node,
    Request,
    Slots,
    Tier,
    keys_of,
    path_to,
)
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.planner import Choice, Planner
from radixkv.cache.quarantine import Quarantine
from radixkv.cache.ranks import RankGroup
from radixkv.cache.writeback import Writeback
from radixkv.core import keys as block_keys
from radixkv.core.keys import NO_KEYS, Keys
from radixkv.core.scope import Scope, Selector
from radixkv.policy.cost import PrefillCost
from radixkv.store import Transfer


class _Phase(enum.Enum):
    READY = enum.auto()  # it may run
    PLANNING = enum.auto()
    DEFERRED = enum.auto()  # other restores hold the room that it needs
    BEHIND_WRITES = enum.auto()  # writes hold that room
    READING = enum.auto()


@dataclass(slots=True, eq=False)
class _Waiter:
    """A request in the engine's queue."""

    request: Request
    phase: _Phase = _Phase.READY
    depth: int = 0  # where its read will end, once one is chosen
    needed_blocks: int = 0  # while deferred
    gives_up_s: float = 0.0  # while behind writes
    may_wait: bool = True  # for writes, which it does once
    limit: int | None = None  # the greatest depth still worth trying, after a read has failed
    restored: tuple[int, int] | None = None  # the first and the last depth that came from a tier
    locks: list[tuple[Callable[[], None], int]] = field(default_factory=list)  # each with its blocks


@dataclass(slots=True, eq=False)
class _Read:
    """The blocks after `anchor` up to `depth`, and the resume point there if the model needs one."""

    name: bytes  # its first key: requests for one prefix share one read
    tier: Tier
    scope: Scope
    match: Match
    depth: int
    keys: Keys
    slots: Slots
    point_keys: Keys
    point_slots: Slots
    transfers: list[Transfer]  # of the blocks, and of the point
    insert: Callable[[Node, Slots], Node | None]
    unlock_anchor: Callable[[], None]
    queued_bytes: int
    started_s: float
    deadline_s: float
    waiters: list[_Waiter]
    moved_s: float  # when it, or a read ahead of it on its tier, last gained a block
    seen_blocks: int = 0
    invalidated: bool = False

    @property
    def size_blocks(self) -> int:
        return len(self.keys) + len(self.point_keys)

    @property
    def read_blocks(self) -> int:
        return sum(transfer.blocks for transfer in self.transfers)


class Restorer:
    def __init__(
        self,
        tiers: Sequence[Tier],
        index: MemoryIndex,
        engine: Engine,
        host: HostMemory,
        writeback: Writeback,
        quarantine: Quarantine,
        ranks: RankGroup,
        clock: Clock,
        prefill: PrefillCost | None,
        room_blocks: int,
    ) -> None:
        """Restores hold host memory until their requests run. Together they get `room_blocks` of it, so that
        a long queue cannot stop new blocks from being copied down."""
        self._tiers, self._index, self._engine, self._host = tiers, index, engine, host
        self._writeback, self._quarantine, self._ranks, self._clock = writeback, quarantine, ranks, clock
        self._planner = Planner(
            tiers, index.layout, engine, ranks, clock, prefill, host.block_bytes, self._queued_bytes
        )
        self._waiters: dict[str, _Waiter] = {}
        self._behind_writes: list[_Waiter] = []
        self._reads: dict[bytes, _Read] = {}
        self._room_blocks, self._held_blocks = room_blocks, 0
        self._now_s = 0.0

    def __len__(self) -> int:
        return len(self._reads) + len(self._waiters)

    def begin(self, request: Request) -> None:
        """The request has joined the queue, or its match has shrunk."""
        waiter = self._waiters.setdefault(request.rid, _Waiter(request))
        if waiter.phase is _Phase.READY:
            self._plan(waiter)

    def ready(self, rid: str) -> bool:
        """Whether the request may run."""
        waiter = self._waiters.get(rid)
        if waiter is not None and waiter.phase is _Phase.DEFERRED and self._has_room(waiter.needed_blocks):
            self._plan(waiter)
        return waiter is None or waiter.phase is _Phase.READY

    def expected_blocks(self, rid: str) -> int:
        """The depth to which a tier is going to bring the request, or 0 if no read is chosen."""
        waiter = self._waiters.get(rid)
        return 0 if waiter is None or waiter.phase in (_Phase.READY, _Phase.PLANNING) else waiter.depth

    def restored(self, rid: str) -> tuple[int, int] | None:
        """The depths between which the request's blocks came from a tier."""
        waiter = self._waiters.get(rid)
        return waiter.restored if waiter else None

    def end(self, rid: str) -> None:
        """The request runs, or was aborted. Its read goes on, for whoever asks next."""
        self._planner.forget(rid)
        if (waiter := self._waiters.pop(rid, None)) is not None:
            self._unlock(waiter)

    def poll(self, now_s: float) -> None:
        self._now_s = now_s
        self._planner.poll()
        self._behind_writes = [w for w in self._behind_writes if self._is(w, _Phase.BEHIND_WRITES)]
        for waiter in list(self._behind_writes):
            in_time = self._clock.monotonic() < waiter.gives_up_s
            self._ranks.vote([in_time], partial(self._on_writes, waiter))
        if self._reads:
            self._poll_reads(list(self._reads.values()))

    def invalidate(self, selector: Selector) -> None:
        """Keeps every read of these blocks that has begun from reaching the tree."""
        for read in self._reads.values():
            read.invalidated |= selector.matches(read.scope)
        for rid, waiter in self._waiters.items():
            if selector.matches(waiter.request.radixkv.scope):
                self._planner.forget(rid)  # or it would read what the remote server has yet to delete
                waiter.restored = None
                self._unlock(waiter)
                if waiter.phase is _Phase.PLANNING:
                    waiter.phase = _Phase.READY

    def abandon(self) -> None:
        """Gives up everything, before a flush drops the tree."""
        for read in self._reads.values():
            self._quarantine.add(read.transfers, read.slots | read.point_slots)
        self._reads.clear()
        for rid in self._waiters:
            self._planner.forget(rid)
        self._waiters.clear()
        self._held_blocks = 0

    # From a request to a read.

    def _plan(self, waiter: _Waiter) -> None:
        request = waiter.request
        waiter.phase = _Phase.READY
        match = self._engine.match(request)
        if waiter.limit is not None:
            match = match._replace(limit=min(match.limit, waiter.limit))
        if match.usable >= match.limit or request.skip_radix_cache_insert:
            return
        request.radixkv.adopt(path_to(match.node))
        if match.kv < match.limit and self._join(waiter, keys_of(request, match.kv + 1)[-1].tobytes()):
            return
        waiter.phase = _Phase.PLANNING
        self._planner.choose(
            request, match, partial(self._on_choice, waiter, match, request.radixkv.root_key)
        )

    def _join(self, waiter: _Waiter, name: bytes) -> bool:
        if (read := self._reads.get(name)) is not None:
            read.tier.restores.shared += 1
            read.waiters.append(waiter)
            waiter.phase, waiter.depth = _Phase.READING, read.depth
        return read is not None

    def _on_choice(self, waiter: _Waiter, match: Match, root_key: bytes, choice: Choice | None) -> None:
        waiter.phase = _Phase.READY
        if choice is None:
            return
        request, anchor = waiter.request, match.node
        state = request.radixkv
        if self._is_gone(anchor) or state.root_key != root_key:  # while the ranks voted
            self._plan(waiter)
            return
        keys, blocks = keys_of(request, choice.depth), max(choice.depth - match.kv, 0)
        name = (keys[match.kv] if blocks else block_keys.points(keys[-1])[0]).tobytes()
        if self._join(waiter, name):
            return
        waiter.depth = choice.depth
        if not waiter.locks and not self._has_room(blocks):
            waiter.phase, waiter.needed_blocks = _Phase.DEFERRED, blocks
            return
        if self._host.free_blocks < blocks:
            unlock = self._index.tree.lock_host(anchor)
            self._engine.evict(HOST, blocks - self._host.free_blocks)
            unlock()
        if (fitting := min(blocks, self._host.free_blocks)) < blocks:
            if waiter.may_wait and self._writeback.frees_room_soon:
                waiter.phase, waiter.may_wait = _Phase.BEHIND_WRITES, False
                waiter.gives_up_s = self._clock.monotonic() + min(choice.timeout_s, choice.tier.timeout_s)
                self._behind_writes.append(waiter)
                return
            state.miss_reason = "no_room"
            if not fitting:
                return
            if self._index.has_points:
                waiter.limit = match.kv + fitting
                self._plan(waiter)
                return
            choice = choice._replace(depth=match.kv + fitting)
        self._start_read(name, waiter, match, choice)

    def _on_writes(self, waiter: _Waiter, in_time: Sequence[int]) -> None:
        if self._is(waiter, _Phase.BEHIND_WRITES) and not (in_time[0] and self._writeback.frees_room_soon):
            self._plan(waiter)

    def _start_read(self, name: bytes, waiter: _Waiter, match: Match, choice: Choice) -> None:
        request, (tier, depth, timeout_s) = waiter.request, choice
        scope, path_keys = request.radixkv.scope, keys_of(request, depth)
        unlock_anchor = self._index.tree.lock_host(match.node)
        point_slots = self._host.allocate_point(depth) if self._index.has_points else {}
        if point_slots is None:
            unlock_anchor()
            request.radixkv.miss_reason = "no_room"
            return
        keys, point_keys, queued_bytes = path_keys[match.kv :], NO_KEYS, self._queued_bytes(tier)
        slots = self._host.allocate(len(keys))
        transfers = [tier.read(keys, self._host.pages(slots), scope) if len(keys) else Transfer()]
        if point_slots:
            pages = self._host.point_pages(point_slots)
            point_keys = block_keys.point_pieces(path_keys[-1], len(pages.addresses))
            transfers.append(tier.read(point_keys, pages, scope))
        now_s = self._clock.monotonic()
        self._reads[name] = _Read(
            name=name,
            tier=tier,
            scope=scope,
            match=match,
            depth=depth,
            keys=keys,
            slots=slots,
            point_keys=point_keys,
            point_slots=point_slots,
            transfers=transfers,
            insert=self._engine.inserter(request, match.kv, depth),
            unlock_anchor=unlock_anchor,
            queued_bytes=queued_bytes,
            started_s=now_s,
            deadline_s=now_s + timeout_s,
            waiters=[waiter],
            moved_s=now_s,
        )
        self._held_blocks += len(keys)
        waiter.phase, waiter.depth = _Phase.READING, depth

    # From a read to the tree.

    def _poll_reads(self, reads: list[_Read]) -> None:
        """A read is given up when it stalls, or when prefill would have been much faster."""
        if self._engine.is_idle:  # a spinning scheduler would keep the GIL from the readers
            next((t for t in reads[0].transfers if not t.done), reads[0].transfers[0]).wait(0.001)
        now_s, moving = self._clock.monotonic(), set()
        for read in reads:
            done = all(transfer.done for transfer in read.transfers)
            counts = [transfer.blocks for transfer in read.transfers]
            if sum(counts) > read.seen_blocks:
                read.seen_blocks = sum(counts)
                moving.add(read.tier.name)
            if read.tier.name in moving:
                read.moved_s = now_s
            in_time = now_s < min(read.deadline_s, read.moved_s + read.tier.timeout_s)
            self._ranks.vote([done, in_time, *counts], partial(self._on_progress, read))

    def _on_progress(self, read: _Read, agreed: Sequence[int]) -> None:
        done, in_time, *counts = agreed
        if (done or not in_time) and self._reads.get(read.name) is read:
            self._complete_read(read, counts[0], sum(counts[1:]), bool(done))

    def _complete_read(self, read: _Read, blocks: int, pieces: int, done: bool) -> None:
        """Puts what every rank has verified into the tree, and lets the waiters go on."""
        tier, match = read.tier, read.match
        del self._reads[read.name]
        self._held_blocks -= len(read.keys)
        waited_s = (
            max(t.elapsed_s for t in read.transfers) if done else self._clock.monotonic() - read.started_s
        )
        reason = self._judge(read, blocks + pieces, done, waited_s)
        if read.invalidated or self._is_gone(match.node):
            blocks, reason = 0, "evicted"
        if reason:
            self._quarantine.add(read.transfers, self._host.cut(read.slots, blocks) | read.point_slots)
        node = self._insert(read, blocks) if blocks or not reason else None
        read.unlock_anchor()
        # Without resume points, any leading run of blocks can be used.
        usable = node is not None and not (reason and read.point_slots)
        if read.point_slots and not reason:
            if node is None:
                self._host.free(read.point_slots)
            else:
                self._host.attach_point(node, read.point_slots)

        waiters = [waiter for waiter in read.waiters if self._is(waiter, _Phase.READING)]
        if node is not None and waiters:
            waiters[0].locks.append((self._index.tree.lock_host(node), blocks))
            self._held_blocks += blocks
        reached = min(match.kv + blocks, read.depth)
        for waiter in waiters:
            state = waiter.request.radixkv
            waiter.phase = _Phase.READY
            state.disk_wait_s += waited_s
            if usable:
                waiter.restored = (waiter.restored or (match.usable,))[0], reached
                if not tier.is_local:
                    state.remote_tokens += (reached - match.usable) * state.layout.block_tokens
            if reason or node is None:
                state.miss_reason = reason or "no_room"
                if read.point_slots and done and not read.invalidated:  # a shallower point may be sound
                    waiter.limit = min(reached, read.depth - 1)
                    self._plan(waiter)
            elif waiter is not read.waiters[0] or (tier is not self._tiers[-1] and not state.miss_reason):
                self._plan(waiter)  # its prompt may leave a shared read, or go on in the next tier

    def _judge(self, read: _Read, verified: int, done: bool, waited_s: float) -> str | None:
        """Tells the tier how the read went. Returns why it fell short, if it did."""
        tier, complete = read.tier, verified == read.size_blocks
        if complete or not done:
            # A read that was cut off is priced as if it had gone on at the pace that it kept.
            whole_s = waited_s * min(read.size_blocks / max(verified, 1), 4)
            tier.speed.observe(read.queued_bytes + read.size_blocks * self._host.block_bytes, whole_s)
        if complete:
            return None
        tier.restores.timed_out += not done
        causes = [
            tier.on_short_read(keys[transfer.blocks :], transfer.error)
            for keys, transfer in zip((read.keys, read.point_keys), read.transfers, strict=False)
            if transfer.blocks < len(keys)
        ]
        # With no cause of its own, this rank has been stopped by another.
        return (causes or ["corrupt" if tier.is_local else "evicted"])[0] if done else "deadline"

    def _insert(self, read: _Read, blocks: int) -> Node | None:
        """Returns the node at whose end the read's blocks end."""
        index, size = self._index, self._index.layout.block_tokens
        if not blocks:  # only the resume point was read, and its place may lie inside a node
            node, end = read.match.node, read.match.kv
            while (start := end - len(node.key) // size) >= read.depth:
                assert node.parent is not None
                node, end = node.parent, start
            return node if end == read.depth else index.tree.split(node, read.depth - start)
        last = read.insert(read.match.node, self._host.cut(read.slots, 0, blocks))
        if last is not None:
            if not len(last.state.keys):
                last.state.keys = read.keys[blocks - len(last.key) // size : blocks].copy()
            index.note_use(last, read.scope, True, self._now_s)
        return last

    # Room and load.

    def _is(self, waiter: _Waiter, phase: _Phase) -> bool:
        return waiter.phase is phase and self._waiters.get(waiter.request.rid) is waiter

    def _is_gone(self, anchor: Node) -> bool:
        """No lock keeps an anchor that is only on the GPU."""
        return self._index.tree.find(anchor.id) is None or anchor.state.scope == PENDING_DELETE

    def _has_room(self, blocks: int) -> bool:
        return not self._held_blocks or self._held_blocks + blocks <= self._room_blocks

    def _unlock(self, waiter: _Waiter) -> None:
        for unlock, blocks in waiter.locks:
            unlock()
            self._held_blocks -= blocks
        waiter.locks.clear()

    def _queued_bytes(self, tier: Tier) -> int:
        reads = [read for read in self._reads.values() if read.tier is tier]
        return sum(read.size_blocks - read.read_blocks for read in reads) * self._host.block_bytes
