"""Valkey or Redis, single or cluster, through Valkey GLIDE.

GLIDE's core is native, so a whole batch, with its TLS and its routing to a cluster's nodes, takes
one call without the GIL. A pure-Python client would retake the GIL for every 16 KiB of TLS.
"""

import contextlib
import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import glide_sync as glide

from radixkv.store.memory import Buffer
from radixkv.store.remote.backend import BackendError, BackendFull
from radixkv.store.remote.values import HEADER, MAGIC, id_of, purged_with

_SCAN_NAMES = 1000


@dataclass(frozen=True)
class Valkey:
    name: str
    host: str
    port: int
    database: int = 0
    tls: bool = False
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    cluster: bool = False
    tls_ca: Path | None = None
    timeout_s: float = 2.0
    can_expire: bool = field(default=True, init=False)
    # A cluster's nodes as last seen, so that it is found again after the one in the URL has died.
    _nodes: list[tuple[str, int]] = field(default_factory=list, init=False)

    def connect(self, staging: Buffer) -> "ValkeyConnection":
        self.knock()
        with self.explaining(), contextlib.ExitStack() as undo:
            if self.cluster and not self._nodes:
                self._require_cluster()
            client = self.client()
            undo.callback(client.close)
            if self.cluster:
                ranges = client.custom_command(["CLUSTER", "SLOTS"], glide.RandomNode())
                self._nodes[:] = {
                    (node[0].decode(), node[1]) for row in ranges for node in row[2:] if node[0]
                }
            undo.pop_all()
        return ValkeyConnection(self, client)

    def knock(self) -> None:
        """Fails at once if nothing listens, where GLIDE would keep reconnecting until its timeout."""
        if not self._nodes:
            socket.create_connection((self.host, self.port), self.timeout_s).close()

    def _require_cluster(self) -> None:
        """The cluster client would only keep retrying."""
        single = replace(self, cluster=False)
        with contextlib.suppress(glide.GlideError), contextlib.closing(single.client()) as node:
            if b"cluster_enabled:0" in node.info([glide.InfoSection.CLUSTER]):
                raise BackendError("the server is not part of a cluster; remove 'cluster: true'")

    def client(self) -> Any:
        glide.Logger.init(glide.LogLevel.OFF)  # it would print each attempt; the store says it once
        timeout_ms = math.ceil(self.timeout_s * 1000)
        tls = glide.TlsAdvancedConfiguration(
            root_pem_cacerts=self.tls_ca.read_bytes() if self.tls_ca else None
        )
        options: dict[str, Any] = {
            "addresses": [glide.NodeAddress(*node) for node in {(self.host, self.port), *self._nodes}],
            "use_tls": self.tls,
            "credentials": self.password and glide.ServerCredentials(self.password, self.username),
            "request_timeout": timeout_ms,
            "reconnect_strategy": glide.BackoffStrategy(num_of_retries=2, factor=50, exponent_base=2),
        }
        if self.cluster:
            options["advanced_config"] = glide.AdvancedGlideClusterClientConfiguration(timeout_ms, tls)
            return glide.GlideClusterClient.create(glide.GlideClusterClientConfiguration(**options))
        options["advanced_config"] = glide.AdvancedGlideClientConfiguration(timeout_ms, tls)
        return glide.GlideClient.create(glide.GlideClientConfiguration(database_id=self.database, **options))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except glide.GlideError as error:
            cause = str(error).replace(self.password, "<hidden>") if self.password else str(error)
            cause = " ".join("".join(c if c.isprintable() else " " for c in cause).split())[:300]
            if "Moved" in cause or "CrossSlot" in cause:
                cause = "the server is part of a cluster; set 'cluster: true'"
            raise (BackendFull if "OOM" in cause else BackendError)(cause) from None


