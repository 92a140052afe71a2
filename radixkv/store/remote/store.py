"""One rank's blocks on a server that replicas share. The server decides what to evict."""

import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from radixkv.store.health import Timing
from radixkv.store.memory import SpanTable
from radixkv.store.remote.backend import Backend
from radixkv.store.remote.lanes import WORKERS, Lanes, LaneWorker, Task
from radixkv.store.remote.purges import OwedPurges, Purge, by_identity
from radixkv.store.remote.values import Names, Staging, parents_of
from radixkv.store.transfer import Transfer
from radixkv.store.types import Keys, Meta, Pages

# Each batch costs time under the GIL. But larger ones are slower to read, and a request waits for a read.
BATCH_BYTES = 4 << 20
LARGEST_BATCH_BYTES = 16 << 20  # of a write
MAX_BATCH_BLOCKS = 64
_FIRST_LOOKUP_BLOCKS = 128  # so that a long prompt that misses early costs little
_NAMES_PER_CALL = 2048


class RemoteStore:
    """Transfers mean what they do for NVMe, and fail while the server is down. Only `close` waits for it.

    A purge is owed until the server confirms it. Meanwhile the store retries it and serves no block.
    With `owed_path`, owed purges are kept in that file, and the next store to open it takes them up.
    """

    def __init__(
        self,
        server: Backend,
        *,
        identity: bytes,
        block_bytes: int,
        timing: Timing,
        owed_path: Path | None = None,
    ) -> None:
        self.block_bytes = block_bytes
        self._names = Names(identity)
        self._owed = OwedPurges(owed_path, self._names.identity)
        self._purge_error: str | None = None
        self._retry_purges_s = 0.0
        self._least_blocks, self._most_blocks = (
            max(1, min(MAX_BATCH_BLOCKS, size // block_bytes)) for size in (BATCH_BYTES, LARGEST_BATCH_BYTES)
        )
        self._lanes = Lanes(server, timing, partial(Staging, self._most_blocks, block_bytes))
        self._lock, self._health = self._lanes.lock, self._lanes.health
        self._enabled = True
        self._lanes.on_tick = self._retry_purges

    @property
    def available(self) -> bool:
        """Whether blocks can be read. A full or read-only server's still can."""
        return self._allows("read") and not self._owed

    @property
    def writable(self) -> bool:
        """Whether a put is taken. One that follows a purge waits for it."""
        return self._allows("write")

    def _allows(self, kind: str) -> bool:
        return self._enabled and not self._lanes.closed and self._health.allows(kind)

    @property
    def purges_owed(self) -> int:
        return len(self._owed)

    @property
    def purge_error(self) -> str | None:
        """Why the last try at the owed purges failed, as a transfer's `error`. None if none is owed."""
        return self._purge_error if self._owed else None

    def find(self, keys: Keys, namespace: int) -> Transfer:
        """Looks a chain up: `blocks` is how many leading blocks the server has. A miss is no error."""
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
        step = self._least_blocks
        with self._lock:
            self._lanes.submit(
                task, *(partial(read, slice(at, at + step)) for at in range(0, len(keys), step))
            )
        return task

    def _read(
        self, task: Task, keys: Keys, pages: SpanTable, namespace: int, rows: slice, worker: LaneWorker
    ) -> None:
        start, staging = rows.start, worker.staging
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

    def put(self, keys: Keys, pages: Pages, meta: Meta, start: int = 0) -> Transfer:
        """Renews what the server has of a path from the root, and writes the rest, ancestors first.

        With a `meta.parent`, the keys are a side chain instead: data that belongs to that block, in the
        same namespace, and that a purge removes with it.

        `pages` are those of `keys[start:]`. Earlier blocks are never written, and count in `blocks` whether
        the server has them or not.
        """
        pages.require(keys[start:], self.block_bytes)
        if not len(keys):
            return Transfer(0, None if self._allows("read") else "unavailable")
        with self._lock:
            if meta.expires_s and not self._lanes.server.can_expire:
                self._health.say("expiry", "it cannot expire blocks, so those with a TTL are not sent to it")
            elif self.writable:
                task = Task(self._lanes, "write", len(keys))
                plan = partial(self._plan, task, keys.copy(), SpanTable(pages), start, meta)
                self._lanes.submit(task, plan)
                return task
            self._health.counters["refused_blocks"] += len(keys)
            return Transfer(0, "unavailable")

    def _plan(
        self, task: Task, keys: Keys, pages: SpanTable, first: int, meta: Meta, worker: LaneWorker
    ) -> None:
        names, wanted = self._names.of(keys, meta.namespace), []
        for start in range(0, len(names), _NAMES_PER_CALL):
            part = names[start : start + _NAMES_PER_CALL]
            missing = worker.connection.missing(part)
            wanted += [start + row for row in missing if start + row >= first]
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
            write = partial(self._write, task, names, parents, pages, first, meta)
            step = max(self._least_blocks, min(self._most_blocks, -(-len(wanted) // WORKERS["write"])))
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
        first: int,
        meta: Meta,
        rows: list[int],
        worker: LaneWorker,
    ) -> None:
        names, staging = [path[row] for row in rows], worker.staging
        with worker.at_pages(task):
            staging.pack(names, [parents[row] for row in rows], pages, [row - first for row in rows])
        worker.connection.write(names, staging.values[: len(rows)], _ttl_s(meta))
        with self._lock:
            self._count("written", len(rows))
            for row in rows:
                task.succeed(row, row + 1)

    def _touch(self, names: list[bytes], worker: LaneWorker) -> None:
        """Marks the path as used from its end, so that the server's LRU evicts descendants first."""
        names = names[::-1]
        for start in range(0, len(names), _NAMES_PER_CALL):
            worker.connection.touch(names[start : start + _NAMES_PER_CALL])
            worker.checkpoint()

    def purge(self, namespace: int = 0, mask: int = 0, prefix: Keys | None = None) -> Transfer:
        """Deletes this identity's blocks whose namespace has these bits under `mask`, after the puts so far.

        With `prefix`, a path from the root, only its last block goes, with all that follow it; and then,
        from the end, those of its blocks that no other path goes through. Side chains go with their blocks.

        The transfer is the first try. If the purge cannot be recorded this raises StoreError, and the
        purge goes on all the same, but a restart would forget it.
        """
        return self.purge_many([(namespace, mask, prefix)])

    def purge_many(self, targets: Iterable[tuple[int, int, Keys | None]]) -> Transfer:
        """Purges each (namespace, mask, prefix), with one write to disk and one scan of the server."""
        purges = [
            Purge(
                self._names.identity,
                int(namespace),
                int(mask),
                () if prefix is None else tuple(prefix[:, 0].tolist()),
            )
            for namespace, mask, prefix in targets
            if prefix is None or len(prefix)
        ]
        if not purges:
            return Transfer()
        with self._lock:  # keeps a retry from starting beside the first try
            self._retry_purges_s = max(self._retry_purges_s, time.monotonic() + self._lanes.timing.retry_s)
        added, unrecorded = self._owed.add(purges)
        with self._lock:
            task = self._start_purges(added)
        if unrecorded:
            raise unrecorded
        return task

    def _start_purges(self, purges: dict[Purge, int]) -> Task:
        task = Task(self._lanes, "write", alone=True)
        task.on_finish = self._note_purge
        self._lanes.submit(task, partial(self._purge, purges))
        return task

    def _purge(self, purges: dict[Purge, int], worker: LaneWorker) -> None:
        for group in by_identity(purges):
            for _ in worker.connection.purge(group):
                worker.checkpoint()
        self._owed.confirm(purges)

    def _note_purge(self, error: str | None) -> None:
        if error or not self._owed:
            self._purge_error = error

    def _retry_purges(self) -> None:
        now_s, lanes = time.monotonic(), self._lanes
        if (
            self._owed
            and now_s >= self._retry_purges_s
            and not any(task.alone for task in lanes.tasks["write"])
        ):
            self._retry_purges_s = now_s + lanes.timing.retry_s
            self._start_purges(self._owed.snapshot())

    def set_enabled(self, on: bool) -> None:
        """While off, the store misses and refuses, and can still purge."""
        self._enabled = on

    def stats(self) -> dict[str, int | float | str]:
        lanes = self._lanes
        with self._lock:
            if lanes.closed or not self._enabled:
                state = "closed" if lanes.closed else "disabled"
            else:
                state = "ok" if self.writable else "read-only" if self._allows("read") else "failed"
            counters = self._health.counters
            return {
                "state": state,
                "pending_reads": len(lanes.tasks["find"]) + len(lanes.tasks["read"]),
                "pending_writes": len(lanes.tasks["write"]),
                "hung_now": sum(worker.hung for worker in lanes.workers),
                **{f"{name}_total": count for name, count in counters.items() if name != "lost_blocks"},
            }

    def close(self, timeout_s: float = 10.0) -> None:
        """Finishes what writes and purges it can within the limit, and ends the threads."""
        deadline_s = time.monotonic() + timeout_s
        with self._lock:
            tasks = [task for tasks in self._lanes.tasks.values() for task in tasks]
        for task in tasks:
            if task.lane == "write":
                task.wait(deadline_s - time.monotonic())
        self._lanes.close(deadline_s - time.monotonic())


def _ttl_s(meta: Meta) -> float | None:
    """The time left to live, by this machine's clock, so that the server's need not agree."""
    return max(0.001, min(meta.expires_s, 2**32) - time.time()) if meta.expires_s else None
