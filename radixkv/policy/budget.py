"""Admission to a tier that wears out.

A token bucket sets how much may be written. Blocks are graded by how often they can be expected to be
read back from the disk, and each must leave credit in the bucket for the demand that outranks it.
"""

import math

import numpy as np

from radixkv.policy.ages import age_bin
from radixkv.policy.history import History, Visit
from radixkv.policy.marks import SHARED, Mark

_DAY_S = 86_400
_DEMAND_WINDOW_S = 600
_RESERVE_S = 20  # credit is kept back for this much of the better demand
_GRADES, _GRADES_PER_OCTAVE = 256, 16
_LEVELS = 64


class WriteBudget:
    """By any time it has admitted at most the free room at the start, the rate times the time since, and
    the overdraft. Unspent credit is kept for a day. Under `lru` the first to come is served.
    """

    def __init__(
        self, history: History, capacity_blocks: int, drive_writes_per_day: float | None, used_blocks: int = 0
    ) -> None:
        if drive_writes_per_day is not None and not drive_writes_per_day >= 0:
            raise ValueError(f"drive writes per day cannot be {drive_writes_per_day}")
        self.refused_blocks = 0  # each time that they are offered
        self.missed_blocks = 0  # refused, asked for again, and in no tier by then: what refusals cost
        self._history = history
        self._blocks_per_s = math.inf
        if drive_writes_per_day is not None and drive_writes_per_day < math.inf:
            self._blocks_per_s = drive_writes_per_day * capacity_blocks / _DAY_S
        # For hot prefixes only, and repaid before anything else is written.
        self._overdraft_blocks = max(capacity_blocks // 50, min(capacity_blocks, 256))
        self._fill_blocks = max(capacity_blocks - used_blocks, 0)
        self._credit_blocks = 0.0
        self._now_s = math.inf
        self._offered = np.zeros(_GRADES)  # recent demand in blocks, by grade
        self._reused = np.ones(_LEVELS)  # recent reuses, by the octave of their score
        self._fell_through = np.ones(_LEVELS)  # those of them that no upper tier served
        self._means = np.zeros(3)  # over recent offers: chance of a next use, of a disk read, and length
        self._graded = 0

    def admit(self, visit: Visit, start: int, end: int, now_s: float) -> int:
        """Blocks `start` to `end` of the visit's path are not on disk. Returns where writing must stop."""
        if self._blocks_per_s == math.inf:
            return end
        self._earn(now_s)
        stop = min(end, start + self._fill_blocks)
        self._fill_blocks -= stop - start
        for span_end, mark in visit.spans:
            wanted = min(span_end, end) - start
            if wanted > 0:
                allowed = max(int(self._credit_blocks - self._reserve(visit, mark, wanted)), 0)
                if start <= stop < start + wanted:  # a block is of no use without all before it
                    blocks = min(start + wanted - stop, allowed)
                    self._credit_blocks -= blocks
                    stop += blocks
                start += wanted
                mark.refused = stop < start
        self.refused_blocks += end - stop
        return stop

    def charge(self, blocks: int) -> None:
        """Counts blocks that were written without asking. Later offers repay any debt."""
        free = min(blocks, self._fill_blocks)
        self._fill_blocks -= free
        self._credit_blocks -= blocks - free

    def served(self, visit: Visit, above_blocks: int, matched_blocks: int) -> None:
        """How much of the visit's prompt the upper tiers held, and how much all tiers did.

        This teaches when the disk is needed, and counts what refusals cost.
        """
        if self._blocks_per_s == math.inf:
            return
        end = 0
        for blocks, row, age_s, refused in visit.earlier:
            end += blocks
            if refused:
                self.missed_blocks += min(max(end - matched_blocks, 0), blocks)
            level = self._levels(row)[age_bin(age_s)]
            visit.fell_through = min(max(end - above_blocks, 0) / blocks, 1)
            self._reused[level] = 0.99 * self._reused[level] + 1
            self._fell_through[level] = 0.99 * self._fell_through[level] + visit.fell_through

    def _earn(self, now_s: float) -> None:
        elapsed_s = max(now_s - self._now_s, 0)
        if elapsed_s or self._now_s == math.inf:
            self._now_s = now_s
        earned = self._credit_blocks + self._blocks_per_s * elapsed_s
        self._credit_blocks = min(earned, self._blocks_per_s * _DAY_S)
        self._offered /= 1 + elapsed_s / _DEMAND_WINDOW_S

    def _reserve(self, visit: Visit, mark: Mark, wanted: int) -> float:
        """Notes the demand, and returns the credit that blocks with this mark must leave."""
        traits = self._history.table.traits[mark.row]
        if traits.is_hot and (traits.role != SHARED or mark.forks >= 2):
            return -self._overdraft_blocks
        if not self._history.learns:
            return 0
        grade = _grade(self._worth(visit, mark))
        self._offered[grade] += wanted
        better = self._offered[grade + 1 :].sum() * _RESERVE_S / _DEMAND_WINDOW_S
        # Refused blocks are offered again at every turn, so demand can be any multiple of supply.
        return min(better, math.sqrt(better * self._blocks_per_s * _RESERVE_S))

    def _worth(self, visit: Visit, mark: Mark) -> float:
        chances = self._history.table.chances[mark.row]
        levels = self._levels(mark.row)
        chance = float(chances.sum())
        reads = float((chances * self._fell_through[levels] / self._reused[levels]).sum())
        self._graded = min(self._graded + 1, 1000)
        self._means += (np.array([chance, reads, visit.prompt_blocks]) - self._means) / self._graded
        mean_chance, mean_reads, mean_blocks = self._means.tolist()
        # Once written, a block serves its conversation's later turns too.
        reads += chance * mean_reads / max(1 - 0.7 * chance - 0.3 * mean_chance, 0.02)
        # A conversation that has just needed the disk tends to again. A long one is nearer the context
        # limit, where it is cut short or rewritten.
        return reads * (1 + visit.fell_through / 4) / (0.2 + visit.prompt_blocks / max(mean_blocks, 1))

    def _levels(self, row: int) -> np.ndarray:
        """By age, the lowest score so far: that is what decides whether upper tiers still hold a block."""
        lowest = np.minimum.accumulate(self._history.table.scores[row])
        return np.clip(np.frexp(lowest + 2.0**-64)[1] + _LEVELS // 2, 0, _LEVELS - 1)


def _grade(worth: float) -> int:
    fraction, octave = math.frexp(worth + 2.0**-10)
    return min(int((octave + 8 + 2 * fraction) * _GRADES_PER_OCTAVE), _GRADES - 1)
