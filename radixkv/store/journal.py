"""Brings the disk up to date with the index: erases deleted blocks and records, and rewrites expiries.

Only the housekeeper's thread does this I/O. It counts as a user of each slot that it touches, so that
no write of a new block can be overtaken by it.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator

import numpy as np

from radixkv.store import layout
from radixkv.store.calls import Calls
from radixkv.store.device import write_records
from radixkv.store.index import CLEAN, FREE, LEFT_OVER, NO_SLOTS, PENDING, PENDING_ERASE, VALID
from radixkv.store.queue import MAX_BATCH_BLOCKS, Queue
from radixkv.store.transfer import Promise
from radixkv.store.types import Slots


class Journal:
    def __init__(self, queue: Queue, beat: Callable[[], None]) -> None:
        self._queue, self._folder, self._index, self._beat = queue, queue.folder, queue.index, beat
        self.held = NO_SLOTS
        self.scrub_wanted = False  # outlasts a failure, so that the bytes go once the disk recovers
        self._asked: list[Promise] = []
        self._serving: list[Promise] = []  # those that wait for the slots now marked PENDING_ERASE
        self._again = False

    def ask_scrub(self) -> Promise:
        """Asks for every block deleted so far to be erased. The caller holds the lock."""
        self._asked.append(Promise())
        self.scrub_wanted = self._again = True
        return self._asked[-1]

    @property
    def scrubs(self) -> list[Promise]:
        return self._serving + self._asked

    def fail_scrubs(self, error: str) -> None:
        """Ends every scrub that was asked for with this error. The caller holds the lock."""
        for promise in self.scrubs:
            promise.finish(error)
        self._serving, self._asked = [], []

    def _parts(self, slots: Slots) -> Iterator[Slots]:
        for start in range(0, len(slots), MAX_BATCH_BLOCKS):
            self._beat()
            yield slots[start : start + MAX_BATCH_BLOCKS]

    def _idle(self, slots: Slots) -> np.ndarray:
        return (self._index.states[slots] == FREE) & (self._index.users[slots] == 0)

    def _hold(self, slots: Slots) -> None:
        """Keeps writes off these slots until `_releasing` ends. The caller holds the lock."""
        self.held = slots
        self._index.users[slots] += 1

    @contextlib.contextmanager
    def _releasing(self) -> Iterator[list[int]]:
        try:
            self._folder.require_ownership()
            yield self.held.tolist()
        finally:
            with self._queue.lock:
                self._index.users[self.held] -= 1
                self.held = NO_SLOTS
                self._queue.wake()

    def _write(self, slots: list[int], records: bytes | None) -> None:
        if slots:
            calls = Calls("write")
            write_records(calls, self._folder.index, slots, records)
            calls.run()

    def erase_records(self) -> None:
        """Erases the records of deleted blocks, so that they do not come back at the next start."""
        queue = self._queue
        with queue.lock:
            stale, queue.stale = queue.stale, []
        if not stale:
            return
        # Not np.unique: a daemon thread that is inside it when Python exits aborts the process.
        slots = np.sort(np.concatenate(stale))
        slots = slots[np.diff(slots, prepend=-1) > 0]
        try:
            for part in self._parts(slots):
                with queue.lock:
                    part = part[self._index.states[part] < VALID]
                    idle = self._idle(part)
                    if not idle.all():
                        queue.stale.append(part[~idle])
                    self._hold(part[idle])
                with self._releasing() as held:
                    self._write(held, None)
        except OSError:
            with queue.lock:
                queue.stale.append(slots)
            raise

    def renew_records(self) -> None:
        queue, index = self._queue, self._index
        with queue.lock:
            slots, queue.renewed = queue.renewed, set()
        try:
            for part in self._parts(np.array(sorted(slots), np.intp)):
                with queue.lock:
                    queue.renewed.update(part[index.states[part] == PENDING].tolist())
                    self._hold(part := part[index.states[part] >= VALID])
                    records = index.records(part)
                    layout.seal(records, queue.manifest.salt)
                with self._releasing() as held:
                    self._write(held, records.tobytes())
        except OSError:
            with queue.lock:
                queue.renewed |= slots
            raise

    def scrub(self) -> None:
        """Erases the idle slots that a scrub waits for. A busy one is left to the next call or a write."""
        queue, index = self._queue, self._index
        with queue.lock:
            if queue.writes_held:
                return
            if not self._serving:
                self._serving, self._asked, self._again = self._asked, [], False
                index.residues[index.residues == LEFT_OVER] = PENDING_ERASE
        for part in self._parts(np.flatnonzero(index.residues == PENDING_ERASE)):
            with queue.lock:
                self._hold(part[self._idle(part) & (index.residues[part] == PENDING_ERASE)])
            with self._releasing() as held:
                self._write(held, None)
                queue.device.erase(self._folder.manifest, self._folder.existing_segment, held, self._beat)
                with queue.lock:
                    index.residues[self.held] = CLEAN
        busy = np.flatnonzero(index.residues == PENDING_ERASE)
        if len(busy):
            if index.barred[busy].any():
                with queue.lock:
                    self.fail_scrubs("io")  # a hung call holds the slot, for who knows how long
            return
        if self._folder.remove_spare_segments():
            raise OSError(errno.EPERM, "an old segment cannot be deleted")
        self._folder.sync(self._beat)
        with queue.lock:
            for promise in self._serving:
                promise.finish()
            self._serving, self.scrub_wanted = [], self._again
