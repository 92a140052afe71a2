"""The times of an 8B model on an H100, for a tiny model that stands in for it on a CPU.

Each token of the stand-in stands for several of the model's, and time runs SPEED times faster. The figures
for prefill and PCIe are fitted to `radixkv bench restore` on an H200. The others are estimates.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

VARIABLE = "RADIXKV_MODELLED_GPU"  # turns the stand-in on, and holds `Gpu.tokens_each`
METRIC = "modelled_gpu_ms_total"  # by what the GPU did
SPEED = 10  # at 20, two shared cores fall behind on short prompts and on int8
POOL_TOKENS = 412_000
CHUNK_TOKENS = 8192
TOKEN_BYTES = 131_072
STAND_IN_TOKEN_BYTES = 1024
PCIE_BYTES_PER_S = 48e9
DISK_BYTES_PER_S = 5e9
_MEMORY_BYTES_PER_S = 2.8e12
_WEIGHTS_S = 0.001 + 15e9 / _MEMORY_BYTES_PER_S  # the least that a forward pass takes
_TOKEN_S = 23.7e-6
_ATTENDED_PAIR_S = 0.894e-9
# How far the CPU may fall behind the GPU's clock and still make the time up.
_MOST_LAG_S = 0.25


class Gpu(NamedTuple):
    """Takes the stand-in's tokens and bytes, and gives the real seconds that the stand-in must take."""

    tokens_each: float

    @property
    def bytes_each(self) -> float:
        return self.tokens_each * TOKEN_BYTES / STAND_IN_TOKEN_BYTES

    def prefill_s(self, extents: Iterable[tuple[int, int]]) -> float:
        """`extents` has the cached and the new tokens of each request."""
        each = self.tokens_each
        seconds = sum(
            new * each * (_TOKEN_S + _ATTENDED_PAIR_S * each * (cached + new / 2)) for cached, new in extents
        )
        return max(seconds, _WEIGHTS_S) / SPEED

    def decode_s(self, lengths: list[int]) -> float:
        """One step stands for `tokens_each` steps, each of which reads the weights and all the KV."""
        kv_s = sum(lengths) * self.tokens_each * TOKEN_BYTES / _MEMORY_BYTES_PER_S
        return self.tokens_each * (max(_WEIGHTS_S, _TOKEN_S * len(lengths)) + kv_s) / SPEED

    def transfer_s(self, size_bytes: int, bytes_per_s: float) -> float:
        return size_bytes * self.bytes_each / bytes_per_s / SPEED


class GpuClock:
    """The GPU's time, on the monotonic clock. It moves only by the GPU's work, waits and idleness.

    SGLang's overlap scheduler hides its CPU time behind the GPU, and here that time would count SPEED-fold.
    So this clock may lag the real one, and the next wait is shorter by the lag.
    """

    def __init__(self) -> None:
        self._now_s = 0.0
        self.spent_s: defaultdict[str, float] = defaultdict(float)

    def now_s(self) -> float:
        self._move_to(time.monotonic() - _MOST_LAG_S, "cpu")
        return self._now_s

    def wait_until(self, moment_s: float, cause: str) -> None:
        if moment_s > self._now_s:
            self._move_to(moment_s, cause)
            time.sleep(max(0.0, moment_s - time.monotonic()))

    @contextmanager
    def working(self, seconds: float, cause: str) -> Iterator[None]:
        """Work that goes on beside the body. Only what the body waits for beyond it counts as a wait."""
        self._move_to(done_s := self.now_s() + seconds, cause)
        yield
        time.sleep(max(0.0, done_s - time.monotonic()))

    def end_idleness(self) -> None:
        self._now_s = time.monotonic()

    def _move_to(self, moment_s: float, cause: str) -> None:
        if moment_s > self._now_s:
            self.spent_s[cause] += moment_s - self._now_s
            self._now_s = moment_s


clock = GpuClock()
