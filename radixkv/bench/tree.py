"""What the tree costs per request as it grows, beside SGLang's Rust and Python cores."""

import gc
import json
import statistics
import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.table import Table

_LEAF_BLOCKS = 2
_LOOKUP_TOKENS = 32_000
_HIT_TOKENS = 2048
_STEPS = ("match", "evict", "insert")


def _cpu_us(function: Callable[..., Any], *args: Any) -> float:
    started_ns = time.thread_time_ns()
    function(*args)
    return (time.thread_time_ns() - started_ns) / 1000


def _prompt(number: int, parents: int) -> array:
    """A block shared with other prompts, a leaf of its own, and the token that is never cached."""
    return array("q", [number % parents] * 16 + [number] * (16 * _LEAF_BLOCKS + 1))


def per_request(leaves: int, parents: int, rounds: int) -> dict[str, dict[str, float]]:
    """Median CPU microseconds by core and step. Trees are full, so each request evicts a leaf."""
    from radixkv.harness.tree_rig import CORES, Rig

    rigs = {core: Rig(core, leaves * _LEAF_BLOCKS + parents) for core in CORES}
    samples: dict[str, dict[str, list[float]]] = {core: defaultdict(list) for core in CORES}
    for rig in rigs.values():
        for number in range(leaves):
            rig.serve(_prompt(number, parents))
    gc.freeze()  # as SGLang does; else a collection lands on whichever core is running
    # Cores take turns, in bursts: one that walks its whole tree would flush the next one's CPU caches.
    for first in range(leaves, leaves + 10 * rounds, 10):
        for core, rig in rigs.items():
            for number in range(first, first + 10):
                req = rig.request(_prompt(number, parents))
                times = [_cpu_us(rig.match, req), _cpu_us(rig.evict, req)]
                rig.compute(req)
                times.append(_cpu_us(rig.insert, req))
                for step, spent_us in zip((*_STEPS, "total"), (*times, sum(times)), strict=True):
                    samples[core][step].append(spent_us)
    gc.unfreeze()
    return {
        core: {step: statistics.median(v) for step, v in steps.items()} for core, steps in samples.items()
    }


def gpu_hit(rounds: int) -> dict[str, dict[str, float]]:
    """Median CPU microseconds by core and step, for a prompt that is on the GPU up to its last token."""
    from radixkv.harness.tree_rig import BLOCK_TOKENS, CORES, Rig

    draw = np.random.default_rng(0).integers
    prompts = [array("q", draw(0, 100_000, _HIT_TOKENS + 1).tolist()) for _ in range(10)]
    rigs = {core: Rig(core, 2 * len(prompts) * _HIT_TOKENS // BLOCK_TOKENS) for core in CORES}
    samples: dict[str, list[tuple[float, float]]] = {core: [] for core in CORES}
    for _ in range(rounds + 1):
        for core, rig in rigs.items():
            for tokens in prompts:
                req = rig.request(tokens)
                match_us = _cpu_us(rig.match, req)
                rig.compute(req)
                samples[core].append((match_us, _cpu_us(rig.insert, req)))
    result = {}
    for core, pairs in samples.items():
        hits = np.array(pairs[len(prompts) :])
        medians = np.median([*hits.T, hits.sum(1)], axis=1).tolist()
        result[core] = dict(zip(("match", "insert", "total"), medians, strict=True))
    return result


def long_lookup(rounds: int) -> dict[str, dict[str, float]]:
    """CPU microseconds to match a 32,000-token conversation that grew over 20 turns."""
    from radixkv.core import keys
    from radixkv.harness.tree_rig import BLOCK_TOKENS, CORES, Rig
    from radixkv.shadow.model import CacheModel
    from radixkv.traces.block_ids import block_ids

    ids = np.random.default_rng(0).integers(0, 100_000, _LOOKUP_TOKENS + 1)
    tokens, blocks = array("q", ids.tolist()), _LOOKUP_TOKENS // BLOCK_TOKENS
    rigs = {core: Rig(core, 2 * blocks) for core in CORES}
    model = CacheModel({"gpu": blocks // 4, "host-memory": blocks // 2, "nvme": 2 * blocks}, "lru-frequency")
    for end in range(_LOOKUP_TOKENS // 20, _LOOKUP_TOKENS + 1, _LOOKUP_TOKENS // 20):
        model.release(model.begin(block_ids(ids[:end], BLOCK_TOKENS, 0), end), None)
        for rig in rigs.values():
            rig.serve(tokens[: end + 1])
    samples = defaultdict(list)
    for _ in range(rounds):
        for core, rig in rigs.items():
            req = rig.request(tokens)
            samples[core].append(_cpu_us(rig.match, req))
            rig.cache.unlock(req.lock)
        samples["shadow"].append(_cpu_us(lambda: model.lookup(block_ids(ids, BLOCK_TOKENS, 0))))
        samples["keys for the disk"].append(_cpu_us(keys.chain, b"", tokens, BLOCK_TOKENS))
    return {name: {f"p{p}": float(np.percentile(v, p)) for p in (50, 99)} for name, v in samples.items()}


def _table(title: str, rows: dict[str, dict[str, float]]) -> Table:
    table = Table(title, *next(iter(rows.values())), box=None)
    for name, row in rows.items():
        table.add_row(name, *(f"{value:,.0f}" for value in row.values()))
    return table


@click.command("tree")
@click.option(
    "--leaves",
    type=click.IntRange(100, 1_000_000),
    multiple=True,
    default=(1000, 10_000, 100_000),
    show_default=True,
    help="May be repeated.",
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=10, show_default=True, help="Of 10 requests.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(leaves: tuple[int, ...], rounds: int, as_json: bool) -> None:
    """CPU microseconds per request in the radix tree, beside SGLang's two cores."""
    import torch

    from radixkv.harness.tree_rig import sglang_context

    torch.set_num_threads(1)
    with sglang_context():
        result = {f"{_LOOKUP_TOKENS:,}-token lookup": long_lookup(100 * rounds)}
        result[f"{_HIT_TOKENS:,}-token GPU hit"] = gpu_hit(5 * rounds)
        for count in leaves:
            result[f"{count:,} leaves, 32 to a parent"] = per_request(count, count // 32, rounds)
            result[f"{count:,} leaves, one parent"] = per_request(count, 1, rounds)
    if as_json:
        click.echo(json.dumps(result, indent=2))
        return
    for title, rows in result.items():
        Console(markup=False, highlight=False).print(_table(title, rows), "")
