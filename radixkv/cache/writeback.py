"""Copies blocks from host memory to the tiers while they are still in use, so that eviction never waits.

This is the one place that decides when a block or a resume point is written down. What is only on the GPU
is first *staged* in host memory, a piece at a time.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from radixkv.cache.base import (
    GPU,
    NVME,
    Clock,
    Engine,
    HostMemory,
    Node,
    Slots,
    Tier,
    UsedPath,
    Written,
    is_copying,
    path_to,
)
from radixkv.cache.copier import Copier
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.points import is_shared
from radixkv.cache.quarantine import Quarantine
from radixkv.cache.ranks import RankGroup
from radixkv.core.layout import KV
from radixkv.policy import Policy, Visit
from radixkv.store import Meta, Transfer

# An offer beyond this many is forgotten. Its blocks are offered again at their next use.
_MOST_OFFERS = 1024
_MOST_DELAYED = 256
_PROMPT_WRITE_S = 0.5
# The resume point at a request's end waits this long for the next turn, which makes it needless on a disk.
POINT_DELAY_S = 60.0
# A shared tier is assumed to keep a block this long. Until then the block is not staged for it again.
_SENT_S = 600.0


@dataclass(slots=True, eq=False)
class _Job:
    """The blocks from `start` to `stop` of the path to `node`, or the resume point that follows them."""

    node: Node
    visit: Visit | None
    tiers: Sequence[Tier]
    start: int
    stop: int
    is_point: bool = False
    # The piece that has its place in host memory: its blocks from `start` on, and its locks.
    staged_blocks: int | None = None
    unlocks: list[Callable[[], None]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Write:
    transfers: list[Transfer]  # none on a rank that had nothing to write while another did
    blocks: int
    slots: Slots
    unlocks: list[Callable[[], None]]
    started_s: float


class _Delayed(NamedTuple):
    visit: Visit
    due_s: float


def _can_store(node: Node) -> bool:
    return node.state.storable and len(node.state.keys) > 0


def _overlap(path: Sequence[Node], start: int, stop: int) -> list[tuple[int, Node]]:
    """The nodes that hold a path's blocks from `start` to `stop`, each with the depth at which it begins."""
    found, depth = [], 0
    for node in path:
        end = depth + len(node.state.keys)
        if max(depth, start) < min(end, stop):
            found.append((depth, node))
        depth = end
    return found


