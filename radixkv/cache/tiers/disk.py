"""One rank's NVMe tier: the store, the order in which its blocks go, and its write budget."""

from collections.abc import Callable

import numpy as np

from radixkv.cache.tenants import PARTITION_MASK, Tenants
from radixkv.cache.tiers.base import Source
from radixkv.policy import BlockTree, History, Ids, Shares, Visit, WriteBudget
from radixkv.store import Meta, NvmeStore, Pages, Transfer

# A block that only a hold keeps from expiring is looked at again after this long.
HELD_RECHECK_S = 60.0


class Disk(Source):
    def __init__(
        self,
        store: NvmeStore,
        history: History,
        tenants: Tenants,
        spans: int,
        span_bytes: int,
        timeout_s: float,
        drive_writes_per_day: float | None,
    ) -> None:
        super().__init__(spans, span_bytes, timeout_s)
        self.store = store
        self.evicted_blocks = 0
        self.on_delete: list[Callable[[Ids], None]] = []
        self.on_write: list[Callable[[Ids], None]] = []
        # The store says what can be read. This tree says what is worth keeping, damaged blocks included,
        # so that one is written again at its next use and its descendants stay.
        self.wanted = BlockTree(history, store.capacity_blocks, shares=Shares(tenants.limits.get("nvme", {})))
        self.budget = WriteBudget(history, store.capacity_blocks, drive_writes_per_day, store.used_blocks)
        store.delete(self.wanted.restore(store.runs(), lambda block_id: store.namespace_of(block_id) >> 32))
        for partition in tenants.memory_only:
            self.purge(partition << 32, PARTITION_MASK)

    def read(self, keys: np.ndarray, pages: Pages, tag: int) -> Transfer:
        return self.store.get(keys, pages)

    def fell_short(self, unread: np.ndarray, error: str | None) -> str:
        if error in ("corrupt", "io"):
            # Damage comes in stretches. The rest is recomputed now, so all of it is written afresh.
            self._delete(unread[:, 0])
        return "corrupt"

    def write(
        self,
        keys: np.ndarray,
        meta: Meta,
        visit: Visit | None,
        held_blocks: int,
        now_s: float,
        pages: Callable[[int, int], Pages],
    ) -> tuple[Transfer | None, int]:
        """Notes the use of a path from the root, and writes what is admitted and missing.

        The budget is not asked about held blocks, nor without a visit. Returns the transfer, if any, and
        its size in blocks.
        """
        partition, wanted = meta.namespace >> 32, self.wanted
        ids = np.ascontiguousarray(keys[:, 0])
        stop = wanted.match(ids)
        end = min(len(ids), max(wanted.shares.room(partition, wanted.capacity_blocks), held_blocks))
        if stop < end and self.store.writable:
            stop = end if visit is None else max(stop, held_blocks)
            if visit is not None and stop < end:
                stop = self.budget.admit(visit, stop, end, now_s)
        if not stop:
            return None, 0
        evicted = wanted.insert(ids[:stop], visit, partition)
        if len(evicted):
            self._delete(evicted)
            self.evicted_blocks += len(evicted)
            stop = wanted.match(ids[:stop])
        if meta.expires_s:
            self.store.renew(ids[:stop], meta.expires_s)
        start = self.store.match(keys[:stop])
        if start == stop or not self.store.writable:
            return None, 0
        for notify in self.on_write:
            notify(ids[start:stop])
        meta = meta._replace(parent=int(ids[start - 1]) if start else 0)
        return self.store.put(keys[start:stop], pages(start, stop), meta), stop - start

    def in_trouble(self) -> bool:
        """Whether a block that cannot be read now may well be there."""
        return not self.store.available or bool(self.store.stats()["hung_now"])

    def expire(self, now_s: float) -> None:
        due = self.store.expired(now_s)
        if len(due):
            dropped, held = self.wanted.expire(due)
            self.store.renew(held, now_s + HELD_RECHECK_S)
            gone = np.setdiff1d(np.concatenate([due, dropped]), held)
            if len(gone):
                self._erase(gone)

    def purge(self, tag: int, mask: int, prefix: np.ndarray | None = None) -> None:
        if prefix is not None:
            path = np.ascontiguousarray(prefix[:, 0])
            self._erase(np.concatenate([self.wanted.remove(path), self.wanted.prune(path)]))
            return
        ids = self.store.ids_in(tag, mask)
        for head in np.intersect1d(self.wanted.heads(), ids):
            self.wanted.remove(np.array([head]))
        self._erase(ids)

    def clear(self) -> None:
        for notify in self.on_delete:
            notify(self.wanted.all_ids())
        self.wanted.clear()
        self.store.clear()

    def _erase(self, ids: Ids) -> None:
        self._delete(ids)
        self.erasures.add("scrub", self.store.scrub)

    def _delete(self, ids: Ids) -> None:
        self.store.delete(ids)
        for notify in self.on_delete:
            notify(ids)
