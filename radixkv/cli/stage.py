"""`radixkv stage`: replicas and their router, on one machine."""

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
from radixkv.stage.supervisor import NotStartedError, Process, Supervisor

_PR_SET_PDEATHSIG = 1


@click.command("stage")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--replicas", "count", type=click.IntRange(1, 64), default=2, show_default=True)
@route.listening
def command(file: Path, count: int, address: str, port: int) -> None:
    """Start replicas with the settings in FILE, on the ports after the router's, and route to them.

    In FILE, ${RADIXKV_PORT} is each replica's port and ${RADIXKV_REPLICA} its number, from 0.
    A replica that dies is started again.
    """
    variables = [{"RADIXKV_REPLICA": str(n), "RADIXKV_PORT": str(port + 1 + n)} for n in range(count)]
    try:
        replicas = _settings(file, variables)
    except ConfigError as error:
        raise BadInput(error) from None
    if len({port, *(settings.port for settings in replicas)}) <= count:
        raise BadInput(f"{file}: each replica needs a port of its own; write `port: ${{RADIXKV_PORT}}`")
    hosts = [route.parse_host(f"replica-{n}={_address(settings)}") for n, settings in enumerate(replicas)]
    router = Router(hosts, _contact(replicas[0])[1], most_body_bytes=replicas[0].max_body_size.amount)
    route.check(router, address, port, f"set sglang.admin-api-key in {file}")

    def check_file() -> None:
        if list(map(_contact, _settings(file, variables))) != list(map(_contact, replicas)):
            raise ValueError(f"{file}: a new host, port or admin key needs the whole stage restarted")

    router.supervisor = supervisor = Supervisor(hosts, lambda n: spawn(file, variables[n]), check_file)
    try:
        route.serve(router, address, port, supervisor.run)
    except NotStartedError as error:
        raise BadInput(f"{error}; see above") from None
    finally:
        supervisor.stop()


def spawn(file: Path, variables: dict[str, str]) -> Process:
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        [sys.executable, "-m", "radixkv.launch", file],
        env=os.environ | variables,
        # Ctrl-C is for the router, which stops the replicas once its requests have ended.
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    )


def _contact(settings: Settings) -> tuple[str, str]:
    """A replica's address and admin key."""
    flags = {canonical(name): value for name, value in settings.sglang.items()}
    return _address(settings), str(flags.get("admin-api-key") or flags.get("api-key") or "")


def _settings(file: Path, variables: list[dict[str, str]]) -> list[Settings]:
    """Each replica's settings. Raises ConfigError."""
    return [load(file, os.environ | own) for own in variables]


def _address(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
