"""The parts of SGLang's tree that hold sliding windows and recurrent states.

SGLang keeps each part's owners in an LRU list. We choose the victim among the oldest of them, and leave the
freeing to SGLang.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.unified_cache.components.base import EvictLayer, TreeComponent
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent
from typing_extensions import override

from radixkv.cache.base import GPU, HOST, Node
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.points import PointRanking

_SAMPLE = 64  # how many of the oldest owners are ranked at each eviction
TreeNode = Any


class PointComponent(TreeComponent):
    """What both kinds add to SGLang's class, which comes after this one among their bases."""

    # Of one token of a window, or of one state, over all ranks of the group: on the GPU, and in host memory.
    unit_bytes = (0, 0)

    @property
    @abstractmethod
    def window_tokens(self) -> int:
        """The tokens that a resume point needs, in whole blocks; 0 for a state."""

    @property
    @abstractmethod
    def host_pool(self) -> Any:
        """None if SGLang keeps no host copies of this part."""

    @property
    def is_needed(self) -> bool:
        """Whether a request needs this part to resume. Some models compute their window again."""
        return True

    @abstractmethod
    def owners(self, node: Node) -> list[Node]:
        """The nodes that own this part of the resume point at the node's end, from the top down."""

    @abstractmethod
    def attach(self, node: Node, indices: torch.Tensor) -> None:
        """Gives the point at the node's end these host slots, and frees those that it does not need."""

    def level(self, node: Node) -> int | None:
        """The lowest level from which this part of the node's resume point would have to be read."""
        data = [self._data(owner) for owner in self.owners(node)]
        if all(entry.value is not None for entry in data):
            return GPU
        return (
            HOST if all(entry.value is not None or entry.host_value is not None for entry in data) else None
        )

    def host_indices(self, node: Node) -> NDArray[np.int64] | None:
        """Where host memory holds this part of the node's resume point, if it holds all of it."""
        pieces = [self._data(owner).host_value for owner in self.owners(node)]
        if not pieces or any(piece is None for piece in pieces):
            return None
        return np.concatenate([piece.numpy() for piece in pieces])[-(self.window_tokens or 1) :]

    def used_units(self, level: int) -> int:
        """The tokens of windows, or the states, that the tree holds on a level."""
        if level == GPU:
            tree, kind = self.tree_core, self.component_type
            return tree.component_evictable_size(kind) + tree.component_protected_size(kind)
        return 0 if self.host_pool is None else self.host_pool.size - self.host_pool.available_size()

    def owned_bytes(self, node: Node) -> tuple[int, int]:
        data = self._data(node)
        gpu, host = (0 if value is None else len(value) for value in (data.value, data.host_value))
        return gpu * self.unit_bytes[GPU], host * self.unit_bytes[HOST]

    @override
    def finalize_match_result_in_cache(self, params: Any, result: Any) -> object:
        """Notes how far the request's KV goes, so that its prefill leaves a resume point there."""
        if (state := getattr(params.req, "radixkv", None)) is not None:
            state.fork_blocks = max(state.fork_blocks, result.full_kv_hit_length // self.tree_core.page_size)
        return super().finalize_match_result_in_cache(params, result)

    @override
    def evict_component(self, node: Node, *args: object, **kwargs: object) -> object:
        freed = super().evict_component(node, *args, **kwargs)
        self._index.point_changed(node, self.window_tokens)
        return freed

    @override
    def _evict_device_next_node(self, tracker: dict[int, int], *args: object, **kwargs: object) -> object:
        if tracker[self.component_type] < self._evict_device_request_cnt:
            self._evict_device_cursor = self._choose(GPU)
        return super()._evict_device_next_node(tracker, *args, **kwargs)

    @override
    def drive_host_eviction(
        self, wanted: int, tracker: dict[int, int], *args: object, **kwargs: object
    ) -> None:
        kind = self.component_type
        for node in self._excess_duplicates():
            if tracker[kind] >= wanted:
                break
            self.tree_core._evict_component_and_detach_lru(
                node, self, *args, target=EvictLayer.HOST, tracker=tracker, **kwargs
            )
        while (freed := tracker[kind]) < wanted and self._choose(HOST) is not None:
            super().drive_host_eviction(freed + 1, tracker, *args, **kwargs)
            if tracker[kind] == freed:
                return

    @property
    def _index(self) -> MemoryIndex:
        return self.tree_core.index

    @cached_property
    def _ranking(self) -> PointRanking:
        def owns(node: Node) -> bool:
            data = self._data(node)
            return data.value is not None or data.host_value is not None

        return PointRanking(self._index, self.window_tokens, owns)

    def _data(self, node: TreeNode) -> Any:
        return node.component_data[self.component_type]

    def _excess_duplicates(self) -> Iterator[Node]:
        """The newest owners of a part on both levels, for as long as such parts fill over half the pool."""
        most_units = self.host_pool.size // 2 if self.host_pool else 0
        if self.used_units(GPU) <= most_units:
            return
        on_gpu = self.tree_core.lru_lists[self.component_type].cache.values()
        copies = {node: len(at) for node in on_gpu if (at := self._data(node).host_value) is not None}
        units = sum(copies.values())
        for node in reversed(copies):
            if (
                units > most_units
                and not self._data(node).host_lock_ref
                and node.write_through_pending_id is None
            ):
                units -= copies[node]
                yield node

    def _choose(self, level: int) -> Node | None:
        """Moves the cheapest of the oldest owners to the old end of the list, where SGLang looks first."""
        lru = (self.tree_core.lru_lists if level == GPU else self.tree_core.host_lru_lists)[
            self.component_type
        ]
        for _ in range(len(lru.cache) // _SAMPLE + 1):
            victim, held = self._ranking.cheapest(islice(_oldest_first(lru, level), _SAMPLE), level)
            for node in held:
                lru.reset_node_mru(node)
            if victim not in held:  # a hold yields only if nothing else is left
                break
        if victim is None:
            return None
        if victim is not (last := next(_oldest_first(lru, level))):
            lru.remove_node(victim)
            lru.insert_after(last, victim)
        return victim

    def _set_host_value(self, node: Node, indices: torch.Tensor) -> None:
        data, lru = self._data(node), self.tree_core.host_lru_lists[self.component_type]
        if data.host_value is not None:
            self.host_pool.free(indices)
            return
        data.host_value = indices.clone()
        if data.value is None and not data.host_lock_ref and not lru.in_list(node):
            lru.insert_mru(node)
        self._index.point_changed(node, self.window_tokens)


def _oldest_first(lru: Any, level: int) -> Iterator[Node]:
    """The unlocked nodes of one of SGLang's lists."""
    node = lru.get_lru_no_lock() if level == GPU else lru.get_lru_no_host_lock()
    while node is not None:
        yield node
        node = lru.get_prev_no_lock(node) if level == GPU else lru.get_prev_no_host_lock(node)


class WindowComponent(PointComponent, SWAComponent):
    @property
    def window_tokens(self) -> int:
        return self.full_window_pages * self.tree_core.page_size

    @property
    def host_pool(self) -> Any:
        return self._swa_kv_pool_host

    @property
    def is_needed(self) -> bool:
        return self.gates_prefix_match

    def owners(self, node: Node) -> list[Node]:
        found, tokens = [], 0
        while node.parent is not None and tokens < self.window_tokens:
            found.append(node)
            node, tokens = node.parent, tokens + len(node.key)
        return found[::-1]

    def attach(self, node: Node, indices: torch.Tensor) -> None:
        end = len(indices)
        for owner in reversed(self.owners(node)):
            if (above := len(owner.key) - end) > 0 and self._data(owner).host_value is None:
                self._index.tree.split(owner, above // self.tree_core.page_size)
            start = max(end - len(owner.key), 0)
            self._set_host_value(owner, indices[start:end])
            end = start


class StateComponent(PointComponent, MambaComponent):
    @property
    def window_tokens(self) -> int:
        return 0

    @property
    def host_pool(self) -> Any:
        return self._mamba_pool_host

    def owners(self, node: Node) -> list[Node]:
        return [node]

    def attach(self, node: Node, indices: torch.Tensor) -> None:
        self._set_host_value(node, indices)
