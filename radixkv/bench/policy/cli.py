"""The commands of `radixkv bench policy`."""

import gc
import time
from pathlib import Path
from typing import TextIO

import click
import numpy as np
import psutil

from radixkv.bench.policy.plot import Curve, draw
from radixkv.bench.policy.resume_points import SHAPES, compare
from radixkv.config.size import format_bytes
from radixkv.core.layout import KvLayout
from radixkv.policy import Mark, Signals, Visit, WriteBudget
from radixkv.shadow.model import CacheModel
from radixkv.shadow.simulator import POLICIES, replay, simulate
from radixkv.traces.lines import TraceError
from radixkv.traces.reader import read_trace
from radixkv.traces.request import Trace
from radixkv.traces.workloads import WORKLOADS

_TRACE = click.Path(exists=True, dir_okay=False, path_type=Path)
# 50 GB, 256 GB and 2 TB of an 8B model's KV, in the 512-token blocks of a Mooncake-format trace.
_TIERS = {"gpu": 750, "host-memory": 3800, "nvme": 30_000}
_BUDGETS = (1, 3, 10, 30, 100)


def _read(path: Path) -> Trace:
    try:
        return read_trace(path)
    except TraceError as error:
        raise click.BadParameter(str(error), param_hint="TRACE") from None


def _row(label: str, *cells: object) -> None:
    click.echo(f"{label:<28}" + "".join(f"{cell!s:>14}" for cell in cells))


