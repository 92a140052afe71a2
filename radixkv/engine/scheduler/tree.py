"""SGLang's radix tree, with our policy choosing the victims on the GPU and in host memory.

Stock SGLang sorts all leaves at each eviction, and scans a node's children to tell whether it is a leaf.
Here leaves enter and leave the policy's queues as the tree changes, and nodes count their children.

Each node gains:
- `keys`: its blocks' keys, or None until a request has labelled it
- `mark`: the policy's view of its last use
- `tag`: its tenant and adapter, or CONDEMNED
- `expires_s`: 0 for never
- `storable`: whether a request that may reach a disk has used it
- `gpu_children`, and `counted`: whether its parent's `gpu_children` includes it
- `booked`: its partition, and the blocks that it adds to that partition's use of each tier
- `published`: where watchers last heard that it is
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_cache.components.full import FullComponent
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixkv.cache.tenants import Tenants
from radixkv.policy import History, Holds, Limits, Policy, Shares

FULL = ComponentType.FULL
LEVELS = {"gpu": 0, "host-memory": 1, "nvme": 2}
# The tag, and the partition, of what is to be deleted. Its quota is 0, so it goes as soon as it is unlocked.
CONDEMNED = -1
_UNBOOKED = (0, 0, 0)
Node = Any


class Leaves(set):
    """Stands in for a set of evictable leaves, and keeps a policy's queue in step with it."""

    def __init__(self, history: History, tenants: Tenants, tier: str) -> None:
        super().__init__()
        self.level = LEVELS[tier]
        self.policy = Policy(history)
        self.shares = Shares({**tenants.limits.get(tier, {}), CONDEMNED: Limits(quota=0)})

    def add(self, node: Node) -> None:
        if node not in self:
            super().add(node)
            self.queue(node)

    def queue(self, node: Node, leased_until_s: float = 0.0) -> None:
        self.policy.add(node.id, node.mark, partition=node.tag >> 32, leased_until_s=leased_until_s)

    def discard(self, node: Node) -> None:
        if node in self:
            super().discard(node)
            self.policy.discard(node.id)


