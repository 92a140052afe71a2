"""SGLang's tree, pools and late copies, with a store that a test steps by hand. There is no model.

Each block's KV is a number that stands for its tenant and every token so far. Whatever a request reads, and
whatever reaches the store, is compared with it.
"""

import ctypes
import zlib
from array import array
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from radixkv_patches import cpu_host_pool, cpu_streams
from sglang.srt.managers.scheduler import FINISH_ABORT
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_context

from radixkv.cache.base import GPU, HOST, Written, keys_of
from radixkv.cache.tenants import NONE
from radixkv.core.commands import TokenPrefix
from radixkv.engine.cpu import streams
from radixkv.engine.scheduler.host_pool import HostPools
from radixkv.harness.tree_rig import BLOCK_TOKENS, Rig
from radixkv.store.transfer import Promise
from tests.cache.fakes import FakeTier


@contextmanager
def cpu_copies():
    """The CPU's stand-ins for CUDA's streams and copy kernels, for as long as this lasts."""
    build = MHATokenToKVPoolHost.__init__

    def build_unpinned(*args, **options):
        build(*args, **options | {"pin_memory": False})

    flags = {"hicache_io_backend": "kernel", "hicache_mem_layout": "page_first"}
    with (
        pytest.MonkeyPatch.context() as patch,
        get_context().override_server_args(device="cpu", page_size=BLOCK_TOKENS, **flags),
        host_memory_budget_scope(1 << 40),
    ):
        for name in ("Event", "Stream", "StreamContext", "current_stream", "synchronize"):
            patch.setattr(torch.cpu, name, getattr(streams, name))
        patch.setattr(MHATokenToKVPoolHost, "__init__", build_unpinned)
        patch.setattr(MHATokenToKVPoolHost, "load_to_device_per_layer", cpu_host_pool.load)
        patch.setattr(MHATokenToKVPoolHost, "backup_from_device_all_layer", cpu_host_pool.back_up)
        yield


def prompt(labels):
    return array("q", [label for label in labels for _ in range(BLOCK_TOKENS)] + [0])


def contents(tenant, labels):
    return [
        float(zlib.crc32(repr((tenant, labels[:end])).encode()) >> 8) for end in range(1, len(labels) + 1)
    ]


class SlowStore(FakeTier):
    """It touches a transfer's pages only when the test calls `finish`, as a disk that is slow to answer."""

    timeout_s = 1e9

    def __init__(self, name):
        super().__init__(name)
        self.expected, self._due = {}, []

    def lookup(self, request, match):
        found = super().lookup(request, match)
        found.done = True
        return found

    def admit(self, path):
        return super().admit(path) if self.is_local else range(len(path.keys))

    def write(self, path, start, pages):
        ids = path.keys[start:, 0].tolist()
        assert len(ids) == len(pages.addresses)
        return Written(self._later(self._take, ids, pages), len(ids))

    def read(self, keys, pages, scope):
        return self._later(self._give, keys[:, 0].tolist(), pages)

    def finish(self):
        while self._due:
            self._due.pop(0)()

    def _later(self, move, ids, pages):
        transfer = Promise()

        def run():
            for block, addresses in zip(ids, pages.addresses.tolist(), strict=True):
                for address in addresses:
                    move(block, np.ctypeslib.as_array((ctypes.c_float * BLOCK_TOKENS).from_address(address)))
            transfer.blocks = len(ids)
            transfer.finish()

        self._due.append(run)
        return transfer

    def _take(self, block, page):
        assert set(page.tolist()) == {self.expected[block]}, "a wrong block was written"
        self.ids.add(block)

    def _give(self, block, page):
        page[:] = self.expected[block]


