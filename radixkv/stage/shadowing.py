"""What radixkv would reuse of the traffic of servers that are not radixkv. Each has its own model."""

import re
import time
import uuid

import msgspec
import numpy as np

from radixkv.config.json_types import JsonObject
from radixkv.config.settings import KvCache
from radixkv.core.layout import KvLayout
from radixkv.core.placement import KeyedPrompt
from radixkv.policy import Signals
from radixkv.shadow.model import CacheModel
from radixkv.shadow.points import point_pools
from radixkv.telemetry import Decision, DecisionLog, Stats
from radixkv.traces.engine import EngineProfile
from radixkv.traces.recorder import TraceRecorder
from radixkv.traces.request import TraceRequest

# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens|cache_n)": ?([0-9]{1,9})[,}\s]')
_OVERLAP_BYTES = 64


class Shadowing:
    def __init__(
        self, names: list[str], model: str, cache: KvCache, capacities: dict[str, int], layout: KvLayout
    ) -> None:
        """`capacities` are in tokens."""
        self.block_tokens, bytes_per_token = layout.block_tokens, layout.token_bytes
        self._capacities, self._bytes_per_token = capacities, bytes_per_token
        self.log = DecisionLog(cache.log)
        profile = (
            EngineProfile.of(model, layout, gpu_tokens=capacities.get("gpu")) if bytes_per_token else None
        )
        self.recorder = TraceRecorder(cache.trace, self.block_tokens, engine=lambda: profile)
        blocks = {tier: tokens // self.block_tokens for tier, tokens in capacities.items()}
        points = point_pools(layout, blocks)
        self._models = {
            name: CacheModel(blocks, cache.eviction, layout=layout, points=points) for name in names
        }
        self._stats = {name: Stats("shadow", lambda: self.log.dropped) for name in names}
        for stats in self._stats.values():
            stats.set_engine(
                {"model": model, "block_size": self.block_tokens, "bytes_per_token": bytes_per_token}
                | (msgspec.to_builtins(profile) or {})
            )

    def begin(self, name: str, prompt: KeyedPrompt, sent_s: float) -> "ShadowedRequest":
        """The server has begun to answer a request that was sent at `sent_s`, by `time.monotonic`."""
        return ShadowedRequest(
            self, name, self._models[name], self._stats[name], prompt, time.monotonic() - sent_s
        )

    def snapshot(self, name: str) -> JsonObject:
        tiers = {}
        for tier, usage in self._models[name].usage().items():
            tokens = {"capacity": self._capacities[tier], "used": usage.used_blocks * self.block_tokens}
            tiers[tier] = {"evicted_tokens_total": usage.evicted_blocks * self.block_tokens}
            for kind, count in tokens.items():
                tiers[tier] |= {f"{kind}_tokens": count, f"{kind}_bytes": count * self._bytes_per_token}
        self._stats[name].set_tiers(tiers)
        return self._stats[name].snapshot()

    def close(self) -> None:
        self.log.close()
        self.recorder.close()


class ShadowedRequest:
    """One request in a model. Only its prompt is modelled, since the router does not tokenise answers."""

    def __init__(
        self,
        owner: Shadowing,
        name: str,
        model: CacheModel,
        stats: Stats,
        prompt: KeyedPrompt,
        waited_s: float,
    ) -> None:
        self._owner, self._name, self._model, self._stats = owner, name, model, stats
        self._tokens, self._waited_s = prompt.tokens, waited_s
        self._time_s = time.time() - waited_s
        self._ids = np.array(prompt.ids, np.uint64)
        reusable = (prompt.tokens - 1) // prompt.block_tokens
        self._hit = hit = model.lookup(self._ids[:reusable])
        self._reason = model.history.explain(self._ids, hit.blocks) if hit.blocks < reusable else None
        if hit.no_resume_point:
            self._reason = "no_resume_point"
        self._running = model.begin(
            self._ids, time.time(), reusable_blocks=reusable, prompt_tokens=prompt.tokens
        )
        self._cached_tokens, self._tail = 0, b""

    def seen(self, piece: bytes) -> None:
        text = self._tail + piece
        self._cached_tokens = max([self._cached_tokens, *map(int, _CACHED.findall(text))])
        self._tail = text[-_OVERLAP_BYTES:]

    def end(self) -> None:
        now_s, size = time.time(), self._owner.block_tokens
        self._model.release(self._running, self._ids)
        self._model.finish(self._running, now_s, Signals())
        cached = min(self._cached_tokens, self._tokens)
        decision = Decision(
            action="would_reuse_prefix" if self._hit.blocks else "miss",
            miss_reason=self._reason or None,
            request_id=uuid.uuid4().hex,
            time=self._time_s,
            worker=self._name,
            prompt_tokens=self._tokens,
            matched_tokens=self._hit.blocks * size,
            engine_cached_tokens=cached,
            tiers={tier: blocks * size for tier, blocks in self._hit.tiers.items() if blocks},
            ttft_ms=round(self._waited_s * 1000, 2),
        )
        self._owner.log.write(decision)
        self._stats.record(decision)
        duration_s = now_s - self._time_s
        self._owner.recorder.record(
            TraceRequest(
                self._time_s, self._ids, self._tokens, duration_s=duration_s, engine_cached_tokens=cached
            )
        )
