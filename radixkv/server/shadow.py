"""Plays the engine's requests through a model of the prod cache, one for each data-parallel group."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from radixkv.config.settings import KvCache
from radixkv.core import keys, sizes
from radixkv.core.messages import Admitted, Started
from radixkv.core.placement import KeyedPrompt, Placed, Replica, place
from radixkv.core.view import View
from radixkv.server.context import PromptState
from radixkv.shadow.model import CacheModel, Running
from radixkv.shadow.points import point_pools


class _ModelView(View):
    """A view that asks a model directly, where prod's would wait for a scheduler's reports."""

    def __init__(self, model: CacheModel) -> None:
        super().__init__()
        self._model = model

    def _reported(self, ids: Sequence[int]) -> tuple[int, int, int, int]:
        hit = self._model.lookup(np.array(ids, np.uint64))
        gpu = hit.tiers.get("gpu", 0)
        return gpu, gpu + hit.tiers.get("host-memory", 0), hit.blocks, hit.blocks


class _Group(Replica):
    def __init__(self, model: CacheModel) -> None:
        super().__init__(_ModelView(model))
        self.model = model


@dataclass(slots=True)
class _Played:
    """A prompt, from its admission until its response has ended."""

    model: CacheModel
    root: bytes
    tokens: array
    keys: keys.Keys
    placed: Placed[_Group] | None
    reusable_blocks: int = 0
    running: Running | None = None


class Shadow:
    """SGLang deals the real requests to its groups. Here each goes to the group that prod would choose."""

    def __init__(self, settings: KvCache, engine: Started) -> None:
        self._layout = layout = engine.layout
        blocks = {tier: tokens // layout.block_tokens for tier, tokens in engine.capacities.items()}
        writes = sizes.tier_writes_per_day(settings, layout.token_bytes)
        points = engine.points or point_pools(layout, blocks)
        self._groups = [
            _Group(CacheModel(blocks, settings.eviction, writes, layout=layout, points=points))
            for _ in range(engine.groups)
        ]
        self._played: dict[PromptState, _Played] = {}

    def look_up(self, prompt: PromptState, event: Admitted) -> None:
        """Notes in `prompt` what prod would have reused of it, and why no more."""
        layout, tokens, root = self._layout, array("q", event.tokens), keys.digest(*event.namespace)
        block_keys = keys.of_prompt(root, tokens, layout, layout.blocks_in(len(tokens)))
        prompt.ids = ids = block_keys[:, 0].copy()
        if prompt not in self._played:  # a preempted request is admitted again
            placed = self._place(prompt)
            model = (placed.replica if placed else self._groups[0]).model
            self._played[prompt] = _Played(model, root, tokens, block_keys, placed)
        played = self._played[prompt]
        played.reusable_blocks = layout.blocks_in(event.reusable_tokens)
        hit = played.model.lookup(ids[: played.reusable_blocks])
        prompt.tiers = {tier: blocks * layout.block_tokens for tier, blocks in hit.tiers.items()}
        if hit.no_resume_point:
            prompt.miss_reason = "no_resume_point"
        else:
            prompt.miss_reason = (
                played.model.history.explain(ids, hit.blocks) if hit.blocks < len(ids) else None
            )

    def prefilled(self, prompt: PromptState) -> None:
        played = self._played[prompt]
        if played.running is None:
            played.running = played.model.begin(
                prompt.ids,
                prompt.request.time_s,
                reusable_blocks=played.reusable_blocks,
                prompt_tokens=len(played.tokens),
            )
            if played.placed is not None:
                played.placed.still_queued(0)
                played.placed.replica.view.forget(played.placed.guessed)  # the model now knows them

    def released(self, prompt: PromptState, output_tokens: bytes) -> None:
        self.prefilled(prompt)  # a request that ends at its first token is released first
        played, layout = self._played[prompt], self._layout
        assert played.running is not None
        tokens = played.tokens + array("q", output_tokens)
        ids = keys.of_prompt(played.root, tokens, layout, layout.blocks_in(len(tokens)), played.keys)[:, 0]
        prompt.output_ids = ids[len(prompt.ids) :].copy()
        played.model.release(played.running, ids.copy())

    def answered(self, prompt: PromptState, now_s: float) -> None:
        if (played := self._played.pop(prompt, None)) is None:
            return
        if played.placed is not None:
            played.placed.end(computed=played.running is not None)
        if played.running is not None:
            if prompt.unreleased:
                played.model.release(played.running, None)
            played.model.finish(played.running, now_s, prompt.signals)

    def clear(self, group: int) -> None:
        self._groups[group].model.clear()

    def usage(self) -> dict[str, dict[str, int]]:
        """Each tier's fill and evictions, summed over the groups."""
        size, tiers = self._layout.block_tokens, dict[str, Counter[str]]()
        for group in self._groups:
            for tier, usage in group.model.usage().items():
                tiers.setdefault(tier, Counter()).update(
                    used_tokens=usage.used_blocks * size, evicted_tokens_total=usage.evicted_blocks * size
                )
                if self._layout.point_bytes:
                    tiers[tier].update(used_points=usage.used_points)
        return {tier: dict(figures) for tier, figures in tiers.items()}

    def _place(self, prompt: PromptState) -> Placed[_Group] | None:
        if len(self._groups) == 1:
            return None
        keyed = KeyedPrompt(prompt.ids.tolist(), prompt.tokens, self._layout.block_tokens)
        candidates = self._groups if prompt.group is None else [self._groups[prompt.group]]
        return place([(group, keyed) for group in candidates])
