"""Restore or recompute: which tier to read a prefix from, how much of it, and how long to wait."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from radixkv.cache.base import Clock, Engine, Lookup, Match, Request, Tier, keys_of
from radixkv.cache.ranks import RankGroup
from radixkv.core import keys as block_keys
from radixkv.core.layout import KvLayout
from radixkv.policy.cost import PrefillCost

# Under `restore: auto` a read may always take this long, so that a scheduling hiccup does not waste it.
_LEAST_TIMEOUT_S = 0.1


class Choice(NamedTuple):
    tier: Tier
    depth: int  # in blocks: the request resumes here once the read has ended
    timeout_s: float  # for the whole read. A read that stalls is given up sooner.


@dataclass(slots=True)
class _Search:
    """One request's walk down the tiers."""

    request: Request
    match: Match
    then: Callable[[Choice | None], None]
    tiers: list[Tier]  # those not yet ruled out; the first is being asked
    answers: dict[str, Lookup | None] = field(default_factory=dict)  # of shared tiers, which are asked once
    awaited: Lookup | None = None
    gives_up_s: float = 0.0


class Planner:
    def __init__(
        self,
        tiers: Sequence[Tier],
        layout: KvLayout,
        engine: Engine,
        ranks: RankGroup,
        clock: Clock,
        prefill: PrefillCost | None,
        block_bytes: int,
        queued_bytes: Callable[[Tier], int],
    ) -> None:
        """Without `prefill`, whatever a tier holds is restored. `block_bytes` is this rank's share."""
        self._tiers, self._layout, self._engine = tiers, layout, engine
        self._ranks, self._clock, self._prefill = ranks, clock, prefill
        self._block_bytes, self._queued_bytes = block_bytes, queued_bytes
        self._searches: dict[str, _Search] = {}  # the latest of each request in the queue
        self._awaiting: dict[str, _Search] = {}  # those that wait for a shared tier's answer

    def choose(self, request: Request, match: Match, then: Callable[[Choice | None], None]) -> None:
        """Calls `then`, now or in a later step, with the first tier that every rank finds worth reading."""
        earlier = self._searches.get(request.rid)
        search = _Search(request, match, then, list(self._tiers), earlier.answers if earlier else {})
        self._searches[request.rid] = search
        request.radixkv.declined = False
        self._ask(search)

    def forget(self, rid: str) -> None:
        """Ends the request's search without an answer, and drops what the shared tiers said."""
        self._searches.pop(rid, None)
        self._awaiting.pop(rid, None)

    def poll(self) -> None:
        for position, search in enumerate(list(self._awaiting.values())):
            lookup = search.awaited
            assert lookup is not None
            if not position and self._engine.is_idle:
                lookup.wait(0.001)
            done = lookup.done
            in_time = not lookup.failed if done else self._clock.monotonic() < search.gives_up_s
            self._vote(search, [done, in_time], self._on_lookup)

    def _vote(
        self, search: _Search, values: Sequence[int], then: Callable[[_Search, Sequence[int]], None]
    ) -> None:
        def unless_forgotten(agreed: Sequence[int]) -> None:
            if self._searches.get(search.request.rid) is search:
                then(search, agreed)

        self._ranks.vote(values, unless_forgotten)

    def _ask(self, search: _Search) -> None:
        if not search.tiers:
            search.then(None)
        elif (tier := search.tiers[0]).is_local:
            self._offer(search, tier.lookup(search.request, search.match))
        elif tier.name not in search.answers:
            self._look_up(search, tier)
        elif (answer := search.answers[tier.name]) is not None:
            self._offer(search, answer)
        else:
            self._ask_next(search)

    def _ask_next(self, search: _Search) -> None:
        del search.tiers[0]
        self._ask(search)

    def _look_up(self, search: _Search, tier: Tier) -> None:
        """A lookup that is not worth waiting for is made all the same, to keep its cost known."""
        search.answers[tier.name] = None
        search.awaited = tier.lookup(search.request, search.match)
        recompute_s = self._recompute_s(search.match.usable, search.match.limit)
        search.gives_up_s = self._clock.monotonic() + min(tier.timeout_s, _timeout_s(recompute_s / 4))
        # A hit takes two round trips.
        worth_it = search.awaited is not None and 2 * tier.lookup_s < recompute_s
        self._vote(search, [worth_it], self._on_worth)

    def _on_worth(self, search: _Search, agreed: Sequence[int]) -> None:
        if agreed[0]:
            self._awaiting[search.request.rid] = search
        else:
            self._ask_next(search)

    def _on_lookup(self, search: _Search, agreed: Sequence[int]) -> None:
        done, in_time = agreed
        if in_time and not done:
            return
        del self._awaiting[search.request.rid]
        if in_time:
            search.answers[search.tiers[0].name] = search.awaited
        else:
            search.request.radixkv.miss_reason = "deadline"
        self._ask(search)

    def _offer(self, search: _Search, lookup: Lookup | None) -> None:
        """Votes for the depths that this rank could restore to.

        With resume points the ranks intersect their sets, since a minimum might name a point that one lacks.
        """
        match, tier, has_points = search.match, search.tiers[0], self._layout.point_bytes > 0
        kv = max(min(lookup.kv, match.limit), match.kv) if lookup else match.kv
        points = [p for p in lookup.points if match.usable < p <= min(kv, match.limit)] if lookup else []
        depth = max(points, default=match.usable) if has_points else kv
        restores = depth > match.usable and self._should_restore(search, depth)
        willing = restores if depth > match.usable else not (lookup and lookup.failed and tier.is_local)
        offered = np.zeros(has_points * (match.limit - match.usable), np.int64)
        offered[[point - match.usable - 1 for point in points]] = restores
        self._vote(search, [willing, kv, restores, *offered.tolist()], partial(self._on_offer, tier))

    def _on_offer(self, tier: Tier, search: _Search, agreed: Sequence[int]) -> None:
        willing, kv, restores, *offered = agreed
        match, state = search.match, search.request.radixkv
        depth = kv if restores else match.usable
        if offered:
            state.fork_blocks = max(state.fork_blocks, kv)
            depth = match.usable + max((at for at, there in enumerate(offered, 1) if there), default=0)
        if depth > match.usable or not willing:
            state.declined = not willing
        tier.restores.declined += not willing
        if depth > match.usable:
            search.then(Choice(tier, depth, _timeout_s(self._recompute_s(match.usable, depth))))
        else:
            self._ask_next(search)

    def _should_restore(self, search: _Search, depth: int) -> bool:
        match, tier = search.match, search.tiers[0]
        size_bytes = (max(depth - match.kv, 0) + self._layout.point_blocks) * self._block_bytes
        queued_bytes = self._queued_bytes(tier)
        if tier.speed.seconds(queued_bytes + size_bytes) <= self._recompute_s(match.usable, depth):
            return True
        # Reads under way measure the tier anyway, and a probe would take its wait behind them for slowness.
        if not queued_bytes:
            keys = keys_of(search.request, depth)
            probed = keys[match.kv :] if depth > match.kv else block_keys.points(keys[-1:])
            tier.probe(probed, search.request.radixkv.scope)
        return False

    def _recompute_s(self, start: int, stop: int) -> float:
        """What computing these blocks would cost. A prefill holds up every other request, and a read none."""
        if self._prefill is None:
            return math.inf
        size = self._layout.block_tokens
        seconds = self._prefill.seconds((stop - start) * size, start * size, self._engine.chunk_blocks * size)
        return math.inf if seconds is None else seconds * (1 + self._engine.request_count)


def _timeout_s(recompute_s: float) -> float:
    """Waiting out twice the price of a prefill proves a tier slower, which spares the next request."""
    return max(2 * recompute_s, _LEAST_TIMEOUT_S)
