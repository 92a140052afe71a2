"""The remote store's threads: what runs next, what counts as hung, and when the server is left alone.

Lookups, reads, writes and probes each have threads and connections of their own, so none waits for
another. `lock` guards the tasks and the health, and is never held across a call to the server.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from radixkv.store.health import Health, Stopwatch, Timing
from radixkv.store.remote.backend import Backend, BackendFull, Connection
from radixkv.store.remote.values import Staging
from radixkv.store.transfer import Promise

WORKERS = {"find": 2, "read": 4, "write": 3, "probe": 1}
_SLOW_S = 0.2  # after which a probe asks whether the server is still there
Step = Callable[["LaneWorker"], None]


class Stopped(Exception):
    """The task was given up while one of its steps ran."""


class Task(Promise):
    """Steps that may run side by side, then `last`. Changed only with the lock held."""

    def __init__(self, lanes: "Lanes", lane: str, rows: int = 0, *, alone: bool = False) -> None:
        super().__init__()
        self.lane = lane
        self.alone = alone  # runs after every earlier task of its lane, and before every later one
        self.steps: deque[Step] = deque()
        self.last: Step | None = None
        self.claimed: set[bytes] = set()  # names that this task is about to write
        self.running = 0
        self.touching = 0  # steps that are at the caller's pages
        self.stopped = self.blamed = False
        self.on_finish: Callable[[str | None], None] | None = None  # hears the error, with the lock held
        self._lanes = lanes
        self._good = bytearray(rows + 1)
        self._failed_row = rows + 1

    def cancel(self) -> None:
        with self._lanes.lock:
            self._lanes.stop(self, "cancelled")

    def succeed(self, start: int, end: int) -> None:
        if not self.stopped:
            self._good[start:end] = b"\1" * (end - start)
            self.blocks = self._good.find(0)

    def fail(self, row: int, error: str) -> None:
        """Keeps the error of the earliest row, since that one ends the usable prefix."""
        if not self.stopped and row < self._failed_row:
            self._failed_row, self.error = row, error


class LaneWorker:
    """One thread of a lane, with the connection and the staging memory that its steps use."""

    def __init__(self, lanes: "Lanes", lane: str, staging: Staging) -> None:
        self.lane, self.staging = lane, staging
        self.task: Task | None = None
        self.watch = Stopwatch()
        self._lanes = lanes
        self._connection: Connection | None = None
        self._outages = 0

    @property
    def connection(self) -> Connection:
        if self._outages != self._lanes.outages:  # one from before may be dead without knowing it
            self.disconnect()
        if self._connection is None:
            self._outages = self._lanes.outages
            self._connection = self._lanes.server.connect(self.staging.buffer)
        return self._connection

    @property
    def hung(self) -> bool:
        """Whether the step is overdue. A purge never is, since one call may search a whole server."""
        return self.task is not None and not self.task.alone and self.watch.hung

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(Exception):
                connection.close()

    def checkpoint(self) -> None:
        """Ends the step if its task was stopped, and else gives its next call a fresh time limit."""
        if self.task is None or self.task.stopped:
            raise Stopped
        self.watch = Stopwatch()

    @contextlib.contextmanager
    def at_pages(self, task: Task) -> Iterator[None]:
        """Keeps the task from being done while the step touches the caller's pages."""
        with self._lanes.lock:
            self.checkpoint()
            task.touching += 1
        try:
            yield
        finally:
            with self._lanes.lock:
                task.touching -= 1
                self._lanes.settle(task)


