"""What one invocation measures, and the result that it gives."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version

import psutil
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from radixkv.bench.serve import summary
from radixkv.bench.serve.contenders import Contender
from radixkv.bench.serve.experiments import Bench, Run
from radixkv.bench.serve.workloads import Scale, Workload
from radixkv.config.errors import printable
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes
from radixkv.engine.cuda import has_gpu

RESULT_VERSION = 1


@dataclass(frozen=True)
class Agenda:
    scale: Scale
    limit_ms: float
    seed: int = 0
    repeats: int = 1
    clients: int | None = None  # of the throughput runs; None searches for the best number
    rate_per_s: float | None = None
    throughput: dict[str, Workload] = field(default_factory=dict)
    arrivals: dict[str, Workload] = field(default_factory=dict)
    brief_arrivals: bool = False  # one repeat of half the length, since these runs mostly wait
    questions: int = 0  # in each repeat; 0 leaves out the states
    reroute: bool = False

    def run(self, contenders: Sequence[Contender], setup: JsonObject, notes: list[str]) -> JsonObject:
        arrival_repeats = 1 if self.brief_arrivals else self.repeats
        arrival_requests = max(8, self.scale.requests // 2) if self.brief_arrivals else self.scale.requests
        turns = 1 + self.repeats * len(self.throughput) + 2 * arrival_repeats * len(self.arrivals)
        turns += bool(self.questions)
        errors, started = Console(stderr=True, emoji=False), time.monotonic()
        with Progress(
            console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
        ) as bar:
            task = bar.add_task("", total=turns * len(contenders), completed=-1)

            def advance(label: str) -> None:
                bar.update(task, advance=1, description=escape(printable(label)))
                if not errors.is_terminal:
                    errors.out(f"{time.monotonic() - started:4.0f} s  {printable(label)}")

            bench = Bench(contenders, self.scale, self.seed, self.repeats, advance)
            paced = replace(
                bench, scale=replace(self.scale, requests=arrival_requests), repeats=arrival_repeats
            )
            bench.warm_up()
            runs = {
                "throughput": list(bench.throughput(self.throughput, self.limit_ms, self.clients)),
                "arrivals": list(paced.arrivals(self.arrivals, self.rate_per_s)),
                "states": list(bench.states(self.questions, self.reroute)) if self.questions else [],
            }
        failures = [part for part in _parts(runs) if part["failed"]]
        failed = sum(part["failed"] for part in failures)
        if failed:
            notes = [*notes, f"{failed:,} requests failed. The first: {failures[0]['first_error']}"]
        own = {"seed": self.seed, "repeats": self.repeats, "limit_ms": self.limit_ms, "machine": _machine()}
        return {
            "version": RESULT_VERSION,
            "setup": asdict(self.scale) | own | {"radixkv": version("radixkv")} | setup,
            "notes": [*notes, *bench.notes, *_unknowns(runs)],
            "failed": failed,
            "headline": summary.headline(runs["throughput"]),
            **runs,
        }


def _parts(runs: dict[str, list[Run]]) -> list[Run]:
    arrivals = [run[traffic] for run in runs["arrivals"] for traffic in ("interactive", "background")]
    return [*runs["throughput"], *arrivals, *runs["states"]]


def _unknowns(runs: dict[str, list[Run]]) -> Iterator[str]:
    parts, loads = _parts(runs), runs["throughput"] + runs["arrivals"]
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
