"""One piece of a store's work: the caller's handle, and the queue's account of it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from radixkv.store.device import IoPlan
from radixkv.store.health import Stopwatch
from radixkv.store.layout import RECORD
from radixkv.store.types import Slots

_NO_RECORDS = np.empty(0, RECORD)


class Transfer:
    """The handle of a get or put. `done` turns true only when nothing can touch the pages any more.

    `blocks` counts the leading blocks that are finished, and may be used before `done`: for a get,
    read and verified; for a put, written, or skipped as already stored or on their way. If it ends
    short, `error` says why: "missing", "corrupt", "io", "full", "unavailable" or "cancelled".
    """

    present: NDArray[np.bool_] = np.zeros(0, np.bool_)  # of `RemoteStore.holds`, once it is done

    def __init__(self, blocks: int = 0, error: str | None = None) -> None:
        self.done = True
        self.blocks = blocks
        self.error = error

    @property
    def elapsed_s(self) -> float:
        return 0.0

    def cancel(self) -> None:
        """Drops what has not started. Calls under way still have to return before `done`."""

    def wait(self, timeout_s: float | None = None) -> bool:
        return True


class Promise(Transfer):
    """A transfer that another thread finishes."""

    def __init__(self, blocks: int = 0) -> None:
        super().__init__(blocks)
        self.done = False
        self._started_s = self._ended_s = time.monotonic()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    @property
    def elapsed_s(self) -> float:
        return (self._ended_s if self.done else time.monotonic()) - self._started_s

    def wait(self, timeout_s: float | None = None) -> bool:
        if not self.done and self._unfinished.acquire(timeout=-1 if timeout_s is None else max(0, timeout_s)):
            self._unfinished.release()
        return self.done

    def finish(self, error: str | None = None) -> None:
        self.error, self._ended_s = error, time.monotonic()
        self.done = True
        self._unfinished.release()


class Job(Promise):
    """A transfer with work to do. Row i moves block `positions[i]` of the caller's chain."""

    def __init__(
        self, plan: IoPlan, positions: Slots, end: Transfer, on_cancel: Callable[["Job"], None]
    ) -> None:
        super().__init__(int(positions[0]))
        self.plan, self.positions = plan, positions
        self.kind, self.manifest, self.slots = plan.kind, plan.manifest, plan.slots
        self.checksums = np.empty(0, np.uint64)  # of a get: what the rows must hash to
        self.records, self.sequence = _NO_RECORDS, 0  # of a put
        self.batch_blocks = 1
        self.next_row = 0
        self.running = 0
        self.blamed = False  # a transfer counts against the disk once, however many of its calls fail
        self._end = end  # the outcome if every row succeeds
        self._good = bytearray(len(positions))
        self._failure: tuple[int, str] | None = None
        self._on_cancel = on_cancel

    def cancel(self) -> None:
        self._on_cancel(self)

    @property
    def queued(self) -> bool:
        return self.next_row < len(self.slots)

    def succeed(self, rows: slice, good: bytes) -> None:
        """Advances `blocks`. `good` has a 1 for each of these rows that is finished."""
        self._good[rows] = good
        first_bad = self._good.find(0)
        self.blocks = self._end.blocks if first_bad < 0 else int(self.positions[first_bad])

    def fail(self, row: int, error: str) -> None:
        """Keeps the error of the earliest row, since that one ends the usable prefix."""
        if self._failure is None or row < self._failure[0]:
            self._failure = (row, error)
            self.error = error

    def settle(self) -> None:
        if not (self.done or self.queued or self.running):
            self.finish(self.error or self._end.error)


@dataclass(eq=False)
class Batch:
    """The rows of a job that one worker moves in one release of the GIL."""

    job: Job
    rows: slice
    slots: Slots
    watch: Stopwatch = field(default_factory=Stopwatch)
    hung: bool = False

    @property
    def checksums(self) -> NDArray[np.uint64]:
        """The checksums of what the batch read or wrote, once it has run."""
        return self.job.plan.checksums.results[self.rows]