class Lanes:
    def __init__(self, server: Backend, timing: Timing, staging: Callable[[], Staging]) -> None:
        self.lock = threading.Lock()
        self.server, self.timing = server, timing
        self.health = Health(f"Remote store {server.name}", "server", timing)
        self.tasks: dict[str, dict[Task, None]] = {lane: {} for lane in WORKERS}  # oldest first
        self.closed = False
        self.outages = 0
        self.on_tick: Callable[[], None] | None = None  # called with the lock held
        self.workers = [
            LaneWorker(self, lane, staging()) for lane, count in WORKERS.items() for _ in range(count)
        ]
        self._work = {lane: threading.Condition(self.lock) for lane in WORKERS}
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(
                target=self._serve, args=[worker], name=f"radixkv-remote-{worker.lane}", daemon=True
            )
            for worker in self.workers
        ]
        self._threads.append(threading.Thread(target=self._watch, name="radixkv-remote-watch", daemon=True))
        with self.lock:
            self._start_probe()
        for thread in self._threads:
            thread.start()

    def allows(self, task: Task) -> bool:
        """Whether the breakers let the task run. A server that refuses writes can still delete."""
        kind = "write" if task.lane == "write" and not task.alone else "read"
        return not self.closed and (task.lane == "probe" or self.health.allows(kind))

    def submit(self, task: Task, *steps: Step) -> None:
        """Queues steps of a new task, or of one that is under way. The caller holds the lock."""
        if not self.allows(task):
            self.stop(task, "unavailable")
        if not task.stopped:
            self.tasks[task.lane][task] = None
            task.steps += steps
            self._work[task.lane].notify(len(steps))

    def stop(self, task: Task, error: str) -> None:
        """Gives the task up: it is done once no step is at its pages. The caller holds the lock."""
        if not task.done:
            task.fail(task.blocks, error)
            task.stopped, task.last = True, None
            task.steps.clear()
        self.settle(task)

    def settle(self, task: Task) -> None:
        idle = not (task.steps or task.last or task.running)
        if not task.done and (idle or (task.stopped and not task.touching)):
            if task.on_finish:
                task.on_finish(task.error)
            task.finish(task.error)
        if idle:
            self.tasks[task.lane].pop(task, None)
            if task.lane == "write" and self.tasks["write"]:
                self._work["write"].notify_all()

    def close(self, timeout_s: float) -> None:
        with self.lock:
            self.closed = True
            for lane, tasks in self.tasks.items():
                for task in list(tasks):
                    self.stop(task, "cancelled")
                self._work[lane].notify_all()
        self._ended.set()
        # Briefly, since a thread in a hung call holds nothing of the caller's.
        deadline_s = time.monotonic() + min(timeout_s, 0.5)
        for thread in self._threads:
            thread.join(max(0, deadline_s - time.monotonic()))
        self.health.flush_log()

    def _next(self, lane: str) -> tuple[Task, Step] | None:
        for place, task in enumerate(self.tasks[lane]):
            if task.alone and place:
                break
            if task.steps:
                return task, task.steps.popleft()
            if task.last and not task.running:
                step, task.last = task.last, None
                return task, step
            if task.alone:
                break
        return None

    def _serve(self, worker: LaneWorker) -> None:
        while True:
            with self.lock:
                while not self.closed and (found := self._next(worker.lane)) is None:
                    self._work[worker.lane].wait()
                if self.closed or found is None:
                    break
                task, step = found
                worker.task, worker.watch = task, Stopwatch()
                task.running += 1
            failure = None
            try:
                step(worker)
            except Stopped:
                pass
            except BackendFull as error:
                failure = ("full", str(error))
            except Exception as error:  # whatever went wrong, the worker and the pages must come back
                failure = ("io", str(error) or repr(error))
                worker.disconnect()
            with self.lock:
                worker.task = None
                task.running -= 1
                if failure:
                    self._blame(task, *failure)
                self.settle(task)
                if task.done and not (task.stopped or task.lane == "probe"):
                    self.health.breakers["write" if task.lane == "write" else "read"].succeed()
        worker.disconnect()

    def _blame(self, task: Task, error: str, cause: str) -> None:
        """Stops a task that failed, and counts it against the server once, however many steps fail."""
        self.stop(task, error)
        if task.blamed or self.closed:
            return
        task.blamed, health = True, self.health
        kind = "write" if task.lane == "write" else "read"
        if task.lane != "probe":
            health.counters[f"{kind}_errors"] += 1
            health.fail(kind, cause)
            self._start_probe()
        elif health.breakers["read"].tripped:
            health.breakers["read"].trip()  # only to wait longer
        else:
            health.trip("read", cause)
        for tasks in self.tasks.values():
            for other in [other for other in tasks if not self.allows(other)]:
                self.stop(other, "unavailable")

    def _start_probe(self) -> None:
        if not self.tasks["probe"]:
            self.submit(Task(self, "probe"), self._probe)

    def _probe(self, worker: LaneWorker) -> None:
        worker.connection.ping()
        with self.lock:
            worker.checkpoint()
            for kind, breaker in self.health.breakers.items():
                if breaker.due:
                    self.outages += kind == "read"
                    self.health.recover(kind)

    def _watch(self) -> None:
        reads, writes = self.health.breakers["read"], self.health.breakers["write"]
        asked_s = 0.0
        while not self._ended.wait(self.timing.tick_s):
            with self.lock:
                now_s = time.monotonic()
                slow = self._give_up_hung_steps(now_s) > _SLOW_S and now_s - asked_s > self.timing.retry_s
                if reads.due or (not reads.tripped and (writes.due or slow)):
                    asked_s = now_s
                    self._start_probe()
                if self.on_tick:
                    self.on_tick()
            self.health.flush_log()

    def _give_up_hung_steps(self, now_s: float) -> float:
        """Fails the tasks of overdue steps, and returns how long the slowest step has taken."""
        well = set()
        for worker in self.workers:
            known = worker.hung
            if not (worker.task and worker.watch.overdue(now_s, self.timing) and worker.hung):
                well.add(worker.lane)
            elif not known:
                self.health.counters["hung_calls"] += 1
                self._blame(worker.task, "io", self.timing.no_answer)
        for task in [task for lane in WORKERS.keys() - well for task in self.tasks[lane]]:
            self.stop(task, "unavailable")  # no thread is left to run it
        return max((worker.watch.waited_s for worker in self.workers if worker.task), default=0.0)
