"""One rank's view of the tier that a stage shares. Its server evicts; we only look up, read and write."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from radixkv.cache.base import Clock, Match, Request, UsedPath, Written, keys_of
from radixkv.cache.tenants import TenantRules
from radixkv.cache.tiers.measured import MeasuredTier
from radixkv.core import keys as block_keys
from radixkv.core.commands import Result
from radixkv.core.keys import NO_KEYS, Keys
from radixkv.core.scope import Scope, Selector
from radixkv.policy import Ids, Mark, Visit
from radixkv.policy.cost import RestoreCost
from radixkv.store import Pages, Transfer
from radixkv.store.remote import RemoteStore

_MOST_LOOKUPS = 1024


@dataclass(slots=True)
class _RemoteLookup:
    match: Match
    blocks: Transfer
    resume_points: Transfer

    @property
    def done(self) -> bool:
        return self.blocks.done and self.resume_points.done

    @property
    def failed(self) -> bool:
        return self.blocks.error not in (None, "missing") or self.resume_points.error is not None

    @property
    def kv(self) -> int:
        return self.match.kv + self.blocks.blocks

    @property
    def points(self) -> list[int]:
        return (np.flatnonzero(self.resume_points.present) + self.match.usable + 1).tolist()

    @property
    def elapsed_s(self) -> float:
        return max(self.blocks.elapsed_s, self.resume_points.elapsed_s)

    def wait(self, timeout_s: float) -> None:
        (self.resume_points if self.blocks.done else self.blocks).wait(timeout_s)


class RemoteTier(MeasuredTier):
    name = "remote"
    is_local = False

    def __init__(self, store: RemoteStore, block_bytes: int, clock: Clock, timeout_s: float) -> None:
        super().__init__(block_bytes, timeout_s, clock)
        self._store = store
        self._lookup_cost = RestoreCost()
        self._lookups: list[_RemoteLookup] = []

    @property
    def lookup_s(self) -> float:
        """A lookup that hangs shows at once."""
        oldest = next((lookup for lookup in self._lookups if not lookup.done), None)
        return max(self._lookup_cost.latency_s, oldest.elapsed_s if oldest else 0.0)

    @property
    def erasures(self) -> tuple[int, str | None]:
        return self._store.purges_owed, self._store.purge_error

    def lookup(self, request: Request, match: Match) -> _RemoteLookup | None:
        if not self._store.available or len(self._lookups) >= _MOST_LOOKUPS:
            return None
        state, keys = request.radixkv, keys_of(request, match.limit)
        blocks, points = self._store.find(keys[match.kv :], state.scope.packed), Transfer()
        if state.layout.point_bytes:
            points = self._store.holds(block_keys.points(keys[match.usable :]), state.scope.packed)
        self._lookups.append(_RemoteLookup(match, blocks, points))
        return self._lookups[-1]

    def peek(self, keys: Keys, scope: Scope) -> Transfer:
        return self._store.holds(keys, scope.packed)

    def read(self, keys: Keys, pages: Pages, scope: Scope) -> Transfer:
        return self._store.get(keys, pages, scope.packed)

    def on_short_read(self, unread: Keys, error: str | None) -> str:
        return {"corrupt": "corrupt", "missing": "evicted"}.get(error or "", "deadline")

    def admit(self, path: UsedPath) -> range:
        """Only the server knows what it lacks."""
        return range(len(path.keys) if self._store.available else 0)

    def write(self, path: UsedPath, start: int, pages: Pages) -> Written:
        """The blocks before `start` are renewed."""
        if not self._store.available:
            return Written()
        blocks = len(path.keys)
        return Written(self._store.put(path.keys, pages, path.meta, start), blocks - start, blocks)

    def write_point(self, path: UsedPath, mark: Mark | None, pages: Pages) -> Written:
        if not self._store.available:
            return Written()
        keys = block_keys.point_pieces(path.keys[-1], len(pages.addresses))
        meta = path.meta._replace(parent=int(path.keys[-1, 0]))
        return Written(self._store.put(keys, pages, meta), len(keys))

    def note_arrival(self, tenant: int, now_s: float) -> None:
        """The server knows no tenants."""

    def note_hit(self, visit: Visit, above_blocks: int, matched_blocks: int) -> None:
        """The server has no write budget."""

    def expire(self, now_s: float) -> None:
        """The server expires blocks by itself."""

    def set_rules(self, rules: TenantRules) -> None:
        """The server has no quotas, and gets a block's TTL with the block."""

    def purge(self, targets: Sequence[tuple[Selector, Keys | None]]) -> None:
        for notify in self.on_delete:
            notify(None)
        self._store.purge_many((*selector.packed, prefix) for selector, prefix in targets)

    def clear(self) -> None:
        self.purge([(Selector(), None)])

    def set_enabled(self, on: bool) -> None:
        self._store.set_enabled(on)

    def poll(self) -> None:
        super().poll()
        lookups, self._lookups = self._lookups, []
        for lookup in lookups:
            if lookup.done:
                self._lookup_cost.observe(1, lookup.elapsed_s)
            else:
                self._lookups.append(lookup)

    def known_ids(self) -> Ids:
        return NO_KEYS[:, 0]

    def stats(self) -> Result:
        return {**self._store.stats(), **super().stats()}

    def check(self) -> None:
        """It keeps no index."""

    def close(self, timeout_s: float) -> None:
        self._store.close(timeout_s)
