"""Watches the scheduler, in shadow mode and in prod, and sends the facts on.

In shadow mode this is all that runs on the scheduler's thread: the engine's cache is not touched.
"""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from radixkv.cache.residency import Holdings
from radixkv.core import messages
from radixkv.core.link import Sender
from radixkv.engine.scheduler.cache import TieredCache


class _Batch(NamedTuple):
    started_s: float
    extents: list[tuple[int, int]]
    first_tokens: list[str]
    copy: Any  # SGLang's record of the batch's host-to-GPU copy, if it has one


class Reporter:
    def __init__(self, sender: Sender | None, cache: TieredCache | None, block_tokens: int) -> None:
        """Only rank 0 has a `sender`, and only prod a `cache`."""
        self._sender, self._cache, self._block_tokens = sender, cache, block_tokens
        self._batches: deque[_Batch] = deque()  # the overlap scheduler launches one before the last has ended
        self._last_ended_s = 0.0
        self._holdings = Holdings(cache.tree_core, cache.disk) if cache and sender else None
        self._identified: tuple[bytes, int] | None = None

    def prefill_launched(self, batch: Any, started_s: float) -> None:
        extents = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
        first_tokens: list[str] = []
        copy = None
        if self._cache is not None and batch.hicache_consumer_index >= 0:
            copy = self._cache.cache_controller.ack_load_queue[-1]
        self._batches.append(_Batch(started_s, extents, first_tokens, copy))
        if self._sender is None:
            return
        for req, (cached, computed) in zip(batch.reqs, extents, strict=True):
            if not hasattr(req, "radixkv_reported"):
                req.radixkv_reported = True
                self._sender.buffer(self._admitted(req))
            if cached + computed >= len(req.origin_input_ids):
                first_tokens.append(req.rid)

    def prefill_ended(self) -> None:
        batch, now_s = self._batches.popleft(), time.monotonic()
        seconds = now_s - max(batch.started_s, self._last_ended_s)
        self._last_ended_s = now_s
        if self._cache is not None:
            self._cache.prefill_cost.observe(batch.extents, seconds)
        if self._sender is not None:
            copy, copy_s = batch.copy, 0.0
            if copy is not None and copy.timing_enabled:
                copy.finish_event.synchronize()  # already over: the batch has read its last layer
                copy_s = copy.start_event.elapsed_time(copy.finish_event) / 1000
            self._hold_changes()
            self._sender.send(messages.Prefilled(now_s, seconds, batch.extents, batch.first_tokens, copy_s))

    def received(self, reqs: list[Any]) -> None:
        """On a decode replica: these prompts were computed by a prefill replica."""
        new = [req for req in reqs if not hasattr(req, "radixkv_reported")]
        if self._sender is not None and new:
            for req in new:
                req.radixkv_reported = True
                self._sender.buffer(self._admitted(req))
            self._sender.send(messages.Prefilled(time.monotonic(), 0.0, [], [req.rid for req in new], 0.0))

    def released(self, req: Any) -> None:
        if self._sender is None:
            return
        prompt_tokens = len(req.origin_input_ids)
        if self._cache is None:
            tail = req.output_ids[:-1].tobytes()  # the last token was never fed back, so it has no KV
        else:
            tail = req.radixkv.keys[prompt_tokens // self._block_tokens :, 0].tobytes()
        reason = req.finished_reason.to_json()["type"] if req.finished() else None
        ends_in_prefill = self._batches and req.rid in self._batches[0].first_tokens
        post = self._sender.buffer if ends_in_prefill else self._sender.send
        self._hold_changes()
        post(messages.Released(req.rid, reason, len(req.output_ids), tail))

    def flushed(self) -> None:
        if self._sender is not None:
            self._sender.send(messages.Flushed())
        if self._holdings is not None and self._holdings.watched:
            self.watch(True)

    def watch(self, on: bool) -> None:
        if self._sender is None or self._holdings is None:
            return
        if on:
            self._sender.send(self._holdings.everything())
        else:
            self._holdings.stop()

    def send_changes(self) -> None:
        if self._sender is not None and self._hold_changes():
            self._sender.send()

    def _hold_changes(self) -> bool:
        cache, sender = self._cache, self._sender
        if cache is None or sender is None or self._holdings is None:
            return False
        identified = cache.identity, len(cache.adapters.digests)
        is_new, self._identified = identified != self._identified, identified
        if is_new:
            sender.buffer(messages.Identified(cache.identity, cache.adapters.digests))
        if moved := self._holdings.changes():
            sender.buffer(moved)
        return is_new or moved is not None

    def _admitted(self, req: Any) -> messages.Admitted:
        fact = messages.Admitted(
            rid=req.rid,
            reusable_tokens=req._compute_max_prefix_len(len(req.origin_input_ids)),
            cached_tokens=(req.cached_tokens_device, req.cached_tokens_host, req.cached_tokens_storage),
        )
        if self._cache is None:
            fact.namespace, fact.tokens = (req.extra_key, req.cache_salt), req.origin_input_ids.tobytes()
            return fact
        tracked, ids = req.radixkv, self._cache.prompt_ids(req)
        fact.ids, fact.declined, fact.disk_wait_s = ids.tobytes(), tracked.declined, tracked.disk_wait_s
        fact.miss_reason = "bypassed" if req.skip_radix_cache_insert else tracked.miss_reason
        matched = sum(fact.cached_tokens) // self._block_tokens
        if fact.miss_reason is None and matched < len(ids):
            fact.miss_reason = _explain(self._cache, tracked.tag, self._cache.history_ids(req, ids), matched)
        fact.remote_tokens = min(tracked.remote_tokens, req.cached_tokens_storage)
        return fact


def _explain(cache: TieredCache, tag: int, ids: np.ndarray, matched: int) -> str:
    history = cache.tree_core.history
    if ttl_s := cache.tree_core.tenants.ttls_s.get(tag >> 32):
        used_s = history.last_use_s(ids[: matched + 1])
        if used_s is not None and used_s + ttl_s <= cache.now_s:
            return "expired"
    return history.explain(ids, matched)
