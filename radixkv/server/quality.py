"""Scores a share of the answers that came from compressed KV against a cold prefill, in idle time.

The score is the share of an answer's positions at which both make the same token the likeliest. A sampled
prompt waits in this process's memory, and only counts are logged.
"""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from radixkv.config.json_types import JsonObject
from radixkv.core import messages
from radixkv.server.context import RequestContext
from radixkv.server.state import ServerState
from radixkv.telemetry.decision import Quality

logger = logging.getLogger(__name__)

MOST_SCORED_TOKENS = 256
MOST_WAITING = 32
_MOST_RUNNING = 1024
_MOST_AGE_S = 900.0
_PAUSE_S = 0.25


@dataclass(eq=False)
class Sample:
    """One scheduler request. The engine's adapter adds to `answer` and `likeliest` while it runs."""

    prompt: Sequence[int]
    answer: list[int]
    likeliest: list[int]  # at each position of the answer, before any sampling
    adapter: str | None = None
    request_id: str = field(init=False)
    tenant: str | None = field(init=False)
    namespace: str = field(init=False)
    expires_s: float = field(init=False)
    compressed_tokens: int = 0


class ColdPrefill(Protocol):
    @property
    def is_idle(self) -> bool:
        """Whether the engine has no request."""

    async def likeliest(self, sample: Sample) -> list[int] | None:
        """The likeliest token at the answer's leading positions, from a prefill that bypasses the cache.

        It is None if `interrupt` ended the prefill, and empty if the sample can no longer be scored.
        """

    def interrupt(self) -> None: ...


class QualityScorer:
    def __init__(self, server: ServerState, engine: ColdPrefill) -> None:
        self._server, self._engine = server, engine
        self.running: dict[str, Sample] = {}  # by scheduler request, oldest first
        self._waiting: list[Sample] = []
        self._scoring: Sample | None = None
        self._model = b""
        self._counts = Counter(requests_total=0, tokens_total=0, agreed_tokens_total=0, dropped_total=0)
        server.on_event(self._handle)
        server.on_invalidate(self._forget)
        server.on_ready(self._run)
        server.stats.add_section("quality", self._figures)

    def draws(self, request: RequestContext) -> bool:
        """Whether to follow a request. Only when it ends is it known to have read compressed KV."""
        share = self._server.settings.kv_cache.quality_sample
        return request.traffic and not request.memory_only and random.random() < share

    def follow(self, rid: str, request: RequestContext, sample: Sample) -> None:
        tenant = self._server.settings.tenants.get(request.tenant or "")
        sample.request_id, sample.tenant, sample.namespace = request.id, request.tenant, request.namespace
        sample.expires_s = time.monotonic() + min(_MOST_AGE_S, (tenant and tenant.ttl_s) or _MOST_AGE_S)
        if len(self.running) < _MOST_RUNNING:
            self.running[rid] = sample

    def _handle(self, event: messages.Event) -> None:
        match event:
            case messages.Released(rid=rid) if event.finish_reason and rid in self.running:
                self._released(rid, event)
            case messages.Flushed():
                self._forget(None)
            case messages.Identified() if event.identity != self._model:  # the weights have changed
                self._model = event.identity
                self._forget(None)

    def _released(self, rid: str, event: messages.Released) -> None:
        # The event may overtake the answer's last tokens, so the sample is still followed for a while.
        sample = self.running[rid]
        if not event.compressed_tokens or not event.output_tokens:
            del self.running[rid]
        elif len(self._waiting) >= MOST_WAITING:
            del self.running[rid]
            self._counts["dropped_total"] += 1
        elif not sample.compressed_tokens:
            sample.compressed_tokens = event.compressed_tokens
            self._waiting.append(sample)

    def _forget(self, namespace: str | None) -> None:
        self._drop([s for s in self._samples() if namespace is None or s.namespace == namespace])

    def _samples(self) -> set[Sample]:
        return {*self.running.values(), *self._waiting}

    def _drop(self, samples: Sequence[Sample]) -> None:
        self._counts["dropped_total"] += sum(sample in self._waiting for sample in samples)
        self._remove(set(samples))
        if self._scoring in samples:
            self._engine.interrupt()

    def _remove(self, samples: set[Sample]) -> None:
        self._waiting = [sample for sample in self._waiting if sample not in samples]
        self.running = {rid: sample for rid, sample in self.running.items() if sample not in samples}

    async def _run(self) -> None:
        was_idle = False
        while True:
            await asyncio.sleep(_PAUSE_S)
            if expired := [sample for sample in self._samples() if sample.expires_s < time.monotonic()]:
                self._drop(expired)
            if was_idle and self._engine.is_idle and self._waiting:
                await self._score(self._waiting[0])
            was_idle = self._engine.is_idle

    async def _score(self, sample: Sample) -> None:
        self._scoring = sample
        try:
            cold = await self._engine.likeliest(sample)
        except Exception as error:  # its message could quote the prompt
            logger.warning("radixkv: could not score an answer: %s", type(error).__name__)
            cold = []
        self._scoring = None
        if cold is None or sample not in self._waiting:
            return
        agreed = [ours == theirs for ours, theirs in zip(sample.likeliest, cold, strict=False)]
        if not agreed:
            self._drop([sample])
            return
        self._remove({sample})
        self._counts.update(requests_total=1, tokens_total=len(agreed), agreed_tokens_total=sum(agreed))
        assert self._server.observer is not None
        self._server.observer.log.write(
            Quality(
                request_id=sample.request_id,
                time=time.time(),
                tenant=sample.tenant,
                compressed_tokens=sample.compressed_tokens,
                scored_tokens=len(agreed),
                agreed_tokens=sum(agreed),
                agreement=round(sum(agreed) / len(agreed), 4),
            )
        )

    def _figures(self) -> JsonObject:
        return {**self._counts, "waiting": len(self._waiting)}
