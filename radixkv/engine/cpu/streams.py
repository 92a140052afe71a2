"""Stand-ins for CUDA's streams and events.

A copy queued on a late stream does not run until something waits for it, or has polled it in vain.
So code that reads a page without waiting sees stale bytes every time, where a GPU would show them rarely.
On a modelled GPU, a stream's work is also due at a time, and a wait for it lasts until then.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from radixkv.engine.cpu.modelled import clock

_lock = threading.RLock()
_local = threading.local()
_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


class Stream:
    device = "cpu"

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.late = False
        self.submitted = 0
        self.completed = 0
        self.busy_s = 0.0
        self.due_s = 0.0
        self._queue: deque[Callable[[], None]] = deque()
        with _lock:
            _streams.add(self)

    def submit(self, work: Callable[[], None]) -> None:
        with _lock:
            self._queue.append(work)
            self.submitted += 1
            if not self.late:
                self.synchronize()

    def run_until(self, position: int) -> None:
        with _lock:
            while self.completed < position:
                started = time.perf_counter()
                self.completed += 1
                self._queue.popleft()()
                self.busy_s += time.perf_counter() - started

    def synchronize(self) -> None:
        self.run_until(self.submitted)
        clock.wait_until(self.due_s, "copies")

    def query(self) -> bool:
        return self.completed == self.submitted and not (self.due_s and self.due_s > clock.now_s())

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        stream.record_event().wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event


_default = Stream()


def current_stream(device: object = None) -> Stream:
    return getattr(_local, "stream", _default)


def synchronize(device: object = None) -> None:
    with _lock:
        for stream in list(_streams):
            stream.synchronize()


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = current_stream()
        _local.stream = self._stream or self._previous

    def __exit__(self, *exception: object) -> None:
        _local.stream = self._previous


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timed = enable_timing
        self._stream = _default
        self._position = 0
        self._polled = False
        self._busy_s = 0.0
        self._due_s = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or current_stream()
        if self._timed:
            self._stream.submit(self._stamp)
        self._position, self._due_s = self._stream.submitted, self._stream.due_s
        self._polled = False

    def _stamp(self) -> None:
        self._busy_s = self._stream.busy_s

    def query(self) -> bool:
        if self._due_s and self._due_s > clock.now_s():
            return False
        if self._polled or self._due_s:
            self.synchronize()
        self._polled = True
        return self._stream.completed >= self._position

    def synchronize(self) -> None:
        self._stream.run_until(self._position)
        clock.wait_until(self._due_s, "copies")

    def wait(self, stream: Stream | None = None) -> None:
        """A late stream's wait delays that stream alone."""
        stream = stream or current_stream()
        if stream.late:
            self._stream.run_until(self._position)
            stream.due_s = max(stream.due_s, self._due_s)
        else:
            self.synchronize()

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds that the stream worked between the two events; lateness is not counted."""
        end.synchronize()
        return (end._busy_s - self._busy_s) * 1000
