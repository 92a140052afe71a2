"""Learns how soon each class of blocks comes back, and from that what a block is worth at each age.

This is a life table. For each class and age it counts reuses and time spent waiting, by blocks that
still wait too, whether or not any tier holds them.
"""

import math
from array import array
from collections.abc import Generator, Iterator
from typing import TypeVar

import numpy as np

from radixkv.policy.ages import BINS, outlook, tally
from radixkv.policy.marks import ENDED, PROMISED, PROMPT, Mark, Traits
from radixkv.policy.rates import Rates, prior

_HALF_LIFE_VISITS = 16_000
_LONGEST_INTERVAL_VISITS = 128
# Until it has seen this many reuses, a new server goes by the priors. For that long, and for its first
# visits, it also keeps hot prefixes on trust: it cannot yet tell that a flood of prompts will not return.
_FEWEST_REUSES = 32
_TRUSTING_VISITS = 256
# Trust ends sooner once this many conversations have come back for a third or later turn. Among those, a
# prefix that several requests shared is soon left behind, and trust would keep it at their cost.
_FEWEST_TURNS = 8
_TRUSTED_SCORE = 1e9
# The range of `ReuseTable.margin`, which is halfway down after this many visits. Early scores are rough.
_FIRST_MARGIN, _LAST_MARGIN, _MARGIN_VISITS = 2.75, 1.15, 256
# Learning takes one short step at each visit, and a step reads at most this many entries of the ledger.
_STEP_WAITS = 4096

T = TypeVar("T")
_Counts = tuple[np.ndarray, np.ndarray, np.ndarray]


