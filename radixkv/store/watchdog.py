"""Notices calls that hang, on a thread that does no I/O. A second thread probes reads.

The probe shares no thread with anything that writes: behind a hung write it would never be made,
and a disk that answers nothing would stay switched on.
"""

import threading
import time
from collections.abc import Callable

from radixkv.store.health import Stopwatch
from radixkv.store.queue import WORKERS, Queue


class Watchdog:
    def __init__(self, queue: Queue, on_fault: Callable[[str], None]) -> None:
        """`on_fault` hears, with the lock held, why a writing step failed or hangs."""
        self._queue, self._health, self._on_fault = queue, queue.health, on_fault
        self._steps: dict[str, Stopwatch] = {}  # the upkeep under way, by the kind of its I/O
        self._stopped = threading.Event()
        self._probe_wanted = threading.Event()
        threading.Thread(target=self._watch, name="radixkv-watchdog", daemon=True).start()
        threading.Thread(target=self._probe, name="radixkv-probe", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._probe_wanted.set()

    def beat(self, kind: str) -> None:
        """Restarts the time limit of a step that has made progress."""
        with self._queue.lock:
            self._steps[kind] = Stopwatch()

    def run(self, kind: str, step: Callable[[], None]) -> None:
        """Runs a step of upkeep. If it fails or hangs, that kind of I/O is switched off."""
        self.beat(kind)
        cause = None
        try:
            step()
        except Exception as error:  # the thread must outlive any fault
            cause = getattr(error, "strerror", None) or str(error)
        with self._queue.lock:
            del self._steps[kind]
            if cause is not None and not self._queue.folder.released:
                self._health.counters[f"{kind}_errors"] += 1
                self._trip(kind, cause)

    def _trip(self, kind: str, cause: str) -> None:
        self._health.trip(kind, cause)
        self._queue.enforce_breakers()
        if kind == "write":
            self._on_fault(cause)

    def _watch(self) -> None:
        queue, timing = self._queue, self._queue.timing
        while not self._stopped.wait(timing.tick_s):
            with queue.lock:
                now_s = time.monotonic()
                for batch in [b for b in queue.batches if not b.hung and b.watch.overdue(now_s, timing)]:
                    queue.mark_hung(batch)
                    self._probe_wanted.set()
                for kind, watch in self._steps.items():
                    known = watch.hung
                    if watch.overdue(now_s, timing):
                        self._health.counters["hung_calls"] += not known
                        self._trip(kind, timing.no_answer)
                        if kind == "write" and not known:
                            self._probe_wanted.set()
                queue.wake()
            self._health.flush_log()

    def _probe(self) -> None:
        while True:
            wanted = self._probe_wanted.wait(self._queue.timing.inspect_s)
            if wanted:
                self._probe_wanted.clear()
            if self._stopped.is_set():
                return
            if wanted or self._health.breakers["read"].due:
                self.run("read", self._probe_reads)

    def _probe_reads(self) -> None:
        queue = self._queue
        if segment := next(iter(list(queue.folder.segments.values())), None):
            queue.device.probe("read", segment)
        with queue.lock:
            self._steps["read"] = Stopwatch()
            if self._health.breakers["read"].due and len(queue.batches) < WORKERS:
                self._health.recover("read")
