"""Which block is in which slot. Memory only; the caller holds the store's lock.

Ids are hashes, so a table of four cells a slot finds about nine ids in ten in one vectorised step.
The rest, which met a taken cell, live in a dict.
"""

import math
from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from radixkv.store.layout import RECORD
from radixkv.store.types import Ids, Keys, Slots

FREE, PENDING, VALID, STUCK = range(4)  # STUCK: valid, but hidden while a read of it hangs
CLEAN, LEFT_OVER, PENDING_ERASE = range(
    3
)  # whether a slot may hold a deleted block; PENDING_ERASE: a scrub waits for it
ABSENT = -1
NO_SLOTS = np.empty(0, np.intp)
NO_IDS = np.empty(0, np.uint64)


def _earliest(expiries: NDArray[np.uint32] | int) -> float:
    if isinstance(expiries, int):
        return expiries or math.inf
    due = expiries[expiries > 0]
    return int(due.min()) if len(due) else math.inf


class Index:
    def __init__(self, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self.used_blocks = 0
        size = capacity_blocks + 1  # the last row is always free, so that ABSENT can be used as a slot
        self.ids = np.zeros(size, np.uint64)
        self.key_tails = np.zeros(size, np.uint64)  # the key's second word
        self.parents = np.zeros(size, np.uint64)
        self.checksums = np.zeros(size, np.uint64)
        self.sequences = np.zeros(size, np.uint32)  # of the put that filled the slot
        self.namespaces = np.zeros(size, np.uint64)
        self.expiries = np.zeros(size, np.uint32)  # Unix seconds; 0 for never, and in a free slot
        self.residues = np.zeros(size, np.uint8)
        self.states = np.zeros(size, np.uint8)
        self.users = np.zeros(size, np.int32)  # reads queued or running, and writes running
        self.barred = np.zeros(size, np.bool_)  # under a hung call, or in a file that cannot be written
        self._cells = np.zeros(4 * size, np.int32)  # slot + 1, so that untouched pages mean empty
        self._overflow: dict[int, int] = {}
        self._stack = np.zeros(size, np.int32)
        self._stacked = 0
        self._next_expiry_s = math.inf  # no block expires before it
        self._untouched = 0  # slots from here on were never handed out
        self._parked: list[int] = []  # free, but in use or barred when freed

    def _cell(self, ids: Ids) -> Slots:
        return (ids % np.uint64(len(self._cells))).view(np.intp)

    def find(self, ids: Ids) -> Slots:
        slots = np.subtract(self._cells[self._cell(ids)], 1, dtype=np.intp)
        missed = (self.ids[slots] != ids).nonzero()[0]
        if len(missed):
            others = ids[missed].tolist()
            if self._overflow.keys().isdisjoint(others):
                slots[missed] = ABSENT
            else:
                slots[missed] = list(map(self._overflow.get, others, repeat(ABSENT)))
        return slots

    def readable(self, keys: Keys) -> Slots:
        """The slots of the leading blocks that can be read now."""
        first = keys.item(0) if len(keys) else 0
        if (
            self.ids.item(self._cells.item(first % len(self._cells)) - 1) != first
            and first not in self._overflow
        ):
            return NO_SLOTS  # a miss costs no array work
        slots = self.find(keys[:, 0])
        bad = (~self._valid(slots, keys)).nonzero()[0]
        return slots[: bad[0]] if len(bad) else slots

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        """Which of the blocks can be read now."""
        return self._valid(self.find(keys[:, 0]), keys)

    def holds_ids(self, ids: Ids) -> NDArray[np.bool_]:
        """As `holds`, for blocks of which only the ids are known."""
        return self.states[self.find(ids)] == VALID

    def _valid(self, slots: Slots, keys: Keys) -> NDArray[np.bool_]:
        return (self.states[slots] == VALID) & (self.key_tails[slots] == keys[:, 1])

    def allocate(self, count: int) -> Slots:
        """Takes up to `count` free slots. Freed ones come first, in order, so neighbours stay together."""
        reused = min(count, self._stacked)
        fresh = min(count - reused, self.capacity_blocks - self._untouched)
        if reused + fresh < count and self._parked:
            # The write waits for whoever still uses such a slot.
            self.unpark(in_use_too=True)
            reused = min(count - fresh, self._stacked)
        self._stacked -= reused
        self._untouched += fresh
        slots = np.arange(self._untouched - fresh - reused, self._untouched)
        slots[:reused] = self._stack[self._stacked : self._stacked + reused][::-1]
        barred = self.barred[slots]
        if np.count_nonzero(barred):
            self._parked += slots[barred].tolist()
            return np.concatenate([slots[~barred], self.allocate(int(barred.sum()))])
        return slots

    def add(
        self, slots: Slots, keys: Keys, parents: Ids, sequences: NDArray[np.uint32] | int, state: int
    ) -> None:
        ids = keys[:, 0]
        self.ids[slots], self.key_tails[slots], self.parents[slots] = ids, keys[:, 1], parents
        self.sequences[slots], self.states[slots] = sequences, state
        self.used_blocks += len(slots)
        cells, values = self._cell(ids), slots + 1
        empty = self._cells[cells] == 0
        self._cells[cells[empty]] = values[empty]
        lost = (self._cells[cells] != values).nonzero()[0]
        self._overflow.update(zip(ids[lost].tolist(), slots[lost].tolist(), strict=True))

    def describe(self, slots: Slots, namespaces: Ids | int, expiries: NDArray[np.uint32] | int) -> None:
        self.namespaces[slots], self.expiries[slots] = namespaces, expiries
        self._next_expiry_s = min(self._next_expiry_s, _earliest(expiries))

    def renew(self, ids: Ids, expires_s: int) -> Slots:
        """Moves the blocks' expiry later, and returns the slots in which it moved."""
        slots = self.find(ids)
        old = self.expiries[slots]
        slots = slots[(old > 0) & (old < (expires_s or math.inf))]
        self.expiries[slots] = expires_s
        return slots

    def cap_expiry(self, slots: Slots, latest_s: int) -> Slots:
        """Moves the slots' expiry to `latest_s` at the latest, and returns those in which it moved."""
        slots = slots[(self.expiries[slots] == 0) | (self.expiries[slots] > latest_s)]
        self.describe(slots, self.namespaces[slots], latest_s)
        return slots

    def expired(self, now_s: float) -> Ids:
        if now_s < self._next_expiry_s:
            return NO_IDS
        expiries = self.expiries[: self._untouched]
        self._next_expiry_s = _earliest(expiries)
        return self.ids[: self._untouched][(expiries > 0) & (expiries <= int(min(now_s, 2**32 - 1)))]

    def slots_in(self, namespace: int, mask: int) -> Slots:
        slots = self.occupied()
        return slots[self.namespaces[slots] & np.uint64(mask) == np.uint64(namespace & mask)]

    def records(self, slots: Slots) -> NDArray[np.void]:
        """The slots' records for the index file, not yet sealed."""
        records = np.zeros(len(slots), RECORD)
        for name, column in (
            ("id", self.ids),
            ("key_tail", self.key_tails),
            ("parent", self.parents),
            ("checksum", self.checksums),
            ("namespace", self.namespaces),
            ("expires_s", self.expiries),
            ("sequence", self.sequences),
        ):
            records[name] = column[slots]
        return records

    def remove(self, slots: Slots) -> None:
        """Frees the slots, which must be distinct and occupied."""
        ids = self.ids[slots]
        cells = self._cell(ids)
        in_table = self._cells[cells] == slots + 1
        self._cells[cells[in_table]] = 0
        for id_ in ids[~in_table].tolist():
            self._overflow.pop(id_, None)
        self.ids[slots], self.states[slots], self.expiries[slots] = 0, FREE, 0
        self.residues[slots] = np.maximum(self.residues[slots], LEFT_OVER)
        self.used_blocks -= len(slots)
        self._free(slots, self.barred[slots] | (self.users[slots] > 0))

    def _free(self, slots: Slots, park: NDArray[np.bool_]) -> None:
        if np.count_nonzero(park):
            self._parked += slots[park].tolist()
            slots = slots[~park]
        self._stack[self._stacked : self._stacked + len(slots)] = slots[::-1]
        self._stacked += len(slots)

    def unpark(self, in_use_too: bool = False) -> None:
        slots, self._parked = np.array(self._parked, np.intp), []
        self._free(slots, self.barred[slots] if in_use_too else self.barred[slots] | (self.users[slots] > 0))

    def occupied(self, start: int = 0, end: int | None = None) -> Slots:
        return np.flatnonzero(self.states[start : self._untouched if end is None else end]) + start

    def load(self, slots: Slots, records: NDArray[np.void]) -> Slots:
        """Adds records read from disk, in slot order. Returns the slots whose block is already here."""
        ids = records["id"].copy()
        new = self.find(ids) == ABSENT
        ordered = np.sort(ids)
        for repeated in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
            new[np.flatnonzero(ids == repeated)[1:]] = False
        kept = records if new.all() else records[new]
        self.add(
            slots[new], np.stack([kept["id"], kept["key_tail"]], 1), kept["parent"], kept["sequence"], VALID
        )
        self.checksums[slots[new]] = kept["checksum"]
        self.residues[slots[new]] = CLEAN
        self.describe(slots[new], kept["namespace"], kept["expires_s"])
        if len(slots):
            start, self._untouched = self._untouched, int(slots[-1]) + 1
            gaps = np.flatnonzero(self.states[start : self._untouched] == FREE) + start
            self._free(gaps, self.barred[gaps])
        return slots[~new]

    def runs(self) -> Iterator[tuple[int, Ids]]:
        """A snapshot of the written blocks as (parent id, chain of ids), oldest first."""
        slots = np.flatnonzero(self.states[: self._untouched] >= VALID)
        slots = slots[np.argsort(self.sequences[slots], kind="stable")]
        ids, parents, sequences = self.ids[slots], self.parents[slots], self.sequences[slots]
        first = np.ones(len(slots), np.bool_)
        first[1:] = (parents[1:] != ids[:-1]) | (sequences[1:] != sequences[:-1])
        starts = np.flatnonzero(first)
        ends = np.append(starts[1:], len(ids))
        return (
            (int(p), ids[start:end]) for p, start, end in zip(parents[starts], starts, ends, strict=False)
        )

    def check(self) -> None:
        used = np.flatnonzero(self.states)
        free = [*self._stack[: self._stacked].tolist(), *self._parked]
        assert len(used) == self.used_blocks, "used_blocks is off"
        assert sorted([*used.tolist(), *free]) == list(range(self._untouched)), (
            "a slot leaked or is held twice"
        )
        assert (self.find(self.ids[used]) == used).all(), "a block cannot be found"
        assert np.count_nonzero(self._cells) + len(self._overflow) == len(used), "a stale entry remains"
        assert (self.users >= 0).all(), "a slot was released twice"
        assert not self.residues[self.states >= VALID].any(), "a scrub would wait for a live block"
        assert _earliest(self.expiries) >= self._next_expiry_s, "an expiry would be missed"
