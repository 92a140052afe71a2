"""One rank's view of the tier that a stage shares. Its server evicts; we only look up, read and write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from radixkv.cache.tiers.base import Source
from radixkv.policy.cost import RestoreCost
from radixkv.store import Pages, Transfer

_MOST_LOOKUPS = 1024


class Remote(Source):
    def __init__(self, store: Any, spans: int, span_bytes: int, timeout_s: float) -> None:
        super().__init__(spans, span_bytes, timeout_s)
        self.store = store
        self.on_purge: list[Callable[[], None]] = []
        self._lookup_cost = RestoreCost()
        self._lookups: list[Transfer] = []

    @property
    def usable(self) -> bool:
        """Until a purge is confirmed, the server may hold blocks that must not be served."""
        return self.store.available and not self.erasures

    @property
    def lookup_s(self) -> float:
        """What a lookup can be expected to take. One that hangs shows at once."""
        oldest = next((lookup for lookup in self._lookups if not lookup.done), None)
        return max(self._lookup_cost.latency_s, oldest.elapsed_s if oldest else 0.0)

    def look_up(self, keys: np.ndarray, tag: int) -> Transfer | None:
        if not self.usable or len(self._lookups) >= _MOST_LOOKUPS:
            return None
        self._lookups.append(self.store.find(keys, tag))
        return self._lookups[-1]

    def read(self, keys: np.ndarray, pages: Pages, tag: int) -> Transfer:
        return self.store.get(keys, pages, tag)

    def fell_short(self, unread: np.ndarray, error: str | None) -> str:
        return {"corrupt": "corrupt", "missing": "evicted"}.get(error or "", "deadline")

    def purge(self, tag: int, mask: int, prefix: np.ndarray | None = None) -> None:
        name = tag, mask, None if prefix is None else prefix[-1].tobytes()
        self.erasures.add(name, partial(self.store.purge, tag, mask, prefix))
        for notify in self.on_purge:
            notify()

    def poll(self) -> None:
        super().poll()
        lookups, self._lookups = self._lookups, []
        for lookup in lookups:
            if lookup.done:
                self._lookup_cost.observe(1, lookup.elapsed_s)
            else:
                self._lookups.append(lookup)
