"""One rank's blocks on a local disk."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from radixkv.store import layout
from radixkv.store.device import IoPlan
from radixkv.store.folder import Folder, read_records, segment_numbers
from radixkv.store.health import Health, Timing
from radixkv.store.housekeeper import Housekeeper
from radixkv.store.index import ABSENT, LEFT_OVER, PENDING, VALID, Index
from radixkv.store.queue import Queue
from radixkv.store.transfer import Job, Transfer
from radixkv.store.types import Ids, Keys, Meta, Pages, Slots, StoreError, StoreUnusable


class NvmeStore:
    """Keeps what it is given; the caller decides what to evict.

    Only opening, `clear` and `close` wait for the disk. Blocks are bound to `identity`: a folder
    written under another identity or block size is emptied, and one of another size is resized.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        identity: bytes,
        block_bytes: int,
        size_bytes: int,
        timing: Timing = Timing(),  # noqa: B008 (frozen)
    ) -> None:
        if not 0 < block_bytes <= layout.MAX_BLOCK_BYTES:
            raise ValueError(f"block_bytes must be between 1 and {layout.MAX_BLOCK_BYTES}, not {block_bytes}")
        self.path = Path(folder).absolute()
        self.block_bytes = block_bytes
        self.capacity_blocks = layout.capacity_blocks(size_bytes, block_bytes)
        self._enabled = True
        self._index = Index(self.capacity_blocks)
        self._health = Health(f"NVMe store {self.path}", "disk", timing)
        try:
            if not self.capacity_blocks:
                raise StoreUnusable(
                    f"one block needs {layout.size_for(1, block_bytes)} bytes, not {size_bytes}"
                )
            self._folder = Folder(self.path, layout.Manifest.new(identity, block_bytes, self.capacity_blocks))
            with contextlib.ExitStack() as undo:
                undo.callback(self._folder.unlock)
                stale = self._load()
                self._queue = Queue(self._folder, self._index, self._health, timing)
                undo.callback(self._queue.stop)
                self._queue.stale += stale
                self._housekeeper = Housekeeper(self._queue)
                undo.pop_all()
        except (OSError, StoreUnusable) as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreUnusable(f"cannot use the store in {self.path}: {cause}") from None
        self._sequence = int(self._index.sequences.max())
        self._health.flush_log()

    def _load(self) -> list[Slots]:
        """Fills the index, and returns the slots whose records are to be erased."""
        folder, manifest = self._folder, self._folder.manifest
        present = np.zeros(manifest.segments, np.intp)  # whole slots in each segment's file
        for number, file in folder.segments.items():
            present[number] = file.size_bytes() // manifest.slot_bytes
        for number in segment_numbers(self.path):  # a free slot may hold what an earlier run evicted
            span = manifest.segment_slots(number)
            self._index.residues[span.start : span.stop] = LEFT_OVER
        stale, lost = [], 0
        for slots, records, unsound in read_records(folder.index, manifest):
            backed = slots % manifest.segment_blocks < present[slots // manifest.segment_blocks]
            lost += len(unsound) + int(np.count_nonzero(~backed))
            stale += [unsound, slots[~backed], self._index.load(slots[backed], records[backed])]
        if lost:
            self._health.counters["lost_blocks"] += lost
            self._health.say("open", f"{lost} blocks were lost to a damaged index or a missing or short file")
        return [slots for slots in stale if len(slots)]

    @property
    def used_blocks(self) -> int:
        """Blocks written or on their way."""
        return self._index.used_blocks

    @property
    def available(self) -> bool:
        """Whether blocks can be read, as they still can from a full or read-only disk."""
        return self._enabled and not self._queue.closed and self._health.allows("read")

    @property
    def writable(self) -> bool:
        return self.available and self._health.allows("write")

    def match(self, keys: Keys) -> int:
        """How many leading blocks can be read now."""
        if not (len(keys) and self.available):
            return 0
        with self._queue.lock:
            return len(self._index.readable(keys))

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        """Which of these unrelated blocks can be read now."""
        with self._queue.lock:
            return self._index.holds(keys) if self.available else np.zeros(len(keys), np.bool_)

    def holds_ids(self, ids: Ids) -> NDArray[np.bool_]:
        """As `holds`, by id alone. That is good enough for a report, and not for a read."""
        with self._queue.lock:
            return self._index.holds_ids(ids) if self.available else np.zeros(len(ids), np.bool_)

    def get(self, keys: Keys, pages: Pages) -> Transfer:
        """Reads the leading blocks that are here. Pages past `blocks` may be left holding anything."""
        pages.require(keys, self.block_bytes)
        queue = self._queue
        with queue.lock:
            if not self.available:
                return Transfer(0, "unavailable")
            slots = self._index.readable(keys)
            count = len(slots)
            end = Transfer(count, "missing" if count < len(keys) else None)
            if not count:
                return end
            plan = IoPlan("read", queue.manifest, slots, keys[:count], pages.take(slice(count)))
            job = Job(plan, np.arange(count), end, queue.cancel)
            job.checksums = self._index.checksums[slots]
            queue.submit(job)
            return job

    def put(self, keys: Keys, pages: Pages, meta: Meta) -> Transfer:
        """Writes the blocks of a chain that have no copy yet, as many as there are free slots for."""
        pages.require(keys, self.block_bytes)
        queue, index = self._queue, self._index
        with queue.lock:
            found = index.find(keys[:, 0])
            states = index.states[found]
            held = ((states == VALID) | (states == PENDING)) & (index.key_tails[found] == keys[:, 1])
            wanted = (~held).nonzero()[0]
            if not len(wanted):
                return Transfer(len(keys), None) if self.available else Transfer(0, "unavailable")
            if not self.writable:
                self._health.counters["refused_blocks"] += len(wanted)
                return Transfer(int(wanted[0]) if self.available else 0, "unavailable")
            if np.count_nonzero(states[wanted]):  # behind a hung read, or another key with the same id
                self._drop_found(found[wanted])
            slots = index.allocate(len(wanted))
            end = Transfer(len(keys), None)
            if len(slots) < len(wanted):
                self._health.counters["refused_blocks"] += len(wanted) - len(slots)
                end, wanted = Transfer(int(wanted[len(slots)]), "full"), wanted[: len(slots)]
                if not len(slots):
                    return end
            new_keys, parents = keys.take(wanted, 0), keys[:, 0][wanted - 1]
            if wanted[0] == 0:
                parents[0] = meta.parent
            plan = IoPlan("write", queue.manifest, slots, new_keys, pages.take(wanted))
            job = Job(plan, wanted, end, queue.cancel)
            job.sequence = self._sequence = (self._sequence + 1) % 2**32
            index.add(slots, new_keys, parents, job.sequence, PENDING)
            index.describe(slots, meta.namespace, layout.whole_seconds(meta.expires_s))
            job.records = index.records(slots)
            queue.submit(job)
            return job

    def delete(self, ids: Ids) -> None:
        """Frees the slots at once. A get that was made earlier still succeeds."""
        if len(ids):
            with self._queue.lock:
                self._drop_found(self._index.find(np.asarray(ids, np.uint64)))

    def _drop_found(self, found: Slots) -> None:
        slots = set(found.tolist())
        slots.discard(ABSENT)
        self._queue.drop(np.array(sorted(slots), np.intp))

    def renew(self, ids: Ids, expires_s: float) -> None:
        """Moves these blocks' expiry later, or with 0 to never. Their records follow within a second."""
        with self._queue.lock:
            self._queue.renewed.update(self._index.renew(ids, layout.whole_seconds(expires_s)).tolist())

    def cap_expiry(self, namespace: int, mask: int, latest_s: float) -> None:
        """Makes the blocks whose namespace has these bits under `mask` expire by `latest_s`."""
        with self._queue.lock:
            slots, whole_s = self._index.slots_in(namespace, mask), max(1, layout.whole_seconds(latest_s))
            self._queue.renewed.update(self._index.cap_expiry(slots, whole_s).tolist())

    def expired(self, now_s: float) -> Ids:
        """The blocks that are due. They stay, and can be read, until the caller deletes them."""
        with self._queue.lock:
            return self._index.expired(now_s)

    def ids_in(self, namespace: int, mask: int) -> Ids:
        """The blocks whose namespace has these bits under `mask`."""
        with self._queue.lock:
            return self._index.ids[self._index.slots_in(namespace, mask)]

    def namespace_of(self, id_: int) -> int:
        """The block's namespace, or 0 if it is not here."""
        with self._queue.lock:
            slot = self._index.find(np.array([id_], np.uint64))[0]
            return int(self._index.namespaces[slot]) if self._index.states[slot] else 0

    def scrub(self) -> Transfer:
        """Durably erases the bytes and the record of every block deleted so far, in earlier runs too.

        If the disk fails or hangs the transfer ends with "io", and the store keeps trying.
        """
        with self._queue.lock:
            return Transfer(0, "unavailable") if self._queue.closed else self._housekeeper.start_scrub()

    def runs(self) -> Iterator[tuple[int, Ids]]:
        """Every written block, as (parent id or 0, chain of ids), oldest first."""
        with self._queue.lock:
            return self._index.runs()

    def clear(self) -> None:
        """Forgets every block, durably. The files are deleted just after.

        If the disk fails or hangs this raises StoreError. The blocks are forgotten all the same, and
        the store keeps trying, but until it succeeds a restart would find them again.
        """
        with self._queue.lock:
            if self._queue.closed:
                raise StoreError(f"the store in {self.path} is closed")
            self._housekeeper.start_generation()
            if not self._housekeeper.wait_for_generation(self._queue.timing.hang_s):
                cause = self._housekeeper.last_error or "the disk does not answer"
                raise StoreError(f"cannot record that the store in {self.path} was cleared: {cause}")

    def set_enabled(self, on: bool) -> None:
        """While off, the store misses and refuses, and keeps its blocks."""
        with self._queue.lock:
            self._enabled = on
            if not on:
                for kind in self._queue.jobs:
                    self._queue.abandon_all(kind, "unavailable")

    def stats(self) -> dict[str, int | float | str]:
        queue = self._queue
        with queue.lock:
            if queue.closed or not self._enabled:
                state = "closed" if queue.closed else "disabled"
            else:
                state = "ok" if self.writable else "read-only" if self.available else "failed"
            return {
                "state": state,
                "capacity_blocks": self.capacity_blocks,
                "used_blocks": self.used_blocks,
                "generation": queue.manifest.generation,
                "direct_io": int(all(file.direct for file in list(self._folder.segments.values()))),
                "pending_reads": len(queue.jobs["read"]),
                "pending_writes": len(queue.jobs["write"]),
                "hung_now": sum(batch.hung for batch in queue.batches),
                **{f"{name}_total": count for name, count in self._health.counters.items()},
                "copied_blocks_total": queue.device.copied_blocks,
                "undeletable_files_total": self._folder.undeletable_files,
            }

    def check(self) -> None:
        """Raises AssertionError if the store's bookkeeping is inconsistent."""
        with self._queue.lock:
            self._queue.check(self._housekeeper.journal.held)

    def close(self, timeout_s: float = 10.0) -> None:
        """Finishes what writes it can within the limit, and releases the folder."""
        queue, deadline_s = self._queue, time.monotonic() + timeout_s
        with queue.lock:
            if queue.closed:
                return
            queue.abandon_all("read", "cancelled")
            writes = list(queue.jobs["write"])
        for job in writes:
            job.wait(deadline_s - time.monotonic())
        for job in queue.stop():
            job.wait(deadline_s - time.monotonic())
        self._housekeeper.stop(deadline_s - time.monotonic())
        self._folder.unlock()
