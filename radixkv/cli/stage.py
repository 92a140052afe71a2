"""`radixkv stage`: replicas and their router, on one machine."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import click

from radixkv.cli import route
from radixkv.cli._terminal import BadInput
from radixkv.config import ConfigError, Settings, load
from radixkv.config.flags import canonical
from radixkv.stage.router import Router

_PR_SET_PDEATHSIG = 1


@click.command("stage")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--replicas", "count", type=click.IntRange(1, 64), default=2, show_default=True)
@route.listening
def command(file: Path, count: int, address: str, port: int) -> None:
    """Start replicas with the settings in FILE, on the ports after the router's, and route to them.

    In FILE, ${RADIXKV_PORT} is each replica's port and ${RADIXKV_REPLICA} its number, from 0.
    """
    variables = [{"RADIXKV_REPLICA": str(n), "RADIXKV_PORT": str(port + 1 + n)} for n in range(count)]
    replicas = [_settings(file, own) for own in variables]
    if len({port, *(settings.port for settings in replicas)}) <= count:
        raise BadInput(f"{file}: each replica needs a port of its own; write `port: ${{RADIXKV_PORT}}`")
    flags = {canonical(name): value for name, value in replicas[0].sglang.items()}
    hosts = [route.parse_host(f"replica-{n}={_address(settings)}") for n, settings in enumerate(replicas)]
    key = str(flags.get("admin-api-key") or flags.get("api-key") or "")
    router = Router(hosts, key, most_body_bytes=replicas[0].max_body_size.amount)
    route.check(router, address, port, f"set sglang.admin-api-key in {file}")
    children: list[subprocess.Popen[bytes]] = []
    prctl = ctypes.CDLL(None).prctl

    async def supervise() -> None:
        for own in variables:
            children.append(
                subprocess.Popen(
                    [sys.executable, "-m", "radixkv.launch", file],
                    env=os.environ | own,
                    # Ctrl-C is for the router, which stops the replicas once its requests have ended.
                    start_new_session=True,
                    preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
                )
            )
        served = set()
        while any(child.poll() is None for child in children):
            await asyncio.sleep(0.2)
            for host, child in zip(hosts, children, strict=True):
                if host.state == "ready":
                    served.add(host)
                elif child.poll() is not None and host not in served:
                    raise BadInput(f"{host.name} did not start; see above")
        raise click.ClickException("every replica has ended; see above")

    try:
        route.serve(router, address, port, supervise)
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()


def _settings(file: Path, variables: dict[str, str]) -> Settings:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        return load(file)
    except ConfigError as error:
        raise BadInput(error) from None
    finally:
        os.environ.clear()
        os.environ.update(before)


def _address(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
