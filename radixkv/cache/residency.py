"""Tells routers which blocks this replica holds, and where: all of them once, and then the changes."""

import itertools
from collections.abc import Sequence

import numpy as np

from radixkv.cache.base import GPU, HOST, PENDING_DELETE, Node, Tier
from radixkv.cache.memory import MemoryIndex
from radixkv.core import messages
from radixkv.core.keys import point_ids
from radixkv.policy import Ids

_NOWHERE = (None, None)


class ResidencyFeed:
    def __init__(self, index: MemoryIndex, tiers: Sequence[Tier]) -> None:
        self._index = index
        self._disk = next((tier for tier in tiers if tier.is_local), None)
        self._serials = itertools.count(1)
        self._on_disk: dict[int, bool] = {}  # the changes since the last event
        if self._disk is not None:
            self._disk.on_write.append(lambda ids: self._note(ids, True))
            self._disk.on_delete.append(lambda ids: self._note(ids, False))

    @property
    def watched(self) -> bool:
        return self._index.changed is not None

    def stop(self) -> None:
        self._index.changed = None

    def everything(self) -> messages.Residency:
        self._index.changed, self._on_disk = {}, {}
        nodes = self._index.tree.nodes()
        for node in nodes:
            node.state.published = _NOWHERE
        event = self._moves(nodes, complete=True)
        if self._disk is not None:
            event.nvme = self._disk.known_ids().tobytes()
        return event

    def changes(self) -> messages.Residency | None:
        changed = self._index.changed or {}
        nodes = [node for node in changed.values() if self._place(node) != node.state.published]
        changed.clear()
        if not (nodes or self._on_disk):
            return None
        event = self._moves(nodes, complete=False)
        ids = np.fromiter(self._on_disk, np.uint64, len(self._on_disk))
        there = np.fromiter(self._on_disk.values(), np.bool_, len(ids))
        event.nvme, event.nvme_gone, self._on_disk = ids[there].tobytes(), ids[~there].tobytes(), {}
        return event

    def _note(self, ids: Ids | None, there: bool) -> None:
        if self.watched and ids is not None:
            self._on_disk.update(dict.fromkeys(ids.tolist(), there))

    def _place(self, node: Node) -> tuple[int | None, int | None]:
        """The highest levels that hold the node's KV and its resume point."""
        state, tree = node.state, self._index.tree
        if not len(state.keys) or state.scope == PENDING_DELETE or tree.find(node.id) is None:
            return _NOWHERE
        return HOST if node.evicted else GPU, tree.point_level(node) if self._index.has_points else None

    def _moves(self, nodes: list[Node], complete: bool) -> messages.Residency:
        runs: dict[int | None, list[bytes]] = {None: [], HOST: [], GPU: []}
        for node in nodes:
            state = node.state
            (kv_was, point_was), state.published = state.published, self._place(node)
            kv, point = state.published
            if kv != kv_was:
                runs[kv].append(state.keys[:, 0].tobytes())
            if point != point_was:
                runs[point].append(point_ids(state.keys[-1:, 0]).tobytes())
        gone, host, gpu = map(b"".join, runs.values())
        return messages.Residency(next(self._serials), complete, gone, host, gpu)
