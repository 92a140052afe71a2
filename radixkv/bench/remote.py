"""`radixkv bench remote`: our remote store beside the server's own benchmark tool."""

import contextlib
import csv
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import click

from radixkv.bench.store.common import BLOCK_BYTES, OURS, Figures, Trials, busy_interpreter, summarise

if TYPE_CHECKING:
    from radixkv.bench.store.contenders import BenchPool
    from radixkv.harness.remote_server import RemoteServer
    from radixkv.store.remote import RemoteStore

CLIENTS = (1, 4, 16)
DEFAULTS = "tool's defaults: one key"
READS = 2  # of each written copy


class RemoteReport(TypedDict):
    block_bytes: int
    blocks: int
    results: dict[str, Figures]
    trials: Trials


def _cpu_s(server: "RemoteServer") -> float:
    """Spent so far by the server and by its client, be that this process or a child."""
    import psutil

    return sum(os.times()[:4]) + sum(psutil.Process(server.processes[0].pid).cpu_times()[:2])


def _ours(server: "RemoteServer", store: "RemoteStore", pool: "BenchPool", busy_gil: bool) -> Figures:
    from radixkv.bench.store.contenders import finish, page_first, random_keys
    from radixkv.store import Meta

    keys = random_keys(pool.blocks)
    source, target = (
        page_first(m.ctypes.data, pool.blocks, pool.block_bytes) for m in (pool.source, pool.target)
    )
    pool.target[:] = 0
    with busy_interpreter() if busy_gil else contextlib.nullcontext():
        started = time.perf_counter(), _cpu_s(server)
        for rows in pool.requests:
            finish(store.put(keys[rows], source.take(rows), Meta(0)))
        written = time.perf_counter(), _cpu_s(server)
        for rows in pool.requests * READS:
            finish(store.get(keys[rows], target.take(rows), 0))
        read = time.perf_counter(), _cpu_s(server)
    if not pool.restored():
        raise RuntimeError("the store read back other bytes than it wrote")
    size_gb = pool.size_bytes / 1e9
    return {
        "write": size_gb / (written[0] - started[0]),
        "write_cpu_s_per_gb": (written[1] - started[1]) / size_gb,
        "read": READS * size_gb / (read[0] - written[0]),
        "read_cpu_s_per_gb": (read[1] - written[1]) / size_gb / READS,
    }


def _tool(server: "RemoteServer", pool: "BenchPool", clients: int | None) -> Figures:
    """With `clients`, it writes as many new keys as we do, and reads from as many."""
    from radixkv.harness.remote_server import program

    def run(name: str, verb: str, count: int, keys: int) -> Figures:
        flags = f"-h 127.0.0.1 -p {server.ports[0]} -t {verb} -d {pool.block_bytes} -n {count} --csv"
        flags += f" -c {clients} -r {keys}" if clients else ""
        tls = ["--tls", "--cacert", str(server.tls_ca)] if server.tls_ca else []
        command = [str(program("benchmark")), *flags.split(), *tls]
        before_s = _cpu_s(server)
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return {
            name: float(next(csv.DictReader(lines))["rps"]) * pool.block_bytes / 1e9,
            f"{name}_cpu_s_per_gb": (_cpu_s(server) - before_s) * 1e9 / (count * pool.block_bytes),
        }

    write = run("write", "set", pool.blocks, 10**9)
    if clients:
        server.command("FLUSHALL")
        # Its own random writes would leave a third of these keys empty, and a miss is quick.
        fill = "for n = 0, ARGV[1] - 1 do redis.call('SET', string.format('key:%012d', n), ARGV[2]) end"
        server.command("EVAL", fill, 0, pool.blocks, pool.source[: pool.block_bytes].tobytes())
    return write | run("read", "get", READS * pool.blocks, pool.blocks)


def measure(
    server: "RemoteServer", block_bytes: int, size_bytes: int, rounds: int, busy_gil: bool
) -> RemoteReport:
    from radixkv.bench.store.contenders import BenchPool
    from radixkv.config.remote import Remote
    from radixkv.engine.scheduler.sglang_store import open_store

    pool = BenchPool(max(1, size_bytes // block_bytes), block_bytes)
    remote = Remote.model_validate(server.settings | {"timeout-s": 60})
    with contextlib.closing(open_store(remote, identity=b"bench", block_bytes=block_bytes)) as store:
        tools = {f"tool, {clients} at once": partial(_tool, server, pool, clients) for clients in CLIENTS}
        contenders: dict[str, Callable[[], Figures]] = {
            OURS: partial(_ours, server, store, pool, busy_gil),
            **tools,
            DEFAULTS: partial(_tool, server, pool, None),
        }
        server.command("FLUSHALL")
        contenders[OURS]()  # connects, which the tool does not time either
        names = list(contenders)
        trials: Trials = {name: [] for name in names}
        for turn in range(rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                server.command("FLUSHALL")
                trials[name].append(contenders[name]())
    results = summarise(trials, list(tools), "tool")
    return {"block_bytes": block_bytes, "blocks": pool.blocks, "results": results, "trials": trials}


def _print(model: str, speed: RemoteReport) -> None:
    click.echo(f"\n{model}: {speed['blocks']} blocks of {speed['block_bytes'] >> 10} KiB, medians in GB/s")
    verbs = ("read", "write")
    click.echo(" " * 26 + "".join(f"{verb:>9}{'of tool':>9}{'CPU s/GB':>10}" for verb in verbs))
    for name, row in speed["results"].items():
        cells = (f"{row[v]:9.2f}{row[f'{v}_of_tool']:9.0%}{row[f'{v}_cpu_s_per_gb']:10.2f}" for v in verbs)
        click.echo(f"{name:26}{''.join(cells)}")


@click.command("remote")
@click.option(
    "--size-mib", type=click.IntRange(1, 16384), default=256, show_default=True, help="Data per trial."
)
@click.option("--rounds", type=click.IntRange(1, 100), default=7, show_default=True)
@click.option("--tls", is_flag=True, help="Use TLS, for the store and the tool alike.")
@click.option("--busy-gil", is_flag=True, help="Run the store beside a Python thread that never rests.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(size_mib: int, rounds: int, tls: bool, busy_gil: bool, as_json: bool) -> None:
    """Time the remote store beside valkey-benchmark, on a server that it starts on loopback."""
    from radixkv.harness.remote_server import RemoteServer, program

    if not program("benchmark"):
        raise click.UsageError("this needs valkey-server and valkey-benchmark, or Redis's, on PATH")
    report = {}
    with tempfile.TemporaryDirectory() as folder, RemoteServer(Path(folder), tls=tls) as server:
        for model, block_bytes in BLOCK_BYTES.items():
            report[model] = measure(server, block_bytes, size_mib << 20, rounds, busy_gil)
            if not as_json:
                _print(model, report[model])
    if as_json:
        click.echo(json.dumps(report, indent=2))