def _finished(steps: Generator[None, None, T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


class ReuseTable:
    def __init__(self) -> None:
        self.traits: list[Traits] = []  # by row
        self.scores = np.zeros((0, BINS))  # hits per second held, by row and age bin
        self.chances = np.zeros((0, BINS))  # that the next use comes in each age bin
        self.reuses = np.zeros((0, BINS))
        self.waited_s = np.zeros((0, BINS))
        self.version = 0  # of the scores
        # Of the leaves that score within this factor of the lowest, the oldest goes, as under LRU.
        self.margin = _FIRST_MARGIN
        self.visits = 0
        self._rates = Rates()
        self._rows: dict[tuple[int, ...], int] = {}  # by traits, and by each of their leading parts
        self._learned_at = 0
        self._learning: Iterator[None] = iter(())  # its remaining steps
        self._is_informed = False
        self._trusts = True
        self._weights = self._squares = 0.0
        # The ledger of waits that go on, by slot. A free slot has no weight.
        self._row, self._since_s, self._weight = array("d"), array("d"), array("d")
        self._free: list[int] = []
        self._open_s = np.zeros((0, BINS))  # what those waits had added to waited_s at the last learning
        self._closed = array("d")  # row, age, weight and reused weight of the waits ended since then

    def row(self, traits: Traits) -> int:
        row = self._rows.get(traits)
        return self._add_row(traits) if row is None else row

    def first_row(self, role: int) -> int | None:
        return self._rows.get((role,))

    def open(self, mark: Mark) -> None:
        """The mark's blocks start to wait."""
        # Blocks of one run come back together, so they count for more than one event but less than one each.
        weight = math.sqrt(len(mark.ids))
        self._weights = 0.999 * self._weights + weight
        self._squares = 0.999 * self._squares + len(mark.ids)
        # Scaled so that a weighted count scatters as much as a plain one of that size.
        mark.unit = weight * self._weights / self._squares / len(mark.ids)
        mark.slot = self._enter(mark.row, mark.time_s, mark.unit * len(mark.ids))

    def close(self, mark: Mark, blocks: int, now_s: float, *, reused: bool) -> None:
        """Some of the mark's blocks stop waiting. Call it before they leave `mark.ids`."""
        weight, rest = blocks * mark.unit, (len(mark.ids) - blocks) * mark.unit
        for slot in (mark.slot, mark.twin) if mark.twin >= 0 else (mark.slot,):
            self._closed.extend((self._row[slot], now_s - self._since_s[slot], weight, weight * reused))
            self._weight[slot] = rest
            if not rest:
                self._free.append(slot)

    def move(self, mark: Mark, row: int, time_s: float, now_s: float) -> None:
        """From now on the mark waits in another class, with its age counted from `time_s`."""
        weight = self._weight[mark.slot]
        if mark.twin < 0:
            # Its first wait goes on beside the new one: that class must predict for running requests.
            mark.twin, mark.slot = mark.slot, self._enter(row, time_s, weight)
        else:
            self._closed.extend((mark.row, now_s - mark.time_s, weight, 0))
            self._row[mark.slot], self._since_s[mark.slot] = row, time_s
        if time_s == mark.time_s:
            self._closed.extend((row, now_s - time_s, -weight, 0))  # it was not in this class so far

    def tick(self, now_s: float) -> None:
        """Counts a visit, and learns a little. A long ledger is read less often."""
        self.visits += 1
        if next(self._learning, True) is None:
            return
        interval = max(min(self.visits // 8, _LONGEST_INTERVAL_VISITS), 8, len(self._row) // 256)
        if self.visits - self._learned_at >= interval:
            steps = self._learning = self._learn(now_s)
            if self.visits <= _TRUSTING_VISITS:  # there is little to read, and every visit tells much
                _finished(steps)
            else:
                next(steps)

    def counts(self, now_s: float) -> _Counts:
        """Reuses, time waited, and the part of that owed to open waits, up to now. Changes nothing."""
        return _finished(self._tally(now_s))

    def _tally(self, now_s: float) -> Generator[None, None, _Counts]:
        """As `counts`, in steps. It reads copies, so the ledger may change in between."""
        rows = len(self.traits)
        keep = 1 / (1 + 0.7 * (self.visits - self._learned_at) / _HALF_LIFE_VISITS)
        closed = np.array(self._closed).reshape(-1, 4)
        row, since_s, weight = np.array(self._row), np.array(self._since_s), np.array(self._weight)
        open_s = np.zeros((rows, BINS))
        for start in range(0, len(row), _STEP_WAITS):
            yield
            part = slice(start, start + _STEP_WAITS)
            open_s += tally(rows, row[part], now_s - since_s[part], weight[part])[1]
        yield
        row, age_s, weight, reused = closed.T
        waited_s = tally(rows, row, age_s, weight)[1] + open_s - self._open_s[:rows]
        reuses = keep * self.reuses[:rows] + tally(rows, row, age_s, reused)[0]
        return reuses, np.maximum(keep * self.waited_s[:rows] + waited_s, 0), open_s

    def _count(self, now_s: float) -> Generator[None, None, None]:
        """Classes that are added meanwhile keep their counts of zero."""
        visits, closed, rows = self.visits, len(self._closed), len(self.traits)
        reuses, waited_s, open_s = yield from self._tally(now_s)
        self.reuses[:rows], self.waited_s[:rows], self._open_s[:rows] = reuses, waited_s, open_s
        self._learned_at = visits
        del self._closed[:closed]

    def _learn(self, now_s: float) -> Generator[None, None, None]:
        yield from self._count(now_s)
        yield
        yield from self._score()

    def adopt(
        self, rows: list[int], reuses: np.ndarray, waited_s: np.ndarray, visits: int, now_s: float
    ) -> None:
        """Replaces the counts with saved ones, which cover all waiting up to `now_s`."""
        self._learning = iter(())
        _finished(self._count(now_s))
        self.reuses[:] = self.waited_s[:] = 0
        self.reuses[rows], self.waited_s[rows] = reuses, waited_s
        self.visits = self._learned_at = visits
        _finished(self._score())

    def lists_exactly(self, marks: list[Mark]) -> bool:
        slots = [slot for mark in marks for slot in (mark.slot, mark.twin) if slot >= 0]
        return (
            sorted(slots + self._free) == list(range(len(self._row)))
            and not any(self._weight[slot] for slot in self._free)
            and all((self._row[m.slot], self._since_s[m.slot]) == (m.row, m.time_s) for m in marks)
        )

    def _score(self) -> Generator[None, None, None]:
        self._is_informed = self._is_informed or self.reuses.sum() >= _FEWEST_REUSES
        if self._is_informed:
            turns = [kind.role == PROMPT and kind.uses > 0 and kind.growth > 0 for kind in self.traits]
            self._trusts = self.visits < _TRUSTING_VISITS and self.reuses[turns].sum() < _FEWEST_TURNS
            rates = yield from self._rates.estimate(self.reuses, self.waited_s)
            yield
            self.scores[: len(rates)], self.chances[: len(rates)] = outlook(rates)
            for row, traits in enumerate(self.traits):
                self._overrule(row, traits)
            self.margin = _LAST_MARGIN + (_FIRST_MARGIN - _LAST_MARGIN) / (1 + self.visits / _MARGIN_VISITS)
            self.version += 1

    def _overrule(self, row: int, traits: Traits) -> None:
        if traits.role >= ENDED:
            self.scores[row] = self.chances[row] = 0
        elif self._trusts and traits.is_hot:
            self.scores[row] = _TRUSTED_SCORE

    def _add_row(self, traits: Traits) -> int:
        # Until the next learning, a new class borrows from the one most like it.
        keys = [traits[:length] for length in range(len(traits), 0, -1)]
        like = next((self._rows[key] for key in keys if key in self._rows), None)
        if like is None or not self._is_informed or traits.role == PROMISED or self.traits[like].is_hot:
            scores, chances = outlook(prior(traits)[None])
        else:
            scores, chances = self.scores[like], self.chances[like]
        row = len(self.traits)
        self.traits.append(traits)
        self._rates.add(traits)
        for key in keys:
            self._rows.setdefault(key, row)
        self.scores, self.chances = np.vstack([self.scores, scores]), np.vstack([self.chances, chances])
        counts = (self.reuses, self.waited_s, self._open_s)
        self.reuses, self.waited_s, self._open_s = (np.vstack([a, np.zeros(BINS)]) for a in counts)
        self._overrule(row, traits)
        return row

    def _enter(self, row: int, since_s: float, weight: float) -> int:
        if self._free:
            slot = self._free.pop()
            self._row[slot], self._since_s[slot], self._weight[slot] = row, since_s, weight
            return slot
        self._row.append(row)
        self._since_s.append(since_s)
        self._weight.append(weight)
        return len(self._row) - 1
