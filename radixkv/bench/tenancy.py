"""What keys, namespaces, usage and the ledger add to a request."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click
import orjson
import psutil
import yaml
from starlette.types import ASGIApp, Message

from radixkv.config import load
from radixkv.config.json_types import JsonObject
from radixkv.harness import options, seeded
from radixkv.harness.server import Server, merged

_WARM_UP_ROUNDS = 30
_KEY = "key-0"
_METERED = {
    "tenants": {f"tenant-{n}": {"api-keys": [f"key-{n}"]} for n in range(100)},
    "prices": {"input": "0.30", "cached-input": "0.03", "output": "1.10"},
}


@click.command("tenancy")
@click.option("--rounds", type=click.IntRange(20, 100_000), default=1000, show_default=True)
@options.flags_option
@options.scratch_option
def command(rounds: int, flags: JsonObject, scratch: Path | None) -> None:
    """Microseconds that 100 tenants and a ledger add to a request, as JSON.

    `live` pairs a real server that has them with one that has none, request by request. `layers` runs the
    gate, the usage fields and the ledger around a route that answers at once, against that route alone.
    """
    with options.scratch_folder(scratch, "tenancy") as folder:
        result = {"live": _live(folder, flags, rounds), "layers": asyncio.run(_layers(folder, rounds))}
    click.echo(json.dumps(result, indent=2))


def _live(folder: Path, flags: JsonObject, rounds: int) -> JsonObject:
    base = merged(options.model_settings("seeded", flags), {"kv-cache": {"gpu": {"size": "2048 tokens"}}})
    body = {"input_ids": seeded.prompt(0, 257), "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    with ExitStack() as running:
        servers = [
            running.enter_context(Server(settings, folder / name))
            for name, settings in (("plain", base), ("metered", base | _METERED))
        ]
        cpu_s = [_cpu_clock(server) for server in servers]
        walls: tuple[list[float], ...] = ([], [])
        cpus: tuple[list[float], ...] = ([], [])
        for round_ in range(-_WARM_UP_ROUNDS, rounds):
            for side in (0, 1) if round_ % 2 else (1, 0):
                before_s, started_s = cpu_s[side](), time.perf_counter()
                reply = servers[side].http.post(
                    "/generate", json=body, headers={"authorization": f"Bearer {_KEY}"}
                )
                walls[side].append(time.perf_counter() - started_s)
                reply.raise_for_status()
                time.sleep(0.003)  # the log and the stats are written after the answer
                cpus[side].append(cpu_s[side]() - before_s)
    return {"latency": _compared(*walls), "http_process_cpu": _compared(*cpus)}


def _cpu_clock(server: Server) -> Callable[[], float]:
    """The CPU time of all threads of the process that listens for HTTP."""
    pid = next(
        process.pid
        for process in server.processes()
        for link in process.net_connections("tcp")
        if link.status == psutil.CONN_LISTEN and link.laddr.port == server.settings["port"]
    )
    return lambda: time.clock_gettime(~pid << 3 | 2)  # how Linux numbers a process's clock


async def _layers(folder: Path, rounds: int) -> JsonObject:
    from starlette.datastructures import State
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route, Router

    from radixkv.engine.http.responses import SglangResponses
    from radixkv.server import context
    from radixkv.server.admission import Admission
    from radixkv.server.gate import AuthGate
    from radixkv.server.middleware import ContextMiddleware
    from radixkv.server.state import ServerState

    file = folder / "layers.yaml"
    file.write_text(
        yaml.safe_dump({"model": "none", "state": "state", "kv-cache": {"mode": "stock"}} | _METERED)
    )
    server = ServerState(load(file))
    question = orjson.dumps({"messages": [{"role": "user", "content": "word " * 2000}]})
    answer = orjson.dumps(
        {"choices": [{"message": {"content": "word " * 200}}], "usage": {"prompt_tokens": 2000}}
    )

    async def chat(request: Request) -> Response:
        await request.body()
        if opened := context.current.get():
            server.reused_answer(opened, 2000, 200)
        return Response(answer, media_type="application/json")

    async def receive() -> JsonObject:
        return {"type": "http.request", "body": question}

    async def send(message: Message) -> None:
        assert message.get("status", 200) == 200

    bare = Router([Route("/v1/chat/completions", chat, methods=["POST"])])
    gate = server.gate = AuthGate(server.settings.tenants, bare.routes, (), lambda *_: "")
    admitting = Admission(server, SglangResponses(State())).around(bare)
    apps: list[ASGIApp] = [bare, gate.around(ContextMiddleware(admitting, server))]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    walls: tuple[list[float], ...] = ([], [])
    cpus: tuple[list[float], ...] = ([], [])
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for side, app in enumerate(apps):
            before_s, started_s = time.process_time(), time.perf_counter()
            await app(scope | {"headers": [(b"x-api-key", _KEY.encode())]}, receive, send)
            walls[side].append(time.perf_counter() - started_s)
            cpus[side].append(time.process_time() - before_s)
    server.close()
    return {"latency": _compared(*walls), "cpu": _compared(*cpus)}


def _compared(without_s: list[float], with_s: list[float]) -> JsonObject:
    without_s, with_s = without_s[_WARM_UP_ROUNDS:], with_s[_WARM_UP_ROUNDS:]
    added_us = sorted(round(1e6 * (after - before)) for before, after in zip(without_s, with_s, strict=True))
    # The sign test's interval, which assumes nothing about the noise.
    middle, reach = len(added_us) // 2, round(0.98 * len(added_us) ** 0.5)
    return {
        "without_p50": round(1e6 * statistics.median(without_s)),
        "with_p50": round(1e6 * statistics.median(with_s)),
        "added_p50": added_us[middle],
        "added_p50_95_percent_interval": [added_us[middle - reach], added_us[middle + reach]],
    }