class Writeback:
    def __init__(
        self,
        tiers: Sequence[Tier],
        index: MemoryIndex,
        engine: Engine,
        host: HostMemory,
        copier: Copier,
        quarantine: Quarantine,
        ranks: RankGroup,
        clock: Clock,
        host_points: int = 0,
    ) -> None:
        """`host_points` is how many resume points host memory has room for."""
        self._tiers, self._index, self._engine, self._host = tiers, index, engine, host
        self._copier = copier
        self._quarantine, self._ranks, self._clock = quarantine, ranks, clock
        self._local = [tier for tier in tiers if tier.is_local]
        self.on_written: list[Callable[[Tier, list[Node], int], None]] = []  # with the blocks that it has
        self._offers: deque[tuple[Node, Visit]] = deque(maxlen=_MOST_OFFERS)
        self._jobs: list[_Job] = []
        self._writes: list[_Write] = []
        self._delayed: dict[Node, _Delayed] = {}  # oldest first
        # A host memory no larger than the GPU pool may have no room for a point that waits.
        can_delay = host.capacity_blocks > engine.capacity_blocks(GPU)
        self._most_delayed = min(host_points // 2, _MOST_DELAYED) * can_delay
        self._oldest_is_prompt = True
        # A write locks its pages. The cap keeps a hung disk from locking the whole pool.
        self._most_blocks_in_flight = max(host.capacity_blocks // 2, 1)
        windows = [part.window_tokens for part in index.layout.parts]
        self._point_blocks = max(max(windows) // index.layout.block_tokens, 1)  # those that own a point
        self._admitted_blocks = 0
        self._now_s = 0.0

    def __len__(self) -> int:
        return len(self._offers) + len(self._jobs) + len(self._writes)

    @property
    def frees_room_soon(self) -> bool:
        """Whether writes hold host memory, and none has taken long enough to be in doubt."""
        return self._oldest_is_prompt if self._writes else any(job.unlocks for job in self._jobs)

    def offer(self, node: Node, visit: Visit) -> None:
        """A request has used the path down to `node`. The tiers hear of GPU and host hits this way too."""
        self._offers.append((node, visit))

    def poll(self, now_s: float, *, flush: bool = False) -> None:
        """With `flush`, resume points wait no longer."""
        self._now_s = now_s
        if writes := list(self._writes):
            is_prompt = self._clock.monotonic() - writes[0].started_s < _PROMPT_WRITE_S
            done = [all(transfer.done for transfer in write.transfers) for write in writes]
            self._ranks.vote([is_prompt, *done], partial(self._on_progress, writes))
        for job in list(self._jobs):
            self._advance(job)
        while self._offers and self._takes_more:
            self._admit(*self._offers.popleft())
        for node in self._due(flush) if self._delayed else ():
            if not self._takes_more:
                break
            visit = self._delayed[node].visit
            self._end_delay(node)
            if (path := self._storable_path(node))[-1:] == [node]:
                self._start_point(path, visit, self._local)

    def settle(self, now_s: float, timeout_s: float) -> None:
        """Writes all that is queued or delayed, and waits for it."""
        deadline_s = self._clock.monotonic() + timeout_s
        while True:
            self.poll(now_s, flush=True)
            self._ranks.exchange()
            self._engine.finish_back_ups()
            if not (self or self._delayed or self._ranks.has_votes):
                return
            if not self._ranks.all_agree(self._clock.monotonic() < deadline_s):
                return
            self._clock.sleep(0.002)

    def write_hottest(self, now_s: float, timeout_s: float, room_blocks: int) -> None:
        """At shutdown: gives the local tiers up to `room_blocks` of what they lack, hottest first."""
        deadline_s = self._clock.monotonic() + timeout_s
        order = Policy(self._index.history)
        for node in self._index.tree.nodes():
            if _can_store(node) and not any(map(_can_store, node.children.values())):
                order.add(node, node.state.mark)
        coldest_first: list[Node] = list(iter(order.pop, None))
        most_blocks = self._admitted_blocks + room_blocks
        while coldest_first and self._admitted_blocks < most_blocks:
            if not self._ranks.all_agree(self._clock.monotonic() < deadline_s):
                break
            if not self._takes_more:
                self.settle(now_s, deadline_s - self._clock.monotonic())
            self._admit(coldest_first.pop(), None)
            self._ranks.exchange()
        self.settle(now_s, deadline_s - self._clock.monotonic())

    def abandon(self) -> None:
        """Gives up everything, before a flush drops the tree."""
        for write in self._writes:
            self._quarantine.add(write.transfers, write.slots)
        self._offers.clear()
        self._jobs.clear()
        self._writes.clear()
        self._delayed.clear()

    @property
    def _locked_blocks(self) -> int:
        return sum(job.staged_blocks or 0 for job in self._jobs) + sum(write.blocks for write in self._writes)

    @property
    def _has_room(self) -> bool:
        return self._locked_blocks < self._most_blocks_in_flight

    @property
    def _takes_more(self) -> bool:
        return self._has_room and all(job.staged_blocks is not None for job in self._jobs)

    def _due(self, flush: bool) -> list[Node]:
        """The delayed points whose time is up, that crowd host memory, or that an eviction has passed
        over."""
        excess = len(self._delayed) - self._most_delayed
        return [
            node
            for position, (node, delayed) in enumerate(self._delayed.items())
            if flush or position < excess or self._now_s >= delayed.due_s or self._index.unwritten[node]
        ]

    def _end_delay(self, node: Node) -> None:
        if self._delayed.pop(node, None) is not None:
            self._index.written(node)

    def _on_progress(self, writes: list[_Write], agreed: Sequence[int]) -> None:
        is_prompt, *done = agreed
        self._oldest_is_prompt = bool(is_prompt or done[0])
        for write, is_done in zip(writes, done, strict=True):
            if is_done:
                self._end(write)

    def _end(self, write: _Write) -> None:
        if write in self._writes:
            self._writes.remove(write)
            for unlock in write.unlocks:
                unlock()

    def _storable_path(self, node: Node) -> list[Node]:
        """The part of the path to `node` that is left, and that may be written."""
        while self._index.tree.find(node.id) is None:
            assert node.parent is not None
            node = node.parent
        path = path_to(node)
        for depth, step in enumerate(path):
            if not _can_store(step):
                return path[:depth]
        return path

    # From an offer to jobs.

    def _admit(self, node: Node, visit: Visit | None) -> None:
        """Asks the tiers what they want of a path. At shutdown there is no visit, and the shared ones have
        had it."""
        tiers, path = self._local if visit is None else self._tiers, self._storable_path(node)
        if self._index.has_points:  # KV is of no use beyond the last resume point
            path = path[: max(self._points_on(path), default=0)]
        if not path:
            return
        used = self._used_path(path, visit)
        if visit is not None:  # another sample of the request may have ended since
            used = used._replace(keys=used.keys[: visit.spans[-1][0]])
        start, stop = len(used.keys), 0
        for tier in tiers:
            wanted = tier.admit(used)
            for notify in self.on_written:
                notify(tier, path, wanted.start)
            if wanted:
                start = min(start, wanted.start if tier.is_local else self._sent_blocks(path))
                stop = max(stop, wanted.stop)

        def on_wanted(agreed: Sequence[int]) -> None:
            job = _Job(node, visit, tiers, agreed[0], -agreed[1])
            if job.stop:
                self._admitted_blocks += job.stop - job.start
                self._start(job)
            else:
                self._start_points(job)

        self._ranks.vote([start, -stop], on_wanted)

    def _sent_blocks(self, path: list[Node]) -> int:
        """How many leading blocks a shared tier is not given. It gets them all if that takes no copy."""
        if all(node.backuped for node in path):
            return 0
        sent = takewhile(lambda node: self._now_s - node.state.sent_s < _SENT_S, path)
        return sum(len(node.state.keys) for node in sent)

    def _start_points(self, job: _Job) -> None:
        """Writes or delays the resume points on a path whose KV has been written."""
        if not self._index.has_points:
            return
        path = self._storable_path(job.node)
        points = self._points_on(path)
        for count, node in enumerate(path[: max(points, default=0)], 1):
            self._end_delay(node)  # if it is not among the points, this turn has gone on from it
            if count not in points:
                continue
            if job.visit is not None and points[count] and self._local and self._most_delayed:
                self._delayed[node] = _Delayed(job.visit, self._now_s + POINT_DELAY_S)
                self._index.unwritten[node] = False
            if tiers := [tier for tier in job.tiers if not tier.is_local or node not in self._delayed]:
                self._start_point(self._storable_path(node), job.visit, tiers)

    def _start_point(self, path: list[Node], visit: Visit | None, tiers: Sequence[Tier]) -> None:
        if path:
            depth = sum(len(node.state.keys) for node in path)
            self._start(_Job(path[-1], visit, tiers, max(depth - self._point_blocks, 0), depth, True))

    def _start(self, job: _Job) -> None:
        self._jobs.append(job)
        self._advance(job)

    def _points_on(self, path: list[Node]) -> dict[int, bool]:
        """The resume points worth writing, each as a count of nodes, with whether it may wait.

        They are the last point at or above each fork, hold and request's end. Only the last kind may wait.
        """
        points: dict[int, bool] = {}
        last = 0
        for count, node in enumerate(path, 1):
            if self._index.tree.point_level(node) is not None:
                last = count
            shared = is_shared(self._index, node, NVME)
            if last and (shared or node.state.ends_request):
                points[last] = points.get(last, True) and not shared
        return points

    # From a job to writes.

    def _advance(self, job: _Job) -> None:
        """Stages the job's next piece, and writes it once its copy has ended."""
        path = self._storable_path(job.node)
        depth = sum(len(node.state.keys) for node in path)
        if depth < max(job.start + (job.staged_blocks or 0), job.stop if job.is_point else 1):
            self._drop(job)  # it was deleted or evicted
            return
        job.stop = min(job.stop, depth)
        if job.staged_blocks is None:
            if not self._has_room:
                return
            self._stage(job, path)
            path = self._storable_path(job.node)
        if job.staged_blocks is None:
            # Room can come only from a write or a copy that ends.
            if not (self._writes or is_copying(path) or any(other.unlocks for other in self._jobs)):
                self._drop(job)
            return
        nodes = _overlap(path, job.start, job.start + job.staged_blocks)
        if is_copying(node for _, node in nodes):
            return
        if job.is_point:
            self._write_point(job, path)
        else:
            self._write_piece(job, path, nodes)

    def _stage(self, job: _Job, path: list[Node]) -> None:
        """Gives the job's next blocks their place in host memory and locks them, if there is room."""
        tree, piece = self._index.tree, []
        room = job.stop if job.is_point else self._most_blocks_in_flight - self._locked_blocks
        for begin, node in _overlap(path, job.start, job.stop):
            if not node.backuped:
                if not room:
                    break
                if begin < job.start:
                    tree.split(node, job.start - begin)
                    begin = job.start
                blocks = min(len(node.state.keys), job.stop - begin, room)
                if blocks < len(node.state.keys):
                    piece.append((begin + blocks, tree.split(node, blocks)))
                    break
                room -= blocks
            piece.append((begin + len(node.state.keys), node))
        # Those that have a copy are locked first, or making room for the others might take it.
        job.unlocks = [tree.lock_host(node, point=False) for _, node in piece if node.backuped]
        reached = job.start
        for end, node in piece:
            if not node.backuped:
                if not self._copier.copy(node, urgent=True):
                    break
                job.unlocks.append(tree.lock_host(node, point=False))
            reached = min(end, job.stop)
        if job.is_point and reached == job.stop:
            self._copier.copy(job.node)
            if self._host.point_of(job.node) is not None:
                job.unlocks.append(tree.lock_host(job.node))
                job.staged_blocks = reached - job.start
        elif not job.is_point and (reached > job.start or job.start == job.stop):
            job.staged_blocks = reached - job.start
        if job.staged_blocks is None:
            self._unlock(job)

    def _write_piece(self, job: _Job, path: list[Node], nodes: list[tuple[int, Node]]) -> None:
        start, stop = job.start, job.start + (job.staged_blocks or 0)
        used = self._used_path(path, job.visit)
        used = used._replace(keys=used.keys[:stop])
        slots = {KV: np.empty(0, np.int64)}  # a shared tier may only have blocks to renew
        if nodes:
            first, whole = nodes[0][0], self._host.slots_of([node for _, node in nodes])
            slots = self._host.cut(whole, start - first, stop - first)
        pages = self._host.pages(slots)
        results = [tier.write(used, start, pages) for tier in job.tiers]
        for tier, result in zip(job.tiers, results, strict=True):
            for notify in self.on_written:
                notify(tier, path, result.depth)
            if result.blocks and not tier.is_local:
                for _, node in nodes:
                    node.state.sent_s = self._now_s
        self._track(job, results, stop - start, slots)
        job.start, job.staged_blocks = stop, None
        if stop == job.stop:
            self._drop(job)
            self._start_points(job)
        else:
            self._advance(job)

    def _write_point(self, job: _Job, path: list[Node]) -> None:
        if (slots := self._host.point_of(job.node)) is not None:
            used, pages = self._used_path(path, job.visit), self._host.point_pages(slots)
            results = [tier.write_point(used, job.node.state.mark, pages) for tier in job.tiers]
            self._track(job, results, len(pages.addresses), slots)
        self._drop(job)

    def _drop(self, job: _Job) -> None:
        self._jobs.remove(job)
        self._unlock(job)

    def _unlock(self, job: _Job) -> None:
        while job.unlocks:
            job.unlocks.pop()()

    def _used_path(self, path: list[Node], visit: Visit | None) -> UsedPath:
        keys, last = np.concatenate([node.state.keys for node in path]), path[-1].state
        meta = Meta(parent=0, namespace=last.scope.packed, expires_s=last.expires_s)
        return UsedPath(keys, meta, visit, self._index.holds.deepest(keys[:, 0], NVME)[0], self._now_s)

    def _track(self, job: _Job, results: list[Written], most_blocks: int, slots: Slots) -> None:
        """Keeps the job's locks until every rank's transfers have ended. Only their vote tells if there are
        any."""
        blocks = max((result.blocks for result in results), default=0)
        transfers = [result.transfer for result in results if result.transfer is not None]
        write = _Write(transfers, most_blocks, slots, job.unlocks, self._clock.monotonic())
        job.unlocks = []
        self._oldest_is_prompt |= not self._writes
        self._writes.append(write)

        def on_size(agreed: Sequence[int]) -> None:
            write.blocks = -agreed[0]
            if not write.blocks:
                self._end(write)

        self._ranks.vote([-blocks], on_size)
