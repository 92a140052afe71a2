"""What the tiers below host memory have in common: a measured speed, and deletions to confirm."""

import mmap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

import numpy as np

from radixkv.policy.cost import RestoreCost
from radixkv.store import Pages, Transfer

_PROBE_BYTES = 16 << 20
_RETRY_S = 1.0


class Erasures:
    """Runs one at a time. One that fails is tried again until it succeeds."""

    def __init__(self) -> None:
        self.error: str | None = None
        self._waiting: dict[Hashable, Callable[[], Transfer]] = {}
        self._running: tuple[Hashable, Callable[[], Transfer], Transfer] | None = None
        self._next_s = 0.0

    def __len__(self) -> int:
        return len(self._waiting) + (self._running is not None)

    def add(self, name: Hashable, start: Callable[[], Transfer]) -> None:
        """Those of one name that have not started count as one."""
        self._waiting[name] = start
        self.poll()

    def poll(self) -> None:
        if self._running is not None:
            name, start, transfer = self._running
            if not transfer.done:
                return
            self._running, self.error = None, transfer.error
            if transfer.error:
                self._waiting[name], self._next_s = start, time.monotonic() + _RETRY_S
        if self._waiting and time.monotonic() >= self._next_s:
            name = next(iter(self._waiting))
            start = self._waiting.pop(name)
            self._running = name, start, start()


class Source(ABC):
    """Nothing here touches the tree, so ranks are free to differ."""

    def __init__(self, spans: int, span_bytes: int, timeout_s: float) -> None:
        self.timeout_s = timeout_s  # the longest that a request waits for a read
        self.block_bytes = spans * span_bytes
        self.speed = RestoreCost()
        self.erasures = Erasures()
        self.declined = self.timed_out = self.shared = 0  # restores
        blocks = max(1, _PROBE_BYTES // self.block_bytes)
        self._scratch = np.frombuffer(mmap.mmap(-1, blocks * self.block_bytes), np.uint8)
        offsets = np.arange(blocks * spans, dtype=np.uint64).reshape(blocks, spans) * np.uint64(span_bytes)
        self._scratch_pages = Pages(offsets + np.uint64(self._scratch.ctypes.data), span_bytes)
        self._probe: Transfer | None = None
        self._next_probe_s = 0.0

    @abstractmethod
    def read(self, keys: np.ndarray, pages: Pages, tag: int) -> Transfer: ...

    @abstractmethod
    def fell_short(self, unread: np.ndarray, error: str | None) -> str:
        """A read has ended before these keys. Returns the request's `miss_reason`."""

    def probe(self, keys: np.ndarray, tag: int) -> None:
        """Times a read that no request waits for, so that a store judged slow is seen to recover."""
        if self._probe is None and time.monotonic() >= self._next_probe_s:
            addresses, span_bytes = self._scratch_pages
            keys = keys[: len(addresses)]
            self._probe = self.read(keys, Pages(addresses[: len(keys)], span_bytes), tag)

    def poll(self) -> None:
        self.erasures.poll()
        probe = self._probe
        if probe is not None and probe.done:
            if probe.error is None and probe.blocks:
                self.speed.observe(probe.blocks * self.block_bytes, probe.elapsed_s)
            self._probe, self._next_probe_s = None, time.monotonic() + _RETRY_S

    def restore_counts(self) -> dict[str, int]:
        return {
            "restores_declined_total": self.declined,
            "restores_timed_out_total": self.timed_out,
            "restores_shared_total": self.shared,
        }
