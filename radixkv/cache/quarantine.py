"""Host memory that a cancelled transfer may still touch."""

from collections.abc import Sequence

import numpy as np

from radixkv.cache.base import HostMemory, Slots
from radixkv.cache.ranks import RankGroup
from radixkv.store import Transfer


class Quarantine:
    """Frees slots once no rank's system call can touch them, lest a late read land in a reused page."""

    def __init__(self, host: HostMemory, ranks: RankGroup) -> None:
        self._host, self._ranks = host, ranks
        self._entries: list[tuple[list[Transfer], Slots]] = []

    @property
    def tokens(self) -> int:
        return sum(len(indices) for _, slots in self._entries for indices in slots.values())

    def add(self, transfers: list[Transfer], slots: Slots) -> None:
        for transfer in transfers:
            transfer.cancel()
        self._entries.append((transfers, slots))

    def poll(self) -> None:
        if self._entries:
            self._ranks.vote([all(t.done for t in transfers) for transfers, _ in self._entries], self._free)

    def reclaim(self) -> None:
        """Takes the slots out of the pools again, after a flush has marked everything free."""
        if not self._entries:
            return
        # Writes may share slots, so all are held as one until the last transfer ends.
        transfers = [transfer for entry, _ in self._entries for transfer in entry]
        pools = sorted({name for _, slots in self._entries for name in slots})
        merged = {
            name: np.unique(np.concatenate([slots[name] for _, slots in self._entries if name in slots]))
            for name in pools
        }
        self._host.reclaim(merged)
        self._entries = [(transfers, merged)]

    def _free(self, done: Sequence[int]) -> None:
        """Entries that were added since the vote lie beyond the end of `done`."""
        for position in reversed(np.flatnonzero(done).tolist()):
            self._host.free(self._entries.pop(position)[1])