class PolicyTree(UnifiedTreeCore):
    def __init__(self, params: Any, components: Any, history: History, tenants: Tenants) -> None:
        self.history, self.tenants = history, tenants
        self.holds = Holds()
        self.gpu_shortfall = 0
        self.trimming = False  # evictions take only what is above a quota
        self.changed: dict[int, Node] | None = None  # while watched: the nodes that may have moved
        self.gpu_evicted_tokens = self.host_evicted_tokens = 0
        # Decoding frees a block at a time. Cutting that finely would leave long chains of tiny nodes.
        self._least_cut_blocks = max(1, params.token_to_kv_pool_allocator.size // params.page_size // 256)
        super().__init__(params, components)

    def reset(self) -> None:
        super().reset()
        self.evictable_device_leaves = Leaves(self.history, self.tenants, "gpu")
        self.evictable_host_leaves = Leaves(self.history, self.tenants, "host-memory")
        self.expiries: list[tuple[float, int]] = []  # a heap, with the id of each node that has an expiry
        self.tiers = (self.evictable_device_leaves, self.evictable_host_leaves)

    def has(self, node: Node) -> bool:
        return node.id in self._node_arena

    def find(self, node_id: int) -> Node | None:
        return self._node_arena.get(node_id)

    def nodes(self) -> list[Node]:
        return [node for node in self._node_arena.values() if node is not self.root_node]

    def path(self, node: Node) -> list[Node]:
        """The nodes from below the root down to `node`."""
        nodes = []
        while node is not self.root_node:
            nodes.append(node)
            node = node.parent
        nodes.reverse()
        return nodes

    def subtree(self, node: Node) -> Iterator[Node]:
        stack = [node]
        while stack:
            yield (node := stack.pop())
            stack += node.children.values()

    def note_use(self, node: Node, tag: int, storable: bool, now_s: float) -> None:
        node.storable |= storable
        if node.tag != tag:
            self.set_tag(node, tag)
        elif self.changed is not None:
            self.changed[node.id] = node  # it may just have got its keys
        if ttl_s := self.tenants.ttls_s.get(tag >> 32):
            self.set_expiry(node, now_s + ttl_s)

    def set_expiry(self, node: Node, expires_s: float) -> None:
        if not node.expires_s:
            if len(self.expiries) > 2 * len(self._node_arena):  # most entries are of evicted nodes
                self.expiries = sorted(entry for entry in self.expiries if entry[1] in self._node_arena)
            heapq.heappush(self.expiries, (expires_s, node.id))
        node.expires_s = expires_s

    def set_tag(self, node: Node, tag: int) -> None:
        node.tag = tag
        self._book(node)
        for leaves in self.tiers:
            if node in leaves:
                leaves.queue(node)

    def split(self, node: Node, blocks: int) -> None:
        """Gives the first `blocks` of an unlocked node to a new parent."""
        _, action = self._split_node(node.key, node, blocks * self.page_size)
        assert action is None, "an unlocked node has no copy in flight"

    def victim(self, leaves: Leaves, wanted_tokens: int) -> Node | None:
        """The leaf to evict next, cut down to its tail if it is longer than what is wanted."""
        size = self.page_size
        short = 0 if self.trimming else max(-(-wanted_tokens // size), self._least_cut_blocks)
        leased = set()
        while (node_id := leaves.shares.pop(leaves.policy, short)) is not None:
            node = self.node_by_id(node_id)
            blocks = len(node.key) // size
            kept = blocks - leaves.shares.due(node.tag >> 32, short)
            # Holds are looked up here and nowhere else, so they cost a request nothing.
            if node.keys is not None and node.tag != CONDEMNED and node_id not in leased:
                held, until_s = self.holds.deepest(node.keys[:, 0], leaves.level)
                if held == blocks:
                    leaves.queue(node, until_s)
                    leased.add(node_id)  # it comes up again only if nothing else is left
                    continue
                kept = max(kept, held)
            if kept > 0:
                self.split(node, kept)
            return node
        return None

    def check(self) -> None:
        """Raises AssertionError unless counts, keys and queues agree with the tree."""
        used: tuple[Counter[int], Counter[int]] = (Counter(), Counter())
        for node in self.nodes():
            on_gpu = sum(not child.evicted for child in node.children.values())
            assert node.gpu_children == on_gpu, f"node {node.id} miscounts its children on the GPU"
            assert node.keys is None or len(node.keys) * self.page_size == len(node.key)
            for counts, resident in zip(used, (not node.evicted, node.backuped), strict=True):
                counts[node.tag >> 32] += resident * len(node.key) // self.page_size
        for leaves, counts in zip(self.tiers, used, strict=True):
            assert len(leaves.policy) == len(leaves), "a queue holds a node that is not a leaf"
            assert all(node.id in leaves.policy for node in leaves), "a leaf is missing from its queue"
            assert leaves.shares.used == counts, "a partition miscounts its blocks"

    def commit_backup(self, node_id: int, *args: Any, **kwargs: Any) -> None:
        super().commit_backup(node_id, *args, **kwargs)
        self._book(self.node_by_id(node_id))

    def _new_node(self, priority: int = 0) -> Node:
        node = super()._new_node(priority)
        node.keys = node.mark = node.published = None
        node.tag, node.expires_s, node.storable, node.booked = 0, 0.0, False, _UNBOOKED
        node.gpu_children, node.counted = 0, False
        return node

    def _book(self, node: Node, present: bool = True) -> None:
        data = node.component_data[FULL]
        blocks = len(node.key) // self.page_size * present
        booked = (node.tag >> 32, blocks * (data.value is not None), blocks * (data.host_value is not None))
        if booked != node.booked:
            for level, leaves in enumerate(self.tiers, 1):
                leaves.shares.used[node.booked[0]] -= node.booked[level]
                leaves.shares.used[booked[0]] += booked[level]
            node.booked = booked
        if self.changed is not None:
            self.changed[node.id] = node

    def _update_evictable_leaf_sets(self, node: Node) -> None:
        if node.parent is None:
            return
        self._book(node)
        data = node.component_data[FULL]
        on_gpu = data.value is not None
        if on_gpu != node.counted:
            node.parent.gpu_children += 1 if on_gpu else -1
            node.counted = on_gpu
        free = data.lock_ref == 0
        if on_gpu and free and not node.gpu_children:
            self.evictable_device_leaves.add(node)
        else:
            self.evictable_device_leaves.discard(node)
        if free and not (on_gpu or node.children or data.host_lock_ref) and data.host_value is not None:
            self.evictable_host_leaves.add(node)
        else:
            self.evictable_host_leaves.discard(node)

    def _is_device_leaf(self, node: Node) -> bool:
        data = node.component_data[FULL]
        return node.parent is not None and data.value is not None and not (data.lock_ref or node.gpu_children)

    def _remove_leaf_from_parent(self, node: Node) -> None:
        node.parent.gpu_children -= node.counted
        node.counted = False
        self._book(node, present=False)
        super()._remove_leaf_from_parent(node)


class PolicyComponent(FullComponent):
    tree_core: PolicyTree

    def redistribute_on_node_split(self, new_parent: Node, child: Node) -> None:
        super().redistribute_on_node_split(new_parent, child)
        new_parent.mark, new_parent.tag = child.mark, child.tag
        new_parent.storable, new_parent.published = child.storable, child.published
        if child.expires_s:
            self.tree_core.set_expiry(new_parent, child.expires_s)
        new_parent.counted, new_parent.gpu_children = child.counted, int(child.counted)
        if child.keys is not None:
            # Copies, so that a short node does not keep a long prompt's array alive.
            blocks = len(new_parent.key) // self.tree_core.page_size
            new_parent.keys, child.keys = child.keys[:blocks].copy(), child.keys[blocks:].copy()

    def _evict_device_start(self, request_cnt: int) -> None:
        self._quota = request_cnt

    def _evict_device_next_node(self, tracker: dict[Any, int], *_: Any, **__: Any) -> int | None:
        tree = self.tree_core
        if tracker[FULL] >= self._quota:
            return None
        node = tree.victim(tree.evictable_device_leaves, tree.gpu_shortfall - tracker[FULL])
        if node is None:
            return None
        tree.gpu_evicted_tokens += len(node.key)
        return node.id

    def _evict_device_end(self) -> None:
        """The queues outlive an eviction, so there is nothing to tear down."""

    def drive_host_eviction(self, num_tokens: int, tracker: dict[Any, int], *frees: Any, **rest: Any) -> None:
        tree = self.tree_core
        while tracker[FULL] < num_tokens:
            node = tree.victim(tree.evictable_host_leaves, num_tokens - tracker[FULL])
            if node is None:
                return
            tree.host_evicted_tokens += len(node.key)
            tree._evict_host_leaf(node, tracker, *frees, **rest)
