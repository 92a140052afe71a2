"""Copies blocks from host memory to the stores while they are still in use, so that eviction never waits."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from radixkv.cache.tiers.disk import Disk
from radixkv.cache.tiers.remote import Remote
from radixkv.engine.scheduler.events import Announcer
from radixkv.engine.scheduler.host_pool import HostPool
from radixkv.engine.scheduler.ranks import Ranks
from radixkv.engine.scheduler.tree import FULL, LEVELS, Node, PolicyTree
from radixkv.policy import Policy, Visit
from radixkv.store import Meta, Pages, Transfer

# An offer beyond this many is forgotten. Its blocks are offered again at their next use.
_MOST_OFFERS = 1024
_PROMPT_WRITE_S = 0.5


@dataclass(slots=True)
class _Write:
    transfers: list[Transfer]  # none on a rank that had nothing to write while another did
    blocks: int
    node: Node
    lock: Any
    started_s: float


def _can_store(node: Node) -> bool:
    return node.storable and node.backuped and node.keys is not None


class Demotion:
    def __init__(
        self, tree: PolicyTree, host: HostPool, disk: Disk | None, remote: Remote | None, ranks: Ranks
    ) -> None:
        self._tree, self._host, self._disk, self._remote, self._ranks = tree, host, disk, remote, ranks
        self._announcers: dict[str, Announcer] = {}
        if tree.kv_events.enabled and disk is not None:
            self._announcers["nvme"] = Announcer(tree.kv_events, "nvme")
            disk.on_delete.append(self._announcers["nvme"].removed)
        if tree.kv_events.enabled and remote is not None:
            self._announcers["remote"] = Announcer(tree.kv_events, "remote")
            remote.on_purge.append(self._announcers["remote"].forget)
        self._offers: deque[tuple[Node, Visit]] = deque(maxlen=_MOST_OFFERS)
        self._writes: deque[_Write] = deque()
        self._blocks_in_flight = 0
        # A write locks its pages. The cap keeps a hung disk from locking the whole pool.
        self._most_blocks_in_flight = host.pool.size // tree.page_size // 2

    def __len__(self) -> int:
        return len(self._offers) + len(self._writes)

    def offer(self, node: Node, visit: Visit) -> None:
        """A request used the path down to `node`. The disk hears of GPU and host hits this way too."""
        self._offers.append((node, visit))

    def frees_pages_soon(self) -> bool:
        """Whether writes hold host pages, and none has taken long enough to be in doubt."""
        if not self._writes:
            return False
        return bool(self._ranks.least([time.monotonic() - self._writes[0].started_s < _PROMPT_WRITE_S])[0])

    def poll(self, now_s: float) -> None:
        if self._writes:
            done = self._ranks.least([all(t.done for t in w.transfers) for w in self._writes])
            for is_done in done:
                write = self._writes.popleft()
                if is_done:
                    self._blocks_in_flight -= write.blocks
                    self._tree.dec_host_lock_ref(write.node.id, write.lock)
                else:
                    self._writes.append(write)
        while self._offers and self._blocks_in_flight < self._most_blocks_in_flight:
            node, visit = self._offers[0]
            path = self._path_in_host_memory(node)
            if any(step.write_through_pending_id is not None for step in path):
                return  # the copy from the GPU has not landed
            self._offers.popleft()
            self._write(path, visit, now_s)

    def settle(self, now_s: float, timeout_s: float) -> None:
        """Waits for the writes that are queued or running."""
        deadline_s = time.monotonic() + timeout_s
        self.poll(now_s)
        while self._writes and self._ranks.least([time.monotonic() < deadline_s])[0]:
            time.sleep(0.002)
            self.poll(now_s)

    def write_hottest(self, now_s: float, timeout_s: float) -> None:
        """At shutdown: writes what the disk lacks, hottest first, whatever the budget had refused."""
        if self._disk is None:
            return
        deadline_s = time.monotonic() + timeout_s
        order = Policy(self._tree.history)
        for node in self._tree.nodes():
            if _can_store(node) and not any(map(_can_store, node.children.values())):
                order.add(node.id, node.mark)
        coldest_first = list(iter(order.pop, None))
        # Within half the disk, the colder paths written last cannot push out the hotter ones.
        room_blocks = self._disk.store.capacity_blocks // 2
        while coldest_first and room_blocks > 0 and self._ranks.least([time.monotonic() < deadline_s])[0]:
            if self._blocks_in_flight >= self._most_blocks_in_flight:
                self.settle(now_s, deadline_s - time.monotonic())
            leaf = self._tree.node_by_id(coldest_first.pop())
            room_blocks -= self._write(self._path_in_host_memory(leaf), None, now_s)
        self.settle(now_s, deadline_s - time.monotonic())

    def abandon(self) -> None:
        """Before a flush drops the tree. Pages that a write may still read go to quarantine."""
        for write in self._writes:
            for transfer in write.transfers:
                transfer.cancel()
            self._host.free_after(write.transfers, self._host_indices(self._tree.path(write.node)))
        self._offers.clear()
        self._writes.clear()
        self._blocks_in_flight = 0

    def _path_in_host_memory(self, node: Node) -> list[Node]:
        while not self._tree.has(node):
            node = node.parent
        path = self._tree.path(node)
        for depth, step in enumerate(path):
            if not _can_store(step):
                return path[:depth]
        return path

    @staticmethod
    def _host_indices(path: list[Node]) -> torch.Tensor:
        return torch.cat([node.component_data[FULL].host_value for node in path])

    def _write(self, path: list[Node], visit: Visit | None, now_s: float) -> int:
        if not path:
            return 0
        keys = np.concatenate([node.keys for node in path])
        if visit is not None:
            keys = keys[: visit.spans[-1][0]]  # another sample of the request may have ended since
        size, leaf = self._tree.page_size, path[-1]
        meta = Meta(parent=0, namespace=leaf.tag, expires_s=leaf.expires_s)

        def pages(start: int, stop: int) -> Pages:
            return self._host.pages(self._host_indices(path)[start * size : stop * size])

        transfers, blocks = [], 0
        if self._disk is not None:
            held = self._tree.holds.deepest(keys[:, 0], LEVELS["nvme"])[0]
            transfer, blocks = self._disk.write(keys, meta, visit, held, now_s, pages)
            transfers += [transfer] if transfer else []
            if "nvme" in self._announcers:
                self._announcers["nvme"].stored(path, self._disk.wanted.match(keys[:, 0]))
        # At shutdown there is no visit, and the remote tier has had every path already.
        if self._remote is not None and visit is not None and self._remote.usable:
            transfers.append(self._remote.store.put(keys, pages(0, len(keys)), meta))
            blocks = len(keys)
            if "remote" in self._announcers:
                self._announcers["remote"].stored(path, blocks)
        blocks = -self._ranks.least([-blocks])[0]
        if blocks:
            # Only leaves are evicted, so the lock on the last node holds its ancestors too.
            lock = self._tree.inc_host_lock_ref(leaf.id).to_dec_params()
            self._writes.append(_Write(transfers, blocks, leaf, lock, time.monotonic()))
            self._blocks_in_flight += blocks
        return blocks
