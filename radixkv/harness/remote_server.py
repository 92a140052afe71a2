"""A real Valkey or Redis on loopback, for tests and benchmarks.

with RemoteServer(folder) as server:
    config = {"tiers": ["gpu", "host-memory", "remote"], "remote": server.settings}
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from radixkv.config.json_types import JsonObject
from radixkv.store.remote.backend import BackendError
from radixkv.store.remote.valkey import Valkey

NOT_INSTALLED = (
    "neither valkey-server nor redis-server is on PATH; install your distribution's redis-server or "
    "conda-forge's valkey-server (tests/run fetches one for the tests)"
)
_HOST = "127.0.0.1"
_SLOTS = 16384
_START_S = 60.0


def program(job: str = "server") -> str | None:
    """The server, or the tool that comes with it: "benchmark"."""
    maker = next((name for name in ("valkey", "redis") if shutil.which(f"{name}-server")), None)
    return maker and shutil.which(f"{maker}-{job}")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class RemoteServer:
    """More than one node makes a cluster. `options` are the server's own flags."""

    def __init__(
        self,
        folder: Path,
        *,
        nodes: int = 1,
        tls: bool = False,
        password: str | None = None,
        options: Sequence[str] = (),
    ) -> None:
        self.folder, self.password = folder, password
        self.tls_ca = folder / "ca.pem" if tls else None
        self.ports: list[int] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._nodes, self._options = nodes, options
        self._bus_ports: list[int] = []

    @property
    def url(self) -> str:
        return f"{'valkeys' if self.tls_ca else 'valkey'}://{_HOST}:{self.ports[0]}"

    @property
    def settings(self) -> JsonObject:
        """What goes under `kv-cache.remote`."""
        extra = {
            "cluster": self._nodes > 1,
            "password": self.password,
            "tls-ca": self.tls_ca and str(self.tls_ca),
        }
        return {"url": self.url} | {name: value for name, value in extra.items() if value}

    def command(self, *words: bytes | str | int, node: int = 0) -> Any:
        """Runs one command on one node."""
        server = Valkey(
            self.url,
            _HOST,
            self.ports[node],
            0,
            bool(self.tls_ca),
            None,
            self.password,
            False,
            self.tls_ca,
            _START_S,
        )
        with server.explaining(), contextlib.closing(server.client()) as client:
            return client.custom_command([word if isinstance(word, bytes) else str(word) for word in words])

    def names(self) -> list[bytes]:
        """Every key on every node."""
        return [name for node in range(self._nodes) for name in self.command("KEYS", "*", node=node)]

    def start(self) -> Self:
        """After `stop`, starts again on the same ports, empty."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.tls_ca and not self.tls_ca.exists():
            self._make_certificates()
        first = not self.ports
        for last_try in (False, False, True):  # another process may take a port before the server does
            if first:
                ports = free_ports(2 * self._nodes)
                self.ports, self._bus_ports = ports[::2], ports[1::2]
            try:
                self.processes = [self._spawn(node) for node in range(self._nodes)]
                self._wait_for("Ready to accept")
                if self._nodes > 1:
                    self._form_cluster(first)
                break
            except BaseException as error:
                self.stop()
                if last_try or "in use" not in str(error):
                    raise
                time.sleep(0.5)
        return self

    def signal(self, number: int, node: int | None = None) -> None:
        """SIGSTOP hangs a node, or all of them, and SIGCONT lets it go on."""
        for process in self.processes if node is None else [self.processes[node]]:
            process.send_signal(number)
            if number == signal.SIGSTOP:
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _make_certificates(self) -> None:
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for rest in (
            "-subj /CN=ca -keyout ca.key -out ca.pem",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
            f"-addext subjectAltName=IP:{_HOST} -addext basicConstraints=critical,CA:FALSE",
        ):
            subprocess.run(f"{new} {rest}".split(), cwd=self.folder, check=True, capture_output=True)

    def _spawn(self, node: int) -> "subprocess.Popen[bytes]":
        if (server := program()) is None:
            raise BackendError(NOT_INSTALLED)
        port, flags = self.ports[node], f"--bind {_HOST} --appendonly no"
        if self.tls_ca:
            flags += f" --port 0 --tls-port {port} --tls-auth-clients no --tls-cluster yes"
            flags += " --tls-cert-file server.pem --tls-key-file server.key --tls-ca-cert-file ca.pem"
        else:
            flags += f" --port {port}"
        if self._nodes > 1:
            flags += f" --cluster-enabled yes --cluster-port {self._bus_ports[node]}"
            flags += f" --cluster-config-file nodes-{port}.conf"
        password = ["--requirepass", self.password] if self.password else []
        with self._log(node).open("wb") as log:
            return subprocess.Popen(
                [server, *flags.split(), "--save", "", *password, *self._options],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _log(self, node: int) -> Path:
        return self.folder / f"node-{node}.log"

    def _wait_for(self, words: str) -> None:
        """In each node's own log, so that nothing is sent to a port that another process has taken."""
        deadline_s = time.monotonic() + _START_S
        for node, process in enumerate(self.processes):
            while words not in (log := self._log(node).read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log = self._log(node).read_text(errors="replace")
                    raise BackendError(f"the server did not start: {log[-500:]}")
                time.sleep(0.01)

    def _form_cluster(self, first: bool) -> None:
        for node in range(self._nodes if first else 0):
            share = (_SLOTS * node // self._nodes, _SLOTS * (node + 1) // self._nodes - 1)
            self.command("CLUSTER", "ADDSLOTSRANGE", *share, node=node)
            self.command("CLUSTER", "SET-CONFIG-EPOCH", node + 1, node=node)
            for other in range(node):
                self.command("CLUSTER", "MEET", _HOST, self.ports[other], self._bus_ports[other], node=node)
        self._wait_for("Cluster state changed: ok")
