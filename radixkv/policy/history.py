"""What was asked for and when, remembered past eviction."""

import math
from array import array
from collections import OrderedDict
from typing import Protocol
from weakref import WeakSet

import numpy as np

from radixkv.policy import classify, saved
from radixkv.policy.marks import LEFT, NO_IDS, OUTPUT, PROMPT, SHARED, STRAY, Mark, Signals, Traits
from radixkv.policy.paths import Ids, Path, require, to_path, walk
from radixkv.policy.reuse import ReuseTable

EVICTIONS = ("lru", "lru-frequency")
_TICK_S = 0.0005  # the least time between visits, so that equal stamps still have an order and an age
_SAMPLE_EVERY = 16


class MarkQueue(Protocol):
    """A queue that is ordered by marks, such as a `Policy`."""

    def requeue(self, mark: Mark, row: int, time_s: float) -> None: ...


class Visit:
    """One request's pass over its blocks."""

    __slots__ = (
        "earlier",
        "fell_through",
        "number",
        "own",
        "prompt_blocks",
        "prompt_spans",
        "spans",
        "traits",
    )

    def __init__(self, number: int, prompt_blocks: int) -> None:
        self.spans: list[tuple[int, Mark]] = []  # (end block, mark), in order along the path
        self.number = number
        self.prompt_blocks = prompt_blocks
        self.prompt_spans = self.spans
        self.own: list[Mark] = []  # the marks that speak of this conversation alone
        self.traits = Traits(PROMPT)
        # For the write budget: the stretches seen before, as (blocks, row, age, refused by the disk),
        # and the share of the last of them that no upper tier held.
        self.earlier: list[tuple[int, int, float, bool]] = []
        self.fell_through = 0.0


class _Generation:
    """Remembered runs, oldest first, with its share of the limits."""

    def __init__(self, limit_blocks: int, limit_runs: int) -> None:
        self.marks: OrderedDict[Mark, None] = OrderedDict()
        self.blocks = 0
        self._limit_blocks, self._limit_runs = limit_blocks, limit_runs

    def add(self, mark: Mark) -> None:
        self.marks[mark] = None
        self.blocks += len(mark.ids)

    def overflow(self) -> Mark | None:
        is_over = self.blocks > self._limit_blocks or len(self.marks) > self._limit_runs
        return next(iter(self.marks)) if is_over else None


