"""Chains of blocks whose bytes follow from their keys, so that any read can be checked."""

import contextlib
from dataclasses import replace
from functools import partial

import numpy as np

from radixkv.store import Meta, NvmeStore, Pages, layout, size_for
from radixkv.store.health import Timing
from radixkv.store.memory import Buffer
from tests.waiting import eventually

BLOCK_BYTES = 8192
QUICK = Timing(hang_s=30, inspect_s=0.01, retry_s=0.01, max_retry_s=0.05)
WAIT_S = 30


def open_store(folder, blocks=64, block_bytes=BLOCK_BYTES, identity=b"model", timing=QUICK):
    size_bytes, timing = size_for(blocks, block_bytes), replace(timing)  # a copy, for `impatient`
    return NvmeStore(folder, identity=identity, block_bytes=block_bytes, size_bytes=size_bytes, timing=timing)


@contextlib.contextmanager
def impatient(store):
    """Calls count as hung only in here, so that a slow machine's real I/O is never taken for a fault."""
    threads = store._queue if isinstance(store, NvmeStore) else store._lanes
    timing, hang_s = threads.timing, threads.timing.hang_s
    object.__setattr__(timing, "hang_s", 0.3)
    try:
        yield
    finally:
        with threads.lock:
            object.__setattr__(timing, "hang_s", hang_s)


def _scramble(words):
    words = (words ^ (words >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> 29)


def chain(name, blocks):
    """Chains with one name share their leading keys."""
    words = np.arange(2 * blocks, dtype=np.uint64) + np.uint64((name + 1) << 32)
    return _scramble(_scramble(words)).reshape(blocks, 2)


def content(keys, block_bytes=BLOCK_BYTES):
    words = _scramble(keys[:, :1] + keys[:, 1:] + np.arange(-(-block_bytes // 8), dtype=np.uint64))
    return words.view(np.uint8)[:, :block_bytes]


class Memory:
    """A pool laid out as page_first is, each span far from its block's next, with guard bytes around it."""

    GUARD = 0xEE

    def __init__(self, blocks, block_bytes=BLOCK_BYTES, spans=2, skew=0, order=None):
        span_bytes, start = block_bytes // spans, 4096 + skew
        self._buffer = Buffer(blocks * block_bytes + 3 * 4096)
        self._buffer.array[:] = self.GUARD
        self._before, pool, self._after = np.split(self._buffer.array, [start, start + blocks * block_bytes])
        self._pool = pool.reshape(spans, blocks, span_bytes).transpose(1, 0, 2)
        self._order = np.arange(blocks) if order is None else np.asarray(order)
        offsets = (self._order[:, None] + np.arange(spans) * blocks) * span_bytes
        self.pages = Pages((self._buffer.address + start + offsets).astype(np.uint64), span_bytes)

    def fill(self, keys):
        self._pool[self._order] = content(keys, self._pool[0].size).reshape(self._pool.shape)
        return self

    def holds(self, keys):
        expected = content(keys, self._pool[0].size).reshape(len(keys), *self._pool.shape[1:])
        guarded = (self._before == self.GUARD).all() and (self._after == self.GUARD).all()
        return guarded and np.array_equal(self._pool[self._order[: len(keys)]], expected)


class Stream:
    """Bytes in spans of random sizes, some empty, shuffled in memory with guard bytes between them."""

    def __init__(self, size_bytes, block_bytes=BLOCK_BYTES, seed=0, spans=9, grain=1):
        """Every span's address and size is a multiple of `grain`."""
        rng = np.random.default_rng(seed)
        cuts = np.sort(rng.integers(0, size_bytes // grain, spans - 1, endpoint=True)) * grain
        sizes = np.diff(cuts, prepend=0, append=size_bytes)
        order, offsets = rng.permutation(spans), np.empty(spans, np.intp)
        offsets[order] = (sizes[order] + grain).cumsum() - sizes[order]
        self._buffer = Buffer(size_bytes + (spans + 1) * grain)
        self._buffer.array[:] = Memory.GUARD
        self._places = np.arange(size_bytes) + (offsets - (sizes.cumsum() - sizes)).repeat(sizes)
        self._block_bytes = block_bytes
        self.pages = Pages.cut((self._buffer.address + offsets).astype(np.uint64), sizes, block_bytes)

    def _content(self, keys):
        return content(keys, self._block_bytes).ravel()[: len(self._places)]

    def fill(self, keys):
        self._buffer.array[self._places] = self._content(keys)
        return self

    def holds(self, keys):
        expected, array = self._content(keys), self._buffer.array
        guarded = (np.delete(array, self._places) == Memory.GUARD).all()
        return guarded and np.array_equal(array[self._places[: len(expected)]], expected)


def memory_for(store, keys, stream=None, **shape):
    """With a `stream` seed the spans are unequal, and `short_bytes` of the last block are padding."""
    if stream is None:
        return Memory(len(keys), store.block_bytes, **shape)
    size_bytes = len(keys) * store.block_bytes - shape.pop("short_bytes", 0)
    return Stream(size_bytes, store.block_bytes, stream, **shape)


def start_put(store, keys, parent=0, namespace=0, expires_s=0, **shape):
    memory = memory_for(store, keys, **shape).fill(keys)
    transfer = store.put(keys, memory.pages, Meta(parent, namespace, expires_s))
    transfer.memory = memory
    return transfer


def start_get(store, keys, **shape):
    memory = memory_for(store, keys, **shape)
    transfer = store.get(keys, memory.pages)
    transfer.memory, transfer.asked = memory, keys
    return transfer


def outcome(transfer):
    """Waits, and fails if a get reports a block whose bytes are wrong."""
    assert transfer.wait(WAIT_S)
    if hasattr(transfer, "asked"):
        assert transfer.memory.holds(transfer.asked[: transfer.blocks])
    return transfer.blocks, transfer.error


def put(store, keys, **options):
    return outcome(start_put(store, keys, **options))


def get(store, keys, **shape):
    return outcome(start_get(store, keys, **shape))


def heals(store, keys):
    return put(store, keys) == get(store, keys) == (len(keys), None)


until = partial(eventually, within_s=WAIT_S, pause_s=0.002)


def segment(folder, number=0):
    return folder / layout.segment_name(number)


def flip(path, offset, bit=1):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bit]))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_disk(folder, keys):
    """The ids of those blocks of which any file holds the key, or the first or last bytes."""
    data = b"".join(snapshot(folder).values())
    traces = zip(keys, content(keys), strict=True)
    return {
        int(key[0])
        for key, block in traces
        if any(trace.tobytes() in data for trace in (key, block[:64], block[-64:]))
    }
