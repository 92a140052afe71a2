"""Valkey or Redis, single or cluster, through Valkey GLIDE.

GLIDE's core is native, so a whole batch, with its TLS and its routing to a cluster's nodes, takes
one call without the GIL. A pure-Python client would retake the GIL for every 16 KiB of TLS.
"""

import contextlib
import math
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import glide_sync as glide

from radixkv.store.memory import Buffer
from radixkv.store.remote.backend import BackendError, BackendFull
from radixkv.store.remote.purges import PurgeGroup
from radixkv.store.remote.values import HEADER, namespace_of, parent_in, purged_with

_SCAN_NAMES = 1000
_Client = glide.GlideClient | glide.GlideClusterClient
_Pipeline = glide.Batch | glide.ClusterBatch
_Names = list[glide.TEncodable]
_SlotRanges = list[list[tuple[bytes, int]]]  # from each row's third item on, its nodes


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
            if isinstance(client, glide.GlideClusterClient):
                ranges = cast(_SlotRanges, client.custom_command(["CLUSTER", "SLOTS"], glide.RandomNode()))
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
        """Refuses a server that is no cluster, where the cluster client would only keep retrying."""
        single = replace(self, cluster=False)
        with contextlib.suppress(glide.GlideError), contextlib.closing(single.client()) as node:
            if b"cluster_enabled:0" in node.info([glide.InfoSection.CLUSTER]):
                raise BackendError("the server is not part of a cluster; remove 'cluster: true'")

    def client(self) -> _Client:
        glide.Logger.init(glide.LogLevel.OFF)  # it would print each attempt; the store says it once
        timeout_ms = math.ceil(self.timeout_s * 1000)
        tls = glide.TlsAdvancedConfiguration(
            root_pem_cacerts=self.tls_ca.read_bytes() if self.tls_ca else None
        )
        addresses = [glide.NodeAddress(*node) for node in {(self.host, self.port), *self._nodes}]
        credentials = glide.ServerCredentials(self.password, self.username) if self.password else None
        backoff = glide.BackoffStrategy(num_of_retries=2, factor=50, exponent_base=2)
        if self.cluster:
            return glide.GlideClusterClient.create(
                glide.GlideClusterClientConfiguration(
                    addresses,
                    self.tls,
                    credentials,
                    request_timeout=timeout_ms,
                    reconnect_strategy=backoff,
                    advanced_config=glide.AdvancedGlideClusterClientConfiguration(timeout_ms, tls),
                )
            )
        return glide.GlideClient.create(
            glide.GlideClientConfiguration(
                addresses,
                self.tls,
                credentials,
                request_timeout=timeout_ms,
                reconnect_strategy=backoff,
                advanced_config=glide.AdvancedGlideClientConfiguration(timeout_ms, tls),
                database_id=self.database,
            )
        )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns GLIDE's errors into ours: one printable line, without the password."""
        try:
            yield
        except glide.GlideError as error:
            cause = str(error).replace(self.password, "<hidden>") if self.password else str(error)
            cause = " ".join("".join(c if c.isprintable() else " " for c in cause).split())[:300]
            if "Moved" in cause or "CrossSlot" in cause:
                cause = "the server is part of a cluster; set 'cluster: true'"
            raise (BackendFull if "OOM" in cause else BackendError)(cause) from None


