"""One rank's NVMe tier: the store, the order in which its blocks go, and its write budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from radixkv.cache.base import Clock, Match, Request, UsedPath, Written, keys_of
from radixkv.cache.expiry import HELD_RECHECK_S
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.tenants import TenantRules
from radixkv.cache.tiers.measured import MeasuredTier
from radixkv.core import keys as block_keys
from radixkv.core.commands import Result
from radixkv.core.keys import Keys
from radixkv.core.scope import Scope, Selector
from radixkv.policy import BlockTree, Ids, Mark, Shares, Visit, WriteBudget
from radixkv.store import Meta, NvmeStore, Pages, Transfer

_RETRY_SCRUB_S = 1.0


class _Found(NamedTuple):
    kv: int
    points: Sequence[int]
    failed: bool
    done: bool = True

    def wait(self, timeout_s: float) -> None:
        """The disk's index is in memory, so there is nothing to wait for."""


class DiskTier(MeasuredTier):
    name = "nvme"
    is_local = True
    lookup_s = 0.0

    def __init__(
        self,
        store: NvmeStore,
        index: MemoryIndex,
        clock: Clock,
        timeout_s: float,
        drive_writes_per_day: float | None,
    ) -> None:
        super().__init__(store.block_bytes, timeout_s, clock)
        self.store = store
        self._layout, self._rules, self._holds = index.layout, index.rules, index.holds
        self._has_points = index.has_points
        self._evicted_blocks = 0
        self._ttls_are_applied = False
        self._scrub: Transfer | None = None
        self._scrub_error: str | None = None
        self._scrub_is_owed, self._next_scrub_s = False, 0.0
        # The store says what can be read. This index says what is worth keeping, damaged blocks included,
        # so that one is written again at its next use and its descendants stay.
        shares = Shares(index.rules.limits.get(self.name, {}))
        self._order = BlockTree(index.history, store.capacity_blocks, shares=shares)
        self._budget = WriteBudget(
            index.history, store.capacity_blocks, drive_writes_per_day, store.used_blocks
        )
        store.delete(
            self._order.restore(store.runs(), lambda i: Scope.unpacked(store.namespace_of(i)).tenant)
        )
        index.holds.lowest = self
        self.purge([(Selector(tenant), None) for tenant in index.rules.memory_only])

    @property
    def erasures(self) -> tuple[int, str | None]:
        return self._scrub_is_owed + (self._scrub is not None), self._scrub_error

    def hold(self, block_id: int) -> None:
        """Keeps a block, and the resume point after it, until `release`."""
        for held in self._with_point(block_id):
            self._order.hold(held)

    def release(self, block_id: int) -> None:
        for held in self._with_point(block_id):
            self._order.release(held)

    def lookup(self, request: Request, match: Match) -> _Found:
        kv, head = match.kv, keys_of(request, min(match.kv + 1, match.limit))
        if self.store.match(head[kv:]):  # most lookups end here, having hashed one block
            kv += self.store.match(keys_of(request, match.limit)[kv:])
        points = []
        if self._has_points:
            there = self.store.holds(block_keys.points(keys_of(request, kv)[match.usable :]))
            points = (np.flatnonzero(there) + match.usable + 1).tolist()
        hidden = kv == match.kv and self._order.match(head[:, 0]) > match.kv and self._in_trouble()
        return _Found(kv, points, hidden)

    def peek(self, keys: Keys, scope: Scope) -> Transfer:
        found = Transfer()
        found.present = self.store.holds_ids(keys[:, 0])
        return found

    def read(self, keys: Keys, pages: Pages, scope: Scope) -> Transfer:
        return self.store.get(keys, pages)

    def on_short_read(self, unread: Keys, error: str | None) -> str:
        if error in ("corrupt", "io"):
            # Damage comes in stretches. The rest is recomputed now, so all of it is written afresh.
            self._delete(unread[:, 0])
            return "corrupt"
        return "evicted" if error == "missing" else "bypassed"

    def admit(self, path: UsedPath) -> range:
        """The budget is not asked about held blocks, nor at shutdown."""
        keys, meta, visit, held_blocks, now_s = path
        tenant, order = Scope.unpacked(meta.namespace).tenant, self._order
        ids = np.ascontiguousarray(keys[:, 0])
        stop = order.match(ids)
        end = min(len(ids), max(order.shares.room(tenant, order.capacity_blocks), held_blocks))
        if stop < end and self.store.writable:
            stop = end if visit is None else max(stop, held_blocks)
            if visit is not None and stop < end:
                admitted = self._budget.admit(visit, stop, end, now_s)
                if self._has_points and admitted > stop:  # KV is of no use unless it reaches its resume point
                    self._budget.charge(end - admitted)
                    admitted = end
                stop = admitted
        if stop and self._evict(order.insert(ids[:stop], visit, tenant)):
            stop = order.match(ids[:stop])
        if stop and meta.expires_s:
            self.store.renew(ids[:stop], meta.expires_s)
        start = self.store.match(keys[:stop])
        return range(start, stop if self.store.writable else start)

    def write(self, path: UsedPath, start: int, pages: Pages) -> Written:
        stop = self._order.match(path.keys[:, 0])
        if stop <= start:
            return Written(depth=stop)
        parent = int(path.keys[start - 1, 0]) if start else 0
        written = self._put(path.keys[start:stop], path.meta._replace(parent=parent), pages)
        return written._replace(depth=stop)

    def write_point(self, path: UsedPath, mark: Mark | None, pages: Pages) -> Written:
        """A point is written if its KV was admitted. The budget pays for it out of later admissions."""
        ids, order = np.ascontiguousarray(path.keys[:, 0]), self._order
        keys = block_keys.point_pieces(path.keys[-1], len(pages.addresses))
        pieces, tenant = np.ascontiguousarray(keys[:, 0]), Scope.unpacked(path.meta.namespace).tenant
        fits = len(ids) + len(pieces) <= order.shares.room(tenant, order.capacity_blocks)
        if order.match(ids) < len(ids) or not (
            self.store.writable and (fits or path.held_blocks == len(ids))
        ):
            return Written()
        self._evict(order.attach(int(ids[-1]), pieces, mark, tenant))
        if order.match(pieces) < len(pieces):
            return Written()
        if path.meta.expires_s:
            self.store.renew(pieces, path.meta.expires_s)
        written = self._put(keys, path.meta._replace(parent=int(ids[-1])), pages)
        if path.visit is not None and path.held_blocks < len(ids):
            self._budget.charge(written.blocks)
        return written

    def note_arrival(self, tenant: int, now_s: float) -> None:
        self._order.shares.asked(tenant, now_s)

    def note_hit(self, visit: Visit, above_blocks: int, matched_blocks: int) -> None:
        self._budget.served(visit, above_blocks, matched_blocks)

    def expire(self, now_s: float) -> None:
        if now_s and not self._ttls_are_applied:  # a TTL may be new, or shorter, since the last run
            self._ttls_are_applied = True
            for tenant, ttl_s in self._rules.ttls_s.items():
                self.store.cap_expiry(*Selector(tenant).packed, now_s + ttl_s)
        due = self.store.expired(now_s)
        if len(due):
            dropped, held = self._order.expire(due)
            self.store.renew(held, now_s + HELD_RECHECK_S)
            gone = np.setdiff1d(np.concatenate([due, dropped]), held)
            if len(gone):
                self._erase(gone)

    def set_rules(self, rules: TenantRules) -> None:
        self._ttls_are_applied &= rules.ttls_s == self._rules.ttls_s
        self._rules = rules
        self._order.shares.set_limits(rules.limits.get(self.name, {}))
        self._evict(self._order.trim())

    def purge(self, targets: Sequence[tuple[Selector, Keys | None]]) -> None:
        if targets:
            self._erase(np.concatenate([self._remove(*target) for target in targets]))

    def clear(self) -> None:
        for notify in self.on_delete:
            notify(self._order.all_ids())
        self._order.clear()
        self._holds.reapply()
        self.store.clear()

    def set_enabled(self, on: bool) -> None:
        self.store.set_enabled(on)

    def poll(self) -> None:
        """Scrubs run one at a time. One that fails is tried again until it succeeds."""
        super().poll()
        if self._scrub is not None and self._scrub.done:
            self._scrub_error, self._scrub = self._scrub.error, None
            if self._scrub_error:
                self._scrub_is_owed, self._next_scrub_s = True, self._clock.monotonic() + _RETRY_SCRUB_S
        if self._scrub_is_owed and self._scrub is None and self._clock.monotonic() >= self._next_scrub_s:
            self._scrub, self._scrub_is_owed = self.store.scrub(), False

    def known_ids(self) -> Ids:
        return self.store.ids_in(*Selector().packed)

    def stats(self) -> Result:
        size, used = self._layout.block_tokens, self._order.shares.used
        return {
            **self.store.stats(),
            **super().stats(),
            "used_tokens": self.store.used_blocks * size,
            "evicted_tokens_total": self._evicted_blocks * size,
            "refused_tokens_total": self._budget.refused_blocks * size,
            "refused_then_missed_tokens_total": self._budget.missed_blocks * size,
            "partitions": self._rules.partitions(used, size),
        }

    def check(self) -> None:
        self._order.check()
        self.store.check()

    def close(self, timeout_s: float) -> None:
        self.store.close(timeout_s)

    def _remove(self, selector: Selector, prefix: Keys | None) -> Ids:
        """Takes the blocks of a purge out of the order, and returns them."""
        order = self._order
        if prefix is None:
            ids = self.store.ids_in(*selector.packed)
            for head in np.intersect1d(order.heads(), ids):
                order.remove(np.array([head]))
        else:
            # The resume points along the prefix go too, unless held, or they would keep its start alive.
            path = np.ascontiguousarray(prefix[:, 0])
            followers, pieces = order.remove(path), order.side_chains(path, block_keys.point_ids(path))
            ids = np.concatenate([followers, order.prune(np.concatenate([path, pieces]))])
        return ids

    def _with_point(self, block_id: int) -> list[int]:
        point_id = block_keys.point_ids(np.array([block_id], np.uint64)).item()
        return [block_id, point_id] if self._has_points else [block_id]

    def _in_trouble(self) -> bool:
        """Whether a block that cannot be read now may well be there."""
        return not self.store.available or bool(self.store.stats()["hung_now"])

    def _put(self, keys: Keys, meta: Meta, pages: Pages) -> Written:
        """Writes what the store lacks of a chain, whose blocks are the first of `pages`."""
        start, stop = self.store.match(keys), len(keys)
        if start == stop or not self.store.writable:
            return Written()
        for notify in self.on_write:
            notify(np.ascontiguousarray(keys[start:, 0]))
        if start:
            meta = meta._replace(parent=int(keys[start - 1, 0]))
        return Written(self.store.put(keys[start:], pages.take(slice(start, stop)), meta), stop - start)

    def _evict(self, ids: Ids) -> bool:
        if len(ids):
            self._delete(ids)
            self._evicted_blocks += len(ids)
        return len(ids) > 0

    def _erase(self, ids: Ids) -> None:
        """Deletes blocks, and has their bytes overwritten."""
        self._delete(ids)
        self._scrub_is_owed = True
        self.poll()

    def _delete(self, ids: Ids) -> None:
        self.store.delete(ids)
        for notify in self.on_delete:
            notify(ids)
