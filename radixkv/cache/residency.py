"""Tells routers which blocks this replica holds, and where: all of them once, then the changes."""

import itertools

import numpy as np

from radixkv.cache.tiers.disk import Disk
from radixkv.core import messages
from radixkv.engine.scheduler.tree import CONDEMNED, Node, PolicyTree
from radixkv.policy import Ids


class Holdings:
    def __init__(self, tree: PolicyTree, disk: Disk | None) -> None:
        self._tree, self._disk = tree, disk
        self._serials = itertools.count(1)
        self._on_disk: dict[int, bool] = {}  # the changes since the last message
        if disk is not None:
            disk.on_write.append(lambda ids: self._note(ids, True))
            disk.on_delete.append(lambda ids: self._note(ids, False))

    @property
    def watched(self) -> bool:
        return self._tree.changed is not None

    def stop(self) -> None:
        self._tree.changed = None

    def everything(self) -> messages.Residency:
        self._tree.changed, self._on_disk = {}, {}
        nodes = self._tree.nodes()
        for node in nodes:
            node.published = None
        fact = self._moves(nodes, complete=True)
        if self._disk is not None:
            fact.nvme = self._disk.store.ids_in(0, 0).tobytes()
        return fact

    def changes(self) -> messages.Residency | None:
        tree = self._tree
        nodes = [node for node in (tree.changed or {}).values() if self._place(node) != node.published]
        if tree.changed:
            tree.changed.clear()
        if not (nodes or self._on_disk):
            return None
        fact = self._moves(nodes, complete=False)
        ids = np.fromiter(self._on_disk, np.uint64, len(self._on_disk))
        there = np.fromiter(self._on_disk.values(), np.bool_, len(ids))
        fact.nvme, fact.nvme_gone, self._on_disk = ids[there].tobytes(), ids[~there].tobytes(), {}
        return fact

    def _note(self, ids: Ids, there: bool) -> None:
        if self.watched:
            self._on_disk.update(dict.fromkeys(ids.tolist(), there))

    def _place(self, node: Node) -> str | None:
        if node.keys is None or node.tag == CONDEMNED or not self._tree.has(node):
            return None
        return "host" if node.evicted else "gpu"

    def _moves(self, nodes: list[Node], complete: bool) -> messages.Residency:
        runs: dict[str, list[bytes]] = {"gone": [], "host": [], "gpu": []}
        for node in nodes:
            was, node.published = node.published, self._place(node)
            if was or node.published:
                runs[node.published or "gone"].append(node.keys[:, 0].tobytes())
        gone, host, gpu = map(b"".join, runs.values())
        return messages.Residency(next(self._serials), complete, gone, host, gpu)
