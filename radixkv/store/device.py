"""Moves blocks between memory and their slots, with their checksums. Every method here can block."""

import errno
import os
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from radixkv.store import layout, native
from radixkv.store.calls import CallLimit, Calls
from radixkv.store.folder import File
from radixkv.store.layout import PAGE_BYTES, RECORD, Manifest
from radixkv.store.memory import SPAN_BYTES, Buffer, ChecksumTable, SpanTable
from radixkv.store.types import Keys, Pages, Slots

MAX_CALL_SPANS = os.sysconf("SC_IOV_MAX")
_SECTOR_BYTES = 512
_ZEROS, _SINK = Buffer(PAGE_BYTES), Buffer(PAGE_BYTES)  # for the end of a slot that its block does not fill
Segments = Callable[[int], File | None]  # the file with this number, if there is one


def neighbours(slots: list[int], boundary: int) -> Iterator[tuple[int, int]]:
    """Cuts `slots` into [start, end) runs of adjacent slots that cross no multiple of `boundary`."""
    start = 0
    for at in range(1, len(slots)):
        if slots[at] != slots[at - 1] + 1 or not slots[at] % boundary:
            yield start, at
            start = at
    if slots:
        yield start, len(slots)


def write_records(calls: Calls, index: File, slots: list[int], records: bytes | None) -> None:
    """Adds the calls that write the slots' records, or with None erase them."""
    size = RECORD.itemsize
    records = records or bytes(len(slots) * size)
    calls.keep(index)
    for start, end in neighbours(slots, layout.MAX_BLOCKS):
        calls.write_bytes(index.fd, slots[start] * size, records[start * size : end * size])


class IoPlan:
    """The tables for a whole transfer, made at once, so that a batch only points into them."""

    def __init__(self, kind: str, manifest: Manifest, slots: Slots, keys: Keys, pages: Pages) -> None:
        self.kind, self.manifest, self.slots = kind, manifest, slots
        self.limit: CallLimit | None = None
        tail_bytes = manifest.slot_bytes - manifest.block_bytes
        tail = ((_SINK if kind == "read" else _ZEROS).address, tail_bytes) if tail_bytes else None
        self._table = table = SpanTable(pages, tail)
        self.bounds: list[int] = table.bounds.tolist()

        self._headers = np.empty((len(keys), 3), np.uint64)
        self._headers[:, 0], self._headers[:, 1:] = manifest.salt, keys
        header_bytes = self._headers.strides[0]
        self.checksums = ChecksumTable(
            self._headers.ctypes.data + np.arange(len(keys)) * header_bytes,
            header_bytes,
            table.bounds[:-1],
            table.bounds[1:] - SPAN_BYTES * bool(tail),
        )

        # Where each span starts and ends matters to direct I/O, and how many there are to any call.
        bits = np.bitwise_or.reduceat(table.spans[:, 0] | table.spans[:, 1], table.starts[:-1])
        bits |= np.uint64(PAGE_BYTES)
        alignments = bits & -bits  # the lowest bit that is set
        alignments[table.starts[1:] - table.starts[:-1] > MAX_CALL_SPANS] = 0
        self.alignments: list[int] = alignments.tolist()  # in bytes; 0 for a block that no call can take