class HostRig(Rig):
    def __init__(self, gpu_blocks, host_blocks, store=None, eviction="lru", rules=NONE):
        tokens = gpu_blocks * BLOCK_TOKENS
        get_context().override("test", hicache_ratio=(host_blocks - 0.5) / gpu_blocks)
        self.pool = MHATokenToKVPool(tokens, BLOCK_TOKENS, torch.float32, 1, 1, 1, "cpu", False)
        super().__init__("radixkv", gpu_blocks, eviction, rules, self.pool, has_host=True)
        cpu_streams.make_copies_late(None, self.cache.cache_controller.l2_transfer_engine)
        self.tree, self.engine = self.cache.tree_core, self.manager.engine
        assert self.engine.capacity_blocks(HOST) == host_blocks
        self.manager.capacities["host-memory"] = host_blocks * BLOCK_TOKENS
        self.store = store and SlowStore(store)
        if store:
            self.manager.add_tiers([self.store], HostPools(self.cache), "always")
        self.scheduler.last_batch = SimpleNamespace(reqs=[])  # so that no step sleeps

    def arrive(self, labels, tenant="", holds=()):
        req = self.request(prompt(labels), tenant, holds)
        req.contents = contents(tenant, labels)
        self.cache.arrive(req)
        self.scheduler.waiting_queue.append(req)
        if self.store:
            req.init_next_round_input(self.cache)
            ids = keys_of(req, len(labels))[:, 0].tolist()
            self.store.expected |= zip(ids, req.contents, strict=True)
        return req

    def step(self, count=1):
        for _ in range(count):
            self.cache.check_hicache_events()

    def settle(self):
        """Runs until nothing is on its way."""
        for _ in range(200):
            self.step()
            if self.store:
                self.store.finish()
            is_writing = self.store and len(self.manager.transfers.writeback)
            if not (self.cache.ongoing_write_through or self.cache.ongoing_load_back or is_writing):
                return
        raise AssertionError("transfers never end")

    def admit(self, req):
        """Runs a prefill, as the scheduler would. Returns the blocks that hit, or None if it must wait."""
        cache = self.cache
        if not cache.check_prefetch_progress(req):
            return None
        req.init_next_round_input(cache)
        lock = cache.lock(req.last_node)
        if self._new_tokens(req) > self.allocator.available_size() + cache.evictable_size():
            cache.unlock(lock)
            return None
        if req.host_hit_length:
            wanted = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
            loaded, req.last_node = cache.init_load_back(wanted)
            req.prefix_len += loaded
            cache.ready_to_load_host_cache()
            for load in cache.cache_controller.ack_load_queue:
                load.finish_event.synchronize()
        req.lock = cache.lock(req.last_node)
        cache.unlock(lock)
        cache.finish_storage_prefetch_admission(req)
        self.scheduler.waiting_queue.remove(req)
        self.scheduler.running_batch.reqs.append(req)
        self.evict(req)
        self.compute(req)
        self._read_and_write(req)
        hit, req.finished_reason = req.prefix_len // BLOCK_TOKENS, None
        req.kv.cache_protected_len = req.prefix_len
        cache.checkpoint(req, up_to=len(req.contents) * BLOCK_TOKENS)
        return hit

    def end(self, req):
        req.finished_reason = FINISH_ABORT()
        row = self.cache.path_device_indices(req.last_node)
        self._rows.req_to_token[0, : len(row)] = row
        if not req.skip_radix_cache_insert:
            self.cache.checkpoint(req, up_to=len(row))
        self.cache.unlock(req.lock)
        self.scheduler.running_batch.reqs.remove(req)

    def abort(self, req):
        self.scheduler.waiting_queue.remove(req)
        self.manager.left_queue(req.rid)

    def run(self, req):
        """Takes a waiting request to its end. Returns the blocks that hit."""
        for _ in range(200):
            if (hit := self.admit(req)) is not None:
                self.end(req)
                self.settle()
                return hit
            self.step()
            if self.store:
                self.store.finish()
        raise AssertionError("the request never runs")

    def ask(self, labels, tenant="", holds=()):
        return self.run(self.arrive(labels, tenant, holds))

    def held(self, labels, tenant=""):
        """The prompt's blocks on the GPU, and those only in host memory. It does not count as a use."""
        path = self.manager.matched_path(TokenPrefix(prompt(labels), tenant))
        return tuple(sum(len(n.state.keys) for n in path if n.evicted == off) for off in (False, True))

    def check(self):
        self.tree.index.check()
        self.cache.sanity_check()
        nodes = self.tree.nodes()
        assert sum(len(node.key) for node in nodes if not node.evicted) == self.engine.used_tokens(GPU)

    def _read_and_write(self, req):
        slots = self._rows.req_to_token[0, : len(req.contents) * BLOCK_TOKENS].long()
        right = torch.tensor(req.contents).repeat_interleave(BLOCK_TOKENS)
        for buffer in (self.pool.k_buffer[0], self.pool.v_buffer[0]):
            assert torch.equal(buffer[slots[: req.prefix_len], 0, 0], right[: req.prefix_len]), (
                "a wrong block"
            )
            buffer[slots, 0, 0] = right
