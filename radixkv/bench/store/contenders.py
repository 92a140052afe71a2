"""The host pool that `bench store` moves, and two of its movers: the raw disk and our store."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from radixkv.store import Meta, NvmeStore, Pages, Transfer, size_for
from radixkv.store.memory import Buffer

REQUEST_BLOCKS = 128  # a 2,048-token prefix, and the most that SGLang passes to a backend at once
Moves = tuple[Callable[[], None], Callable[[], None]]  # write the source; read into the target
Contender = Callable[[Path, "BenchPool"], contextlib.AbstractContextManager[Moves]]


def page_first(address: int, blocks: int, block_bytes: int) -> Pages:
    """Every block's K, then every block's V, as in SGLang's host pool."""
    spans = np.arange(2 * blocks, dtype=np.uint64).reshape(2, blocks).T
    return Pages(np.ascontiguousarray(address + spans * (block_bytes // 2)), block_bytes // 2)


def random_keys(blocks: int, seed: int = 0) -> NDArray[np.uint64]:
    return np.random.default_rng(seed).integers(1, 2**64, (blocks, 2), np.uint64)


def finish(transfer: Transfer) -> None:
    transfer.wait()
    if transfer.error:
        raise RuntimeError(f"the store's transfer failed: {transfer.error}")


class BenchPool:
    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks, self.block_bytes, self.size_bytes = blocks, block_bytes, blocks * block_bytes
        self.source, self.target = Buffer(self.size_bytes).array, Buffer(self.size_bytes).array
        self.source.view(np.uint64)[:] = np.random.default_rng(0).bit_generator.random_raw(
            self.size_bytes // 8
        )
        self.requests = [
            slice(at, min(at + REQUEST_BLOCKS, blocks)) for at in range(0, blocks, REQUEST_BLOCKS)
        ]

    def restored(self) -> bool:
        return np.array_equal(self.source.view(np.uint64), self.target.view(np.uint64))


@contextlib.contextmanager
def raw(folder: Path, pool: BenchPool, *, call_mib: int, threads: int) -> Iterator[Moves]:
    """Plain direct I/O on one preallocated file: no checksum, no index, no pause between requests."""
    fd = os.open(folder / "raw", os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
    step = call_mib << 20

    def move(call: Callable[..., int], memory: NDArray[np.uint8]) -> None:
        offsets = iter(range(0, pool.size_bytes, step))

        def work(_: int) -> None:
            for offset in offsets:
                call(fd, [memory.data[offset : offset + step]], offset)

        list(workers.map(work, range(threads)))

    try:
        os.posix_fallocate(fd, 0, pool.size_bytes)
        with ThreadPoolExecutor(threads) as workers:
            yield partial(move, os.pwritev, pool.source), partial(move, os.preadv, pool.target)
    finally:
        os.close(fd)


RAW: dict[str, Contender] = {
    f"raw, {threads} x {call_mib} MiB": partial(raw, call_mib=call_mib, threads=threads)
    for threads, call_mib in ((4, 1), (16, 1), (8, 8))
}


@contextlib.contextmanager
def ours(folder: Path, pool: BenchPool) -> Iterator[Moves]:
    size_bytes = size_for(pool.blocks, pool.block_bytes)
    store = NvmeStore(folder, identity=b"bench", block_bytes=pool.block_bytes, size_bytes=size_bytes)
    keys = random_keys(pool.blocks)

    def move(call: Callable[[NDArray[np.uint64], Pages], Transfer], memory: NDArray[np.uint8]) -> None:
        pages = page_first(memory.ctypes.data, pool.blocks, pool.block_bytes)
        for request in pool.requests:
            finish(call(keys[request], pages.take(request)))

    try:
        yield (
            partial(move, partial(store.put, meta=Meta(0)), pool.source),
            partial(move, store.get, pool.target),
        )
    finally:
        store.close()
