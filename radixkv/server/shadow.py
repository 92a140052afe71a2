"""Plays the engine's requests through a model of the prod cache, and through those of its rivals."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

import msgspec
import numpy as np

from radixkv.config.json_types import JsonObject
from radixkv.config.settings import KvCache
from radixkv.core import keys, sizes
from radixkv.core.layout import KvLayout
from radixkv.core.messages import Admitted, Started
from radixkv.core.placement import KeyedPrompt, Placed, Replica, place
from radixkv.core.view import View
from radixkv.policy import Ids
from radixkv.server.context import PromptState
from radixkv.server.profile import int8_parts
from radixkv.shadow import comparison
from radixkv.shadow.comparison import EXACT, HICACHE, INT8, STOCK, Work
from radixkv.shadow.hicache import HiCacheModel
from radixkv.shadow.model import CacheModel, Hit, Running, as_configured, with_staging
from radixkv.shadow.points import memory_bytes_per_token, point_pools
from radixkv.traces.engine import EngineProfile
from radixkv.traces.request import TraceRequest

_UNREPAIRED = "unrepaired"  # the prod cache, on prompts as they were sent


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
class _Cache:
    models: list[CacheModel]  # one for each data-parallel group
    work: Work


class _Tokens:
    """A prompt, as it was sent or as prod would have repaired it."""

    def __init__(self, root: bytes, tokens: array, reusable_tokens: int, layout: KvLayout) -> None:
        self._root, self._tokens, self._layout, self.count = root, tokens, layout, len(tokens)
        self._keys = keys.of_prompt(root, tokens, layout, layout.blocks_in(len(tokens)))
        self.ids = self._keys[:, 0].copy()
        self.reusable_blocks = layout.blocks_in(reusable_tokens)
        self.with_output = self.ids

    def answer(self, output: array) -> None:
        tokens, layout = self._tokens + output, self._layout
        blocks = layout.blocks_in(len(tokens))
        self.with_output = keys.of_prompt(self._root, tokens, layout, blocks, self._keys)[:, 0].copy()

    @property
    def output_ids(self) -> Ids:
        return self.with_output[len(self.ids) :].copy()


@dataclass(slots=True)
class _Play:
    """A prompt in one cache."""

    model: CacheModel
    tokens: _Tokens
    hit: Hit = field(default_factory=lambda: Hit({}))
    running: Running | None = None


@dataclass(slots=True)
class _Played:
    """A prompt, from its admission until its response has ended."""

    sent: _Tokens
    repaired: _Tokens  # `sent` itself if prod would change nothing
    placed: Placed[_Group] | None
    plays: dict[str, _Play]  # by cache


class Shadow:
    """SGLang deals the real requests to its groups. Here each goes to the group that prod would choose."""

    def __init__(self, settings: KvCache, engine: Started) -> None:
        self._engine, self._layout = engine, engine.layout
        exact = msgspec.structs.replace(engine.layout, packed=())
        packed = msgspec.structs.replace(exact, packed=int8_parts(engine))
        self._prod = INT8 if engine.layout.packed else EXACT

        def ours(layout: KvLayout) -> _Cache:
            writes = sizes.tier_writes_per_day(settings, self._layout.stored.token_bytes)
            return self._cache(
                layout,
                lambda blocks, points: CacheModel(
                    blocks, settings.eviction, writes, layout=layout, points=points
                ),
            )

        def gpu_alone(blocks: dict[str, int], points: dict[str, int]) -> CacheModel:
            return HiCacheModel({"gpu": blocks["gpu"]}, exact, points)

        self._caches = {STOCK: self._cache(exact, gpu_alone)}
        if len(engine.capacities) > 1:
            self._caches[HICACHE] = self._cache(
                exact, lambda blocks, points: HiCacheModel(blocks, exact, points)
            )
        self._caches[EXACT] = ours(exact)
        if self._prod == INT8 or (packed.packed and len(engine.capacities) > 1):
            self._caches[INT8] = ours(packed)
        self._caches[_UNREPAIRED] = ours(engine.layout)
        self._groups = list(map(_Group, self._caches[self._prod].models))
        self._played: dict[PromptState, _Played] = {}

    def look_up(self, prompt: PromptState, event: Admitted) -> None:
        """Notes in `prompt` what prod would have reused of it, and why no more."""
        if prompt not in self._played:  # a preempted request is admitted again
            self._played[prompt] = self._admit(prompt, event)
        played = self._played[prompt]
        for play in played.plays.values():
            play.hit = play.model.lookup(play.tokens.ids[: play.tokens.reusable_blocks])
        prod, ids = played.plays[self._prod], played.repaired.ids
        # A repair may lengthen a prompt, but no more can be reused than was sent.
        hit, most = prod.hit, played.sent.reusable_blocks
        tiers = hit.tiers if hit.blocks <= most else prod.model.lookup(ids[:most]).tiers
        prompt.ids, prompt.tiers = ids, self._in_tokens(as_configured(tiers, self._engine.capacities))
        if hit.no_resume_point:
            prompt.miss_reason = "no_resume_point"
        else:
            prompt.miss_reason = (
                prod.model.history.explain(ids, hit.blocks) if hit.blocks < len(ids) else None
            )

    def prefilled(self, prompt: PromptState) -> None:
        played = self._played[prompt]
        if played.plays[STOCK].running is not None:
            return
        for play in played.plays.values():
            play.running = play.model.begin(
                play.tokens.ids,
                prompt.request.time_s,
                reusable_blocks=play.tokens.reusable_blocks,
                prompt_tokens=play.tokens.count,
            )
        if played.placed is not None:
            played.placed.still_queued(0)
            played.placed.replica.view.forget(played.placed.guessed)  # the model now knows them

    def released(self, prompt: PromptState, output_tokens: bytes) -> None:
        self.prefilled(prompt)  # a request that ends at its first token is released first
        played = self._played[prompt]
        for tokens in {played.sent, played.repaired}:
            tokens.answer(array("q", output_tokens))
        prompt.output_ids = played.repaired.output_ids
        for play in played.plays.values():
            assert play.running is not None
            play.model.release(play.running, play.tokens.with_output)

    def traced(self, prompt: PromptState, request: TraceRequest) -> TraceRequest:
        """The request for the trace: as it was sent, with what prod would have made of it."""
        played = self._played.get(prompt)
        if played is None or played.repaired is played.sent:
            return request
        repaired = replace(request, input_tokens=played.repaired.count)
        return replace(request, ids=played.sent.ids, output_ids=played.sent.output_ids, repaired=repaired)

    def answered(self, prompt: PromptState, now_s: float) -> None:
        if (played := self._played.pop(prompt, None)) is None:
            return
        if played.placed is not None:
            played.placed.end(computed=played.plays[self._prod].running is not None)
        for name, play in played.plays.items():
            if play.running is None:
                continue
            if prompt.unreleased:
                play.model.release(play.running, None)
            play.model.finish(play.running, now_s, prompt.signals)
            if prompt.request.traffic:
                self._caches[name].work.add_request(play.tokens.count, prompt.output_tokens)
                self._caches[name].work.add_hit(self._in_tokens(play.hit.tiers))

    def clear(self, group: int) -> None:
        for cache in self._caches.values():
            cache.models[group].clear()

    def root(self, extra_key: str | None, cache_salt: str | None, lora_id: str | None) -> bytes:
        """The key from which a prompt's ids start. SGLang appends the adapter's id to the extra key."""
        return keys.digest((extra_key or "") + (lora_id or ""), cache_salt or None)

    def locate(self, ids: Ids) -> Hit:
        """Where prod would have a prefix, in the group that has most of it. Changes nothing."""
        hit = max((group.model.lookup(ids) for group in self._groups), key=lambda hit: hit.blocks)
        return hit._replace(tiers=as_configured(hit.tiers, self._engine.capacities))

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
        return {tier: dict(tiers[tier]) for tier in self._engine.capacities}

    def comparison(self, profile: EngineProfile) -> JsonObject:
        """The estimates for each cache since start-up, and the verdict."""
        prod, unrepaired = self._caches[self._prod].work, self._caches[_UNREPAIRED].work
        if not prod.requests:
            return {"estimates": {}, "choice": None, "verdict": None, "repairs_gain_tokens": 0}
        replica, gain = (
            comparison.Replica.of(profile),
            prod.hit_tokens.total() - unrepaired.hit_tokens.total(),
        )
        estimates = {
            name: comparison.estimate(cache.work, replica)
            for name, cache in self._caches.items()
            if name != _UNREPAIRED
        }
        exact = self._blocks(msgspec.structs.replace(self._layout, packed=()))
        peer, lowest = (HICACHE, "host-memory") if HICACHE in estimates else (STOCK, "gpu")
        is_limited = any(group.model.budget.refused_blocks for group in self._groups)
        setting = comparison.Setting(
            settings="this server's settings and `mode: prod`",
            hicache_flags=comparison.hicache_flags(exact["gpu"], exact[lowest], with_disk="nvme" in exact),
            int8_is_on=self._prod == INT8,
            is_full=any(model.usage()[lowest].evicted_blocks for model in self._caches[peer].models),
            hicache_wear=", though with no limit on its writes to the drive" if is_limited else "",
            repairs_gain=gain / max(prod.prompt_tokens, 1),
        )
        return asdict(comparison.compare(estimates, setting)) | {"repairs_gain_tokens": gain}

    def _blocks(self, layout: KvLayout) -> dict[str, int]:
        """What the bytes of each configured tier hold of this layout."""
        blocks = {}
        for tier, tokens in self._engine.capacities.items():
            own, other = (
                each.on(tier).token_bytes if tier == "nvme" else memory_bytes_per_token(each, tier)
                for each in (self._layout, layout)
            )
            blocks[tier] = (tokens * own // other if other else tokens) // layout.block_tokens
        return with_staging(blocks)

    def _cache(
        self, layout: KvLayout, model: Callable[[dict[str, int], dict[str, int]], CacheModel]
    ) -> _Cache:
        blocks, engine = self._blocks(layout), self._engine
        points = point_pools(layout, blocks)
        if "gpu" in engine.points:  # host memory has the GPU's pools, all in one ratio
            points = {tier: engine.points["gpu"] * blocks[tier] // max(blocks["gpu"], 1) for tier in points}
        return _Cache([model(blocks, points) for _ in range(engine.groups)], Work(layout.stored.token_bytes))

    def _admit(self, prompt: PromptState, event: Admitted) -> _Played:
        root, tokens = self.root(*event.namespace, None), array("q", event.tokens)
        sent = repaired = _Tokens(root, tokens, event.reusable_tokens, self._layout)
        if (changed := prompt.request.repaired_tokens) is not None and len(prompt.request.prompts) == 1:
            is_limited = event.reusable_tokens < len(tokens) - 1  # by a request for the prompt's logprobs
            reusable_tokens = min(len(changed) - 1, event.reusable_tokens) if is_limited else len(changed) - 1
            repaired = _Tokens(root, changed, reusable_tokens, self._layout)
        placed = self._place(prompt, repaired)
        group = self._groups.index(placed.replica) if placed else 0
        plays = {
            name: _Play(
                cache.models[event.group if name in (STOCK, HICACHE) else group],
                repaired if name in (EXACT, INT8) else sent,
            )
            for name, cache in self._caches.items()
        }
        return _Played(sent, repaired, placed, plays)

    def _place(self, prompt: PromptState, tokens: _Tokens) -> Placed[_Group] | None:
        if len(self._groups) == 1:
            return None
        keyed = KeyedPrompt(tokens.ids.tolist(), prompt.tokens, self._layout.block_tokens)
        candidates = self._groups if prompt.group is None else [self._groups[prompt.group]]
        return place([(group, keyed) for group in candidates])

    def _in_tokens(self, blocks: dict[str, int]) -> dict[str, int]:
        return {tier: count * self._layout.block_tokens for tier, count in blocks.items()}
