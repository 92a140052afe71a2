"""Deletes blocks before the policy would: at a TTL, above a quota, or when an admin says so."""

import heapq
from collections.abc import Sequence

from radixkv.cache.base import NVME, PENDING_DELETE, Engine, Node, subtree
from radixkv.cache.memory import MemoryIndex
from radixkv.core.scope import Selector

# A block that only a hold keeps from expiring is looked at again after this long.
HELD_RECHECK_S = 60.0


class Expiry:
    """Acts on the GPU and host memory. Each tier below them expires and purges its own blocks."""

    def __init__(self, index: MemoryIndex, engine: Engine) -> None:
        self._index, self._engine = index, engine

    def enforce(self, now_s: float) -> None:
        """Ends holds and blocks whose time is up, and trims tenants to their quotas."""
        self._index.holds.expire(now_s)
        gpu, host = self._index.levels
        if (due := self._expired(now_s)) or gpu.shares.excess() or host.shares.excess():
            self._delete(due)

    def delete_selected(self, selector: Selector) -> None:
        self._delete([n for n in self._index.tree.root.children.values() if selector.matches(n.state.scope)])

    def delete_prefix(self, path: Sequence[Node], blocks: int) -> None:
        """Deletes a prefix of `blocks`, of which memory holds `path`, with all that follows it. Its start
        stays only as far as another branch or a hold needs it."""
        whole = sum(len(node.key) for node in path) == blocks * self._index.layout.block_tokens
        if not path or (path[-1].children and not whole):
            return
        while len(path) > 1 and len(path[-2].children) == 1 and not self._index.held(path[-2], NVME)[0]:
            path = path[:-1]
        self._delete([path[-1]])

    def _kept_until_s(self, node: Node) -> float:
        """Until when a hold needs all of the node. A front part that one needs is split off."""
        held = self._index.held
        if until_s := max(
            (held(below, NVME)[1] for below in subtree(node) if below is not node), default=0.0
        ):
            return until_s
        blocks, until_s = held(node, NVME)
        if 0 < blocks < len(node.state.keys):
            self._index.tree.split(node, blocks)
            return 0.0
        return until_s

    def _expired(self, now_s: float) -> list[Node]:
        """The nodes that are due. Each has one entry in the heap, which is put back if it was used since."""
        index, due = self._index, []
        while index.expiries and index.expiries[0][0] <= now_s:
            node = index.tree.find(heapq.heappop(index.expiries)[1])
            if node is None or node.state.scope == PENDING_DELETE:
                continue
            if node.state.expires_s > now_s:
                again_s = node.state.expires_s
            elif index.tree.in_use(node):
                again_s = now_s + 1
            elif index.holds and (until_s := self._kept_until_s(node)):
                again_s = min(until_s, now_s + HELD_RECHECK_S)
            else:
                due.append(node)
                continue
            heapq.heappush(index.expiries, (again_s, node.id))
        return due

    def _delete(self, tops: list[Node]) -> None:
        """Frees subtrees, and whatever is above a quota. What is in use is detached, and freed later."""
        index = self._index
        for top in tops:
            if top.state.scope != PENDING_DELETE:
                index.condemn(top)
        index.trimming = True
        for leaves in index.levels:
            if excess := leaves.shares.excess():
                self._engine.evict(leaves.level, excess)
        index.trimming = False
        for top in tops:
            if index.tree.find(top.id) is not None:
                index.tree.detach(top)
