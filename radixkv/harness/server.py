"""A real server in a process of its own, for tests, benchmarks, the demo and the self-test."""

import ctypes
import itertools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import yaml

from radixkv.config.json_types import JsonObject
from radixkv.core.commands import Checksums
from radixkv.harness import warm

_LOG_TAIL_LINES = 40
_STOP_TIMEOUT_S = 90
_PR_SET_PDEATHSIG = 1
_turns = itertools.count(secrets.randbelow(10_000))
_prctl = ctypes.CDLL(None).prctl


class ServerError(RuntimeError):
    """The server did not start, ended, or refused a request."""


def cause_of(error: Exception) -> str:
    """One line of an error: the last exception that it quotes from a server's log, or else its last line."""
    lines = str(error).splitlines()
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1])


@dataclass(frozen=True)
class Generation:
    """A finished answer from `/generate`, with the times that the client saw."""

    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int
    first_token_s: float
    total_s: float
    request_id: str | None
    meta: JsonObject


def merged(base: JsonObject, *changes: JsonObject) -> JsonObject:
    """Settings with later ones laid over earlier ones, section by section."""
    result = dict(base)
    for change in changes:
        for key, value in change.items():
            nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if nested else value
    return result


def free_port() -> int:
    """From below the kernel's own range, so that nothing is given it while the server loads."""
    for turn in itertools.islice(_turns, 10_000):
        port = 20_000 + turn % 10_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise ServerError("no port is free on 127.0.0.1")


