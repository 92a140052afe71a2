"""Plays the engine's requests through a model of the prod cache."""

import numpy as np

from radixkv.config.settings import KvCache
from radixkv.core import sizes
from radixkv.core.keys import digest
from radixkv.core.messages import Admitted, Started
from radixkv.server.context import PromptState
from radixkv.shadow.model import CacheModel
from radixkv.traces.block_ids import block_ids


class Shadow:
    def __init__(self, settings: KvCache, engine: Started) -> None:
        self._size = engine.layout.block_tokens
        blocks = {tier: tokens // self._size for tier, tokens in engine.capacities.items()}
        self.model = CacheModel(
            blocks, settings.eviction, sizes.tier_writes_per_day(settings, engine.layout.token_bytes)
        )

    def look_up(self, prompt: PromptState, event: Admitted) -> None:
        prompt.ids = self._ids(event, b"")
        hit = self.model.lookup(prompt.ids[: event.reusable_tokens // self._size])
        prompt.tiers = {tier: blocks * self._size for tier, blocks in hit.tiers.items()}
        matched = prompt.matched_tokens // self._size
        prompt.miss_reason = (
            self.model.history.explain(prompt.ids, matched) if matched < len(prompt.ids) else None
        )

    def prefilled(self, prompt: PromptState) -> None:
        if prompt.running is None:
            prompt.running = self.model.begin(prompt.ids, prompt.request.time_s)

    def released(self, prompt: PromptState, output_tokens: bytes) -> None:
        assert prompt.admitted is not None
        self.prefilled(prompt)  # a request that ends at its first token is released first
        ids = self._ids(prompt.admitted, output_tokens)
        prompt.output_ids = ids[len(prompt.ids) :]
        self.model.release(prompt.running, ids)

    def answered(self, prompt: PromptState, now_s: float) -> None:
        if prompt.running is not None:
            if prompt.unreleased:
                self.model.release(prompt.running, None)
            self.model.finish(prompt.running, now_s, prompt.signals)

    def usage(self) -> dict[str, dict[str, int]]:
        return {
            tier: {
                "used_tokens": usage.used_blocks * self._size,
                "evicted_tokens_total": usage.evicted_blocks * self._size,
            }
            for tier, usage in self.model.usage().items()
        }

    def _ids(self, event: Admitted, output_tokens: bytes) -> np.ndarray:
        namespace = int.from_bytes(digest(*event.namespace)[:8], "little")
        return block_ids(np.frombuffer(event.tokens + output_tokens, np.int64), self._size, namespace)
