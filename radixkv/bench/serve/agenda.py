"""What one invocation measures, and the result that it gives."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version

import psutil
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from radixkv.bench.serve import stand_in, summary, turns
from radixkv.bench.serve.contenders import Contender
from radixkv.bench.serve.experiments import Bench, Limits, Run
from radixkv.bench.serve.workloads import Scale, Workload
from radixkv.config.errors import printable
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes
from radixkv.engine.cuda import has_gpu

RESULT_VERSION = 1


@dataclass
class Measured:
    throughput: list[Run] = field(default_factory=list)
    arrivals: list[Run] = field(default_factory=list)
    states: list[Run] = field(default_factory=list)
    turns: list[Run] = field(default_factory=list)
    hicache_search: JsonObject | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Agenda:
    scale: Scale
    limits: Limits
    seed: int = 0
    repeats: int = 1
    clients: int | None = None  # of the throughput runs; None searches for the best number
    rate_per_s: float | None = None
    throughput: dict[str, Workload] = field(default_factory=dict)
    arrivals: dict[str, Workload] = field(default_factory=dict)
    brief_arrivals: bool = False  # one repeat of half the length, since these runs mostly wait
    questions: int = 0  # in each repeat; 0 leaves out the states
    reroute: bool = False
    turns: bool = False

    def measure(self, contenders: Sequence[Contender]) -> Measured:
        """Every part but the turns, which need servers with tenants."""
        arrival_repeats = 1 if self.brief_arrivals else self.repeats
        arrival_requests = max(8, self.scale.requests // 2) if self.brief_arrivals else self.scale.requests
        steps = self.repeats * len(self.throughput) + 2 * arrival_repeats * len(self.arrivals)
        with self._bench(contenders, steps + bool(self.questions)) as bench:
            paced = replace(
                bench, scale=replace(self.scale, requests=arrival_requests), repeats=arrival_repeats
            )
            return Measured(
                throughput=list(bench.throughput(self.throughput, self.limits, self.clients)),
                arrivals=list(paced.arrivals(self.arrivals, self.rate_per_s)),
                states=list(bench.states(self.questions, self.reroute)) if self.questions else [],
                notes=bench.notes,
            )

    def measure_turns(self, contenders: Sequence[Contender]) -> list[Run]:
        with self._bench(contenders, self.repeats) as bench:
            return list(turns.runs(bench, self.clients))

    @contextmanager
    def _bench(self, contenders: Sequence[Contender], steps: int) -> Iterator[Bench]:
        """Warmed-up contenders, and a display of progress for so many `steps` of each."""
        errors, started = Console(stderr=True, emoji=False), time.monotonic()
        with Progress(
            console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
        ) as bar:
            task = bar.add_task("", total=(1 + steps) * len(contenders), completed=-1)

            def advance(label: str) -> None:
                bar.update(task, advance=1, description=escape(printable(label)))
                if not errors.is_terminal:
                    errors.out(f"{time.monotonic() - started:4.0f} s  {printable(label)}")

            bench = Bench(contenders, self.scale, self.seed, self.repeats, advance)
            bench.warm_up()
            yield bench

    def result(self, runs: Measured, setup: JsonObject, notes: list[str]) -> JsonObject:
        failures = [part for part in _parts(runs) if part["failed"]]
        failed = sum(part["failed"] for part in failures)
        if failed:
            notes = [*notes, f"{failed:,} requests failed. The first: {failures[0]['first_error']}"]
        own = {
            "seed": self.seed,
            "repeats": self.repeats,
            "limit_ms": self.limits.p95_ms,
            "limit_p99_ms": self.limits.p99_ms,
            "limit_token_ms": self.limits.later_token_ms,
            "machine": _machine(),
            "radixkv": version("radixkv"),
        }
        return {
            "version": RESULT_VERSION,
            "modelled": stand_in.description(self.scale) if self.scale.modelled else None,
            "setup": asdict(self.scale) | own | setup,
            "notes": [*notes, *runs.notes, *_unknowns(runs)],
            "failed": failed,
            "headline": summary.headline(runs.throughput),
            "hicache_search": runs.hicache_search,
            "throughput": runs.throughput,
            "arrivals": runs.arrivals,
            "states": runs.states,
            "turns": runs.turns,
        }


def _parts(runs: Measured) -> list[Run]:
    arrivals = [run[traffic] for run in runs.arrivals for traffic in ("interactive", "background")]
    tenants = [run[traffic] for run in runs.turns for traffic in ("alone", "quiet", "flood")]
    return [*runs.throughput, *arrivals, *runs.states, *tenants]


def _unknowns(runs: Measured) -> Iterator[str]:
    parts, loads = _parts(runs), runs.throughput + runs.arrivals
    for where, key, missing in (
        (parts, "prompt_tokens", "No decode speed: the server's streams carry no usage."),
        (parts, "hit_rate", "No hit rate: the server's usage has no cached_tokens."),
        (
            parts,
            "hit_rate_by_tier",
            "No hits by tier, nor times by prefix: only SGLang says where a hit lay.",
        ),
        (loads, "preemptions", "No bytes, evictions or preemptions: /metrics lacks SGLang's series."),
    ):
        if where and all(run[key] is None for run in where):
            yield missing


def _machine() -> str:
    memory = format_bytes(psutil.virtual_memory().total)
    gpu = "a GPU" if has_gpu() else "no GPU"
    return f"a machine with {len(os.sched_getaffinity(0))} {platform.machine()} CPUs, {memory} and {gpu}"
