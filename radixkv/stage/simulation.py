"""A trace against many modelled replicas, placed by the router's own code."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from radixkv.core.placement import KeyedPrompt, Replica, place
from radixkv.core.wire import Change, Speeds
from radixkv.policy import BlockTree, Ids, Visit
from radixkv.shadow.model import CacheModel, Running
from radixkv.traces.reader import Trace, TraceRequest

# About an 8B model on one H100.
SPEEDS = Speeds(prefill_s=1 / 20_000, host_s=1 / 300_000, nvme_s=1 / 50_000)
DECODE_S = 1 / 50


@dataclass(frozen=True)
class SimulationResult:
    hit_ratio: float
    # The busiest replica over the mean.
    tokens_imbalance: float  # tokens computed
    requests_imbalance: float
    p95_wait_s: float  # to the first token


class _Tier(BlockTree):
    """Passes on what it takes in and evicts, as a replica's stream does."""

    report: Callable[[bytes, bytes], None]

    def insert(self, ids: Ids, visit: Visit | None, partition: int = 0) -> Ids:
        added = ids[self.match(ids) :]
        evicted = super().insert(ids, visit, partition)
        if len(added):
            self.report(added.tobytes(), evicted.tobytes())
        return evicted


class _Modelled(Replica):
    def __init__(self, capacities: dict[str, int]) -> None:
        super().__init__(speeds=SPEEDS)
        self.model = CacheModel(capacities, "lru-frequency", new_tree=_Tier)
        for name, tree in self.model.trees.items():
            assert isinstance(tree, _Tier)
            tree.report = partial(self._report, name)
        self.free_at_s = 0.0
        self.tokens = self.requests = 0

    def _report(self, tier: str, added: bytes, evicted: bytes) -> None:
        last_in_memory = tier == "host-memory" or "host-memory" not in self.model.trees
        if tier == "nvme":
            changes = [Change(nvme=added), Change(nvme_gone=evicted)]
        else:
            changes = [Change(gpu=added)] if tier == "gpu" else []
            changes.append(Change(gone=evicted) if last_in_memory else Change(host=evicted))
        for change in changes:
            self.view.apply(change)


def overlaid(trace: Trace, copies: int) -> Trace:
    """More traffic of the same kind: copies that share no block, each shifted in time."""
    span_s = trace.requests[-1].time_s + 1

    def copy(number: int) -> Iterator[TraceRequest]:
        salt, shift_s = np.uint64(number * 0x9E3779B97F4A7C15 % 2**64), span_s * number / copies
        for request in trace:
            time_s = (request.time_s + shift_s) % span_s
            yield replace(
                request, time_s=time_s, ids=request.ids ^ salt, output_ids=request.output_ids ^ salt
            )

    requests = itertools.chain.from_iterable(map(copy, range(copies)))
    return Trace(sorted(requests, key=lambda request: request.time_s), trace.block_tokens)


def simulate(
    trace: Trace, replicas: int, capacities: dict[str, int], *, round_robin: bool = False
) -> SimulationResult:
    """Plays a trace on replicas that prefill one request at a time, with `capacities` in blocks."""
    stage = [_Modelled(capacities) for _ in range(replicas)]
    events: list[tuple[float, int, Callable[[], None]]] = []
    order = itertools.count()
    hit_blocks, waits_s = 0, []
    for number, request in enumerate(trace):
        while events and events[0][0] <= request.time_s:
            heapq.heappop(events)[2]()
        prompt = KeyedPrompt(request.ids.tolist(), request.input_tokens, trace.block_tokens)
        open_to: Sequence[_Modelled] = [stage[number % replicas]] if round_robin else stage
        placed = place([(replica, prompt) for replica in open_to])
        replica = placed.replica
        hit = replica.model.lookup(request.ids)
        hit_blocks += hit.blocks
        computed = max(request.input_tokens - hit.blocks * trace.block_tokens, 0)
        restore_s = hit.tiers.get("host-memory", 0) * SPEEDS.host_s + hit.tiers.get("nvme", 0) * SPEEDS.nvme_s
        replica.free_at_s = max(replica.free_at_s, request.time_s) + computed * SPEEDS.prefill_s
        replica.free_at_s += restore_s * trace.block_tokens
        waits_s.append(replica.free_at_s - request.time_s)
        replica.tokens += computed + request.output_tokens
        replica.requests += 1
        running = replica.model.begin(request.ids, request.time_s, partial=request.partial, hold=False)
        # The cache sees the trace's own timing, as the pooled cache does; only the load sees the queue.
        cached_s = request.time_s + request.duration_s
        ends_s = replica.free_at_s + (request.duration_s or request.output_tokens * DECODE_S)
        later: tuple[tuple[float, Callable[[], None]], ...] = (
            (cached_s, partial(_cache, replica.model, running, request, cached_s)),
            (replica.free_at_s, partial(placed.still_queued, 0)),
            (ends_s, partial(placed.end, computed=True)),
        )
        for at_s, action in later:
            heapq.heappush(events, (at_s, next(order), action))
    tokens, requests = np.array([(replica.tokens, replica.requests) for replica in stage]).T
    return SimulationResult(
        hit_blocks / max(sum(len(request.ids) for request in trace), 1),
        float(tokens.max() / max(tokens.mean(), 1)),
        float(requests.max() / requests.mean()),
        float(np.percentile(waits_s, 95)),
    )


def _cache(model: CacheModel, running: Running, request: TraceRequest, now_s: float) -> None:
    grew = len(request.output_ids) and not request.partial
    model.release(running, np.concatenate([request.ids, request.output_ids]) if grew else request.ids)
    model.finish(running, now_s, request.signals._replace(output_tokens=request.output_tokens))
