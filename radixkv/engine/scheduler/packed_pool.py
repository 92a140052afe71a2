"""A host pool that holds attention KV as int8, in place of SGLang's MHA and MLA host pools.

The stores read and write its pages as they do any other pool's, so they hold packed blocks too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, MHABufferInfo, MLABufferInfo
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.runtime_context import get_parallel
from typing_extensions import override

from radixkv.config import runtime
from radixkv.core import packing
from radixkv.engine.packing.planes import KernelPlanes, Planes

Pool = Any  # one of SGLang's `KVCache`s
Layers = list[tuple[torch.Tensor, ...]]  # each layer's planes: keys and values, or latents alone


class UnpackableError(Exception):
    """A pool's KV cannot be packed. The message says why."""


def refusal(cause: object) -> RuntimeError:
    return runtime.refusal(f"kv-cache.compression: this model cannot be compressed, since {cause}")


def layers_of(pool: Pool, block_tokens: int) -> Layers:
    """The planes of a pool on the device, each as (tokens, channels). Raises UnpackableError."""
    try:
        info = pool.get_device_pool_infos()[0].buffer_info
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
        info = None
    if not isinstance(info, MHABufferInfo | MLABufferInfo):
        raise UnpackableError(f"its pool, a {type(pool).__name__}, holds no plain keys and values")
    if reason := packing.obstacle(info.dtype.itemsize, block_tokens):
        raise UnpackableError(reason)
    if get_parallel().dcp_enabled or pool.layer_shard_enabled:
        raise UnpackableError("its ranks each hold only some of a block's tokens or layers")
    if isinstance(info, MLABufferInfo):
        layers: Layers = [(latents,) for latents in info.buffers]
    elif info.buffers.layout == KVBufferLayout.NHD:
        layers = list(zip(info.buffers.k, info.buffers.v, strict=True))
    else:
        raise UnpackableError(f"its pool has the {info.buffers.layout.value} layout, and not nhd")
    planes = [plane for layer in layers for plane in layer]
    if not all(plane.is_contiguous() and len(plane) and plane[0].numel() % 8 == 0 for plane in planes):
        raise UnpackableError("its pool's rows are missing, strided, or not a multiple of 8 values")
    return [tuple(plane.flatten(1) for plane in layer) for layer in layers]


def token_bytes(layers: Layers, block_tokens: int) -> tuple[int, int]:
    """What a token takes in these layers: exact, and packed."""
    exact = sum(plane[0].nbytes for layer in layers for plane in layer)
    return exact, exact and packing.token_bytes(exact, layers[0][0].itemsize, block_tokens)


class PackedHostPool(HostKVCache):
    """SGLang calls its copies on its own streams, and records an event after each layer that it loads."""

    def __init__(self, pool: Pool, drafts: Sequence[Pool] = (), *, page_size: int, **options: object) -> None:
        """`drafts` add their layers after the pool's. `options` go to SGLang. Raises UnpackableError."""
        layers = layers_of(pool, page_size)
        self.target_layer_num = len(layers)
        layers += [layer for draft in drafts for layer in layers_of(draft, page_size)]
        if len({tuple((plane.shape[1], plane.dtype) for plane in layer) for layer in layers}) > 1:
            raise UnpackableError("its layers, or its draft's, differ in the shape or type of their KV")
        first = layers[0]
        self.layer_num, self._transfer_device = len(layers), first[0].device
        self.io_backend = "kernel"
        self.exact_token_bytes, packed_bytes = token_bytes(layers, page_size)
        super().__init__(
            dtype=torch.uint8,
            device_capacity_tokens=pool.host_capacity_tokens or pool.size,
            size_per_token=packed_bytes,
            start_layer=pool.start_layer,
            end_layer=pool.end_layer,
            host_size=0,
            page_size=page_size,
            layout="page_first",
            pin_memory=first[0].is_cuda,
            device="cpu",
            **options,
        )
        # Keys and values of one width are copied together.
        self._sets: list[Planes] = []
        kind, widths = KernelPlanes if first[0].is_cuda else Planes, [plane.shape[1] for plane in first]
        for width in dict.fromkeys(widths):
            planes = [plane for layer in layers for plane in layer if plane.shape[1] == width]
            taken = sum(earlier.block_bytes for earlier in self._sets)
            self._sets.append(kind(planes, self.kv_buffer[:, taken:], page_size))
        self._planes_per_layer = len(widths) // len(self._sets)

    @override
    def get_size_per_token(self) -> int:
        return self.size_per_token

    @override
    def init_kv_buffer(self) -> torch.Tensor:
        page_bytes = self.size_per_token * self.page_size
        return ALLOC_MEMORY_FUNCS[self._transfer_device.type](
            (self.page_num, page_bytes),
            dtype=torch.uint8,
            device=self.device,
            pin_memory=self.pin_memory,
            allocator=self.allocator,
            registration_granularity_bytes=page_bytes,
        )

    @override
    def backup_from_device_all_layer(
        self, device_pool: Pool, host_indices: torch.Tensor, device_indices: torch.Tensor, io_backend: str
    ) -> None:
        assert len(host_indices) % self.page_size == 0, "only whole blocks can be packed"
        for planes in self._sets if len(host_indices) else ():
            planes.pack(range(self.layer_num * self._planes_per_layer), host_indices, device_indices)

    @override
    def load_to_device_per_layer(
        self,
        device_pool: Pool,
        host_indices: torch.Tensor,
        device_indices: torch.Tensor,
        layer_id: int,
        io_backend: str,
        *,
        is_draft: bool = False,
    ) -> None:
        assert len(host_indices) % self.page_size == 0, "only whole blocks can be unpacked"
        if len(host_indices) and (is_draft or layer_id < self.target_layer_num):
            first = layer_id * self._planes_per_layer
            for planes in self._sets:
                planes.unpack(range(first, first + self._planes_per_layer), host_indices, device_indices)

    @override
    def get_data_page(self, index: int, flat: bool = True) -> torch.Tensor:
        return self.kv_buffer[index // self.page_size]

    @override
    def get_dummy_flat_data_page(self) -> torch.Tensor:
        return torch.zeros_like(self.kv_buffer[0])

    @override
    def set_from_flat_data_page(self, index: int, data_page: torch.Tensor) -> None:
        self.get_data_page(index).copy_(data_page)

    def get_page_buffer_meta(self, indices: torch.Tensor) -> tuple[list[int], list[int]]:
        """The address and the size of each page."""
        pages = [self.get_data_page(index) for index in indices[:: self.page_size].tolist()]
        return [page.data_ptr() for page in pages], [page.nbytes for page in pages]
