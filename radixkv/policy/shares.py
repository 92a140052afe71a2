"""Whose blocks go next, when partitions share a tier. The policy then says which of theirs."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from radixkv.policy.order import Policy

# A partition that has not asked for this long keeps only its reserve.
_IDLE_S = 600.0


class Limits(NamedTuple):
    reserved: int = 0
    quota: float = math.inf


_UNLIMITED = Limits()


class Shares:
    """A partition above its quota loses the excess, even with room to spare. On a full tier, the busy
    partition that is furthest above its reserve pays, along with the idle ones: so a flood pays for itself.

    Amounts are in one unit: blocks or tokens. The tier keeps `used` current.
    """

    def __init__(self, limits: dict[int, Limits]) -> None:
        self.used: Counter[int] = Counter()
        self._asked_s: dict[int, float] = {}
        self._now_s = 0.0
        self.set_limits(limits)

    def set_limits(self, limits: dict[int, Limits]) -> None:
        self._limits = limits
        self._quotas = [(partition, own.quota) for partition, own in limits.items() if own.quota < math.inf]

    def asked(self, partition: int, now_s: float) -> None:
        self._asked_s[partition] = self._now_s = now_s

    def excess(self) -> int:
        """How much is held above quotas."""
        excess = 0.0
        for partition, quota in self._quotas:
            if (used := self.used.get(partition, 0)) > quota:
                excess += used - quota
        return int(excess)

    def room(self, partition: int, capacity: int) -> int:
        """The most that a partition could hold now, leaving the others what they use of their reserves."""
        others = sum(min(self.used[p], own.reserved) for p, own in self._limits.items() if p != partition)
        return int(min(capacity - others, self._limits.get(partition, _UNLIMITED).quota))

    def pop(self, policy: Policy, short: int) -> Any:
        """The next leaf to go from a tier that lacks `short` of room; None when none need or can go."""
        leaf = self.pop_spare(policy, short)
        # A running request comes before any reserve or lease.
        return policy.pop() if leaf is None and short > 0 else leaf

    def pop_spare(self, policy: Policy, short: int, asker: int | None = None) -> Any:
        """As `pop`, but takes no leased leaf, and nothing from a reserve other than the asker's own."""
        over = [partition for partition, quota in self._quotas if self.used.get(partition, 0) > quota]
        if over and (leaf := policy.pop_among(over)) is not None:
            return leaf
        if short <= 0:
            return None
        if len(self.used) < 2:
            return policy.pop_among(self.used)
        for partitions in self._payers():
            if (leaf := policy.pop_among(partitions)) is not None:
                return leaf
        return None if asker is None else policy.pop_among([asker])

    def is_spare(self, partition: int) -> bool:
        """Whether the partition holds more than its reserve."""
        return self.used[partition] > self._limits.get(partition, _UNLIMITED).reserved

    def due(self, partition: int, short: int) -> int:
        """How much to cut from a leaf of `partition` that pop() has chosen."""
        own, used = self._limits.get(partition, _UNLIMITED), self.used[partition]
        if used > own.quota:
            return int(used - own.quota)
        return min(short, used - own.reserved) if used > own.reserved else short

    def _payers(self) -> Iterator[list[int]]:
        spare = {p: used - self._limits.get(p, _UNLIMITED).reserved for p, used in self.used.items()}
        holders = [p for p in spare if spare[p] > 0]
        idle = [p for p in holders if self._asked_s.get(p, -math.inf) < self._now_s - _IDLE_S]
        for payer in sorted(set(holders) - set(idle), key=lambda p: (-spare[p], p)):
            yield [payer, *idle]
        yield idle
