"""Joins HTTP requests with the scheduler's events, into one decision for each."""

import asyncio
import socket
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from radixkv.config import Settings
from radixkv.core import commands, messages
from radixkv.core.guard import Guard
from radixkv.core.layout import KvLayout
from radixkv.policy.cost import PrefillCost
from radixkv.server import profile, summary
from radixkv.server.channel import Channel
from radixkv.server.context import PromptState, RequestContext
from radixkv.server.recent import RecentPrompts
from radixkv.server.shadow import Shadow
from radixkv.telemetry import DecisionLog, Stats
from radixkv.traces.engine import EngineProfile
from radixkv.traces.recorder import TraceRecorder

# How long an ended response waits for events. Those of a request that never ran do not come.
_EVENTS_TIMEOUT_S = 2.0


class Observer:
    """Writes the log, the stats and the trace, in shadow mode and in prod."""

    def __init__(
        self,
        settings: Settings,
        stats: Stats,
        channel: Channel,
        guard: Guard,
        prefill: PrefillCost,
        bill: Callable[[RequestContext], None],
    ) -> None:
        self._settings = cache = settings.kv_cache
        self._stats, self._channel, self._guard, self._bill = stats, channel, guard, bill
        self._describe = partial(profile.at_start, settings)
        self._profile = EngineProfile(settings.model, 0)  # until the engine has started
        self._worker = f"{socket.gethostname()}:{settings.port}"
        self.log = DecisionLog(cache.log)
        self.recorder = TraceRecorder(None, cache.block_size)  # until the block size is known
        self._prefill = prefill
        self.shadow: Shadow | None = None
        self.recent = RecentPrompts()
        self._prompts: dict[str, PromptState] = {}  # by scheduler request id
        self._engine = messages.Started(KvLayout.plain(cache.block_size, 0), 0, {})

    def expect(self, prompt: PromptState, rid: str) -> None:
        """Notes that a scheduler request of this prompt is about to be sent."""
        if not prompt.request.closed:
            self._prompts[rid] = prompt
            prompt.unreleased += 1

    def responded(self, ended: RequestContext) -> None:
        self._conclude_if_settled(ended)
        if not ended.concluded:
            asyncio.get_running_loop().call_later(_EVENTS_TIMEOUT_S, self._guard, self._conclude, ended)

    def handle(self, event: messages.Event) -> None:
        match event:
            case messages.Started():
                self._engine, self._profile = event, self._describe(event)
                self.recorder = TraceRecorder(
                    self._settings.trace, event.layout.block_tokens, engine=self.profile
                )
                if self._settings.mode == "shadow":
                    self.shadow = shadow = Shadow(self._settings, event)
                    self._stats.add_section("comparison", lambda: shadow.comparison(self.profile()))
            case messages.Flushed() if self.shadow is not None:
                self.shadow.clear(event.group)
            case messages.Prefilled():
                self._prefilled(event)
            case messages.Admitted(rid=rid) if (
                rid in self._prompts and self._prompts[rid].first_request_id == rid
            ):
                self._admitted(self._prompts[rid], event)
            case messages.Released(rid=rid) if rid in self._prompts:
                self._released(self._prompts[rid], event)

    def profile(self) -> EngineProfile:
        """The replica as a trace describes it."""
        return profile.with_speeds(self._profile, self._prefill, self.recent.decode_tokens_per_s)

    def close(self) -> None:
        self.log.close()
        self.recorder.close()

    def _admitted(self, prompt: PromptState, event: messages.Admitted) -> None:
        prompt.admitted, layout = event, self._engine.layout
        # Some models' media grow to their real length only in the scheduler.
        prompt.tokens = max(prompt.tokens, event.reusable_tokens + 1)
        if self.shadow is not None:
            self.shadow.look_up(prompt, event)
        else:
            gpu, host, stored = event.cached_tokens
            prompt.tiers = {"gpu": gpu, "nvme": stored - event.remote_tokens, "remote": event.remote_tokens}
            # The pool that only stages a store's pages is part of that tier.
            below = next((tier for tier in self._engine.capacities if tier != "gpu"), "host-memory")
            prompt.tiers[below] = prompt.tiers.get(below, 0) + host
            prompt.ids, prompt.miss_reason = np.frombuffer(event.ids, np.uint64), event.miss_reason
        matched = prompt.matched_tokens // layout.block_tokens
        # The last token is always computed.
        most, allowed = layout.blocks_in(prompt.tokens - 1), layout.blocks_in(event.reusable_tokens)
        # A model with resume points leaves its last one a little before the prompt's end.
        deepest = layout.prompt_end_blocks(prompt.tokens) if layout.point_bytes else most
        if matched and matched >= deepest:
            prompt.miss_reason = None
        elif event.declined or (
            event.reusable_tokens < prompt.tokens - 1 and matched >= layout.resumable_blocks(allowed)
        ):
            prompt.miss_reason = "bypassed"  # prompt logprobs need the prompt computed
        else:
            prompt.miss_reason = prompt.miss_reason or "new"

    def _prefilled(self, event: messages.Prefilled) -> None:
        if not event.waited_for_copy:
            self._prefill.observe(event.extents, event.seconds)
        now_s = time.monotonic()
        for rid in event.first_tokens:
            prompt = self._prompts.get(rid)
            if prompt is not None and prompt.admitted is not None and prompt.first_token_s is None:
                # A group on another node has another clock. Its event is then timed by its arrival.
                in_range = prompt.request.started_s <= event.at_s <= now_s
                prompt.first_token_s = event.at_s if in_range else now_s
                prompt.copy_s = event.copy_s if any(prompt.admitted.cached_tokens[1:]) else 0.0
                if self.shadow is not None:
                    self.shadow.prefilled(prompt)
                self._conclude_if_settled(prompt.request)

    def _released(self, prompt: PromptState, event: messages.Released) -> None:
        if event.finish_reason is None or prompt.admitted is None:
            return
        prompt.unreleased -= 1
        prompt.compressed_tokens = max(prompt.compressed_tokens, event.compressed_tokens)
        prompt.finish_reason, prompt.output_tokens = event.finish_reason, event.output_tokens
        if self.shadow is not None:
            self.shadow.released(prompt, event.tail)
        else:
            prompt.output_ids = np.frombuffer(event.tail, np.uint64)
        self._conclude_if_settled(prompt.request)

    def _conclude_if_settled(self, ended: RequestContext) -> None:
        if ended.closed and all(prompt.settled for prompt in ended.prompts):
            self._conclude(ended)

    def _conclude(self, ended: RequestContext) -> None:
        if ended.concluded:
            return
        ended.concluded, now_s = True, time.time()
        for prompt in ended.prompts:
            for rid in prompt.rids:
                if self._prompts.get(rid) is prompt:  # a client may have used the id again
                    del self._prompts[rid]
            if prompt.admitted is not None and prompt.cached_tokens is None:
                # It ran, but its client left before any output.
                prompt.cached_tokens = prompt.engine_cached_tokens
                self._bill(ended)
        self.recent.note(ended)
        if ended.traffic and (ended.prompts or ended.reused):
            self._record(ended, now_s)
        for prompt in ended.prompts:
            if self.shadow is not None:
                self.shadow.answered(prompt, now_s)
            else:
                self._channel.tell(commands.Answered(prompt.first_request_id, now_s, *prompt.signals))

    def _record(self, ended: RequestContext, now_s: float) -> None:
        shadow = self.shadow is not None
        decision = summary.decision(
            ended, shadow, self._worker, self._engine.layout.stored.token_bytes, self._prefill
        )
        self.log.write(decision)
        self._stats.record(decision, summary.family(ended, self._engine.layout.block_tokens))
        for prompt in ended.prompts:
            if prompt.admitted is not None and not ended.memory_only:
                request = summary.traced(prompt, now_s)
                self.recorder.record(self.shadow.traced(prompt, request) if self.shadow else request)
