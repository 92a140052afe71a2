"""Replays a trace against tiers of given sizes."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from radixkv.core.layout import KvLayout
from radixkv.policy import BlockTree, Ids
from radixkv.shadow.baselines import BeladyTree, Future, LfuTree, SlruTree
from radixkv.shadow.model import CacheModel, Running
from radixkv.shadow.points import point_pools
from radixkv.traces.request import TraceRequest

POLICIES = ("lru", "lfu", "slru", "lru-frequency", "belady")
POLICIES_WITH_POINTS = ("lru", "lru-frequency")


@dataclass(frozen=True)
class Result:
    requested_blocks: int
    hit_blocks: dict[str, int]  # by tier; a block counts for the highest that held it
    written_blocks: dict[str, int]
    duration_s: float  # from the trace's first arrival to its last
    no_resume_point_blocks: int = 0  # cached, and computed again because no resume point followed them
    written_points: int = 0  # to disk; their pieces are among its written blocks
    squared_hit_blocks: int = 0  # the sum of each request's hit squared, which gives the attention spared

    @property
    def hit_ratio(self) -> float:
        return sum(self.hit_blocks.values()) / max(self.requested_blocks, 1)


def simulate(
    requests: Iterable[TraceRequest],
    capacities: dict[str, int],
    policy: str,
    *,
    drive_writes_per_day: float | None = None,
    layout: KvLayout | None = None,
) -> Result:
    """Takes requests in order of arrival, one at a time, except that `belady` first reads them all.

    Capacities count KV alone. A memory tier also has the resume points that SGLang would put beside it.
    """
    if policy not in POLICIES:
        raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
    if layout and layout.point_bytes and policy not in POLICIES_WITH_POINTS:
        raise ValueError(f"resume points are simulated only under {' and '.join(POLICIES_WITH_POINTS)}")
    new_tree: Callable[..., BlockTree] = {"lfu": LfuTree, "slru": SlruTree}.get(policy, BlockTree)
    if policy == "belady":
        requests = list(requests)
        new_tree = partial(BeladyTree, future=Future([request.ids for request in requests]))
    eviction = policy if policy == "lru-frequency" else "lru"
    points = point_pools(layout, capacities) if layout else None
    model = CacheModel(
        capacities, eviction, drive_writes_per_day, new_tree=new_tree, layout=layout, points=points
    )
    return replay(requests, model)


def replay(requests: Iterable[TraceRequest], model: CacheModel) -> Result:
    """Plays requests through a model. A request's output and signals reach it only when the request ends.

    With one tier, running requests hold no room, so that results compare with other simulators'.
    """
    hits = dict.fromkeys(model.trees, 0)
    ending: list[tuple[float, int, TraceRequest, Running]] = []
    requested, no_point, squared, first_s, last_s = 0, 0, 0, 0.0, 0.0
    for number, request in enumerate(requests):
        last_s = request.time_s
        first_s = first_s if number else last_s
        while ending and ending[0][0] <= last_s:
            _end(model, *heapq.heappop(ending))
        requested += len(request.ids)
        ids = request.ids if request.partial else _cached(model, request.ids, request.input_tokens)
        hit = model.lookup(ids)
        no_point += hit.no_resume_point
        squared += hit.blocks**2
        for name, blocks in hit.tiers.items():
            hits[name] += blocks
        tokens = None if request.partial else request.input_tokens
        running = model.begin(ids, last_s, partial=request.partial, hold=len(hits) > 1, prompt_tokens=tokens)
        heapq.heappush(ending, (last_s + request.duration_s, number, request, running))
    for item in sorted(ending):
        _end(model, *item)
    model.write_points(math.inf)
    usages = model.usage()
    written = {name: usage.written_blocks for name, usage in usages.items()}
    points = sum(usage.written_points for usage in usages.values())
    return Result(requested, hits, written, last_s - first_s, no_point, points, squared)


def _cached(model: CacheModel, ids: Ids, tokens: int) -> Ids:
    """Leaves out a last block that depends on a token which has not come."""
    return ids[: model.layout.blocks_in(tokens)] if model.layout and model.layout.lookahead_tokens else ids


def _end(model: CacheModel, now_s: float, _: int, request: TraceRequest, running: Running) -> None:
    ids = request.ids[: running.visit.prompt_blocks]
    if len(request.output_ids) and not request.partial:
        tokens = request.input_tokens + request.output_tokens
        ids = _cached(model, np.concatenate([request.ids, request.output_ids]), tokens)
    model.release(running, ids)
    model.finish(running, now_s, request.signals._replace(output_tokens=request.output_tokens))
