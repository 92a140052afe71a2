"""Prefixes that a client or an operator has asked to keep."""

from typing import NamedTuple, Protocol

from sortedcontainers import SortedList

from radixkv.policy.paths import Ids


class Holder(Protocol):
    """A tier that keeps a block from `hold` until `release`, as a `BlockTree` does."""

    def hold(self, block_id: int) -> None: ...

    def release(self, block_id: int) -> None: ...


class _Hold(NamedTuple):
    until_s: float
    name: str
    block_id: int
    level: int


class Holds:
    """A hold names a prefix's last block. It applies on the tier at its `level` (0 is the fastest) and on
    all below. Upper tiers ask `deepest` as they evict; the `lowest` is told as each hold begins and ends.
    """

    def __init__(self) -> None:
        self.lowest: Holder | None = None
        self._by_name: dict[str, _Hold] = {}
        self._by_block: dict[int, set[_Hold]] = {}
        self._by_end = SortedList()

    def __len__(self) -> int:
        return len(self._by_name)

    def put(self, name: str, block_id: int, until_s: float, level: int) -> None:
        hold = _Hold(until_s, name, block_id, level)
        if self._by_name.get(name) == hold:
            return
        if self.lowest:
            self.lowest.hold(block_id)
        self.release(name)
        self._by_name[name] = hold
        self._by_block.setdefault(block_id, set()).add(hold)
        self._by_end.add(hold)

    def release(self, name: str) -> None:
        if (hold := self._by_name.pop(name, None)) is not None:
            self._by_end.remove(hold)
            self._by_block[hold.block_id].remove(hold)
            if not self._by_block[hold.block_id]:
                del self._by_block[hold.block_id]
            if self.lowest:
                self.lowest.release(hold.block_id)

    def reapply(self) -> None:
        """Tells the lowest tier of every hold again, after it has been cleared."""
        if self.lowest:
            for hold in self._by_name.values():
                self.lowest.hold(hold.block_id)

    def expire(self, now_s: float) -> None:
        while self._by_name and self._by_end[0].until_s <= now_s:
            self.release(self._by_end[0].name)

    def deepest(self, ids: Ids, level: int) -> tuple[int, float]:
        """How many of these consecutive blocks a hold keeps on the tier at `level`, and until when."""
        if not self._by_block:
            return 0, 0.0
        path = ids.tolist()
        for end in sorted((path.index(block) + 1 for block in self._by_block.keys() & path), reverse=True):
            if ends_s := [hold.until_s for hold in self._by_block[path[end - 1]] if hold.level <= level]:
                return end, max(ends_s)
        return 0, 0.0