class ValkeyConnection:
    def __init__(self, server: Valkey, client: Any) -> None:
        self._server, self._client = server, client

    def _call(self, command: str, *arguments: Any) -> Any:
        with self._server.explaining():
            return getattr(self._client, command)(*arguments)

    def _each(self, command: str, rows: list[tuple[Any, ...]]) -> list[Any]:
        """One pipeline of the same command."""
        batch = (glide.ClusterBatch if self._server.cluster else glide.Batch)(is_atomic=False)
        for arguments in rows:
            getattr(batch, command)(*arguments)
        return list(self._call("exec", batch, True)) if rows else []

    def ping(self) -> None:
        self._server.knock()
        self._call("ping")  # of a cluster, every primary
        self._call("exists", [b"radixkv:probe:1", b"radixkv:probe:2"])  # in two of a cluster's slots

    def missing(self, names: list[bytes]) -> list[int]:
        # EXISTS only counts, but what exists is nearly always a prefix, and a pipeline costs more.
        count = self._call("exists", names)
        if count in (0, len(names)) or self._call("exists", names[:count]) == count:
            return list(range(count, len(names)))
        return [
            row for row, found in enumerate(self._each("exists", [([name],) for name in names])) if not found
        ]

    def read(self, names: list[bytes], values: list[memoryview]) -> list[int | None]:
        try:
            return [size and int(size) for size in self._call("mget", names, values)]
        except BackendError as error:
            if "buffer" not in str(error):
                raise
        # One value is too long, which fails the whole call.
        sizes = self._each("strlen", [(name,) for name in names])
        fit = [*(size <= len(value) for size, value in zip(sizes, values, strict=True)), False].index(False)
        return [*(self.read(names[:fit], values[:fit]) if fit else []), *sizes[fit:]]

    def write(self, names: list[bytes], values: list[memoryview], ttl_s: float | None) -> None:
        if ttl_s is None:
            self._call("mset", dict(zip(names, values, strict=True)))
        else:
            expiry = glide.ExpirySet(glide.ExpiryType.MILLSEC, math.ceil(ttl_s * 1000))
            self._each(
                "set", [(name, value, None, expiry) for name, value in zip(names, values, strict=True)]
            )

    def touch(self, names: list[bytes]) -> None:
        self._call("touch", names)

    def expire(self, names: list[bytes], ttl_s: float) -> None:
        ttl_ms = math.ceil(ttl_s * 1000)
        self._each("pexpire", [(name, ttl_ms) for name in names])

    def delete(self, names: list[bytes]) -> None:
        self._call("unlink", names)

    def _scan(self, pattern: str) -> Iterator[list[bytes]]:
        cluster = self._server.cluster
        cursor: Any = glide.ClusterScanCursor() if cluster else b"0"
        while True:
            cursor, names = self._call("scan", cursor, f"{pattern}*", _SCAN_NAMES)
            yield names
            if cursor.is_finished() if cluster else cursor == b"0":
                return

    def purge(self, pattern: str, prefix: list[int] | None) -> Iterator[None]:
        if prefix is None:
            for names in self._scan(pattern):
                if names:
                    self.delete(names)
                yield None
            return
        # Reading the headers must not make every block look used. Servers before 7.2 lack this.
        with contextlib.suppress(BackendError):
            route = [glide.AllPrimaries()] if self._server.cluster else []
            self._call("custom_command", ["CLIENT", "NO-TOUCH", "ON"], *route)
        parents: dict[int, int | None] = {}
        found: dict[int, bytes] = {}
        for names in self._scan(pattern):
            headers = self._each("getrange", [(name, 0, HEADER.size - 1) for name in names])
            for name, header in zip(names, headers, strict=True):
                sound = len(header) == HEADER.size and header.startswith(MAGIC)
                found[id_ := id_of(name)] = name
                parents[id_] = HEADER.unpack(header)[1] if sound else None
            yield None
        doomed = [found[id_] for id_ in purged_with(prefix, parents)]
        for start in range(0, len(doomed), _SCAN_NAMES):
            self.delete(doomed[start : start + _SCAN_NAMES])
            yield None

    def close(self) -> None:
        self._client.close()
