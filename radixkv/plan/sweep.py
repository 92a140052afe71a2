"""Many simulations of the same traffic, side by side."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from radixkv.core.layout import KvLayout
from radixkv.policy import WriteBudget
from radixkv.shadow.hicache import HiCacheModel
from radixkv.shadow.model import CacheModel
from radixkv.shadow.points import point_pools
from radixkv.shadow.simulator import Result, replay
from radixkv.traces.lines import Progress
from radixkv.traces.request import Trace


class Run(NamedTuple):
    capacities: tuple[tuple[str, int], ...]  # blocks, by tier
    layout: KvLayout
    is_sglangs: bool = False  # SGLang's own cache, and not radixkv
    written_blocks_per_day: float | None = None


class Reuse(NamedTuple):
    distinct_blocks: int
    repeated_blocks: int  # prompt blocks that an earlier request had: what an unbounded cache hits


def count_reuse(trace: Trace) -> Reuse:
    parts = [ids for request in trace for ids in (request.ids, request.output_ids)]
    in_prompt = np.repeat(np.arange(len(parts)) % 2 == 0, [len(ids) for ids in parts])
    _, firsts = np.unique(np.concatenate(parts), return_index=True)
    return Reuse(len(firsts), int(in_prompt.sum() - in_prompt[firsts].sum()))


def _simulate(trace: Trace, run: Run) -> Result:
    capacities = dict(run.capacities)
    points = point_pools(run.layout, capacities)
    if run.is_sglangs:
        return replay(trace, HiCacheModel(capacities, run.layout, points))
    model = CacheModel(capacities, "lru-frequency", layout=run.layout, points=points)
    if run.written_blocks_per_day is not None:
        # A server's budget allows the drive's first fill and an overdraft, which would cover a short trace.
        # A plan must hold for months, so it gets the rate alone, as for a full drive of one block.
        model.budget = WriteBudget(model.history, 1, run.written_blocks_per_day, used_blocks=1)
    return replay(trace.in_prod(), model)


_inherited: list[Trace]


def _start_worker(traces: list[Trace]) -> None:
    global _inherited
    _inherited = traces
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback


def _work(run: Run) -> Result:
    """Simulates a cache for each replica's trace, and adds up the results."""
    results = [_simulate(trace, run) for trace in _inherited]
    tiers = [tier for tier, _ in run.capacities]
    return Result(
        requested_blocks=sum(result.requested_blocks for result in results),
        hit_blocks={tier: sum(result.hit_blocks[tier] for result in results) for tier in tiers},
        written_blocks={tier: sum(result.written_blocks[tier] for result in results) for tier in tiers},
        duration_s=max(result.duration_s for result in results),
        squared_hit_blocks=sum(result.squared_hit_blocks for result in results),
    )


def sweep(traces: list[Trace], runs: list[Run], jobs: int, progress: Progress) -> dict[Run, Result]:
    """Runs each simulation once. Workers are forked, so that they share the traces without a copy."""
    runs = list(dict.fromkeys(runs))
    results = {}
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(jobs, len(runs)), fork, _start_worker, (traces,)) as pool:
        for run, result in zip(runs, pool.map(_work, runs), strict=True):
            results[run] = result
            progress(len(results) / len(runs))
    return results
