"""One tier without tensors: which blocks it holds, and which go next."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from radixkv.policy.history import History, Visit
from radixkv.policy.marks import Mark
from radixkv.policy.order import Policy
from radixkv.policy.paths import Ids, Path, require, to_ids, to_path, walk
from radixkv.policy.shares import Shares


class _Run:
    """Consecutive blocks with one mark. Other runs may hang from any of them, not just the last."""

    __slots__ = ("elder", "ids", "mark", "parent", "partition", "younger")

    def __init__(self, parent: int, ids: Path, mark: Mark, partition: int) -> None:
        self.parent = parent  # the id before ids[0]; 0 at the root
        self.ids = ids
        self.mark = mark
        self.partition = partition
        self.elder: _Run | None = None  # runs with one parent form a linked list
        self.younger: _Run | None = None


class BlockTree:
    """A tier with `above` repeats that tier's blocks, and evicts none that it still holds."""

    def __init__(
        self,
        history: History,
        capacity_blocks: int,
        *,
        above: "BlockTree | None" = None,
        shares: Shares | None = None,
    ) -> None:
        self.capacity_blocks = capacity_blocks
        self.shares = shares or Shares({})
        self._history = history
        self._above = above
        self._below: BlockTree | None = None
        if above:
            above._below = self
        self.clear()

    def clear(self) -> None:
        self.used_blocks = 0
        self.shares.used.clear()
        self._policy = Policy(self._history)
        self._by_first: dict[int, _Run] = {}
        self._by_last: dict[int, _Run] = {}
        self._children: dict[int, _Run] = {}  # the youngest run that hangs from an id
        self._holds: Counter[int] = Counter()

    def match(self, ids: Ids) -> int:
        """How many leading blocks are resident. Touches nothing."""
        return walk(self._by_first, to_path(ids))[1]

    def insert(self, ids: Ids, visit: Visit | None, partition: int = 0) -> Ids:
        """Marks and completes a path, or a prefix of the visit's. Returns what was evicted for it.

        With no visit, blocks are marked as History remembers them, or else as just used.
        """
        path = to_path(ids)
        pieces = walk(self._by_first, path)[0]
        spans = self._spans(path, [(run.mark, blocks) for run, blocks in pieces], visit)
        start = 0
        for run, blocks in pieces:
            start += blocks
            self._cut_front(run, blocks, path[start - 1])
        start = 0
        for end, mark in spans:
            if start < len(path):
                self._link(_Run(path[start - 1] if start else 0, path[start:end], mark, partition))
            start = end
        return self._make_room(path)

    def attach(self, parent: int, ids: Ids, mark: Mark | None, partition: int = 0) -> Ids:
        """Hangs a side chain from a resident block, or marks it anew. Returns what was evicted for it."""
        path = to_path(ids)
        start = 0
        for run, blocks in walk(self._by_first, path)[0]:
            start += blocks
            self._cut_front(run, blocks, path[start - 1])
        self._link(_Run(parent, path, mark or self._history.fresh_mark(), partition))
        return self._make_room(path)

    def trim(self) -> Ids:
        """Evicts what is above a quota, as after one was lowered, and returns it."""
        return self._make_room(array("Q"))

    def side_chains(self, ids: Ids, last_ids: Ids) -> Ids:
        """The blocks of each chain that hangs from one of `ids` and ends in that one's entry in
        `last_ids`."""
        found = array("Q")
        for parent, last in zip(ids.tolist(), last_ids.tolist(), strict=True):
            chain, run = array("Q"), self._by_last.get(last)
            while run:
                chain += run.ids
                run = None if run.parent == parent else self._by_last.get(run.parent)
            found += chain
        return to_ids(found)

    def hold(self, block_id: int) -> None:
        """Keeps a block, and so all before it, until release()."""
        self._holds[block_id] += 1

    def release(self, block_id: int) -> None:
        self._holds[block_id] -= 1
        if self._holds[block_id] <= 0:
            del self._holds[block_id]
            self._offer(block_id)

    def restore(
        self, runs: Iterable[tuple[int, Ids]], partition_of: Callable[[int], int] = lambda _: 0
    ) -> Ids:
        """Fills an empty tree from (parent id, ids) in any order. Returns the orphans and the excess."""
        waiting: defaultdict[int, list[tuple[int, Path]]] = defaultdict(list)
        for position, (parent, ids) in enumerate(runs):
            if len(ids):
                waiting[int(parent)].append((position, to_path(ids)))
        stack = [(array("Q"), 0, *child) for child in waiting.pop(0, ())]
        linked = []
        while stack:
            before, start, position, own = stack.pop()
            path = before[:start] + own
            if not waiting.keys().isdisjoint(own):
                for depth, block in enumerate(own, start + 1):
                    if block in waiting:
                        stack += [(path, depth, *child) for child in waiting.pop(block)]
            # What History has forgotten is older than all that it remembers, and goes in the given order.
            stray = Mark(self._history.stray_row, position - 1e12)
            partition = partition_of(own[0])
            for end, mark in self._history.recall(path, stray):
                if end > start:
                    self._link(_Run(path[start - 1] if start else 0, path[start:end], mark, partition))
                    linked.append(path[end - 1])
                    start = end
        for last in linked:
            self._offer(last)
        dropped = array("Q")
        for orphans in waiting.values():
            for _, own in orphans:
                dropped += own
        self._evict(dropped)
        return to_ids(dropped)

    def remove(self, ids: Ids) -> Ids:
        """Drops ids[-1] and all that follows it, and returns them."""
        pieces, matched = walk(self._by_first, to_path(ids))
        dropped = array("Q")
        if pieces and matched == len(ids):
            doomed = [(pieces[-1][0], pieces[-1][1] - 1)]
            for run, keep in doomed:
                doomed += [(child, 0) for block in run.ids[keep:] for child in self._hanging_from(block)]
            for run, keep in reversed(doomed):
                self._cut_tail(run, keep, dropped)
        return to_ids(dropped)

    def prune(self, ids: Ids) -> Ids:
        """Drops those of `ids` that no hold, and no other block, depends on. Returns them."""
        return self._prune(set(ids.tolist()))

    def expire(self, ids: Ids) -> tuple[Ids, Ids]:
        """Drops these blocks and all that follow them, bar what is held. Returns both parts."""
        doomed = set(ids.tolist())
        runs = [index[block] for index in (self._by_first, self._by_last) for block in index.keys() & doomed]
        seen = set(runs)
        for run in runs:
            tail = run.ids[next(at for at, block in enumerate(run.ids) if block in doomed) :]
            doomed.update(tail)
            for child in [c for block in self._children.keys() & tail for c in self._hanging_from(block)]:
                if child not in seen or child.ids[0] not in doomed:
                    doomed.add(child.ids[0])
                    seen.add(child)
                    runs.append(child)
        dropped = self._prune(doomed)
        left = [run for run in seen if self._by_first.get(run.ids[0]) is run]
        return dropped, to_ids(array("Q", [block for run in left for block in run.ids if block in doomed]))

    def heads(self) -> Ids:
        """The first block of every path."""
        return to_ids(array("Q", [run.ids[0] for run in self._hanging_from(0)]))

    def all_ids(self) -> Ids:
        return to_ids(array("Q", b"".join(run.ids.tobytes() for run in self._by_first.values())))

    def check(self) -> None:
        """Raises AssertionError unless every invariant holds. It reads every block."""
        runs = list(self._by_first.values())
        blocks = {block for run in runs for block in run.ids}
        listed = [(parent, run) for parent in self._children for run in self._hanging_from(parent)]
        leaves = [run for run in runs if not self._is_needed(run.ids[-1])]
        invariants = {
            "each block is held once": len(blocks) == sum(len(run.ids) for run in runs) == self.used_blocks,
            "the tier is within its capacity": self.used_blocks <= self.capacity_blocks,
            "partitions count their blocks": self.shares.used.total() == self.used_blocks,
            "a block's parent is resident": all(run.parent == 0 or run.parent in blocks for run in runs),
            "runs are indexed by both ends": len(self._by_last) == len(runs)
            and all(self._by_first.get(run.ids[0]) is run is self._by_last.get(run.ids[-1]) for run in runs),
            "runs are listed under their parents": len(listed) == len(runs)
            and all(run.parent == parent for parent, run in listed),
            "every free leaf is queued": all(run in self._policy for run in leaves),
            "only resident runs are queued": len(self._policy) == sum(run in self._policy for run in runs),
        }
        require(invariants)

    def _make_room(self, path: Path) -> Ids:
        """Evicts down to the capacity: from `path`, which has just been added, only if nothing else can
        go."""
        evicted = array("Q")
        if path:
            self._holds[path[-1]] += 1
            self._evict(evicted)
            self.release(path[-1])
        self._evict(evicted)
        return to_ids(evicted)

    def _prune(self, doomed: set[int]) -> Ids:
        dropped = array("Q")
        runs = [self._by_last[block] for block in sorted(self._by_last.keys() & doomed)]
        while runs:
            run = runs.pop()
            keep = len(run.ids)
            if self._by_last.get(run.ids[-1]) is not run:
                continue
            while keep and run.ids[keep - 1] in doomed and not self._is_needed(run.ids[keep - 1]):
                keep -= 1
            if keep < len(run.ids):
                self._cut_tail(run, keep, dropped)
                if not keep and (above := self._by_last.get(run.parent)):
                    runs.append(above)
        return to_ids(dropped)

    def _spans(self, path: Path, held: list[tuple[Mark, int]], visit: Visit | None) -> list[tuple[int, Mark]]:
        """The marks that a path is to get. `held` has its resident stretches, for policies that count."""
        if visit is None or not visit.spans:
            return self._history.recall(path, self._history.fresh_mark())
        end, mark = visit.spans[-1]
        # With several samples, the visit's spans are those of the last to end, which may be shorter.
        return visit.spans if end >= len(path) else [*visit.spans[:-1], (len(path), mark)]

    def _hanging_from(self, block: int) -> Iterator[_Run]:
        run = self._children.get(block)
        while run:
            yield run
            run = run.elder

    def _is_needed(self, block: int) -> bool:
        above = self._above
        return block in self._children or block in self._holds or bool(above and block in above._by_last)

    def _offer(self, block: int) -> None:
        run = self._by_last.get(block)
        if run and not self._is_needed(block):
            self._policy.add(run, run.mark, partition=run.partition)

    def _evict(self, evicted: Path) -> None:
        # A queued run may have gained a child or a hold since. It then loses nothing here, and is
        # offered again when that goes.
        while run := self.shares.pop(self._policy, short := self.used_blocks - self.capacity_blocks):
            keep = max(len(run.ids) - self.shares.due(run.partition, short), 0)
            tail = run.ids[keep:]
            needed = self._children.keys() & tail | self._holds.keys() & tail
            if self._above:
                needed |= self._above._by_last.keys() & tail
            if needed:
                keep = len(run.ids)
                while run.ids[keep - 1] not in needed:
                    keep -= 1
            if keep < len(run.ids):
                self._cut_tail(run, self._cut_at(run.ids, keep), evicted)

    def _cut_at(self, ids: Path, most: int) -> int:
        """How many of a run's blocks an eviction leaves, given that it may leave `most`."""
        return most

    def _link(self, run: _Run) -> None:
        self.used_blocks += len(run.ids)
        self.shares.used[run.partition] += len(run.ids)
        self._by_first[run.ids[0]] = self._by_last[run.ids[-1]] = run
        run.younger, run.elder = None, self._children.get(run.parent)
        if run.elder:
            run.elder.younger = run
        self._children[run.parent] = run

    def _unlink(self, run: _Run) -> None:
        self.used_blocks -= len(run.ids)
        self.shares.used[run.partition] -= len(run.ids)
        del self._by_first[run.ids[0]], self._by_last[run.ids[-1]]
        if run.elder:
            run.elder.younger = run.younger
        if run.younger:
            run.younger.elder = run.elder
        elif run.elder:
            self._children[run.parent] = run.elder
        else:
            del self._children[run.parent]

    def _cut_front(self, run: _Run, blocks: int, parent: int) -> None:
        self._unlink(run)
        if blocks < len(run.ids):
            run.parent, run.ids = parent, run.ids[blocks:]
            self._link(run)
        else:
            self._policy.discard(run)

    def _cut_tail(self, run: _Run, keep: int, gone: Path) -> None:
        last = run.ids[-1]
        gone += run.ids[keep:]
        self._unlink(run)
        self._policy.discard(run)
        if keep:
            run.ids = run.ids[:keep]
            self._link(run)
        self._offer(run.ids[-1] if keep else run.parent)
        if self._below:
            self._below._offer(last)
