"""SGLang's radix tree as a `cache.base.Tree`, with the manager's index choosing what is evicted."""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import IncLockRefResult
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_cache.components.full import FullComponent
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from typing_extensions import override

from radixkv.cache.base import GPU, HOST, Node, NodeState
from radixkv.cache.memory import MemoryIndex
from radixkv.engine.scheduler.components import PointComponent

FULL = ComponentType.FULL
TreeNode = Any  # SGLang's `UnifiedTreeNode`, which is a `Node` with more members


class PolicyTree(UnifiedTreeCore):
    def __init__(self, params: Any, components: Any, index: MemoryIndex) -> None:
        self.index = index
        index.tree = self
        self.gpu_shortfall = 0  # the tokens that the running eviction was asked for
        self.copies_kv_only = False  # a copy to host memory leaves out windows and states
        self.extras = [component for kind, component in components.items() if kind != FULL]
        self.point_parts = [
            part for part in self.extras if isinstance(part, PointComponent) and part.is_needed
        ]
        super().__init__(params, components)

    # `cache.base.Tree`

    @property
    def root(self) -> Node:
        return self.root_node

    def find(self, node_id: int) -> Node | None:
        return self._node_arena.get(node_id)

    def nodes(self) -> list[Node]:
        return [node for node in self._node_arena.values() if node is not self.root_node]

    def split(self, node: Node, blocks: int) -> Node:
        head, action = self._split_node(node.key, node, blocks * self.page_size)
        if action is not None:
            self.components_by_type[FULL].cache._apply_cache_actions([action])
        return head

    def detach(self, node: TreeNode, *, to_root: bool = False) -> None:
        del node.parent.children[node.key.child_key(self.page_size)]
        if to_root:
            node.parent = self.root_node
        node.key = node.key[:]
        node.key.extra_key = f"detached {node.id}"
        node.parent.children[node.key.child_key(self.page_size)] = node

    def in_use(self, node: TreeNode) -> bool:
        return bool(node.component_data[FULL].lock_ref)

    def lock_host(self, node: Node, *, point: bool = True) -> Callable[[], None]:
        """A node without a copy is never locked, so that the GPU can always give it up."""
        if not node.backuped:
            return lambda: None
        parts = [self.components_by_type[FULL]]
        if point and all(owner.backuped for part in self.point_parts for owner in part.owners(node)):
            parts += self.point_parts
        result = IncLockRefResult(node_id=node.id)
        for part in parts:
            result = part.acquire_component_lock(node=node, result=result, lock_host=True)
        receipt = result.to_dec_params()

        def unlock() -> None:
            for part in reversed(parts):
                part.release_component_lock(node=node, params=receipt, lock_host=True)

        return unlock

    def can_drop_copy(self, node: TreeNode) -> bool:
        if any(data.host_lock_ref for data in node.component_data):
            return False
        return bool(self._can_reclaim_full_host_duplicate(node))

    def lacks_point_copy(self, node: Node) -> bool:
        return bool(self.extras) and self._needs_incremental_component_backup(node)

    def point_level(self, node: Node) -> int | None:
        levels = [part.level(node) for part in self.point_parts]
        return None if None in levels else HOST if HOST in levels or node.evicted else GPU

    def point_bytes(self, node: Node) -> tuple[int, int]:
        sizes = [part.owned_bytes(node) for part in self.point_parts]
        return sum(gpu for gpu, _ in sizes), sum(host for _, host in sizes)

    # SGLang's tree

    @override
    def reset(self) -> None:
        super().reset()
        self.index.clear()
        self.evictable_device_leaves, self.evictable_host_leaves = self.index.levels

    @override
    def commit_backup(self, node_id: int, *args: object, **kwargs: object) -> None:
        super().commit_backup(node_id, *args, **kwargs)
        self.index.account(self.node_by_id(node_id))

    @override
    def commit_load_back(self, node_id: int, indices: object, kv: Any, extras: Any) -> object:
        actions = super().commit_load_back(node_id, indices, kv, extras)
        for transfer in (kv, *extras.get(ComponentType.SWA, ())):  # states are never compressed
            for loaded in transfer.nodes_to_load or ():
                self.node_by_id(loaded).state.reloaded = True
        return actions

    @override
    def build_backup_spec(self, node_id: int) -> object:
        kv, extras = super().build_backup_spec(node_id)
        return kv, {} if self.copies_kv_only else extras

    @override
    def evict_device_leaf(self, node_id: int, is_write_back: bool) -> object:
        """The manager has made what copy there is room for, so none is made here."""
        return super().evict_device_leaf(node_id, False)

    @override
    def _reclaim_full_host_duplicates(self, *args: object, **kwargs: object) -> None:
        """The index chooses among the duplicates and the leaves together."""

    @override
    def _new_node(self, *args: object, **kwargs: object) -> Node:
        node = super()._new_node(*args, **kwargs)
        node.state = NodeState()
        return node

    @override
    def _update_evictable_leaf_sets(self, node: TreeNode) -> None:
        if node.parent is None:
            return
        data = node.component_data[FULL]
        on_gpu, in_host = data.value is not None, data.host_value is not None
        locks, host_locks = data.lock_ref, data.host_lock_ref
        for extra in self.extras:
            data = node.component_data[extra.component_type]
            locks, host_locks = locks + data.lock_ref, host_locks + data.host_lock_ref
        self.index.update(node, node.parent, on_gpu, in_host, locks > 0, host_locks > 0)

    @override
    def _is_device_leaf(self, node: TreeNode) -> bool:
        """Stock scans the node's children to tell."""
        data = node.component_data[FULL]  # a lock on any other part comes with one on this
        return (
            node.parent is not None
            and data.value is not None
            and not (data.lock_ref or node.state.gpu_children)
        )

    @override
    def _touch_node(self, node: Node) -> None:
        """Only windows and states go by SGLang's record of when a node was used."""
        if self.extras:
            super()._touch_node(node)

    @override
    def _inc_hit_count_and_check(self, node: Node) -> bool:
        """Only the manager starts a copy to host memory."""
        return False

    @override
    def _remove_leaf_from_parent(self, node: TreeNode) -> None:
        self.index.removed(node, node.parent)
        super()._remove_leaf_from_parent(node)


class KvComponent(FullComponent):
    """The part of the tree that holds attention KV."""

    tree_core: PolicyTree

    @override
    def redistribute_on_node_split(self, new_parent: Node, child: Node) -> None:
        super().redistribute_on_node_split(new_parent, child)
        self.tree_core.index.was_split(new_parent, child)

    @override
    def _evict_device_start(self, request_cnt: int) -> None:
        self._quota = request_cnt

    @override
    def _evict_device_next_node(self, tracker: dict[object, int], *_: object, **__: object) -> int | None:
        if tracker[FULL] >= self._quota:
            return None
        node = self.tree_core.index.victim(GPU, self.tree_core.gpu_shortfall - tracker[FULL])
        return None if node is None else node.id

    @override
    def _evict_device_end(self) -> None:
        """The queues outlive an eviction, so there is nothing to tear down."""

    @override
    def drive_host_eviction(
        self, num_tokens: int, tracker: dict[object, int], *frees: object, **rest: object
    ) -> None:
        tree = self.tree_core
        while tracker[FULL] < num_tokens and (node := tree.index.victim(HOST, num_tokens - tracker[FULL])):
            if node.evicted:
                tree._evict_host_leaf(node, tracker, *frees, **rest)
            else:
                tree._release_full_host_duplicate(node, tracker, *frees, **rest)
                tree.index.account(node)
