"""The cases that time radixkv beside HiCache. Each has the machine to itself."""

from collections.abc import Iterator
from pathlib import Path

from radixkv.bench import ttft
from radixkv.bench.gpu.runner import Finding
from radixkv.bench.serve import contenders
from radixkv.bench.serve.agenda import Agenda
from radixkv.bench.serve.workloads import GENERATED, Scale
from radixkv.config.json_types import JsonObject
from radixkv.harness.server import running

_ROUNDS = 3
_CLIENTS = 4
_NO_LIMIT_MS = 600_000


def first_token(settings: JsonObject, prefix_tokens: int) -> Iterator[Finding]:
    """What `radixkv bench ttft` measures."""
    servers = ttft.servers_for(settings, prefix_tokens, Path.cwd())
    with running(servers.values(), at_once=True):
        figures = ttft.measure(servers, prefix_tokens, 8, _ROUNDS)
        yield Finding("first token", [], {"prefix_tokens": prefix_tokens, "rounds": _ROUNDS} | figures)


def throughput(settings: JsonObject, scale: Scale, disk_mib: int) -> Iterator[Finding]:
    """One run of `radixkv bench serve --only throughput --workload agents`, at a fixed load."""
    agenda = Agenda(scale, _NO_LIMIT_MS, clients=_CLIENTS, throughput={"agents": GENERATED["agents"]})
    own = contenders.settings_of(["hicache", contenders.OURS], scale, disk_mib, [], {})
    with contenders.start(own, settings, Path.cwd(), at_once=True) as started:
        result = agenda.run(started, {"disk_mib": disk_mib}, [])
        figures = {key: result[key] for key in ("setup", "headline", "throughput")}
        yield Finding("agents", result["notes"] if result["failed"] else [], figures)
