"""What a full index costs: time to open, memory, and CPU time of each call on the caller's thread."""

import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypedDict, TypeVar

import numpy as np
import psutil

from radixkv.bench.store.common import Figures, flush_files
from radixkv.bench.store.contenders import REQUEST_BLOCKS, finish, page_first, random_keys
from radixkv.policy import BlockTree, History
from radixkv.store import Meta, NvmeStore, layout, size_for
from radixkv.store.folder import write_manifest
from radixkv.store.memory import Buffer

BLOCK_BYTES = 4096
CHAIN_BLOCKS = 32
CALLS = 100
_Result = TypeVar("_Result")


class IndexReport(TypedDict):
    blocks: int
    chain_blocks: int
    store: Figures  # the cost of opening
    with_tree: Figures  # the same, with the eviction order rebuilt
    call_cpu_us: Figures


def _fabricate(folder: Path, blocks: int) -> None:
    """A real index over sparse segments, since opening reads no block."""
    manifest = layout.Manifest.new(b"bench", BLOCK_BYTES, blocks)
    write_manifest(folder, manifest)
    for number in range(manifest.segments):
        with (folder / layout.segment_name(number)).open("wb") as segment:
            segment.truncate(manifest.segment_bytes(number))
    records, keys = np.zeros(blocks, layout.RECORD), random_keys(blocks)
    records["id"], records["key_tail"] = keys.T
    records["sequence"] = np.arange(blocks) // CHAIN_BLOCKS
    records["parent"][1:] = keys[:-1, 0]
    records["parent"][:: 4 * CHAIN_BLOCKS] = 0  # conversations of four turns
    layout.seal(records, manifest.salt)
    records.tofile(folder / layout.INDEX)


def _time_calls(store: NvmeStore, blocks: int) -> Figures:
    samples: defaultdict[str, list[int]] = defaultdict(list)

    def timed(name: str, call: Callable[..., _Result], *arguments: object) -> _Result:
        started_ns = time.thread_time_ns()
        result = call(*arguments)
        samples[name].append(time.thread_time_ns() - started_ns)
        return result

    memory = Buffer(REQUEST_BLOCKS * BLOCK_BYTES)
    pages, stored = page_first(memory.address, REQUEST_BLOCKS, BLOCK_BYTES), random_keys(blocks)
    for turn in range(min(CALLS, blocks // 4096)):
        long, short = stored[turn * 4096 :][:2000], stored[turn * 4096 + 2000 :][:REQUEST_BLOCKS]
        new = random_keys(REQUEST_BLOCKS, turn + 1)
        timed("match 2,000 blocks", store.match, long)
        timed("match 128 blocks", store.match, short)
        timed("put 128 blocks that are stored", store.put, short, pages, Meta(0))
        timed("match 128 blocks that are not", store.match, new)
        timed("delete 128 blocks", store.delete, short[:, 0])
        finish(timed("put 128 new blocks", store.put, new, pages, Meta(0)))
        finish(timed("get 128 blocks", store.get, new, pages))
    return {name: statistics.median(own) / 1e3 for name, own in samples.items()}


def _open(folder: Path, blocks: int) -> IndexReport:
    process = psutil.Process()
    before_bytes, started_s = process.memory_info().rss, time.perf_counter()

    def so_far() -> Figures:
        grown_bytes = process.memory_info().rss - before_bytes
        return {"seconds": time.perf_counter() - started_s, "bytes_per_block": grown_bytes / blocks}

    store = NvmeStore(
        folder, identity=b"bench", block_bytes=BLOCK_BYTES, size_bytes=size_for(blocks, BLOCK_BYTES)
    )
    opened = so_far()
    tree = BlockTree(History("lru-frequency", blocks), blocks)
    tree.restore(store.runs())
    with_tree = so_far()
    if not store.used_blocks == tree.used_blocks == blocks:
        raise RuntimeError(f"only {tree.used_blocks} of {blocks} blocks came back")
    call_cpu_us = _time_calls(store, blocks)
    store.close()
    return IndexReport(
        blocks=blocks, chain_blocks=CHAIN_BLOCKS, store=opened, with_tree=with_tree, call_cpu_us=call_cpu_us
    )


def measure_index(folder: Path, blocks: int) -> IndexReport:
    _fabricate(folder, blocks)
    flush_files(folder)
    # In a new process, whose resident memory has no earlier peak to hide in.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_open, folder, blocks).result()
