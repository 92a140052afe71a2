"""Policies to compare with: SGLang's LFU and SLRU, and Belady's, which knows the future.

Each runs on an `lru` History, whose tiers evict the leaf with the earliest time, and puts its own
priority in the place of that time.
"""

import math

import numpy as np

from radixkv.policy import BlockTree, History, Ids, Mark, Visit
from radixkv.policy.paths import Path, to_ids


class LfuTree(BlockTree):
    """Evicts the block with the fewest uses since it came in, and of those the least recent."""

    _MOST_USES = math.inf

    def _spans(self, path: Path, held: list[tuple[Mark, int]], visit: Visit | None) -> list[tuple[int, Mark]]:
        number = visit.number if visit else 0
        stretches = [(old.uses + (old.visit < number), blocks) for old, blocks in held]
        spans: list[tuple[int, Mark]] = []
        end = 0
        for uses, blocks in [*stretches, (1, len(path) - sum(blocks for _, blocks in held))]:
            uses, end = int(min(uses, self._MOST_USES)), end + blocks
            if spans and spans[-1][1].uses == uses:
                spans[-1] = (end, spans[-1][1])
            elif blocks:
                priority = uses * 2.0**28 + self._history.visits
                spans.append((end, Mark(self._history.stray_row, priority, self._history.visits, uses)))
        return spans


class SlruTree(LfuTree):
    """Evicts blocks that were used once before those that were used again, the least recent first."""

    _MOST_USES = 2


class Future:
    """Which request next asks for each block."""

    def __init__(self, prompts: list[Ids]) -> None:
        self._never = len(prompts) + 1
        self._ids, ranks = np.unique(np.concatenate([np.zeros(1, np.uint64), *prompts]), return_inverse=True)
        numbers = np.repeat(np.arange(self._never), [1, *map(len, prompts)])
        self._uses = np.append(np.sort(ranks * self._never + numbers), np.iinfo(np.int64).max)

    def next_uses(self, ids: Ids, after: int) -> np.ndarray:
        """For each block, the number of the next request for it, from 1, or else one past the last."""
        ranks = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        first = ranks * self._never
        numbers = self._uses[self._uses.searchsorted(first + after, "right")] - first
        return np.where(self._ids[ranks] == ids, np.minimum(numbers, self._never), self._never)


class BeladyTree(BlockTree):
    """Evicts the block whose next use is farthest away."""

    def __init__(
        self, history: History, capacity_blocks: int, *, above: BlockTree | None, future: Future
    ) -> None:
        super().__init__(history, capacity_blocks, above=above)
        self._future = future

    def _spans(self, path: Path, held: list[tuple[Mark, int]], visit: Visit | None) -> list[tuple[int, Mark]]:
        numbers = self._future.next_uses(to_ids(path), self._history.visits)
        ends = (np.flatnonzero(np.diff(numbers, append=-1)) + 1).tolist()
        return [(end, Mark(self._history.stray_row, -float(numbers[end - 1]))) for end in ends]
