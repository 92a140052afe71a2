"""Copies blocks from host memory to the tiers while they are still in use, so that eviction never waits.

This is the one place that decides when a block or a resume point is written down.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from radixkv.cache.base import NVME, Clock, HostMemory, Node, Slots, Tier, UsedPath, Written, path_to
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.points import is_shared
from radixkv.cache.quarantine import Quarantine
from radixkv.cache.ranks import RankGroup
from radixkv.policy import Policy, Visit
from radixkv.store import Meta, Pages, Transfer

# An offer beyond this many is forgotten. Its blocks are offered again at their next use.
_MOST_OFFERS = 1024
_MOST_DELAYED = 256
_PROMPT_WRITE_S = 0.5
# The resume point at a request's end waits this long for the next turn, which makes it needless on a disk.
POINT_DELAY_S = 60.0


@dataclass(slots=True, eq=False)
class _Write:
    transfers: list[Transfer]  # none on a rank that had nothing to write while another did
    blocks: int
    slots: Callable[[], Slots]
    unlock: Callable[[], None]
    started_s: float


class _Delayed(NamedTuple):
    visit: Visit
    due_s: float


def _can_store(node: Node) -> bool:
    return node.state.storable and node.backuped and len(node.state.keys) > 0


class Writeback:
    def __init__(
        self,
        tiers: Sequence[Tier],
        index: MemoryIndex,
        host: HostMemory,
        quarantine: Quarantine,
        ranks: RankGroup,
        clock: Clock,
        host_points: int = 0,
    ) -> None:
        """`host_points` is how many resume points host memory has room for."""
        self._tiers, self._index, self._host = tiers, index, host
        self._quarantine, self._ranks, self._clock = quarantine, ranks, clock
        self._local = [tier for tier in tiers if tier.is_local]
        self.on_written: list[Callable[[Tier, list[Node], int], None]] = []  # with the blocks that it has
        self._offers: deque[tuple[Node, Visit]] = deque(maxlen=_MOST_OFFERS)
        self._writes: list[_Write] = []
        self._delayed: dict[Node, _Delayed] = {}  # oldest first
        self._most_delayed = min(host_points // 2, _MOST_DELAYED)
        self._oldest_is_prompt = True
        # A write locks its pages. The cap keeps a hung disk from locking the whole pool.
        self._most_blocks_in_flight = host.capacity_blocks // 2
        self._now_s = 0.0

    def __len__(self) -> int:
        return len(self._offers) + len(self._writes)

    @property
    def frees_room_soon(self) -> bool:
        """Whether writes hold host memory, and none has taken long enough to be in doubt."""
        return bool(self._writes) and self._oldest_is_prompt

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
        while self._offers and self._has_room:
            node, visit = self._offers[0]
            path = self._path_in_host_memory(node)
            if any(step.write_through_pending_id is not None for step in path):
                break
            self._offers.popleft()
            self._write(path, visit)
        for node in self._due(flush) if self._delayed else ():
            path = self._path_in_host_memory(node)
            if not self._has_room or any(step.write_through_pending_id is not None for step in path):
                break
            visit = self._delayed[node].visit
            self._end_delay(node)
            if path[-1:] == [node]:
                self._write_point(path, visit, self._local)

    def settle(self, now_s: float, timeout_s: float) -> None:
        """Writes all that is queued or delayed, and waits for it."""
        deadline_s = self._clock.monotonic() + timeout_s
        while True:
            self.poll(now_s, flush=True)
            self._ranks.exchange()
            can_start = self._has_room and (self._offers or self._delayed)
            if not (self._writes or can_start):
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
        while (
            coldest_first and room_blocks > 0 and self._ranks.all_agree(self._clock.monotonic() < deadline_s)
        ):
            if not self._has_room:
                self.settle(now_s, deadline_s - self._clock.monotonic())
            running = len(self._writes)
            self._write(self._path_in_host_memory(coldest_first.pop()), None)
            self._ranks.exchange()
            room_blocks -= sum(write.blocks for write in self._writes[running:])
        self.settle(now_s, deadline_s - self._clock.monotonic())

    def abandon(self) -> None:
        """Gives up everything, before a flush drops the tree."""
        for write in self._writes:
            self._quarantine.add(write.transfers, write.slots())
        self._offers.clear()
        self._writes.clear()
        self._delayed.clear()

    @property
    def _has_room(self) -> bool:
        return sum(write.blocks for write in self._writes) < self._most_blocks_in_flight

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
            write.unlock()

    def _path_in_host_memory(self, node: Node) -> list[Node]:
        """The part of the path to `node` that is left, and that may be written."""
        while self._index.tree.find(node.id) is None:
            assert node.parent is not None
            node = node.parent
        path = path_to(node)
        for depth, step in enumerate(path):
            if not _can_store(step):
                return path[:depth]
        return path

    def _write(self, path: list[Node], visit: Visit | None) -> None:
        """Offers a path to the tiers. At shutdown there is no visit, and the shared ones have had it."""
        tiers = self._local if visit is None else self._tiers
        points = self._points_on(path) if self._index.has_points else {len(path): False}
        path = path[: max(points, default=0)]  # KV is of no use beyond the last resume point
        if not path:
            return
        used = self._used_path(path, visit)
        if visit is not None:  # another sample of the request may have ended since
            used = used._replace(keys=used.keys[: visit.spans[-1][0]])

        def pages(start: int, stop: int) -> Pages:
            return self._host.pages(self._host.cut(self._host.slots_of(path), start, stop))

        results = [tier.write(used, pages) for tier in tiers]
        for tier, result in zip(tiers, results, strict=True):
            for notify in self.on_written:
                notify(tier, path, result.depth)
        self._track(path[-1], results, len(used.keys), lambda: self._host.slots_of(path_to(path[-1])))
        if not self._index.has_points:
            return
        for count, node in enumerate(path, 1):
            self._end_delay(node)  # if it is not among the points, this turn has gone on from it
            if count not in points:
                continue
            if visit is not None and points[count] and self._local:
                self._delayed[node] = _Delayed(visit, self._now_s + POINT_DELAY_S)
                self._index.unwritten[node] = False
            self._write_point(
                path[:count],
                visit,
                [tier for tier in tiers if not tier.is_local or node not in self._delayed],
            )

    def _points_on(self, path: list[Node]) -> dict[int, bool]:
        """The resume points worth writing, each as a count of nodes, with whether it may wait.

        They are the last point at or above each fork, hold and request's end. Only the last kind may wait.
        """
        points: dict[int, bool] = {}
        last = 0
        for count, node in enumerate(path, 1):
            if self._host.point_of(node) is not None:
                last = count
            shared = is_shared(self._index, node, NVME)
            if last and (shared or node.state.ends_request):
                points[last] = points.get(last, True) and not shared
        return points

    def _write_point(self, path: list[Node], visit: Visit | None, tiers: Sequence[Tier]) -> None:
        node = path[-1]
        if tiers and (slots := self._host.point_of(node)) is not None:
            used, pages = self._used_path(path, visit), self._host.point_pages(slots)
            results = [tier.write_point(used, node.state.mark, pages) for tier in tiers]
            self._track(node, results, len(pages.addresses), lambda: slots)

    def _used_path(self, path: list[Node], visit: Visit | None) -> UsedPath:
        keys, last = np.concatenate([node.state.keys for node in path]), path[-1].state
        meta = Meta(parent=0, namespace=last.scope.packed, expires_s=last.expires_s)
        return UsedPath(keys, meta, visit, self._index.holds.deepest(keys[:, 0], NVME)[0], self._now_s)

    def _track(
        self, node: Node, results: list[Written], most_blocks: int, slots: Callable[[], Slots]
    ) -> None:
        """Locks `node` until every rank's transfers have ended. Only their vote tells if there are any."""
        blocks = max((result.blocks for result in results), default=0)
        if not blocks and self._ranks.count == 1:
            return
        transfers = [result.transfer for result in results if result.transfer is not None]
        write = _Write(
            transfers, most_blocks, slots, self._index.tree.lock_host(node), self._clock.monotonic()
        )
        self._oldest_is_prompt |= not self._writes
        self._writes.append(write)

        def on_size(agreed: Sequence[int]) -> None:
            write.blocks = -agreed[0]
            if not write.blocks:
                self._end(write)

        self._ranks.vote([-blocks], on_size)
