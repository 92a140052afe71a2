"""Copies between planes of KV on the device and their packed form in host memory."""

from collections.abc import Sequence

import torch

from radixkv.core import packing
from radixkv.engine.cpu.streams import current_stream
from radixkv.engine.packing import reference

_MOST_TILE_CHANNELS = 512
_VALUES_PER_WARP = 2048
# All programs together keep this many bytes under way: a few times what fills a PCIe 5 link.
_BYTES_UNDER_WAY = 256 << 10


class Planes:
    """Planes of one width and type, copied by the reference.

    A copy is queued on the current stream. Its rows have an entry for each token of whole blocks, and
    a block's rows are neighbours.
    """

    def __init__(self, device: Sequence[torch.Tensor], host: torch.Tensor, block_tokens: int) -> None:
        """`device` has (tokens, channels) for each plane. `host` has a row for each block, and these planes
        take the start of each row."""
        self._block_tokens = block_tokens
        self._width, self._dtype = device[0].shape[1], device[0].dtype
        self._group_tokens = packing.group_tokens(block_tokens)
        self._device = [plane.unfold(0, self._group_tokens, self._group_tokens).mT for plane in device]
        self._group_bytes = self._width * packing.channel_bytes(self._dtype.itemsize, self._group_tokens)
        shape = len(device), block_tokens // self._group_tokens, self._group_bytes
        self.block_bytes = shape[0] * shape[1] * shape[2]
        self._host = host[:, : self.block_bytes].unflatten(1, shape)

    def pack(self, planes: range, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        blocks, groups = self._blocks(host_rows), self._groups(device_rows)

        def work() -> None:
            for plane in planes:
                packed = reference.pack(self._device[plane].index_select(0, groups))
                self._host[:, plane].index_copy_(0, blocks, packed.unflatten(0, (len(blocks), -1)))

        current_stream().submit(work)

    def unpack(self, planes: range, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        blocks, groups = self._blocks(host_rows), self._groups(device_rows)

        def work() -> None:
            for plane in planes:
                packed = self._host[:, plane].index_select(0, blocks).flatten(0, 1)
                self._device[plane].index_copy_(0, groups, reference.unpack(packed, self._width, self._dtype))

        current_stream().submit(work)

    def _blocks(self, host_rows: torch.Tensor) -> torch.Tensor:
        return host_rows[:: self._block_tokens] // self._block_tokens

    def _groups(self, device_rows: torch.Tensor) -> torch.Tensor:
        return device_rows[:: self._group_tokens].long() // self._group_tokens


class KernelPlanes(Planes):
    """The same, copied by the kernels. The rows are on the device, and `host` is pinned."""

    def __init__(self, device: Sequence[torch.Tensor], host: torch.Tensor, block_tokens: int) -> None:
        super().__init__(device, host, block_tokens)
        gpu = device[0].device
        self._addresses = torch.tensor([plane.data_ptr() for plane in device], device=gpu)
        # Both kernels are compiled now, so that no request waits for that.
        no_rows = torch.zeros(1, dtype=torch.int64, device=gpu)
        for packs in (True, False):
            self._launch(packs, range(0), no_rows, no_rows)

    def pack(self, planes: range, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        self._launch(True, planes, host_rows, device_rows)

    def unpack(self, planes: range, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        self._launch(False, planes, host_rows, device_rows)

    def _launch(self, packs: bool, planes: range, host_rows: torch.Tensor, device_rows: torch.Tensor) -> None:
        from radixkv.engine.packing import kernels

        tile = min(1 << (self._width - 1).bit_length(), _MOST_TILE_CHANNELS)
        values = tile * self._group_tokens
        kernels.copy[(_BYTES_UNDER_WAY // values,)](
            self._host,
            self._addresses,
            self._device[0],
            host_rows.contiguous(),
            device_rows.contiguous(),
            planes.start,
            len(planes),
            len(host_rows) // self._group_tokens,
            packs=packs,
            width=self._width,
            tile=tile,
            group_tokens=self._group_tokens,
            group_bytes=self._group_bytes,
            block_tokens=self._block_tokens,
            block_bytes=self._host.stride(0),
            num_warps=max(values // _VALUES_PER_WARP, 1),
            enable_fp_fusion=False,  # a fused multiply and add would round differently from the reference
        )
