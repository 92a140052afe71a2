"""One rank's blocks on a server that replicas share. The server decides what to evict."""

import time
from functools import partial

import numpy as np

from radixkv.store.health import Timing
from radixkv.store.memory import SpanTable
from radixkv.store.remote.backend import Backend
from radixkv.store.remote.lanes import Lanes, LaneWorker, Task
from radixkv.store.remote.values import Names, Staging, parents_of
from radixkv.store.transfer import Transfer
from radixkv.store.types import Keys, Meta, Pages

BATCH_BYTES = 4 << 20
MAX_BATCH_BLOCKS = 64
_FIRST_LOOKUP_BLOCKS = 128  # so that a long prompt that misses early costs little
_NAMES_PER_CALL = 2048


class RemoteStore:
    """Only `close` waits. Transfers mean what they do for NVMe, and a server that is down makes them fail."""

    def __init__(self, server: Backend, *, identity: bytes, block_bytes: int, timing: Timing) -> None:
        self.block_bytes = block_bytes
        self._names = Names(identity)
        self._batch_blocks = max(1, min(MAX_BATCH_BLOCKS, BATCH_BYTES // block_bytes))
        self._lanes = Lanes(server, timing, partial(Staging, self._batch_blocks, block_bytes))
        self._lock, self._health = self._lanes.lock, self._lanes.health
        self._enabled = True

    @property
    def available(self) -> bool:
        """Whether blocks can be read. A full or read-only server's still can."""
        return self._enabled and not self._lanes.closed and self._health.allows("read")

    @property
    def writable(self) -> bool:
        return self.available and self._health.allows("write")

    def find(self, keys: Keys, namespace: int) -> Transfer:
        """`blocks` is how many leading blocks the server has. A miss is no error."""
        if not (len(keys) and self.available):
            return Transfer(0, None if self.available else "unavailable")
        task = Task(self._lanes, "find", len(keys))
        with self._lock:
            self._lanes.submit(task, partial(self._find, task, keys.copy(), namespace))
        return task

    def _find(self, task: Task, keys: Keys, namespace: int, worker: LaneWorker) -> None:
        start, count = 0, _FIRST_LOOKUP_BLOCKS
        while start < len(keys):
            names = self._names.of(keys[start : start + count], namespace)
            found = [*worker.connection.missing(names), len(names)][0]
            with self._lock:
                task.succeed(start, start + found)
            if found < len(names):
                return
            start, count = start + found, _NAMES_PER_CALL
            worker.checkpoint()

    def holds(self, keys: Keys, namespace: int) -> Transfer:
        """`present` says which of these unrelated blocks the server has. If it fails, the rest are False."""
        task = Task(self._lanes, "find", len(keys))
        task.present = np.zeros(len(keys), np.bool_)
        with self._lock:
            if self.available:
                self._lanes.submit(task, partial(self._holds, task, keys.copy(), namespace))
            else:
                self._lanes.stop(task, "unavailable")
        return task

    def _holds(self, task: Task, keys: Keys, namespace: int, worker: LaneWorker) -> None:
        for start in range(0, len(keys), _NAMES_PER_CALL):
            names = self._names.of(keys[start : start + _NAMES_PER_CALL], namespace)
            present = np.ones(len(names), np.bool_)
            present[worker.connection.missing(names)] = False
            with self._lock:
                worker.checkpoint()
                task.present[start : start + len(names)] = present
                task.succeed(start, start + len(names))

    def get(self, keys: Keys, pages: Pages, namespace: int) -> Transfer:
        """Reads the leading blocks that are there. Pages past `blocks` may be left holding anything."""
        pages.require(keys, self.block_bytes)
        if not (len(keys) and self.available):
            return Transfer(0, None if self.available else "unavailable")
        task = Task(self._lanes, "read", len(keys))
        read = partial(self._read, task, keys.copy(), SpanTable(pages), namespace)
        with self._lock:
            self._lanes.submit(task, *(partial(read, row) for row in range(0, len(keys), self._batch_blocks)))
        return task

    def _read(
        self, task: Task, keys: Keys, pages: SpanTable, namespace: int, start: int, worker: LaneWorker
    ) -> None:
        rows, staging = slice(start, start + self._batch_blocks), worker.staging
        names = self._names.of(keys[rows], namespace)
        sizes = worker.connection.read(names, staging.values[: len(names)])
        whole = [*(size == staging.value_bytes for size in sizes), False].index(False)
        with worker.at_pages(task):
            good = staging.unpack(names[:whole], pages, range(start, start + whole))
        with self._lock:
            task.succeed(start, start + good)
            self._count("read", good)
            if good == len(names):
                return
            task.steps.clear()
            task.fail(start + good, "missing" if sizes[good] is None else "corrupt")
            if sizes[good] is None:
                return
            self._health.counters["corrupt_blocks"] += 1
            self._health.say("corrupt", "a damaged block was dropped, and will be written again")
        # The tail is about to be recomputed. Dropping it lets one put heal any amount of damage.
        for first in range(start + good, len(keys), _NAMES_PER_CALL):
            worker.connection.delete(self._names.of(keys[first : first + _NAMES_PER_CALL], namespace))
            worker.checkpoint()

    def _count(self, verb: str, blocks: int) -> None:
        self._health.counters[f"{verb}_blocks"] += blocks
        self._health.counters[f"{verb}_bytes"] += blocks * self.block_bytes

    def put(self, keys: Keys, pages: Pages, meta: Meta) -> Transfer:
        """Renews what the server has of a path from the root, and writes the rest, ancestors first.

        With a `meta.parent`, the keys are a side chain instead: data that belongs to that block, in the
        same namespace, and that a purge removes with it.
        """
        pages.require(keys, self.block_bytes)
        if not len(keys):
            return Transfer(0, None if self.available else "unavailable")
        with self._lock:
            if meta.expires_s and not self._lanes.server.can_expire:
                self._health.say("expiry", "it cannot expire blocks, so those with a TTL are not sent to it")
            elif self.writable:
                task = Task(self._lanes, "write", len(keys))
                self._lanes.submit(task, partial(self._plan, task, keys.copy(), SpanTable(pages), meta))
                return task
            self._health.counters["refused_blocks"] += len(keys)
            return Transfer(0, "unavailable")

    def _plan(self, task: Task, keys: Keys, pages: SpanTable, meta: Meta, worker: LaneWorker) -> None:
        names, wanted = self._names.of(keys, meta.namespace), []
        for start in range(0, len(names), _NAMES_PER_CALL):
            part = names[start : start + _NAMES_PER_CALL]
            missing = worker.connection.missing(part)
            wanted += [start + row for row in missing]
            if (ttl_s := _ttl_s(meta)) is not None and len(missing) < len(part):
                gone = set(missing)
                worker.connection.expire([name for row, name in enumerate(part) if row not in gone], ttl_s)
            worker.checkpoint()
        parents = parents_of(keys, meta.parent)
        with self._lock:
            for other in self._lanes.tasks["write"]:
                if other.claimed and not other.stopped:
                    wanted = [row for row in wanted if names[row] not in other.claimed]
            task.claimed = {names[row] for row in wanted}
            for before, row in zip([-1, *wanted], [*wanted, len(names)], strict=True):
                task.succeed(before + 1, row)
            worker.checkpoint()
            write, step = partial(self._write, task, names, parents, pages, meta), self._batch_blocks
            task.last = partial(self._touch, names)
            self._lanes.submit(
                task, *(partial(write, wanted[at : at + step]) for at in range(0, len(wanted), step))
            )

    def _write(
        self,
        task: Task,
        path: list[bytes],
        parents: list[int],
        pages: SpanTable,
        meta: Meta,
        rows: list[int],
        worker: LaneWorker,
    ) -> None:
        names, staging = [path[row] for row in rows], worker.staging
        with worker.at_pages(task):
            staging.pack(names, [parents[row] for row in rows], pages, rows)
        worker.connection.write(names, staging.values[: len(rows)], _ttl_s(meta))
        with self._lock:
            self._count("written", len(rows))
            for row in rows:
                task.succeed(row, row + 1)

    def _touch(self, names: list[bytes], worker: LaneWorker) -> None:
        """From the end, so that under the server's LRU no block is older than one that needs it."""
        names = names[::-1]
        for start in range(0, len(names), _NAMES_PER_CALL):
            worker.connection.touch(names[start : start + _NAMES_PER_CALL])
            worker.checkpoint()

    def purge(self, namespace: int = 0, mask: int = 0, prefix: Keys | None = None) -> Transfer:
        """Deletes this identity's blocks whose namespace has these bits under `mask`, after the puts so far.

        With `prefix`, a path from the root, only its last block goes, with all that follow it; and then,
        from the end, those of its blocks that no other path goes through. Side chains go with their blocks.
        """
        if prefix is not None and not len(prefix):
            return Transfer()
        task = Task(self._lanes, "write", alone=True)
        ids = None if prefix is None else prefix[:, 0].tolist()
        with self._lock:
            self._lanes.submit(task, partial(self._purge, self._names.pattern(namespace, mask), ids))
        return task

    def _purge(self, pattern: str, prefix: list[int] | None, worker: LaneWorker) -> None:
        for _ in worker.connection.purge(pattern, prefix):
            worker.checkpoint()

    def set_enabled(self, on: bool) -> None:
        """While off, the store misses and refuses, and can still purge."""
        self._enabled = on

    def stats(self) -> dict[str, int | float | str]:
        lanes = self._lanes
        with self._lock:
            if lanes.closed or not self._enabled:
                state = "closed" if lanes.closed else "disabled"
            else:
                state = "ok" if self.writable else "read-only" if self.available else "failed"
            counters = self._health.counters
            return {
                "state": state,
                "pending_reads": len(lanes.tasks["find"]) + len(lanes.tasks["read"]),
                "pending_writes": len(lanes.tasks["write"]),
                "hung_now": sum(worker.hung for worker in lanes.workers),
                **{f"{name}_total": count for name, count in counters.items() if name != "lost_blocks"},
            }

    def close(self, timeout_s: float = 10.0) -> None:
        """Finishes what writes it can within the limit."""
        deadline_s = time.monotonic() + timeout_s
        with self._lock:
            tasks = [task for tasks in self._lanes.tasks.values() for task in tasks]
        for task in tasks:
            if task.lane == "write":
                task.wait(deadline_s - time.monotonic())
        self._lanes.close(deadline_s - time.monotonic())


def _ttl_s(meta: Meta) -> float | None:
    """By this machine's clock, so that the server's need not agree."""
    return max(0.001, min(meta.expires_s, 2**32) - time.time()) if meta.expires_s else None