class History:
    """One per server, shared by its tiers.

    Three quarters of its memory hold the latest visits. The rest holds older shared prefixes and one
    in 16 of other older visits, so that reuse is still measured at the ages that a disk reaches.

    Only begin, extend, finish, clear and load change what is evicted, so ranks must agree on those alone.
    """

    LIMIT_RUNS = 1 << 17
    LEAST_BLOCKS, MOST_BLOCKS = 1 << 22, 1 << 23

    def __init__(self, eviction: str, capacity_blocks: int) -> None:
        if eviction not in EVICTIONS:
            raise ValueError(f"unknown eviction policy {eviction!r}; choose from {', '.join(EVICTIONS)}")
        self.learns = eviction != "lru"
        self.now_s = 0.0
        self.table = ReuseTable()
        self.stray_row = self.table.row(Traits(STRAY))
        self.policies: WeakSet[MarkQueue] = WeakSet()
        self.visits = 0
        self._index: dict[int, Mark] = {}
        blocks = min(max(8 * capacity_blocks, self.LEAST_BLOCKS), self.MOST_BLOCKS)
        self._young = _Generation(blocks * 3 // 4, self.LIMIT_RUNS * 3 // 4)
        self._old = _Generation(blocks // 4, self.LIMIT_RUNS // 4)

    @property
    def remembered_blocks(self) -> int:
        return self._young.blocks + self._old.blocks

    def begin(self, ids: Ids, now_s: float, *, partial: bool = False) -> Visit:
        """Once per request, with its prompt. `partial` says that the last block is not full."""
        now_s = self._advance(now_s)
        self.visits += 1
        path = to_path(ids)
        visit = Visit(self.visits, len(path))
        pieces, matched = walk(self._index, path)
        visit.earlier = [(blocks, mark.row, now_s - mark.time_s, mark.refused) for mark, blocks in pieces]
        turn = None
        if self.learns:
            turn = classify.last_turn(self.table, pieces, matched)
            visit.traits, spans = classify.mark_prompt(
                self.table, pieces, turn, blocks=len(path), partial=partial, now_s=now_s, visit=visit.number
            )
            visit.spans += spans
            visit.own = [mark for _, mark in spans if self.table.traits[mark.row].role == PROMPT]
        elif path:
            visit.spans.append((len(path), Mark(self.stray_row, now_s, visit.number)))
        self._take(pieces, reused=True)
        while turn:  # what the last turn still holds, its conversation has gone on without
            if turn.ids and self.table.traits[turn.row].role <= OUTPUT:
                self._reclass(turn, Traits(LEFT), turn.time_s)
            turn = turn.next
        start = 0
        for end, mark in visit.spans:
            self._remember(mark, path[start:end])
            start = end
        if self.learns:
            self.table.tick(now_s)
        return visit

    def extend(self, visit: Visit, ids: Ids) -> None:
        """When generation ends, with the prompt and the output. Once for each sample."""
        path, start = to_path(ids), visit.prompt_blocks
        visit.spans = visit.prompt_spans
        if len(path) <= start:
            return
        mark = Mark(self.stray_row, self._advance(self.now_s), visit.number, 1)
        visit.spans = [*visit.prompt_spans, (len(path), mark)] if self.learns else [(len(path), mark)]
        if self.learns:
            mark.row = self.table.row(visit.traits._replace(role=OUTPUT))
            mark.added = len(path) - start + 1  # any match that reaches it is the next turn
            if visit.own:
                before = visit.own[-1]
                before.next, mark.uses, mark.gap_s = mark, before.uses, before.gap_s
            visit.own.append(mark)
        self._take(walk(self._index, path, start)[0], reused=False)
        self._remember(mark, path[start:])

    def finish(self, visit: Visit, now_s: float, signals: Signals) -> None:
        """Moves the visit's blocks, wherever they are queued, to the class that its ending suggests."""
        for mark in visit.own:
            if mark.ids and (traits := classify.finished(self.table.traits[mark.row], signals)):
                self.now_s = max(self.now_s, now_s)
                self._reclass(mark, traits, max(mark.time_s, now_s))

    def explain(self, ids: Ids, matched: int) -> str:
        """Why a tier's match ended where it did: "evicted", "diverged" or "new". Ask before begin()."""
        pieces, known = walk(self._index, to_path(ids))
        if known > matched:
            return "evicted"
        if not 0 < matched == known:
            return "new"
        mark, blocks = pieces[-1]
        # Going on from the end of an earlier prompt is a new turn, even if it drops that prompt's answer.
        parts = blocks < len(mark.ids) or self.table.traits[mark.row].role == SHARED
        return "diverged" if parts else "new"

    def recall(self, path: Path, otherwise: Mark) -> list[tuple[int, Mark]]:
        """Spans for a path as it is remembered, without visiting it."""
        spans, end = [], 0
        for mark, blocks in walk(self._index, path)[0]:
            end += blocks
            spans.append((end, mark))
        return spans if end == len(path) else [*spans, (len(path), otherwise)]

    def last_use_s(self, ids: Ids) -> float | None:
        """When the last of these blocks was last used, if that is remembered."""
        pieces, known = walk(self._index, to_path(ids))
        return pieces[-1][0].time_s if pieces and known == len(ids) else None

    def fresh_mark(self) -> Mark:
        """For blocks that were just used, by no known visit."""
        return Mark(self.table.first_row(PROMPT) or self.stray_row, self.now_s)

    def clear(self) -> None:
        """Forgets every block, and keeps what was learned."""
        self._take([(mark, len(mark.ids)) for mark in self._index.values()], reused=False)

    def dump(self) -> bytes:
        table = self.table
        reuses, waited_s, _ = table.counts(self.now_s)
        counts = zip(table.traits, reuses.tolist(), waited_s.tolist(), strict=True)
        runs = [
            saved.SavedRun(
                m.row, m.time_s, m.visit, m.uses, m.gap_s, m.added, m.forks, m.is_old, m.ids.tobytes()
            )
            for m in (*self._old.marks, *self._young.marks)
        ]
        classes = [saved.SavedClass(*row) for row in counts]
        return saved.encode(saved.Saved(self.learns, self.now_s, self.visits, classes, runs))

    def load(self, data: bytes) -> None:
        """Replaces what is known with a dump. Raises ValueError, and changes nothing, if it is unreadable."""
        past = saved.decode(data)
        self.clear()
        self.now_s, self.visits = max(self.now_s, past.now_s), max(self.visits, past.visits)
        # Under another policy the classes mean nothing, but which blocks were seen, and when, still does.
        keeps = self.learns and past.learns
        plain = Traits(PROMPT if self.learns else STRAY)
        rows = [self.table.row(kind.traits if keeps else plain) for kind in past.classes]
        for run in past.runs:
            mark = Mark(rows[run.row], run.time_s, run.visit, run.uses, run.gap_s)
            mark.added, mark.forks, mark.is_old = run.added, run.forks, run.is_old
            self._remember(mark, array("Q", run.ids))
        if keeps:
            reuses, waited_s = np.array([(kind.reuses, kind.waited_s) for kind in past.classes]).swapaxes(
                0, 1
            )
            self.table.adopt(rows, reuses, waited_s, past.visits, self.now_s)

    def check(self) -> None:
        """Raises AssertionError unless every invariant holds."""
        generations = (self._young, self._old)
        marks = [mark for generation in generations for mark in generation.marks]
        require(
            {
                "blocks are counted": all(g.blocks == sum(len(m.ids) for m in g.marks) for g in generations),
                "memory is within its limits": not any(g.overflow() for g in generations),
                "runs are indexed by their first id": self._index == {m.ids[0]: m for m in marks}
                and len(self._index) == len(marks),
                "each run waits in the reuse table": not self.learns or self.table.lists_exactly(marks),
            }
        )

    def _advance(self, now_s: float) -> float:
        self.now_s = max(self.now_s + _TICK_S, math.nextafter(self.now_s, math.inf), now_s)
        return self.now_s

    def _reclass(self, mark: Mark, traits: Traits, time_s: float) -> None:
        row = self.table.row(traits)
        self.table.move(mark, row, time_s, self.now_s)
        for policy in self.policies:
            policy.requeue(mark, row, time_s)
        mark.row, mark.time_s = row, time_s

    def _take(self, pieces: list[tuple[Mark, int]], *, reused: bool) -> None:
        """Takes leading blocks away from remembered runs."""
        for mark, blocks in pieces:
            if self.learns:
                self.table.close(mark, blocks, self.now_s, reused=reused)
            generation = self._old if mark.is_old else self._young
            generation.blocks -= blocks
            del self._index[mark.ids[0]]
            if blocks == len(mark.ids):
                mark.ids = NO_IDS
                del generation.marks[mark]
            else:
                mark.ids = mark.ids[blocks:]
        for mark, _ in pieces:
            if mark.ids:
                self._file(mark)

    def _file(self, mark: Mark) -> None:
        # A run whose parent was forgotten cannot be reached, so its blocks can turn up again in another.
        if (unreachable := self._index.get(mark.ids[0])) is not None:
            self._take([(unreachable, len(unreachable.ids))], reused=False)
        self._index[mark.ids[0]] = mark

    def _remember(self, mark: Mark, ids: Path) -> None:
        mark.ids = ids
        self._file(mark)
        (self._old if mark.is_old else self._young).add(mark)
        if self.learns:
            self.table.open(mark)
        while oldest := self._young.overflow():
            if oldest.visit % _SAMPLE_EVERY and self.table.traits[oldest.row].role != SHARED:
                self._take([(oldest, len(oldest.ids))], reused=False)
                continue
            del self._young.marks[oldest]
            self._young.blocks -= len(oldest.ids)
            oldest.is_old = True
            self._old.add(oldest)
        while oldest := self._old.overflow():
            self._take([(oldest, len(oldest.ids))], reused=False)
