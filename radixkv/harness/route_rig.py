"""Routers in processes of their own, for tests and benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

from radixkv.harness.server import ServerError, end_with_parent, free_port

_START_TIMEOUT_S = 300


class Service(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def running(
    command: Sequence[str], env: dict[str, str] | None = None, ready: str = "/health", port: int = 0
) -> Iterator[Service]:
    """Runs `command` with `--host` and `--port`, and waits until the route `ready` succeeds."""
    port = port or free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False) as client:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
        try:
            while True:
                with suppress(httpx.TransportError):
                    if client.get(url + ready).is_success:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ServerError(
                        f"{command[0]} did not start:\n{log.read()[-3000:].decode(errors='replace')}"
                    )
                time.sleep(0.1)
            yield Service(url, process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(120)
            process.kill()
            process.wait()


@contextmanager
def routed(arguments: Sequence[str], key: str = "") -> Iterator[Service]:
    """`radixkv route`, once a replica is ready behind it."""
    with running(
        [sys.executable, "-m", "radixkv", "route", *arguments], {"RADIXKV_ADMIN_KEY": key}
    ) as router:
        yield router
