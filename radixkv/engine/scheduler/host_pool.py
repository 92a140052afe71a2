"""SGLang's host pools as `cache.base.HostMemory`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from radixkv.cache.base import Node, Slots
from radixkv.core.layout import KV
from radixkv.engine.scheduler.components import PointComponent
from radixkv.engine.scheduler.packed_pool import PackedHostPool
from radixkv.engine.scheduler.tree import FULL, PolicyTree, TreeNode
from radixkv.store import Pages


class UnstorableError(Exception):
    """The tiers below host memory cannot hold this model. The message says why."""


class Spans(NamedTuple):
    """Where a pool's first page lies. Each further page follows its spans directly."""

    bases: NDArray[np.uint64]
    sizes: NDArray[np.uint64]

    def of(self, pages: NDArray[np.int64]) -> NDArray[np.uint64]:
        """The addresses of these pages, with a row for each."""
        return pages.astype(np.uint64)[:, None] * self.sizes + self.bases


def _page_spans(pool: Any, page: int) -> list[tuple[int, int]]:
    if getattr(
        pool, "slot_state_device_tensors", None
    ):  # SGLang gives no addresses for a state's side buffers
        tensors = [tensor for tensor in pool._iter_page_tensors(page) if tensor.numel()]
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise NotImplementedError
        return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    meta = pool.get_page_buffer_meta(torch.arange(pool.page_size) + page * pool.page_size)
    return list(zip(*meta, strict=True)) if meta else []  # a pool may only hand out indices for its sidecars


def spans_of(pool: Any) -> Spans:
    """Raises UnstorableError unless every byte of a page is at an address that is linear in its number."""
    try:
        first, second = _page_spans(pool, 0), _page_spans(pool, 1)
    except (NotImplementedError, AttributeError, ValueError) as error:
        raise UnstorableError(
            f"SGLang gives no addresses for host pools of type {type(pool).__name__}"
        ) from error
    size_bytes = sum(size for _, size in first)
    if [(base + size, size) for base, size in first] != second or size_bytes < _declared_bytes(pool):
        raise UnstorableError(f"the pages of host pools of type {type(pool).__name__} are not plain memory")
    return Spans(np.array([base for base, _ in first], np.uint64), np.array([s for _, s in first], np.uint64))


def _declared_bytes(pool: Any) -> int:
    """The size of a page as SGLang's own storage back ends would copy it."""
    return pool.get_data_page(0).nbytes if pool.size_per_token else 0


class _PoolSet:
    """A host pool and its sidecars, such as an indexer's or a draft model's pool, which share its indices."""

    def __init__(self, name: str, pools: dict[str, Any]) -> None:
        self.pool = pools[name]
        self.page_units: int = self.pool.page_size
        each = {name: spans_of(pool) for name, pool in pools.items()}
        if any(pool.page_size != self.page_units for pool in pools.values()):
            raise UnstorableError(f"the host pools {', '.join(pools)} differ in their page size")
        self.spans = Spans(*map(np.concatenate, zip(*each.values(), strict=True)))
        self.page_bytes = {name: int(spans.sizes.sum()) for name, spans in each.items()}
        # The same pages on the GPU, where nothing is packed.
        self.exact_page_bytes = self.page_bytes | {
            name: pool.exact_token_bytes * self.page_units
            for name, pool in pools.items()
            if isinstance(pool, PackedHostPool)
        }

    def addresses(self, indices: NDArray[np.int64]) -> NDArray[np.uint64]:
        return self.spans.of(indices[:: self.page_units] // self.page_units)


class HostPools:
    def __init__(self, cache: Any) -> None:
        """Raises UnstorableError."""
        tree: PolicyTree = cache.tree_core
        self._block_tokens: int = tree.page_size
        pools = {str(entry.name): entry.host_pool for entry in cache.host_pool_group.entries}
        sources = {str(spec.pool_name): str(spec.indices_from_pool) for spec in cache.sidecar_pool_specs}

        def take(pool: object) -> tuple[str, _PoolSet]:
            name = next(name for name, candidate in pools.items() if candidate is pool)
            names = [name, *(sidecar for sidecar, source in sources.items() if source == name)]
            return name, _PoolSet(name, {each: pools.pop(each) for each in names})

        self.sets = {KV: take(cache.full_kv_pool_host)[1]}
        self.parts: dict[str, PointComponent] = {}
        for part in tree.extras:
            if not isinstance(part, PointComponent):
                raise UnstorableError(
                    f"the tree's {type(part).__name__} is a kind of state that we do not know"
                )
            if part.host_pool is not None:
                name, pool_set = take(part.host_pool)
                if part.is_needed:
                    self.sets[name], self.parts[name] = pool_set, part
            elif part.is_needed:
                raise UnstorableError("SGLang keeps no host copy of this model's windows or states")
        if pools:
            raise UnstorableError(f"we cannot tell what indexes the host pools {', '.join(pools)}")
        self._kv = self.sets[KV]
        self.block_bytes = sum(self._kv.page_bytes.values())
        if self._kv.page_units != self._block_tokens or not self.block_bytes:
            raise UnstorableError("a page of host memory is not one block of KV")

    @property
    def capacity_blocks(self) -> int:
        return self._kv.pool.size // self._block_tokens

    @property
    def free_blocks(self) -> int:
        return self._kv.pool.available_size() // self._block_tokens

    def allocate(self, blocks: int) -> Slots:
        return {KV: self._kv.pool.alloc(blocks * self._block_tokens).numpy().copy()} if blocks else {}

    def allocate_point(self, depth: int) -> Slots | None:
        slots: Slots = {}
        for name, part in self.parts.items():
            units = min(part.window_tokens, depth * self._block_tokens) or 1
            if (indices := part.alloc_prefetch_staging(units)) is None:
                self.free(slots)
                return None
            slots[name] = indices.numpy().copy()
        return slots

    def free(self, slots: Slots) -> None:
        for name, indices in slots.items():
            if len(indices):
                self.sets[name].pool.free(torch.from_numpy(indices))

    def reclaim(self, slots: Slots) -> None:
        for name, indices in slots.items():
            pool = self.sets[name].pool
            everything = pool.alloc(pool.available_size())
            pool.free(everything[~torch.isin(everything, torch.from_numpy(indices))])

    def slots_of(self, path: Sequence[TreeNode]) -> Slots:
        return {KV: np.concatenate([node.component_data[FULL].host_value.numpy() for node in path])}

    def point_of(self, node: Node) -> Slots | None:
        slots = {
            name: found for name, part in self.parts.items() if (found := part.host_indices(node)) is not None
        }
        return slots if len(slots) == len(self.parts) else None

    def attach_point(self, node: Node, slots: Slots) -> None:
        for name, part in self.parts.items():
            part.attach(node, torch.from_numpy(slots[name]))

    def cut(self, slots: Slots, start: int, stop: int | None = None) -> Slots:
        size = self._block_tokens
        return {name: at[start * size : None if stop is None else stop * size] for name, at in slots.items()}

    def pages(self, slots: Slots) -> Pages:
        sizes = self._kv.spans.sizes
        equal = (sizes == sizes[0]).all()
        return Pages(self._kv.addresses(slots[KV]), int(sizes[0]) if equal else sizes)

    def point_pages(self, slots: Slots) -> Pages:
        rows = [(self.sets[name].addresses(slots[name]), self.sets[name].spans.sizes) for name in self.parts]
        addresses = np.concatenate([at.ravel() for at, _ in rows])
        return Pages.cut(
            addresses, np.concatenate([np.tile(sizes, len(at)) for at, sizes in rows]), self.block_bytes
        )
