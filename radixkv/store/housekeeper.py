"""The thread that does the store's housekeeping I/O: clearing, erasing, probing, and noticing lost files."""

import threading

from radixkv.store import layout
from radixkv.store.folder import File
from radixkv.store.journal import Journal
from radixkv.store.queue import Queue
from radixkv.store.transfer import Transfer
from radixkv.store.watchdog import Watchdog

_SCRUB_POLL_S = 0.02


class Housekeeper:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._folder, self._index, self._health = queue, queue.folder, queue.index, queue.health
        self._saved = threading.Condition(queue.lock)
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self._blocked: set[int] = set()
        self._saving = False
        self.last_error = ""
        self._bar_blocked_segments()
        self.journal = Journal(queue, self._beat)
        self._watchdog = Watchdog(queue, self._on_fault)
        self._thread = threading.Thread(target=self._keep, name="radixkv-housekeeper", daemon=True)
        self._thread.start()

    def start_generation(self) -> None:
        """Forgets every block now, and has the thread empty the disk. The caller holds the lock."""
        queue = self._queue
        for kind in queue.jobs:
            queue.abandon_all(kind, "cancelled")
        self._index.remove(self._index.occupied())
        queue.stale.clear()
        queue.manifest = queue.manifest.next_generation()
        queue.writes_held = True
        self.last_error = ""
        self._wake.set()

    def wait_for_generation(self, timeout_s: float) -> bool:
        """Waits for the new generation to be durable, and says whether it is. The caller holds the lock."""
        self._saved.wait_for(
            lambda: self._folder.manifest is self._queue.manifest or self.last_error, timeout_s
        )
        return self._folder.manifest is self._queue.manifest

    def start_scrub(self) -> Transfer:
        """Has the thread erase every deleted block. The caller holds the lock."""
        self._wake.set()
        return self.journal.ask_scrub()

    def stop(self, timeout_s: float) -> None:
        self._stopped.set()
        self._wake.set()
        self._thread.join(max(0.0, timeout_s))
        self._watchdog.stop()
        with self._queue.lock:
            self.journal.fail_scrubs("cancelled")

    def _beat(self) -> None:
        self._watchdog.beat("write")

    def _on_fault(self, cause: str) -> None:
        self.journal.fail_scrubs("io")
        if self._saving:
            self.last_error = cause
            self._saved.notify_all()

    def _keep(self) -> None:
        last, inspect_s = False, self._queue.timing.inspect_s
        while not last:
            self._wake.wait(min(inspect_s, _SCRUB_POLL_S) if self.journal.scrubs else inspect_s)
            self._wake.clear()
            last, self._saving = self._stopped.is_set(), self._queue.writes_held
            self._watchdog.run("write", self._finish if last else self._tidy)
        self._health.flush_log()

    def _tidy(self) -> None:
        journal = self.journal
        self._folder.relock()
        self._notice_deleted_files()
        self._save_generation()
        self._bar_blocked_segments()
        # Before the probe, and whatever the breaker says: a full disk can still erase.
        if journal.scrubs or (journal.scrub_wanted and self._health.allows("write")):
            journal.scrub()
        if self._health.breakers["write"].due:
            self._queue.device.probe("write", File(self._folder.path / layout.PROBE))
            self._beat()
            with self._queue.lock:
                self._health.recover("write")
        if self._health.allows("write"):
            journal.erase_records()
            journal.renew_records()

    def _finish(self) -> None:
        self._save_generation()
        self.journal.erase_records()
        self.journal.renew_records()
        for _ in range(2):  # the round under way, then those asked for since it began
            if self.journal.scrub_wanted:
                self.journal.scrub()
        self._folder.sync(self._beat)

    def _save_generation(self) -> None:
        queue = self._queue
        while queue.writes_held:
            manifest = queue.manifest
            try:
                self._folder.save(manifest)
            except OSError:
                self._folder.erase()  # a full disk has room for the manifest once the blocks are gone
                self._folder.save(manifest)
            with queue.lock:
                self._folder.manifest = manifest
                self._saved.notify_all()
            self._folder.erase()
            with queue.lock:
                queue.writes_held = queue.manifest is not manifest
                queue.wake()

    def _notice_deleted_files(self) -> None:
        queue, folder = self._queue, self._folder
        if queue.writes_held:
            return
        deleted = folder.deleted_segments()  # first, or a folder deleted between the two would look whole
        if not folder.is_whole():
            with queue.lock:
                self._health.counters["lost_blocks"] += self._index.used_blocks
                self._health.say("deleted", "its index or manifest was deleted, so it starts again empty")
                self.start_generation()
            return
        for number in deleted:
            with queue.lock:
                span = queue.manifest.segment_slots(number)
                lost = self._index.occupied(span.start, span.stop)
                queue.drop(lost)
                file = folder.segments.pop(number)  # closes after the lock is released
                self._health.counters["lost_blocks"] += len(lost)
                self._health.say("deleted", f"{file.path.name} was deleted with {len(lost)} blocks")
            del file

    def _bar_blocked_segments(self) -> None:
        blocked = self._folder.blocked_segments()
        with self._queue.lock:
            for number in blocked ^ self._blocked:
                span = self._queue.manifest.segment_slots(number)
                self._index.barred[span.start : span.stop] = number in blocked
            for number in blocked - self._blocked:
                self._health.counters["write_errors"] += 1
                self._health.say(
                    "blocked", f"{layout.segment_name(number)} cannot be written, and is left out"
                )
            self._blocked = blocked
            self._index.unpark()
