"""A radix cache with no model, driven through the calls that SGLang's scheduler makes."""

import itertools
import time
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.scheduler import FINISH_ABORT, Req
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from radixkv.cache.manager import CacheManager
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.ranks import RankGroup
from radixkv.cache.tenants import NONE, TenantRules
from radixkv.core.layout import KvLayout
from radixkv.core.request import HoldRequest, RequestMeta
from radixkv.engine import hints
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.factory import use_index
from radixkv.engine.scheduler.port import SglangEngine
from radixkv.engine.scheduler.tree import FULL
from radixkv.policy import History, Signals

BLOCK_TOKENS = 16
CORES = ("radixkv", "rust", "python")
_LONGEST_PROMPT = 32_768


def sglang_context() -> Any:
    """A context manager. SGLang's cache classes read its global settings."""
    return get_context().override_server_args(device="cpu", page_size=BLOCK_TOKENS)


class Rig:
    def __init__(
        self,
        core: str,
        pool_blocks: int,
        eviction: str = "lru-frequency",
        rules: TenantRules = NONE,
        kv_pool: object = None,
        has_host: bool = False,
    ) -> None:
        """With `has_host`, the `kv_pool` gets the host pool that SGLang's settings ask for."""
        self.allocator = PagedTokenToKVPoolAllocator(
            pool_blocks * BLOCK_TOKENS, BLOCK_TOKENS, torch.float16, "cpu", kv_pool, False
        )
        self._rows = ReqToTokenPool(1, _LONGEST_PROMPT, "cpu", False)
        params = self.params = CacheInitParams(False, self._rows, self.allocator, BLOCK_TOKENS)
        if hasattr(params, "tree_slots"):  # SGLang 1.0
            from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot

            params.tree_slots = (TreeSlot(component="FULL", family=TREE_TOKEN),)
        else:
            params.tree_components = (FULL,)
        self._ours = core == "radixkv"
        self._numbers = itertools.count()
        if self._ours:
            layout = KvLayout.plain(BLOCK_TOKENS, 1)
            index = MemoryIndex(layout, History(eviction, pool_blocks), rules, pool_blocks)
            use_index(params, index)
            self.cache = TieredCache(params)
            if has_host:
                self.cache.init_hicache(get_context().server_args, params)
            self.scheduler = SimpleNamespace(
                waiting_queue=[],
                running_batch=SimpleNamespace(reqs=[]),
                last_batch=None,
                chunked_req=None,
                chunked_prefill_size=None,
            )
            ranks, capacities = RankGroup(), {"gpu": pool_blocks * BLOCK_TOKENS}
            engine = SglangEngine(self.scheduler, self.cache, ranks)
            self.manager = self.cache.manager = CacheManager(
                index, engine, ranks, time, b"", bytes(16), capacities
            )
        else:
            params.tree_core_backend = core
            self.cache = UnifiedRadixCache(params)
            if self.cache._tree_core_backend != core:
                raise RuntimeError(f"SGLang's {core} core does not run here")

    def request(self, tokens: array, namespace: str = "", holds: Sequence[HoldRequest] = ()) -> Any:
        number = next(self._numbers)
        req = Req(str(number), "", tokens, SamplingParams(max_new_tokens=1))
        req.kv_hints = hints.envelope(RequestMeta(req.rid, number / 100, namespace, holds=tuple(holds)))
        req.extra_key = namespace or None
        return req

    def match(self, req: Any) -> int:
        """Locks the match, as admission does."""
        if self._ours:
            self.cache.arrive(req)
        req.init_next_round_input(self.cache)
        req.lock = self.cache.lock(req.last_node)
        if self._ours:
            self.manager.left_queue(req.rid)
        return req.prefix_len

    def evict(self, req: Any) -> None:
        short = self._new_tokens(req) - self.allocator.available_size()
        if short > 0:
            self.cache.evict(EvictParams(num_tokens=short))

    def compute(self, req: Any) -> None:
        """Hands out KV slots, in place of a prefill."""
        slots = [self.cache.path_device_indices(req.last_node), self.allocator.alloc(self._new_tokens(req))]
        row = torch.cat(slots)
        self._rows.req_to_token[0, : len(row)] = row
        req.kv.req_pool_idx, req.finished_reason = 0, FINISH_ABORT()  # any reason will do

    def insert(self, req: Any) -> None:
        self.cache.checkpoint(req, up_to=req.prefix_len + self._new_tokens(req))
        self.cache.unlock(req.lock)
        if self._ours:
            self.manager.answered(req.rid, self.manager.now_s, Signals("end_turn"))

    def serve(self, tokens: array, namespace: str = "", holds: Sequence[HoldRequest] = ()) -> int:
        """Returns the tokens matched."""
        req = self.request(tokens, namespace, holds)
        matched = self.match(req)
        self.evict(req)
        self.compute(req)
        self.insert(req)
        return matched

    @staticmethod
    def _new_tokens(req: Any) -> int:
        return len(req.origin_input_ids) // BLOCK_TOKENS * BLOCK_TOKENS - req.prefix_len
