"""Holds the kernels against the reference: on a GPU, or on a CPU with TRITON_INTERPRET=1."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from radixkv.core import packing
from radixkv.engine.packing.planes import KernelPlanes, Planes

_PLANES, _BLOCKS = 3, 5


class Shape(NamedTuple):
    dtype: torch.dtype
    width: int
    block_tokens: int


# Widths that fill a tile, part of one, and one and a part. Blocks of one group, a short one, and two.
SHAPES = (
    Shape(torch.bfloat16, 128, 64),
    Shape(torch.bfloat16, 576, 64),
    Shape(torch.float16, 192, 128),
    Shape(torch.float32, 40, 16),
)


def differences(shape: Shape, device: str) -> Iterator[str]:
    """Copies some blocks out and back to other rows. It names what the kernels do unlike the reference."""
    dtype, width, size = shape
    random = torch.Generator().manual_seed(0)
    kv = torch.randn(_PLANES, _BLOCKS * size, width, generator=random)
    kv = kv * 10 ** torch.linspace(-6, 3, width) + torch.randn(width, generator=random)
    kv[..., 0], kv[..., 1] = 0, 3
    expected, found = kv.to(dtype), kv.to(device, dtype, copy=True)
    block_bytes = packing.token_bytes(expected[:, 0].nbytes, dtype.itemsize, size) * size
    expected_host = torch.zeros(_BLOCKS, block_bytes, dtype=torch.uint8)
    found_host = torch.zeros(_BLOCKS, block_bytes, dtype=torch.uint8, pin_memory=device != "cpu")

    rows = torch.arange(_BLOCKS * size).view(_BLOCKS, size)
    host_rows, old_rows, new_rows = (rows[blocks].flatten() for blocks in ([4, 1], [2, 0], [1, 3]))
    for planes, on in (
        (Planes(list(expected), expected_host, size), "cpu"),
        (KernelPlanes(list(found), found_host, size), device),
    ):
        planes.pack(range(_PLANES), host_rows.to(on), old_rows.to(on))
        planes.unpack(range(1, _PLANES), host_rows.to(on), new_rows.to(on))
    if not torch.equal(found.cpu(), expected):  # the copy waits for both kernels
        yield "the unpacked values differ"
    if not torch.equal(found_host, expected_host):
        yield "the packed bytes differ"
