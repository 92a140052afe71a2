"""Memory as the native loops see it: aligned buffers, and tables of spans and of blocks."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from radixkv.store import native
from radixkv.store.types import PADDING, Pages

SPAN_BYTES = 8 * native.SPAN_WORDS
_BLOCK_BYTES = 8 * native.BLOCK_WORDS


class Buffer:
    """Page-aligned memory, zeroed. On huge pages if it can be: the device then gets far fewer pieces."""

    def __init__(self, size_bytes: int) -> None:
        mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(mapping, np.uint8)
        self.address: int = self.array.ctypes.data


class SpanTable:
    """A transfer's own copy of its pages: a flat table of (address, size), with no empty span.

    Padding points at zeros that no other transfer has, so it is written, read and verified like any
    other span. `tail` is one more span after each block.
    """

    def __init__(self, pages: Pages, tail: tuple[int, int] | None = None) -> None:
        blocks, width = pages.addresses.shape
        cells = np.empty((blocks, width + bool(tail), native.SPAN_WORDS), np.uint64)
        cells[:, :width, 0], cells[:, :width, 1] = pages
        if tail:
            cells[:, width] = tail
        self.spans = cells.reshape(-1, native.SPAN_WORDS)
        self.starts = np.arange(blocks + 1) * cells.shape[1]  # each block's first span, then the end
        if not self.spans[:, 1].all():
            used = self.spans[:, 1].nonzero()[0]
            self.spans, self.starts = self.spans.take(used, 0), used.searchsorted(self.starts)
        padding = (self.spans[:, 0] == PADDING).nonzero()[0]
        if len(padding):
            sizes = self.spans[padding, 1]
            self._padding = Buffer(int(sizes.sum()))
            self.spans[padding, 0] = np.uint64(self._padding.address) + sizes.cumsum() - sizes
        self.bounds = self.spans.ctypes.data + self.starts * SPAN_BYTES  # `starts`, as addresses


class ChecksumTable:
    """Has the checksums of blocks computed, each over a header and a table of spans."""

    def __init__(
        self, headers: NDArray[np.intp], header_bytes: int, firsts: NDArray[np.intp], ends: NDArray[np.intp]
    ) -> None:
        """The arrays hold addresses, of memory that the caller keeps alive."""
        table = np.zeros((len(headers), native.BLOCK_WORDS), np.uint64)
        table[:, 0], table[:, 1], table[:, 2] = headers, firsts, ends
        self.results = table[:, 3]
        self._address, self._header_bytes = table.ctypes.data, header_bytes

    def call(self, start: int, end: int) -> tuple[int, int, int, int]:
        """The function and the arguments that fill in `results[start:end]`."""
        first = self._address
        return native.CHECKSUM, first + start * _BLOCK_BYTES, first + end * _BLOCK_BYTES, self._header_bytes
