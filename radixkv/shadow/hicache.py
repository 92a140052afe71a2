"""A model of SGLang's own cache: the GPU pool alone, or with HiCache's tiers under `write_back`."""

from functools import partial

from radixkv.core.layout import KvLayout
from radixkv.policy import BlockTree, History, Ids, Visit
from radixkv.policy.paths import Path
from radixkv.shadow.model import DISK, GPU, HOST, CacheModel

_CHUNK_TOKENS = 8192  # SGLang's usual `chunked-prefill-size`; each chunk of a prompt becomes a node


class _NodeTree(BlockTree):
    """Evicts whole nodes of SGLang's tree, where radixkv cuts only as much as it needs."""

    def __init__(
        self, history: History, capacity_blocks: int, *, above: BlockTree | None, node_ends: set[int]
    ) -> None:
        super().__init__(history, capacity_blocks, above=above)
        self._node_ends = node_ends

    def _cut_at(self, ids: Path, most: int) -> int:
        while most and ids[most - 1] not in self._node_ends:
            most -= 1
        return most


class HiCacheModel(CacheModel):
    """LRU throughout. Nothing is copied ahead of need, and the disk takes every write."""

    def __init__(
        self, capacities: dict[str, int], layout: KvLayout | None = None, points: dict[str, int] | None = None
    ) -> None:
        self._node_ends: set[int] = set()
        new_tree = partial(_NodeTree, node_ends=self._node_ends)
        super().__init__(capacities, "lru", new_tree=new_tree, layout=layout, points=points, point_wait_s=0)
        if DISK in capacities:  # it evicts block by block
            self.trees[DISK] = BlockTree(self.history, capacities[DISK])
        self._lowest_in_memory = HOST if HOST in capacities else GPU
        self._chunk_blocks = max(_CHUNK_TOKENS // (layout.block_tokens if layout else 1), 1)
        self._loading_blocks = 0

    def clear(self) -> None:
        super().clear()
        self._node_ends.clear()

    def _load(self, ids: Ids, blocks: int, visit: Visit) -> None:
        """The blocks keep their room in host memory until the whole prompt has its room on the GPU."""
        self._loading_blocks = min(blocks, self._host_blocks)

    def _write(self, tiers: list[str], ids: Ids, visit: Visit) -> None:
        if self._lowest_in_memory in tiers:
            # A node ends where a prompt's match does, and after each chunk of the rest.
            matched, chunk = self.trees[self._lowest_in_memory].match(ids), self._chunk_blocks
            self._node_ends.update(ids[(matched or chunk) - 1 :: chunk].tolist(), ids[-1:].tolist())
        for name in tiers:
            if name == HOST:
                room = self._host_blocks - self._loading_blocks
                self.trees[HOST].capacity_blocks, self._loading_blocks = self._top.used_blocks + room, 0
            super()._write([name], ids, visit)

    def _account(self, name: str, evicted: Ids) -> None:
        super()._account(name, evicted)
        if name == self._lowest_in_memory:
            self._node_ends.difference_update(evicted.tolist())