class Device:
    """Carries out plans: by direct I/O where a block's spans allow it, and else through a bounce buffer."""

    def __init__(self) -> None:
        # What direct I/O demands of memory. Each refusal raises it, and 0 means the page cache.
        self.alignment_bytes = _SECTOR_BYTES
        self.copied_blocks = 0
        self._spare: list[Buffer] = []

    def move(self, plan: IoPlan, rows: slice, segment: Segments, index: File | None = None) -> None:
        """Reads or writes these rows, and leaves the checksums of what is then in memory in the plan.

        A write first erases the slots' records in `index`, so that a crash leaves no record of a
        half-replaced block.
        """
        slots = plan.slots[rows].tolist()
        while True:
            alignment_bytes = self.alignment_bytes
            calls = Calls(plan.kind, plan.limit)
            if index:
                write_records(calls, index, slots, None)
            bounce = self._list_calls(calls, plan, rows.start, slots, segment, alignment_bytes)
            try:
                return calls.run()
            except OSError as error:
                if error.errno != errno.EINVAL or not alignment_bytes:
                    raise
                if self.alignment_bytes == alignment_bytes:
                    self.alignment_bytes = PAGE_BYTES if alignment_bytes < PAGE_BYTES else 0
            finally:
                if bounce:
                    self._spare.append(bounce)

    def _list_calls(
        self,
        calls: Calls,
        plan: IoPlan,
        first_row: int,
        slots: list[int],
        segment: Segments,
        alignment_bytes: int,
    ) -> Buffer | None:
        """Adds one batch's transfers and checksums to `calls`. Returns the bounce buffer, if any."""
        slot_bytes, segment_blocks, bounds = (
            plan.manifest.slot_bytes,
            plan.manifest.segment_blocks,
            plan.bounds,
        )
        bounce = None
        for start, end in neighbours(slots, segment_blocks):
            number, position = divmod(slots[start], segment_blocks)
            if (file := segment(number)) is None:
                raise FileNotFoundError(errno.ENOENT, f"{layout.segment_name(number)} is gone")
            if file.direct and not alignment_bytes:
                file.set_direct(False)
            calls.keep(file)
            row, end_row, offset = first_row + start, first_row + end, position * slot_bytes
            if min(plan.alignments[row:end_row]) < (alignment_bytes * file.direct or 1):
                bounce = bounce or self._take_buffer(len(slots) * slot_bytes)
                self.copied_blocks += end - start
                if plan.kind == "write":
                    calls.add(native.GATHER, bounds[row], bounds[end_row], bounce.address)
                calls.transfer(file.fd, offset, bounce.address, (end - start) * slot_bytes)
                if plan.kind == "read":
                    calls.add(native.SCATTER, bounds[row], bounds[end_row], bounce.address)
                continue
            while row < end_row:
                stop = bisect_right(bounds, bounds[row] + MAX_CALL_SPANS * SPAN_BYTES, row, end_row + 1) - 1
                calls.transfer_spans(file.fd, offset, bounds[row], bounds[stop], (stop - row) * slot_bytes)
                row, offset = stop, offset + (stop - row) * slot_bytes
        calls.add(*plan.checksums.call(first_row, first_row + len(slots)))
        return bounce

    def _take_buffer(self, size_bytes: int) -> Buffer:
        try:
            buffer = self._spare.pop()
        except IndexError:
            return Buffer(size_bytes)
        return buffer if len(buffer.array) >= size_bytes else Buffer(size_bytes)

    def erase(
        self,
        manifest: Manifest,
        segment: Segments,
        slots: list[int],
        beat: Callable[[], None],
    ) -> None:
        """Leaves zeros in the slots: by punching holes, which costs no wear, or else by writing them."""
        calls, written = Calls("write"), []
        for start, end in neighbours(slots, manifest.segment_blocks):
            number, position = divmod(slots[start], manifest.segment_blocks)
            if file := segment(number):
                calls.keep(file)
                calls.punch(file.fd, position * manifest.slot_bytes, (end - start) * manifest.slot_bytes)
                written += slots[start:end]
        try:
            calls.run()
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            zeros = Buffer(manifest.block_bytes)
            key, pages = (
                np.zeros((1, 2), np.uint64),
                Pages(np.array([[zeros.address]], np.uint64), manifest.block_bytes),
            )
            for slot in written:
                number, position = divmod(slot, manifest.segment_blocks)
                if (file := segment(number)) and position * manifest.slot_bytes < file.size_bytes():
                    beat()
                    self.move(IoPlan("write", manifest, np.array([slot]), key, pages), slice(0, 1), segment)

    def probe(self, kind: str, file: File) -> None:
        """Reads or writes one page directly. It is a random one, so that one bad sector does not decide."""
        page = random.randrange(max(1, file.size_bytes() // PAGE_BYTES))
        file.set_direct(self.alignment_bytes > 0)
        calls = Calls(kind)
        calls.transfer(file.fd, page * PAGE_BYTES, (_SINK if kind == "read" else _ZEROS).address, PAGE_BYTES)
        calls.run()
