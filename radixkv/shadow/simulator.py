"""Replays a trace against tiers of given sizes."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from radixkv.policy import BlockTree
from radixkv.shadow.baselines import BeladyTree, Future, LfuTree, SlruTree
from radixkv.shadow.model import CacheModel, Running
from radixkv.traces.reader import TraceRequest

POLICIES = ("lru", "lfu", "slru", "lru-frequency", "belady")


@dataclass(frozen=True)
class Result:
    requested_blocks: int
    hit_blocks: dict[str, int]  # by tier; a block counts for the highest that held it
    written_blocks: dict[str, int]
    duration_s: float  # from the trace's first arrival to its last

    @property
    def hit_ratio(self) -> float:
        return sum(self.hit_blocks.values()) / max(self.requested_blocks, 1)


def simulate(
    requests: Iterable[TraceRequest],
    capacities: dict[str, int],
    policy: str,
    *,
    drive_writes_per_day: float | None = None,
) -> Result:
    """Takes requests in order of arrival, one at a time, except that `belady` first reads them all."""
    if policy not in POLICIES:
        raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
    new_tree: Callable[..., BlockTree] = {"lfu": LfuTree, "slru": SlruTree}.get(policy, BlockTree)
    if policy == "belady":
        requests = list(requests)
        new_tree = partial(BeladyTree, future=Future([request.ids for request in requests]))
    eviction = policy if policy == "lru-frequency" else "lru"
    model = CacheModel(capacities, eviction, drive_writes_per_day, new_tree=new_tree)
    return replay(requests, model)


def replay(requests: Iterable[TraceRequest], model: CacheModel) -> Result:
    """A request's output and signals reach the cache only when it ends.

    With one tier, running requests hold no room, so that results compare with other simulators'.
    """
    hits = dict.fromkeys(model.trees, 0)
    ending: list[tuple[float, int, TraceRequest, Running]] = []
    requested, first_s, last_s = 0, 0.0, 0.0
    for number, request in enumerate(requests):
        last_s = request.time_s
        first_s = first_s if number else last_s
        while ending and ending[0][0] <= last_s:
            _end(model, *heapq.heappop(ending))
        requested += len(request.ids)
        for name, blocks in model.lookup(request.ids).tiers.items():
            hits[name] += blocks
        running = model.begin(request.ids, last_s, partial=request.partial, hold=len(hits) > 1)
        heapq.heappush(ending, (last_s + request.duration_s, number, request, running))
    for item in sorted(ending):
        _end(model, *item)
    written = {name: usage.written_blocks for name, usage in model.usage().items()}
    return Result(requested, hits, written, last_s - first_s)


def _end(model: CacheModel, now_s: float, _: int, request: TraceRequest, running: Running) -> None:
    grew = len(request.output_ids) and not request.partial
    model.release(running, np.concatenate([request.ids, request.output_ids]) if grew else request.ids)
    model.finish(running, now_s, request.signals._replace(output_tokens=request.output_tokens))
