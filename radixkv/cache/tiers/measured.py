"""What the tiers below host memory have in common: a speed that is measured from their reads."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from radixkv.cache.base import Clock, RestoreCounts
from radixkv.core.commands import Result
from radixkv.core.keys import Keys
from radixkv.core.scope import Scope
from radixkv.policy import Ids
from radixkv.policy.cost import RestoreCost
from radixkv.store import Pages, Transfer

_PROBE_BYTES = 16 << 20
_PROBE_EVERY_S = 1.0


class MeasuredTier(ABC):
    """The part of `base.Tier` that is the same for every medium."""

    def __init__(self, block_bytes: int, timeout_s: float, clock: Clock) -> None:
        self.timeout_s = timeout_s
        self.speed = RestoreCost()
        self.restores = RestoreCounts()
        self.on_write: list[Callable[[Ids], None]] = []
        self.on_delete: list[Callable[[Ids | None], None]] = []
        self._block_bytes, self._clock = block_bytes, clock
        blocks = max(1, _PROBE_BYTES // block_bytes)
        self._scratch = np.frombuffer(mmap.mmap(-1, blocks * block_bytes), np.uint8)
        self._scratch_addresses = (np.arange(blocks) * block_bytes + self._scratch.ctypes.data).astype(
            np.uint64
        )
        self._probe: Transfer | None = None
        self._next_probe_s = 0.0

    @abstractmethod
    def read(self, keys: Keys, pages: Pages, scope: Scope) -> Transfer: ...

    def probe(self, keys: Keys, scope: Scope) -> None:
        if self._probe is None and self._clock.monotonic() >= self._next_probe_s:
            addresses = self._scratch_addresses[: len(keys), None]
            self._probe = self.read(keys[: len(addresses)], Pages(addresses, self._block_bytes), scope)

    def poll(self) -> None:
        probe = self._probe
        if probe is not None and probe.done:
            if probe.error is None and probe.blocks:
                self.speed.observe(probe.blocks * self._block_bytes, probe.elapsed_s)
            self._probe, self._next_probe_s = None, self._clock.monotonic() + _PROBE_EVERY_S

    def stats(self) -> Result:
        return {
            "restores_declined_total": self.restores.declined,
            "restores_timed_out_total": self.restores.timed_out,
            "restores_shared_total": self.restores.shared,
        }
