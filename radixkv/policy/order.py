"""The order in which one tier's evictable leaves go."""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from sortedcontainers import SortedList

from radixkv.policy.ages import EDGES_S, age_bin
from radixkv.policy.history import History
from radixkv.policy.marks import Mark

ANY: Any = object()


class _Entry(NamedTuple):
    time_s: float
    tie: int  # unique, so comparison stops here; falling, so a leaf that is added again keeps its place
    handle: Any
    mark: Mark
    partition: Hashable


class _Queue:
    """One class's leaves, by age. Its candidates are cached until they, their bins or the scores change."""

    __slots__ = ("candidates", "entries", "fresh_until_s", "lowest")

    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # sorted
        self.candidates: list[tuple[float, _Entry]] = []  # with their scores, oldest first
        self.lowest = 0.0
        self.fresh_until_s = -math.inf

    def refresh(self, scores: np.ndarray, row: int, now_s: float) -> None:
        """The cheapest leaf is the oldest, the youngest, or in the deepest trough of the score between."""
        oldest, youngest = self.entries[0], self.entries[-1]
        high, low = age_bin(now_s - oldest.time_s), age_bin(now_s - youngest.time_s)
        self.lowest = scores.item(row, high)
        self.candidates = [(self.lowest, oldest)]
        self.fresh_until_s = min(oldest.time_s + EDGES_S[high + 1], youngest.time_s + EDGES_S[low + 1])
        if high == low:
            return
        others = [youngest]
        if len(self.entries) > 2 and (trough := low + int(scores[row, low : high + 1].argmin())) < high:
            first = bisect_left(self.entries, (now_s - EDGES_S[trough + 1], 0))
            others[:0] = self.entries[first : first + 1]
        for entry in others:
            age = age_bin(now_s - entry.time_s)
            self.fresh_until_s = min(self.fresh_until_s, entry.time_s + EDGES_S[age + 1])
            if (score := scores.item(row, age)) < self.lowest:
                self.lowest = score
                self.candidates.append((score, entry))


class Policy:
    """A queue for each class of blocks, so that choosing a leaf never looks at more than a few in each."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._entries: dict[Hashable, _Entry] = {}
        self._queues: dict[Hashable, dict[int, _Queue]] = {}  # by partition and row; none is empty
        self._leases = SortedList()  # (end, tie, entry)
        self._leased: dict[Hashable, tuple[float, int, _Entry]] = {}
        self._stray = Mark(history.stray_row, -math.inf)
        self._tie = 0
        self._version = -1
        history.policies.add(self)

    def __len__(self) -> int:
        return len(self._entries) + len(self._leased)

    def __contains__(self, handle: Hashable) -> bool:
        return handle in self._entries or handle in self._leased

    def add(
        self, handle: Hashable, mark: Mark | None, *, partition: Hashable = None, leased_until_s: float = 0.0
    ) -> None:
        """Queues a leaf, or re-marks it. A leased leaf goes only when no other is left."""
        if handle in self._entries or handle in self._leased:
            self.discard(handle)
        mark = mark or self._stray
        self._tie -= 1
        entry = _Entry(mark.time_s, self._tie, handle, mark, partition)
        if leased_until_s > self._history.now_s:
            self._leased[handle] = lease = (leased_until_s, self._tie, entry)
            self._leases.add(lease)
        else:
            self._enqueue(entry, mark.row)

    def discard(self, handle: Hashable) -> None:
        if (entry := self._entries.get(handle)) is not None:
            self._dequeue(entry)
        elif handle in self._leased:
            self._leases.remove(self._leased.pop(handle))

    def pop(self, partition: Hashable = ANY) -> Any:
        """Takes out the leaf that is worth least; None if there is none."""
        self.end_leases(self._history.now_s)
        victim = self._choose(self._queues if partition is ANY else [partition])
        if victim is None and self._leased:
            victim = next(
                (e for _, _, e in self._leases if partition is ANY or e.partition == partition), None
            )
        if victim is None:
            return None
        self.discard(victim.handle)
        return victim.handle

    def pop_among(self, partitions: Iterable[Hashable]) -> Any:
        """As pop(), but takes no leased leaf."""
        if self._leased:
            self.end_leases(self._history.now_s)
        victim = self._choose(partitions)
        if victim is None:
            return None
        self._dequeue(victim)
        return victim.handle

    def end_leases(self, by_s: float) -> None:
        while self._leased and self._leases[0][0] <= by_s:
            entry = self._leases[0][2]
            self.discard(entry.handle)
            self._enqueue(entry._replace(time_s=entry.mark.time_s), entry.mark.row)

    def requeue(self, mark: Mark, row: int, time_s: float) -> None:
        """History's notice that a mark is about to change its class and time."""
        for queues in list(self._queues.values()) if self._entries else ():
            if (queue := queues.get(mark.row)) is not None:
                entries = queue.entries
                start, stop = bisect_left(entries, (mark.time_s,)), bisect_left(entries, (mark.time_s, 0))
                for entry in entries[start:stop]:
                    if entry.mark is mark:
                        self._dequeue(entry)
                        self._enqueue(_Entry(time_s, *entry[1:]), row)

    def _choose(self, partitions: Iterable[Hashable]) -> _Entry | None:
        table, now_s = self._history.table, self._history.now_s
        if self._version != table.version:
            self._version = table.version
            for queues in self._queues.values():
                for queue in queues.values():
                    queue.fresh_until_s = -math.inf
        cheap, limit = [], math.inf
        for partition in partitions:
            for row, queue in self._queues.get(partition, {}).items():
                if queue.fresh_until_s <= now_s:
                    queue.refresh(table.scores, row, now_s)
                if queue.lowest <= limit:
                    cheap += queue.candidates
                    limit = min(limit, queue.lowest * table.margin)
        return min((entry for score, entry in cheap if score <= limit), default=None)

    def _enqueue(self, entry: _Entry, row: int) -> None:
        self._entries[entry.handle] = entry
        queues = self._queues.setdefault(entry.partition, {})
        queue = queues.get(row) or queues.setdefault(row, _Queue())
        insort(queue.entries, entry)
        queue.fresh_until_s = -math.inf

    def _dequeue(self, entry: _Entry) -> None:
        del self._entries[entry.handle]
        queues = self._queues[entry.partition]
        queue = queues[entry.mark.row]
        del queue.entries[bisect_left(queue.entries, entry[:2])]
        queue.fresh_until_s = -math.inf
        if not queue.entries:
            del queues[entry.mark.row]
            if not queues:
                del self._queues[entry.partition]
