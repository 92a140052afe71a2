"""What callers of a store pass in and get back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]  # shape (n, 2): one 16-byte key per block
Ids = NDArray[np.uint64]  # shape (n,): the first word of each key; 0 stands for the root
Slots = NDArray[np.intp]

PADDING = np.uint64(2**64 - 1)  # as a span's address: zeros are written there, and what is read is discarded


class Pages(NamedTuple):
    """Where n blocks lie in the caller's memory, which must stay mapped until the transfer is done."""

    addresses: NDArray[np.uint64]  # shape (n, spans); a block is its spans joined in order
    span_bytes: int | NDArray[np.integer]  # broadcasts to `addresses`; a span of 0 bytes is skipped

    @classmethod
    def cut(cls, addresses: NDArray[np.integer], sizes: NDArray[np.integer], block_bytes: int) -> "Pages":
        """Cuts the stream of bytes that these spans make up into blocks, and pads the last block."""
        if addresses.ndim != 1 or addresses.shape != sizes.shape or not _are_sizes(sizes) or block_bytes < 1:
            raise ValueError(
                f"cannot cut addresses of shape {addresses.shape} and {sizes.dtype} sizes of shape "
                f"{sizes.shape} into blocks of {block_bytes} bytes: each address needs a size in bytes"
            )
        used = sizes.nonzero()[0]
        addresses, sizes = addresses[used].astype(np.uint64), sizes[used].astype(np.intp)
        if padding_bytes := -int(sizes.sum()) % block_bytes:
            addresses, sizes = np.append(addresses, PADDING), np.append(sizes, padding_bytes)
        ends = sizes.cumsum()
        starts = ends - sizes

        # A span gives one part to each block that it reaches into.
        first_rows = starts // block_bytes
        counts = (ends - 1) // block_bytes - first_rows + 1
        spans = np.arange(len(sizes)).repeat(counts)
        parts = np.arange(len(spans))
        rows = parts + (first_rows - (counts.cumsum() - counts))[spans]
        part_starts = np.maximum(starts[spans], rows * block_bytes)
        widths = np.bincount(rows)
        columns = parts - (widths.cumsum() - widths)[rows]

        shape = len(widths), widths.max(initial=1)
        cut_addresses, cut_sizes = np.zeros(shape, np.uint64), np.zeros(shape, np.intp)
        offsets = (part_starts - starts[spans]).astype(np.uint64) * (addresses != PADDING)[spans]
        cut_addresses[rows, columns] = addresses[spans] + offsets
        cut_sizes[rows, columns] = np.minimum(ends[spans], (rows + 1) * block_bytes) - part_starts
        return cls(cut_addresses, cut_sizes)

    def take(self, rows: Slots | slice) -> "Pages":
        """The pages of some of the blocks."""
        addresses, sizes = self
        if isinstance(sizes, np.ndarray) and sizes.ndim == 2 and len(sizes) > 1:
            sizes = sizes[rows]
        return Pages(addresses[rows], sizes)

    def require(self, keys: Keys, block_bytes: int) -> None:
        """Raises ValueError on a mistake that would let a read land outside the pages."""
        shape, sizes = self.addresses.shape, self.span_bytes
        if keys.dtype != np.uint64 or keys.shape[1:] != (2,):
            raise ValueError(f"keys must be uint64 of shape (n, 2), not {keys.dtype} {keys.shape}")
        if len(shape) != 2 or shape[0] != len(keys) or not self._adds_up_to(block_bytes):
            spans = f"{sizes} bytes" if np.size(sizes) < 9 else f"sizes of shape {np.shape(sizes)}"
            raise ValueError(
                f"addresses of shape {shape} with spans of {spans} "
                f"are not {len(keys)} blocks of {block_bytes} bytes"
            )

    def _adds_up_to(self, block_bytes: int) -> bool:
        shape, sizes = self.addresses.shape, self.span_bytes
        if isinstance(sizes, int):
            return shape[1] * sizes == block_bytes
        if not _are_sizes(sizes) or sizes.max(initial=0) > block_bytes:
            return False
        try:
            return bool((np.broadcast_to(sizes, shape).sum(axis=1) == block_bytes).all())
        except ValueError:
            return False


def _are_sizes(sizes: NDArray[np.integer]) -> bool:
    return np.asarray(sizes).dtype.kind in "iu" and bool(sizes.min(initial=0) >= 0)


class Meta(NamedTuple):
    """Stored beside each block of one put."""

    parent: int  # id of the block that the first one follows; 0 at the root
    namespace: int = 0  # 64 bits that the caller can later select blocks by
    expires_s: float = 0  # Unix seconds; 0 for never


class StoreError(Exception):
    """The message names the folder and the cause."""


class StoreLocked(StoreError):
    """Another open store owns the folder."""


class StoreUnusable(StoreError):
    """The folder cannot be used, so the caller goes on without it."""
