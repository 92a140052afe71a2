"""Ends blocks' lives before the policy would: at a TTL, above a quota, or when an admin says so."""

import heapq
from typing import Any

import numpy as np
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from radixkv.cache.tenants import PARTITION_MASK
from radixkv.cache.tiers.disk import HELD_RECHECK_S
from radixkv.engine.scheduler.tree import CONDEMNED, FULL, LEVELS, Node, PolicyTree


class Lifetimes:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._tree: PolicyTree = cache.tree_core
        self._disk_is_capped = False

    def enforce(self, now_s: float) -> None:
        """Runs before each request is matched, and once a second."""
        tree = self._tree
        tree.holds.expire(now_s)
        due = self._expired(now_s) if tree.tenants.ttls_s else []
        self._delete(due)
        disk = self._cache.disk
        if disk is None:
            return
        if not self._disk_is_capped and now_s:  # a TTL may be new, or shorter, since the last run
            self._disk_is_capped = True
            for partition, ttl_s in tree.tenants.ttls_s.items():
                disk.store.cap_expiry(partition << 32, PARTITION_MASK, now_s + ttl_s)
        disk.expire(now_s)

    def invalidate(self, tag: int, mask: int, prefix: tuple[list[Node], np.ndarray] | None = None) -> None:
        """Deletes the blocks whose tags match, or a prefix: its matched nodes, and its keys."""
        cache, tree = self._cache, self._tree
        for req in cache.started_requests():
            if req.radixkv.tag & mask == tag:
                req.skip_radix_cache_insert = True  # what it computes may follow from a deleted block
        if cache.lower is not None:
            cache.lower.promotion.void(tag, mask)
        if prefix is None:
            self._delete([node for node in tree.root_node.children.values() if node.tag & mask == tag])
        else:
            self._delete(self._branch(*prefix))
        for source in filter(None, (cache.disk, cache.remote)):
            source.purge(tag, mask, None if prefix is None else prefix[1])

    def _branch(self, path: list[Node], keys: np.ndarray) -> list[Node]:
        """The highest node from which nothing hangs but the prefix and what follows it, if there is one."""
        whole = sum(len(node.key) for node in path) == len(keys) * self._tree.page_size
        if not path or (path[-1].children and not whole):
            return []
        while len(path) > 1 and len(path[-2].children) == 1 and not self._held(path[-2])[0]:
            path = path[:-1]
        return path[-1:]

    def _held(self, node: Node) -> tuple[int, float]:
        """How many of the node's blocks a hold that ends in it keeps, and until when."""
        return (0, 0.0) if node.keys is None else self._tree.holds.deepest(node.keys[:, 0], LEVELS["nvme"])

    def _kept_until_s(self, node: Node) -> float:
        """Until when a hold needs all of the node. A front part that one needs is split off."""
        tree = self._tree
        if until_s := max((self._held(n)[1] for n in tree.subtree(node) if n is not node), default=0.0):
            return until_s
        blocks, until_s = self._held(node)
        if 0 < blocks < len(node.keys):
            tree.split(node, blocks)
            return 0.0
        return until_s

    def _expired(self, now_s: float) -> list[Node]:
        """A node has one entry in the heap, which is put back if the node was used since."""
        tree, due = self._tree, []
        while tree.expiries and tree.expiries[0][0] <= now_s:
            node = tree.find(heapq.heappop(tree.expiries)[1])
            if node is None or node.tag == CONDEMNED:
                continue
            if node.expires_s > now_s:
                again_s = node.expires_s
            elif node.component_data[FULL].lock_ref:
                again_s = now_s + 1
            elif tree.holds and (until_s := self._kept_until_s(node)):
                again_s = min(until_s, now_s + HELD_RECHECK_S)
            else:
                due.append(node)
                continue
            heapq.heappush(tree.expiries, (again_s, node.id))
        return due

    def _delete(self, tops: list[Node]) -> None:
        """Frees subtrees. What is in use is put out of any request's reach, and freed later."""
        cache, tree, size = self._cache, self._tree, self._tree.page_size
        for top in tops:
            if top.tag != CONDEMNED:
                for node in tree.subtree(top):
                    node.storable = False
                    tree.set_tag(node, CONDEMNED)
        gpu, host = (leaves.shares for leaves in tree.tiers)
        tree.trimming = True
        if excess := gpu.excess():
            cache.evict(EvictParams(num_tokens=excess * size))
        if excess := host.excess():
            cache.evict_host(excess * size)
        tree.trimming = False
        for top in filter(tree.has, tops):
            del top.parent.children[top.key.child_key(size)]
            top.key = top.key[:]
            top.key.extra_key = f"condemned {top.id}"
            top.parent.children[top.key.child_key(size)] = top
