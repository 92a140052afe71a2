"""The I/O threads: what runs next, and what its outcome means for the index.

`lock` guards the index, the jobs and the health, and is never held across a system call.
"""

import threading
import time

import numpy as np
from numpy.typing import NDArray

from radixkv.store import layout
from radixkv.store.calls import CallLimit, Calls
from radixkv.store.device import Device, write_records
from radixkv.store.folder import Folder
from radixkv.store.health import Health, Timing
from radixkv.store.index import CLEAN, PENDING, STUCK, VALID, Index
from radixkv.store.transfer import Batch, Job
from radixkv.store.types import Slots

BATCH_BYTES = 4 << 20
# Each batch costs time under the GIL, and no request waits for a write. Beside reads, writes stay small.
LONE_WRITE_BYTES = 16 << 20
MAX_BATCH_BLOCKS = 256  # above 500 items numpy gives up the GIL
_LONG_JOB_BATCHES = 32
READ_DEPTH = 8  # batches of each get, so that a hung one leaves workers for the others
READ_CALLS = 4  # of those, in the kernel at once; the others hash, or wait their turn
WRITE_DEPTH = 2
WORKERS = 3 * READ_DEPTH + WRITE_DEPTH
Mask = NDArray[np.bool_]


def batch_blocks(manifest: layout.Manifest, job_blocks: int = 0) -> int:
    """The size of a job's batches. Each costs time under the GIL, so a long job gets them twice as large."""
    is_long = job_blocks * manifest.slot_bytes >= _LONG_JOB_BATCHES * BATCH_BYTES
    return max(1, min(MAX_BATCH_BLOCKS, BATCH_BYTES * (1 + is_long) // manifest.slot_bytes))


class Queue:
    def __init__(self, folder: Folder, index: Index, health: Health, timing: Timing) -> None:
        self.lock = threading.Lock()
        self.folder, self.index, self.health, self.timing = folder, index, health, timing
        self.device = Device()
        self.manifest = folder.manifest  # runs ahead of the folder's during a clear
        self.jobs: dict[str, dict[Job, None]] = {"read": {}, "write": {}}  # unfinished, oldest first
        self.batches: set[Batch] = set()
        self.stale: list[Slots] = []  # freed slots whose records are still to be erased
        self.renewed: set[int] = set()  # slots whose record has an old expiry
        self.writes_held = False
        self.closed = False
        self._work = threading.Condition(self.lock)
        self._write_started_s = 0.0
        for number in range(WORKERS):
            threading.Thread(target=self._serve, name=f"radixkv-io-{number}", daemon=True).start()

    def submit(self, job: Job) -> None:
        self.jobs[job.kind][job] = None
        if job.kind == "read":
            self.index.users[job.slots] += 1
            job.plan.limit = CallLimit(READ_CALLS)
        job.batch_blocks = batch_blocks(job.manifest, len(job.slots))
        batches = -(-len(job.slots) // job.batch_blocks)
        self._work.notify(min(batches, READ_DEPTH if job.kind == "read" else WRITE_DEPTH))

    def wake(self) -> None:
        if self.jobs["write"]:
            self._work.notify(WRITE_DEPTH)

    def stop(self) -> list[Job]:
        """Ends the workers, and returns the jobs that still have a call under way."""
        with self.lock:
            for kind in self.jobs:
                self.abandon_all(kind, "cancelled")
            self.closed = True
            self._work.notify_all()
            return [*self.jobs["read"], *self.jobs["write"]]

    def drop(self, slots: Slots) -> None:
        if len(slots):
            self.index.remove(slots)
            self.stale.append(slots)

    def cancel(self, job: Job) -> None:
        with self.lock:
            self.abandon(job, "cancelled")

    def abandon(self, job: Job, error: str) -> None:
        """Gives up the rows that have not started."""
        if job.queued:
            rest = slice(job.next_row, None)
            job.fail(job.next_row, error)
            job.next_row = len(job.slots)
            if job.kind == "read":
                self.index.users[job.slots[rest]] -= 1
            else:
                self.drop(job.slots[rest][self._owns(job, rest)])
        job.settle()
        if job.done:
            self.jobs[job.kind].pop(job, None)

    def abandon_all(self, kind: str, error: str) -> None:
        for job in list(self.jobs[kind]):
            self.abandon(job, error)

    def _owns(self, job: Job, rows: slice) -> Mask:
        """Which rows' slots still hold the block that the job came for."""
        index, slots = self.index, job.slots[rows]
        if job.kind == "write":
            return (index.states[slots] == PENDING) & (index.sequences[slots] == job.sequence)
        return (
            (index.states[slots] >= VALID)
            & (index.checksums[slots] == job.checksums[rows])
            & (job.manifest is self.manifest)
        )

    def _serve(self) -> None:
        while True:
            with self.lock:
                while (batch := self._next_batch()) is None:
                    if self.closed:
                        return
                    self._work.wait()
            failure = None
            try:
                self._move(batch)
            except Exception as error:  # whatever went wrong, the worker and the pages must come back
                failure = error.with_traceback(None)
            with self.lock:
                self._finish(batch, failure)

    def _next_batch(self) -> Batch | None:
        for job in self.jobs["read"]:
            if job.queued and job.running < READ_DEPTH:
                return self._start(job, self._next_rows(job))
        if self.writes_held or not self.jobs["write"]:
            return None
        moving = [batch.job.kind for batch in self.batches if not batch.hung]
        if moving.count("write") >= WRITE_DEPTH:
            return None
        now_s = time.monotonic()
        if "read" in moving and now_s - self._write_started_s < self.timing.write_wait_s:
            return None
        for job in list(self.jobs["write"]):
            while job.queued:
                rows = self._next_rows(job)
                owned = self._owns(job, rows).tobytes()
                if owned[0]:
                    rows = slice(rows.start, rows.start + (owned + b"\0").find(0))
                    slots = job.slots[rows]
                    if np.count_nonzero(self.index.users[slots]):
                        break  # a reader or writer of the slot's last block goes first
                    self._write_started_s = now_s
                    self.index.users[slots] = 1
                    return self._start(job, rows)
                job.fail(rows.start, "cancelled")  # deleted before its turn came
                job.next_row += (owned + b"\1").find(1)
                if not job.queued:
                    self.abandon(job, "cancelled")
        return None

    def _next_rows(self, job: Job) -> slice:
        blocks = job.batch_blocks
        if not self.jobs["read"]:
            blocks = max(blocks, min(MAX_BATCH_BLOCKS, LONE_WRITE_BYTES // job.manifest.slot_bytes))
        return slice(job.next_row, min(job.next_row + blocks, len(job.slots)))

    def _start(self, job: Job, rows: slice) -> Batch:
        job.next_row = rows.stop
        job.running += 1
        batch = Batch(job, rows, job.slots[rows])
        self.batches.add(batch)
        return batch

    def _move(self, batch: Batch) -> None:
        job, folder = batch.job, self.folder
        if job.kind == "read":
            self.device.move(job.plan, batch.rows, folder.segments.get)
            return
        index_file = folder.index
        self.device.move(job.plan, batch.rows, folder.segment_for_writing, index_file)
        records = job.records[batch.rows]
        records["checksum"] = batch.checksums
        layout.seal(records, job.manifest.salt)
        calls = Calls("write")
        write_records(calls, index_file, batch.slots.tolist(), records.tobytes())
        calls.run()

    def _finish(self, batch: Batch, failure: Exception | None) -> None:
        job, index = batch.job, self.index
        self.batches.remove(batch)
        index.users[batch.slots] -= 1
        sound_read = (
            job.kind == "read"
            and not (batch.hung or failure)
            and batch.checksums.tobytes() == job.checksums[batch.rows].tobytes()
        )
        if sound_read:  # nearly every read, so it is spared the rest
            self._count(batch, "read", b"\1" * len(batch.slots))
        else:
            self._account(batch, failure)
        job.running -= 1  # last, or a breaker that trips above would end the job before it has its error
        if not job.queued:
            self.abandon(job, "cancelled")
        if job.kind == "read" and not self.jobs["read"]:
            self.wake()

    def _account(self, batch: Batch, failure: Exception | None) -> None:
        job, index = batch.job, self.index
        owned = self._owns(job, batch.rows)
        if batch.hung:
            index.barred[batch.slots] = False
            if job.kind == "read":
                index.states[batch.slots[owned]] = VALID
        if failure:
            self.health.counters[f"{job.kind}_errors"] += 1
            self.blame(job, getattr(failure, "strerror", None) or repr(failure))
            self._lose(batch, np.ones_like(owned), owned, "io")
        elif job.kind == "read":
            self._verify(batch, batch.checksums == job.checksums[batch.rows], owned)
        else:
            self._publish(batch, owned)

    def _verify(self, batch: Batch, good: Mask, owned: Mask) -> None:
        self._count(batch, "read", good.tobytes())
        if not good.all():
            damaged = int(np.count_nonzero(~good & owned))
            self._lose(batch, ~good, owned, "corrupt" if damaged else "missing")
            if damaged:
                self.health.counters["corrupt_blocks"] += damaged
                self.health.say(
                    "corrupt", f"{damaged} damaged block(s) were dropped, and will be written again"
                )

    def _publish(self, batch: Batch, owned: Mask) -> None:
        slots, checksums, good = batch.slots, batch.checksums, owned.tobytes()
        if 0 in good:
            slots, checksums = slots[owned], checksums[owned]
            batch.job.fail(batch.rows.start + good.find(0), "cancelled")
        self.index.checksums[slots] = checksums
        self.index.states[slots] = VALID
        self.index.residues[slots] = CLEAN
        self._count(batch, "written", good)

    def _count(self, batch: Batch, verb: str, good: bytes) -> None:
        batch.job.succeed(batch.rows, good)
        blocks = good.count(1)
        self.health.counters[f"{verb}_blocks"] += blocks
        self.health.counters[f"{verb}_bytes"] += blocks * self.manifest.block_bytes
        if not batch.job.blamed:
            self.health.breakers[batch.job.kind].succeed()

    def _lose(self, batch: Batch, bad: Mask, owned: Mask, error: str) -> None:
        job = batch.job
        job.fail(batch.rows.start + int(bad.argmax()), error)
        rest = slice(job.next_row, None)
        self.drop(batch.slots[bad & owned])
        self.abandon(job, error)
        if job.kind == "read" and error != "missing":
            # The unread tail is about to be recomputed. Dropping it lets one put heal any amount of damage.
            tail = job.slots[rest][self._owns(job, rest)]
            self.drop(tail)
            self.health.counters["lost_blocks"] += len(tail) + (
                int((bad & owned).sum()) if error == "io" else 0
            )

    def blame(self, job: Job, cause: str) -> None:
        if not job.blamed:
            job.blamed = True
            self.health.fail(job.kind, cause)
            self.enforce_breakers()

    def enforce_breakers(self) -> None:
        for kind in self.jobs:
            if not self.health.allows(kind):
                self.abandon_all(kind, "unavailable")

    def mark_hung(self, batch: Batch) -> None:
        """Fails the batch's job and keeps other work off its slots, since the call cannot be interrupted."""
        job, cause = batch.job, self.timing.no_answer
        batch.hung = True
        self.index.barred[batch.slots] = True
        self.health.counters["hung_calls"] += 1
        if job.kind == "read":
            self.index.states[batch.slots[self._owns(job, batch.rows)]] = STUCK
        else:
            self.drop(batch.slots[self._owns(job, batch.rows)])
            self.health.trip("write", cause)
        self.abandon(job, "io")
        self.abandon_all("write", "unavailable")  # they may be waiting for these slots
        if len(self.batches) == WORKERS:
            self.health.trip("read", cause)
        self.blame(job, cause)
        self.enforce_breakers()

    def check(self, held: Slots) -> None:
        index = self.index
        index.check()
        users = np.zeros_like(index.users)
        queued = [job.slots[job.next_row :] for job in self.jobs["read"]]
        for slots in [*(batch.slots for batch in self.batches), *queued, held]:
            users[slots] += 1
        assert (users == index.users).all(), "a slot is held by no transfer"
        writing = [job.sequence for job in self.jobs["write"]]
        assert np.isin(index.sequences[index.states == PENDING], writing).all(), "a write was forgotten"
