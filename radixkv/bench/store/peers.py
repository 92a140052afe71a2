"""Other caches' disk backends, each called the way its own engine calls it. None has checksums."""

import asyncio
import contextlib
import os
import select
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from radixkv.bench.store.contenders import BenchPool, Contender, Moves

PAGE_TOKENS = 16
THREADS = 8  # for the peers that can be tuned; as many as one of our reads uses


def _host_pool(memory: NDArray[np.uint8], pool: BenchPool) -> Any:
    """SGLang's page_first host pool over our memory. Its constructor would want a model."""
    import torch
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    host = object.__new__(MHATokenToKVPoolHost)
    tokens, width = pool.blocks * PAGE_TOKENS, pool.block_bytes // (4 * PAGE_TOKENS)
    vars(host).update(
        kv_buffer=torch.from_numpy(memory).view(torch.float16).view(2, tokens, 1, 1, width),
        layout="page_first",
        dtype=torch.float16,
        device="cpu",
        pin_memory=False,
        page_size=PAGE_TOKENS,
        size=tokens,
        size_per_token=4 * width,
        layer_num=1,
        head_num=1,
        head_dim=width,
    )
    return host


@contextlib.contextmanager
def sglang(folder: Path, pool: BenchPool, *, backend: str, **extra: object) -> Iterator[Moves]:
    import torch
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

    torch.set_num_threads(1)  # as in SGLang's scheduler on a GPU host
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "bench", extra_config=extra)
    source, target = _host_pool(pool.source, pool), _host_pool(pool.target, pool)
    keys = [f"{block:064x}" for block in range(pool.blocks)]
    tokens = torch.arange(pool.blocks * PAGE_TOKENS).view(-1, PAGE_TOKENS)
    folders = {f"SGLANG_HICACHE_{kind}_BACKEND_STORAGE_DIR": str(folder) for kind in ("FILE", "NIXL")}
    with mock.patch.dict(os.environ, folders):
        writer, reader = (
            StorageBackendFactory.create_backend(backend, config, host) for host in (source, target)
        )
    writer.register_mem_pool_host(source)
    reader.register_mem_pool_host(target)

    def write() -> None:
        for request in pool.requests:
            if backend == "file":
                writer.batch_set(keys[request], [source.get_data_page(first) for first in tokens[request, 0]])
            else:
                writer.batch_set_v1(keys[request], tokens[request].flatten())

    def read() -> None:
        for request in pool.requests:
            if backend == "file":
                pages = reader.batch_get(
                    keys[request], [target.get_dummy_flat_data_page() for _ in keys[request]]
                )
                for first, page in zip(tokens[request, 0], pages, strict=True):
                    target.set_from_flat_data_page(first, page)
            else:
                reader.batch_get_v1(keys[request], tokens[request].flatten())

    try:
        yield write, read
    finally:
        for storage in (writer, reader):
            if hasattr(storage, "close"):
                storage.close()


def _lmcache(module: str) -> ModuleType:
    os.environ["LMCACHE_TRACK_USAGE"] = "false"  # a benchmark reports to nobody
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")
    return import_module(f"lmcache.{module}")


@contextlib.contextmanager
def lmcache_disk(folder: Path, pool: BenchPool) -> Iterator[Moves]:
    """LocalDiskBackend, with O_DIRECT on. Its blocks are contiguous in memory."""
    backend = _lmcache("inprocess.v1.storage_backend.local_disk_backend")
    import torch

    allocator = _lmcache("v1.memory_allocators.tensor_memory_allocator").TensorMemoryAllocator
    source, target = (allocator(torch.from_numpy(memory)) for memory in (pool.source, pool.target))
    config = backend.LMCacheEngineConfig.from_defaults(
        local_disk=str(folder),
        max_local_disk_size=1 + pool.size_bytes / 2**30,
        extra_config={"use_odirect": True, "disk_io_threads": THREADS},
    )
    shape = torch.Size([2, 1, PAGE_TOKENS, pool.block_bytes // (4 * PAGE_TOKENS)])
    keys = [backend.CacheEngineKey("bench", 1, 0, block, torch.float16) for block in range(pool.blocks)]
    blocks = [source.allocate(shape, torch.float16, backend.MemoryFormat.KV_2LTD) for _ in keys]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    disk = backend.LocalDiskBackend(config, loop, target, "cpu")

    def write() -> None:
        written = threading.Semaphore(0)
        for request in pool.requests:
            disk.batched_submit_put_task(keys[request], blocks[request], None, lambda _: written.release())
            if not all(written.acquire(timeout=60) for _ in keys[request]):
                raise TimeoutError("a write never finished")

    def read() -> None:
        for block in [
            block for request in pool.requests for block in disk.batched_get_blocking(keys[request])
        ]:
            block.ref_count_down()

    try:
        yield write, read
    finally:
        for block in blocks:
            block.ref_count_down()
        disk.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def lmcache_native(folder: Path, pool: BenchPool) -> Iterator[Moves]:
    """The C++ client behind its `fs_native` adapter, with O_DIRECT on and its default 256 readers."""
    client = _lmcache("lmcache_fs").LMCacheFSClient(str(folder), THREADS, "", True, 0, 256, 0)
    keys = [f"bench@00000000@0@{block:064x}" for block in range(pool.blocks)]

    def move(submit: Callable[..., int], memory: NDArray[np.uint8]) -> None:
        blocks = [block.data for block in memory.reshape(pool.blocks, -1)]
        for request in pool.requests:
            submit(keys[request], blocks[request])
            while not (done := client.drain_completions()):
                if not select.select([client.event_fd()], [], [], 60)[0]:
                    raise TimeoutError("a transfer never finished")
            if not done[0][1]:
                raise RuntimeError(done[0][2])

    try:
        yield (
            partial(move, client.submit_batch_set, pool.source),
            partial(move, client.submit_batch_get, pool.target),
        )
    finally:
        client.close()


PEERS: dict[str, Contender] = {
    "sglang file": partial(sglang, backend="file"),
    "sglang fast_file": partial(sglang, backend="fast_file"),
    f"sglang fast_file, {THREADS} threads": partial(sglang, backend="fast_file", read_workers=THREADS),
    "sglang nixl": partial(
        sglang, backend="nixl", plugin={"posix": {"active": True}}, l3_cleaner_enabled=False
    ),
    f"lmcache local disk, {THREADS} threads": lmcache_disk,
    "lmcache fs_native": lmcache_native,
}
