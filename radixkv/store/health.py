"""The breaker and the counters: what the store concludes from failures, and what it says about them."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass

logger = logging.getLogger("radixkv.store")

COUNTERS = (
    "read_blocks",
    "read_bytes",
    "written_blocks",
    "written_bytes",
    "refused_blocks",
    "corrupt_blocks",
    "lost_blocks",
    "read_errors",
    "write_errors",
    "hung_calls",
    "breaker_trips",
)
FAILURES_TO_TRIP = 3
_QUIET_S = 60.0


@dataclass(frozen=True)
class Timing:
    hang_s: float = 5.0  # a call that takes longer is hung
    inspect_s: float = 1.0  # how often the folder is checked for deleted files
    retry_s: float = 1.0  # the wait before a failed disk is tried again; it doubles with each relapse
    max_retry_s: float = 30.0
    write_wait_s: float = 0.1  # the longest that reads may keep every write from starting

    @property
    def tick_s(self) -> float:
        return min(0.1, self.write_wait_s, self.hang_s / 4)

    @property
    def no_answer(self) -> str:
        return f"no answer in {self.hang_s:g} s"


class Stopwatch:
    """Times a call by the watchdog's ticks, so that a pause of the whole process is not taken for a hang."""

    def __init__(self) -> None:
        self.hung = False
        self._seen_s = time.monotonic()
        self.waited_s = 0.0

    def overdue(self, now_s: float, timing: Timing) -> bool:
        """Counts one tick, and says whether the call has taken too long."""
        self.waited_s += min(now_s - self._seen_s, 2 * timing.tick_s)
        self._seen_s = now_s
        self.hung |= self.waited_s > timing.hang_s
        return self.hung


class Breaker:
    """Switches reads or writes off after failures in a row."""

    def __init__(self, timing: Timing) -> None:
        self.tripped = False
        self.retry_at_s = 0.0
        self.failures = 0
        self._timing = timing
        self._wait_s = timing.retry_s

    @property
    def due(self) -> bool:
        """Whether it is time to try again."""
        return self.tripped and time.monotonic() >= self.retry_at_s

    def succeed(self) -> None:
        self.failures, self._wait_s = 0, self._timing.retry_s

    def trip(self) -> None:
        self.tripped = True
        self.retry_at_s = time.monotonic() + self._wait_s
        self._wait_s = min(2 * self._wait_s, self._timing.max_retry_s)

    def retry(self) -> None:
        """Switches back on. One more failure trips it again, since a probe proves little."""
        self.tripped, self.failures = False, FAILURES_TO_TRIP - 1


class Health:
    def __init__(self, name: str, medium: str, timing: Timing) -> None:
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.breakers = {"read": Breaker(timing), "write": Breaker(timing)}
        self._name, self._medium = name, medium
        self._said_s: dict[str, float] = {}
        self._unsaid: deque[str] = deque()
        self._logging = threading.Lock()

    def allows(self, kind: str) -> bool:
        """Whether this kind of I/O is on. Writes are off whenever reads are."""
        return not (self.breakers["read"].tripped or self.breakers[kind].tripped)

    def say(self, topic: str, message: str) -> None:
        """Queues a line for the log, at most one a minute on each topic."""
        now_s = time.monotonic()
        if now_s - self._said_s.get(topic, -_QUIET_S) >= _QUIET_S:
            self._said_s[topic] = now_s
            self._unsaid.append(message)

    def flush_log(self) -> None:
        """Logs the queued lines. Call it without the store's lock: the log may be on the failing disk."""
        with self._logging:
            while self._unsaid:
                logger.warning("%s: %s", self._name, self._unsaid.popleft())

    def fail(self, kind: str, cause: str) -> None:
        self.breakers[kind].failures += 1
        self.say(f"{kind} failure", f"a {kind} failed: {cause}")
        if self.breakers[kind].failures >= FAILURES_TO_TRIP:
            self.trip(kind, cause)

    def trip(self, kind: str, cause: str) -> None:
        if not self.breakers[kind].tripped:
            self.counters["breaker_trips"] += 1
            effect = "switched off" if kind == "read" else "writes are switched off"
            self.say(f"{kind} trip", f"{effect} until the {self._medium} recovers: {cause}")
            self.breakers[kind].trip()

    def recover(self, kind: str) -> None:
        if self.breakers[kind].tripped:
            self.breakers[kind].retry()
            self.say(f"{kind} recovery", f"the {self._medium} answers again, so {kind}s resume")