class ValkeyConnection:
    def __init__(self, server: Valkey, client: _Client) -> None:
        self._server, self._client, self._explaining = server, client, server.explaining

    def _each(self, names: list[bytes], add: Callable[[_Pipeline, bytes], object]) -> object:
        """Runs one pipeline with a command for each name, and returns the list of replies."""
        if not names:
            return []
        pipeline = (glide.ClusterBatch if self._server.cluster else glide.Batch)(is_atomic=False)
        for name in names:
            add(pipeline, name)
        with self._explaining():
            return self._client.exec(pipeline, True)  # type: ignore[arg-type]  # each client gets its own kind

    def _count(self, names: list[bytes]) -> int:
        with self._explaining():
            return self._client.exists(cast(_Names, names))

    def ping(self) -> None:
        self._server.knock()
        with self._explaining():
            self._client.ping()  # of a cluster, every primary
        self._count([b"radixkv:probe:1", b"radixkv:probe:2"])  # in two of a cluster's slots

    def missing(self, names: list[bytes]) -> list[int]:
        # EXISTS only counts, but what exists is nearly always a prefix, and a pipeline costs more.
        count = self._count(names)
        if count in (0, len(names)) or self._count(names[:count]) == count:
            return list(range(count, len(names)))
        found = cast(list[int], self._each(names, lambda pipeline, name: pipeline.exists([name])))
        return [row for row, exists in enumerate(found) if not exists]

    def read(self, names: list[bytes], values: list[memoryview]) -> list[int | None]:
        try:
            with self._explaining():
                return [
                    int(size) if size else None for size in self._client.mget(cast(_Names, names), values)
                ]
        except BackendError as error:
            if "buffer" not in str(error):
                raise
        # One value is too long, which fails the whole call.
        sizes = cast(list[int], self._each(names, lambda pipeline, name: pipeline.strlen(name)))
        fit = [*(size <= len(value) for size, value in zip(sizes, values, strict=True)), False].index(False)
        return [*(self.read(names[:fit], values[:fit]) if fit else []), *sizes[fit:]]

    def write(self, names: list[bytes], values: list[memoryview], ttl_s: float | None) -> None:
        by_name: dict[glide.TEncodable, glide.TEncodable] = dict(zip(names, values, strict=True))
        if ttl_s is None:
            with self._explaining():
                self._client.mset(by_name)
        else:
            expiry = glide.ExpirySet(glide.ExpiryType.MILLSEC, math.ceil(ttl_s * 1000))
            self._each(names, lambda pipeline, name: pipeline.set(name, by_name[name], None, expiry))

    def touch(self, names: list[bytes]) -> None:
        with self._explaining():
            self._client.touch(cast(_Names, names))

    def expire(self, names: list[bytes], ttl_s: float) -> None:
        ttl_ms = math.ceil(ttl_s * 1000)
        self._each(names, lambda pipeline, name: pipeline.pexpire(name, ttl_ms))

    def delete(self, names: list[bytes]) -> None:
        with self._explaining():
            if names:
                self._client.unlink(cast(_Names, names))

    def _scan(self, pattern: str) -> Iterator[list[bytes]]:
        cursor: object = glide.ClusterScanCursor() if self._server.cluster else b"0"
        while True:
            with self._explaining():
                cursor, names = self._client.scan(cursor, f"{pattern}*", _SCAN_NAMES)  # type: ignore[arg-type]
            yield cast(list[bytes], names)
            if cursor.is_finished() if isinstance(cursor, glide.ClusterScanCursor) else cursor == b"0":
                return

    def _stop_touching(self) -> None:
        """Keeps this connection's reads from making blocks look used. Servers before 7.2 cannot."""
        command: _Names = ["CLIENT", "NO-TOUCH", "ON"]
        with contextlib.suppress(glide.GlideError):
            if isinstance(self._client, glide.GlideClusterClient):
                self._client.custom_command(command, glide.AllPrimaries())
            else:
                self._client.custom_command(command)

    def purge(self, group: PurgeGroup) -> Iterator[None]:
        """Deletes whole namespaces during the scan, and prefixes after it, once their trees are known."""
        if any(purge.prefix for purge in group.purges):
            self._stop_touching()
        trees: dict[int, dict[bytes, int | None]] = defaultdict(dict)  # each name's parent, by namespace
        for names in self._scan(group.pattern):
            gone, linked = [], []
            for name in names:
                prefixes = group.prefixes(namespace_of(name))
                if () in prefixes:
                    gone.append(name)
                elif prefixes:
                    linked.append(name)
            self.delete(gone)
            headers = self._each(linked, lambda pipeline, name: pipeline.getrange(name, 0, HEADER.size - 1))
            for name, header in zip(linked, cast(list[bytes], headers), strict=True):
                trees[namespace_of(name)][name] = parent_in(header)
            yield None
        for namespace, tree in trees.items():
            gone = purged_with(group.prefixes(namespace), tree)
            for start in range(0, len(gone), _SCAN_NAMES):
                self.delete(gone[start : start + _SCAN_NAMES])
                yield None

    def close(self) -> None:
        self._client.close()
