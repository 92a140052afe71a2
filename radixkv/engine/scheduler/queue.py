"""Puts SGLang's waiting queue in the order of `policy.turns`, and sizes each prefill batch to suit it."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from sglang.srt.mem_cache.common import match_kv_cache

from radixkv.cache import points
from radixkv.cache.base import RequestState
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.policy import turns
from radixkv.policy.turns import Job, Turns

# A prefill can shorten the work of those that wait. After each one, this many are matched again, in turn.
_REMATCHES = 8
# A step that decodes takes a GPU about as long as this part of a chunk of prefill.
_STEPS_PER_CHUNK = 32
_USUAL_CHUNK = 8192


class QueueOrder:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._cache: TieredCache = scheduler.tree_cache
        self._block: int = self._cache.page_size
        self._step_tokens: int = (scheduler.chunked_prefill_size or _USUAL_CHUNK) // _STEPS_PER_CHUNK
        # Deterministic inference, for one, needs every chunk to end on a grid of its own.
        self._may_cut: bool = scheduler.truncation_align_size is None
        self._turns = Turns()
        self._jobs: list[Job[Any]] = []  # the latest order, with the half-done prompt in it
        self._prefilled_tokens = -1  # the scheduler's count at the latest round of matches
        # Room that was kept for a request goes unused if memory is short. So after one try, none is kept
        # until a request has arrived, begun or ended.
        self._worth_trying = self._trying = False

    # What happens to requests.

    def arrived(self, req: Any) -> None:
        if hasattr(req, "radixkv") and not hasattr(req, "radixkv_arrival"):  # preemption keeps its age
            req.radixkv_arrival, req.radixkv_matched = self._work_done(), 0
        self._worth_trying = True
        # The request that found no room may be longer than this one.
        self._scheduler.running_batch.batch_is_full = False

    def prefilling(self, batch: Any) -> None:
        for req, tokens in zip(batch.reqs, batch.extend_lens, strict=True):
            self._charge(req, tokens)
        self._worth_trying |= len(batch.reqs) > 1

    def released(self, req: Any) -> None:
        if req.finished():
            self._charge(req, turns.OUTPUT_CHARGE * len(req.output_ids))
        self._worth_trying = True

    # One pass of the scheduler, in order.

    def ordered(self, waiting: Iterable[Any]) -> list[Any]:
        reqs, half_done, now = list(waiting), self._scheduler.chunked_req, self._work_done()
        if len(reqs) + (half_done is not None) > 1:
            self._match(reqs)
        jobs = [self._job(req, self._cached_tokens(req), now) for req in reqs]
        if half_done is not None:
            jobs.insert(0, self._job(half_done, half_done.prefix_len, now))
        self._jobs = self._turns.order(jobs)
        self._trying, self._worth_trying = self._worth_trying and self._may_cut and len(jobs) > 1, False
        return [job.request for job in self._jobs if job.request is not half_done]

    def batch_tokens(self, chunk: int) -> int:
        """How many tokens the batch may compute, of the `chunk` that SGLang allows."""
        if not self._trying:
            return chunk
        return turns.short_batch([*filter(self._is_restored, self._jobs)], chunk, self._block) or chunk

    def half_done_tokens(self, req: Any, batch: int) -> int | None:
        """How much of the batch the half-done prompt may take, or None for all of it."""
        if not self._trying:
            return None
        ahead = filter(self._is_restored, takewhile(lambda job: job.request is not req, self._jobs))
        fitting = takewhile(lambda job: job.work < batch and self._is_uncut(job), ahead)
        room = turns.room_ahead([*filter(self._has_room, fitting)], batch, self._block)
        return (batch - room) // self._block * self._block if room else None

    def _work_done(self) -> int:
        return self._scheduler.processed_tokens_counter + self._scheduler.forward_ct * self._step_tokens

    def _charge(self, req: Any, tokens: int) -> None:
        if hasattr(req, "radixkv"):
            self._turns.charge(req.radixkv.meta.tenant, req.radixkv.meta.weight, tokens)

    def _match(self, reqs: list[Any]) -> None:
        """Matches the requests that were never matched, and a few of those whose match is oldest."""
        prefilled = self._scheduler.processed_tokens_counter
        due = [req for req in reqs if req.last_node is None]
        if prefilled != self._prefilled_tokens:
            self._prefilled_tokens = prefilled
            known = [req for req in reqs if req.last_node is not None and hasattr(req, "radixkv_matched")]
            due += sorted(known, key=lambda req: req.radixkv_matched)[:_REMATCHES]
        for req in due:
            match_kv_cache(req, self._cache)
            req.radixkv_matched = prefilled

    def _cached_tokens(self, req: Any) -> int:
        """What memory held at the request's last match, or what a store is bringing."""
        tokens = req.prefix_len + req.host_hit_length
        if (transfers := self._cache.manager.transfers) is not None:
            restorer = transfers.restorer
            blocks = max(restorer.expected_blocks(req.rid), *(restorer.restored(req.rid) or (0,)))
            tokens = max(tokens, blocks * self._block)
        req.num_matched_prefix_tokens = tokens  # SGLang reports its load from this
        return tokens

    def _job(self, req: Any, cached_tokens: int, now: int) -> Job[Any]:
        work = max(1, len(req.origin_input_ids) + len(req.output_ids) - cached_tokens)
        state: RequestState | None = getattr(req, "radixkv", None)
        tenant, weight = (state.meta.tenant, state.meta.weight) if state else ("", 1.0)
        return Job(req, tenant, weight, work, now - getattr(req, "radixkv_arrival", now))

    def _is_restored(self, job: Job[Any]) -> bool:
        transfers = self._cache.manager.transfers
        ready = transfers is None or transfers.restorer.ready(job.request.rid)
        self._worth_trying |= not ready  # it gets its try once it has been restored
        return ready

    def _has_room(self, job: Job[Any]) -> bool:
        ready = self._cache.manager.may_run(job.request.rid)
        self._worth_trying |= not ready  # it gets its try once the blocks that it displaces have been copied
        return ready

    def _is_uncut(self, job: Job[Any]) -> bool:
        """Whether its prefill need not pause for a resume point. Only one prompt can be half done."""
        req = job.request
        if not (self._cache.manager.index.has_points and hasattr(req, "radixkv")):
            return True
        return points.next_to_take(req, req.num_matched_prefix_tokens // self._block) is None