@click.group("policy", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Simulate the eviction policy beside its peers. With no command, runs `workloads`."""
    if context.invoked_subcommand is None:
        context.invoke(workloads)


@command.command()
@click.argument("path", metavar="TRACE", type=_TRACE)
@click.argument("capacities", metavar="BLOCKS...", type=click.IntRange(1), nargs=-1, required=True)
def trace(path: Path, capacities: tuple[int, ...]) -> None:
    """Hit ratio of every policy at each capacity, on a whole trace and on its second half alone."""
    requests = _read(path).requests
    _row("capacity in blocks", *capacities, "CPU s a run")
    runs = [(policy, policy, requests) for policy in POLICIES]
    runs += [
        (f"{policy}, second half", policy, requests[len(requests) // 2 :])
        for policy in ("lru", "lru-frequency")
    ]
    for label, policy, part in runs:
        started_s = time.process_time()
        ratios = [f"{simulate(part, {'gpu': blocks}, policy).hit_ratio:.4f}" for blocks in capacities]
        _row(label, *ratios, f"{(time.process_time() - started_s) / len(capacities):.1f}")


@command.command()
@click.option("--seed", type=click.IntRange(0), default=7, show_default=True)
def workloads(seed: int) -> None:
    """`lru-frequency` against `lru` on generated traffic that traps frequency."""
    _row("workload", "blocks", "lru", "lru-frequency", "hits", "recomputed")
    for name, workload in WORKLOADS.items():
        requests = workload.generate(workload.requests, seed)
        for blocks in workload.capacities:
            lru, ours = (simulate(requests, {"gpu": blocks}, p).hit_ratio for p in ("lru", "lru-frequency"))
            changes = (f"{change - 1:+.1%}" for change in (ours / lru, (1 - ours) / (1 - lru)))
            _row(name, blocks, f"{lru:.4f}", f"{ours:.4f}", *changes)


@command.command()
@click.argument("path", metavar="TRACE", type=_TRACE)
@click.argument("disks", metavar="BLOCKS...", type=click.IntRange(40), nargs=-1, required=True)
def points(path: Path, disks: tuple[int, ...]) -> None:
    """Simulated hit ratio and bytes written beside HiCache's rules, for models with resume points.

    Each of BLOCKS is a disk's size. Host memory has an eighth as many blocks of KV, and the GPU a fortieth.
    """
    read = _read(path)
    _row("simulated", "disk", "HiCache hits", "our hits", "it writes", "we write", "times fewer")
    for name, parts in SHAPES.items():
        layout = KvLayout(read.block_tokens, parts)
        for blocks in disks:
            capacities = {"gpu": blocks // 40, "host-memory": blocks // 8, "nvme": blocks}
            stock, ours = outcomes = compare(read.requests, layout, capacities)
            _row(
                name,
                format_bytes(blocks * layout.block_bytes),
                *(f"{outcome.hit_ratio:.4f}" for outcome in outcomes),
                *(format_bytes(outcome.written_bytes) for outcome in outcomes),
                f"{stock.written_bytes / max(ours.written_bytes, 1):.2f}",
            )


class FirstCome(WriteBudget):
    """The same token bucket, spent on whatever is offered."""

    def _reserve(self, visit: Visit, mark: Mark, wanted: int) -> float:
        return 0


@command.command()
@click.argument("paths", metavar="TRACE...", type=_TRACE, nargs=-1, required=True)
@click.option("--plot", type=click.File("w", encoding="utf-8"), help="Also draw the curves, as SVG.")
def budget(paths: tuple[Path, ...], plot: TextIO | None) -> None:
    """Hit ratio against the write budget, beside first-come admission, with no first fill."""
    panels = {}
    for path in paths:
        requests = _read(path).requests
        _row(click.format_filename(path.name), "first come", "its writes", "ours", "our writes", "missed")
        first_come, ours = Curve("first come", []), Curve("radixkv", [])
        for per_day in _BUDGETS:
            cells: list[object] = []
            for curve, kind in ((first_come, FirstCome), (ours, WriteBudget)):
                model = CacheModel(_TIERS, "lru-frequency")
                model.budget = kind(model.history, _TIERS["nvme"], per_day, used_blocks=_TIERS["nvme"])
                result = replay(requests, model)
                curve.ratios.append(result.hit_ratio)
                cells += [f"{result.hit_ratio:.4f}", result.written_blocks["nvme"]]
            _row(f"{per_day} drive writes a day", *cells, model.budget.missed_blocks)
        panels[path.name] = [first_come, ours]
    if plot:
        plot.write(draw(_BUDGETS, panels))


@command.command()
@click.option("--tokens", type=click.IntRange(10**5, 10**9), default=10**8, show_default=True)
@click.option("--prompt-tokens", type=click.IntRange(64, 32_000), default=2048, show_default=True)
def cost(tokens: int, prompt_tokens: int) -> None:
    """Memory and CPU time of a shadow model with 16-token blocks, filled one and a half times over."""
    blocks, prompt_blocks = tokens // 16, prompt_tokens // 16
    random = np.random.default_rng(0)
    process = psutil.Process()
    gc.collect()
    before_bytes = process.memory_info().rss
    model = CacheModel({"gpu": blocks // 100, "host-memory": blocks // 10, "nvme": blocks}, "lru-frequency")

    def extended(ids: np.ndarray, count: int) -> np.ndarray:
        return np.concatenate([ids, random.integers(1, 2**64, count, np.uint64)])

    def serve(prompt: np.ndarray, output_blocks: int) -> np.ndarray:
        answered, now_s = extended(prompt, output_blocks), model.history.now_s + 0.05
        started_s = time.thread_time()
        model.lookup(prompt)
        running = model.begin(prompt, now_s)
        model.release(running, answered)
        model.finish(running, now_s, Signals("end_turn", output_tokens=16 * output_blocks))
        serving_s.append(time.thread_time() - started_s)
        return answered

    serving_s: list[float] = []
    system = extended(np.empty(0, np.uint64), 8)
    for _ in range(blocks * 3 // 2 // (prompt_blocks + 4)):
        serve(extended(system, prompt_blocks), 4)
    grown_bytes = process.memory_info().rss - before_bytes
    request_ms = 1e3 * np.array(serving_s)

    # The hard case for a lookup: a long conversation, with a dropped answer at each of its 100 turns.
    conversation = system
    for _ in range(100):
        serve(conversation := extended(conversation, 20), 4)
    lookups_s = []
    for _ in range(2000):
        started_s = time.thread_time()
        model.lookup(conversation)
        lookups_s.append(time.thread_time() - started_s)

    _row("tokens held", f"{16 * model.usage()['nvme'].used_blocks:,}")
    _row("memory, MB", round(grown_bytes / 1e6))
    _row("CPU ms", "mean", "p50", "p99")
    for label, times_ms in (
        ("a request, three tiers", request_ms),
        ("a 32,000-token lookup", 1e3 * np.array(lookups_s)),
    ):
        _row(label, *(f"{ms:.3f}" for ms in (times_ms.mean(), *np.percentile(times_ms, [50, 99]))))