class Server:
    """Runs `python -m radixkv.launch` on a free loopback port.

    `settings` is the YAML file's content. Its file, the logs and, unless it names another place,
    the NVMe tier lie in `folder`.
    """

    def __init__(
        self,
        settings: JsonObject,
        folder: Path,
        *,
        env: Mapping[str, str] | None = None,
        start_timeout_s: float = 600,
    ) -> None:
        self.folder = folder.absolute()
        self.log_path = self.folder / "server.log"
        self.settings = merged(
            {"kv-cache": {"nvme": {"path": str(self.folder / "kv"), "size": "1GiB"}}},
            {"state": str(self.folder / "state")},
            settings,
            {"host": "127.0.0.1", "kv-cache": {"log": str(self.folder / "decisions.jsonl")}},
        )
        self.env = dict(env or {})
        self.process: subprocess.Popen[bytes] | warm.Forked | None = None
        self.http = httpx.Client(timeout=600, trust_env=False, limits=httpx.Limits(max_connections=None))
        self._start_timeout_s = start_timeout_s

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self.http.close()

    def start(self, *, keep_port: bool = False) -> Self:
        self.spawn(keep_port=keep_port)
        return self.wait_until_ready()

    def spawn(self, *, keep_port: bool = False) -> None:
        """Starts the process without waiting, so that several servers can load at once."""
        if not keep_port:
            self.settings["port"] = free_port()
        self.url = f"http://127.0.0.1:{self.settings['port']}"
        self.http.base_url = httpx.URL(self.url)
        # With tenants there is no common key, and the admin's may generate too.
        if key := self.settings.get("sglang", {}).get(
            "admin-api-key" if "tenants" in self.settings else "api-key"
        ):
            self.http.headers["authorization"] = f"Bearer {key}"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        config = self.folder / "config.yaml"
        config.write_text(yaml.safe_dump(self.settings), encoding="utf-8")
        env = os.environ | warm.ENVIRONMENT | self.env
        with self.log_path.open("ab") as log:
            self.process = warm.launch(config, self.log_path, env) or subprocess.Popen(
                [sys.executable, "-m", "radixkv.launch", config],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # Linux counts the starting thread as the parent, so only the main one may ask.
                preexec_fn=end_with_parent if threading.current_thread() is threading.main_thread() else None,
            )

    def wait_until_ready(self) -> Self:
        deadline = time.monotonic() + self._start_timeout_s
        try:
            while self.running and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if self.http.get("/health", timeout=5).is_success:
                        return self
                time.sleep(0.1)
            raise self._error("was not ready in time" if self.running else "ended during start-up")
        except BaseException:
            self.kill()
            raise

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def processes(self) -> list[psutil.Process]:
        """The launcher's descendants: the HTTP process, the ranks and their helpers."""
        with suppress(psutil.NoSuchProcess):
            if self.process and self.running:
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def stop(self) -> int:
        """Shuts down in order, as on SIGTERM. Returns the launcher's exit status."""
        assert self.process is not None
        self.process.terminate()
        try:
            return self.process.wait(_STOP_TIMEOUT_S + self.settings["kv-cache"].get("shutdown-timeout-s", 0))
        except subprocess.TimeoutExpired:
            self.kill()
            raise self._error("did not stop on SIGTERM") from None

    def kill(self) -> None:
        """Ends the server as a crash would. The launcher's guard ends the engine and frees its locks."""
        family = self.processes()
        if self.process:
            self.process.kill()
            self.process.wait()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(map(_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def restart(
        self, changes: JsonObject | None = None, *, crash: bool = False, keep_port: bool = False
    ) -> Self:
        if crash:
            self.kill()
        else:
            self.stop()
        self.settings = merged(self.settings, changes or {})
        return self.start(keep_port=keep_port)

    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def _error(self, what: str) -> ServerError:
        tail = "\n".join(line[:400] for line in self.log().splitlines()[-_LOG_TAIL_LINES:])
        return ServerError(f"the server {what}. The end of its log:\n{tail}")

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", path, body)

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def _call(self, method: str, path: str, body: object) -> Any:
        key = self.settings.get("sglang", {}).get("admin-api-key")
        is_admin = key and method == "POST" and not path.startswith(("/v1/", "/generate"))
        headers = {"authorization": f"Bearer {key}"} if is_admin else {}
        try:
            response = self.http.request(method, path, json=body, headers=headers)
        except httpx.TransportError as error:
            raise self._error(f"did not answer {path} ({error})") from error
        if not response.is_success:
            raise self._error(f"answered {path} with {response.status_code}: {response.text[:400]}")
        return response.json() if "json" in response.headers.get("content-type", "") else response.text

    def generate(self, ids: Sequence[int], new_tokens: int = 4, **fields: object) -> Generation:
        """Greedy and streamed, with logprobs. `fields` go into the request, as `lora_path` would."""
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": list(ids), "sampling_params": sampling, "return_logprob": True, "stream": True}
        request = self.http.build_request("POST", "/generate", json=merged(body, fields))
        events: list[tuple[float, str]] = []
        started = time.perf_counter()
        try:
            response = self.http.send(request, stream=True)
            for line in response.iter_lines():
                if line and line != "data: [DONE]":
                    events.append((time.perf_counter() - started, line.removeprefix("data:")))
        except httpx.TransportError as error:
            raise self._error(f"did not answer /generate ({error})") from error
        last = json.loads(events[-1][1]) if events and response.is_success else {}
        if "output_ids" not in last:
            raise self._error(f"answered /generate with {response.status_code}: {str(events[-1:])[:400]}")
        meta = last["meta_info"]
        return Generation(
            tokens=last["output_ids"],
            logprobs=[entry[0] for entry in meta.get("output_token_logprobs") or []],
            cached_tokens=meta["cached_tokens"],
            first_token_s=events[0][0],
            total_s=events[-1][0],
            request_id=response.headers.get("x-radixkv-request-id"),
            meta=meta,
        )

    def stats(self) -> JsonObject:
        return self.get("/radixkv/stats")

    def decisions(self) -> list[JsonObject]:
        """The decision log so far. It is written in the background: `decision` waits for a line."""
        path = Path(self.settings["kv-cache"]["log"])
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def decision(self, reply: Generation | str, timeout_s: float = 20) -> JsonObject:
        request_id = reply.request_id if isinstance(reply, Generation) else reply
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            for line in reversed(self.decisions()):
                if line["request_id"] == request_id and line["stage"] != "quality":
                    return line
            time.sleep(0.02)
        raise self._error(f"logged no decision for request {request_id}")

    def evict(self, tier: str) -> None:
        """Drops the copies in `tier` and above it, once those on their way down have landed."""
        self.post("/radixkv/evict", {"tier": tier})

    def flush(self) -> None:
        self.post("/flush_cache?timeout=60")

    def digest(self, ids: Sequence[int]) -> Checksums:
        """The checksums of the blocks of `ids` that are in memory."""
        return self.post("/radixkv/digest", {"input_ids": list(ids)})["tiers"]

    def check(self) -> JsonObject:
        return self.post("/radixkv/check")


@contextmanager
def running(servers: Iterable[Server], *, at_once: bool) -> Iterator[None]:
    """Starts the servers, and ends them on leaving.

    On a GPU each server measures the memory that the others have left, so start them `at_once` only where
    there is plenty.
    """
    with ExitStack() as stack:
        started = [stack.push(server) for server in servers]
        for server in started:
            server.spawn()
            if not at_once:
                server.wait_until_ready()
        for server in started:
            server.wait_until_ready()
        yield


def end_with_parent() -> None:
    """A test run that is killed must not leave its servers behind."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
