"""The cases that time radixkv beside a peer. Each has the machine to itself."""

from collections.abc import Iterator
from pathlib import Path

from radixkv.bench import ttft
from radixkv.bench.gpu.runner import Finding
from radixkv.bench.serve import tuning
from radixkv.bench.serve.agenda import Agenda
from radixkv.bench.serve.comparison import Comparison
from radixkv.bench.serve.contenders import HICACHE, OURS
from radixkv.bench.serve.experiments import Limits
from radixkv.bench.serve.workloads import GENERATED, Scale
from radixkv.config.json_types import JsonObject
from radixkv.harness.server import running

_ROUNDS = 3
_CLIENTS = 4
_NO_LIMITS = Limits.around(600_000)


def first_token(settings: JsonObject, prefix_tokens: int) -> Iterator[Finding]:
    """What `radixkv bench ttft` measures."""
    servers = ttft.servers_for(settings, prefix_tokens, Path.cwd())
    with running(servers.values(), at_once=True):
        figures = ttft.measure(servers, prefix_tokens, 8, _ROUNDS)
        yield Finding("first token", [], {"prefix_tokens": prefix_tokens, "rounds": _ROUNDS} | figures)


def throughput(settings: JsonObject, scale: Scale) -> Iterator[Finding]:
    """One run of `radixkv bench serve --workload agents --disk-mib 0`, exact and with int8, at a fixed load.

    There is no time to search, so HiCache gets the flags that the search starts from.
    """
    agenda = Agenda(scale, _NO_LIMITS, clients=_CLIENTS, throughput={"agents": GENERATED["agents"]})
    best = tuning.guess(tuning.factors(scale, disk=False))
    result = Comparison(agenda, settings, Path.cwd(), 0, at_once=True).run(
        [HICACHE, OURS], [best], [{}, {"compression": "int8"}], {}
    )
    yield _finding("agents", result, "headline", "throughput")


def turns(settings: JsonObject, scale: Scale) -> Iterator[Finding]:
    """One run of `radixkv bench serve --only turns --disk-mib 0`."""
    comparison = Comparison(Agenda(scale, _NO_LIMITS, turns=True), settings, Path.cwd(), 0, at_once=True)
    yield _finding("turns", comparison.run([OURS], [], [], {}), "turns")


def _finding(name: str, result: JsonObject, *parts: str) -> Finding:
    """A failed request is a problem. A slow one is only a figure."""
    figures = {key: result[key] for key in ("setup", *parts)}
    return Finding(name, result["notes"] if result["failed"] else [], figures)
