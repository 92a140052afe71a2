"""Opens the remote tier: on Valkey or Redis, or on SGLang's Mooncake Store back end."""

import contextlib
import ctypes
import json
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from radixkv.config.remote import Remote
from radixkv.store import StoreUnusable
from radixkv.store.health import Timing
from radixkv.store.memory import Buffer
from radixkv.store.remote import RemoteStore
from radixkv.store.remote.backend import Backend, BackendError, BackendFull
from radixkv.store.remote.purges import PurgeGroup

_MAX_RETRY_S = 5.0  # a probe costs a server next to nothing
_NO_ROOM, _TOO_LONG, _NOT_READY, _NOT_FOUND, _EXISTS = -200, -600, -703, -704, -705  # Mooncake's error codes
_CHECK_TIMEOUT_S = 30.0
_CHECK_SCRIPT = """
import json, sys
from mooncake.store import MooncakeDistributedStore
sys.exit(MooncakeDistributedStore().setup(*json.load(sys.stdin)))
"""


def open_store(
    remote: Remote, *, identity: bytes, block_bytes: int, owed_path: Path | None = None
) -> RemoteStore:
    """Opens the store at once, whether or not the server is up. `owed_path` keeps unconfirmed purges.

    Raises StoreUnusable for a fault that waiting cannot mend.
    """
    server: Backend
    if remote.tls_ca:
        try:
            ssl.create_default_context(cafile=remote.tls_ca)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise StoreUnusable(f"cannot use tls-ca {remote.tls_ca}: {cause}") from None
    if remote.url:
        from radixkv.store.remote.valkey import Valkey

        server = Valkey(remote.name, *remote.address, remote.cluster, remote.tls_ca, remote.timeout_s)
    elif find_spec("mooncake"):
        server = Mooncake(remote)
    else:
        raise StoreUnusable("the mooncake back end needs the package mooncake-transfer-engine")
    timing = Timing(hang_s=remote.timeout_s, max_retry_s=_MAX_RETRY_S)
    return RemoteStore(server, identity=identity, block_bytes=block_bytes, timing=timing, owed_path=owed_path)


class MooncakeClient(Protocol):
    """What we call of `MooncakeDistributedStore`. A negative result is an error code."""

    def register_buffer(self, address: int, size_bytes: int, /) -> int: ...

    def batch_is_exist(self, names: list[str], /) -> list[int]: ...

    def batch_get_into(self, names: list[str], addresses: list[int], sizes: list[int], /) -> list[int]: ...

    def batch_put_from(self, names: list[str], addresses: list[int], sizes: list[int], /) -> list[int]: ...

    def batch_remove(self, names: list[str], /, *, force: bool) -> list[int]: ...

    def remove_by_regex(self, regex: str, /, *, force: bool) -> int: ...


class _SglangMooncake(Protocol):
    store: MooncakeClient


class Mooncake:
    """SGLang's back end reads the options and sets the client up. The values are ours, with our checksums.

    They go through that client, because the back end's own calls can neither delete nor tell a miss
    from a fault.
    """

    can_expire = False

    def __init__(self, remote: Remote) -> None:
        self.name = remote.name
        self._options = remote.options
        self._backend: _SglangMooncake | None = None
        self._registered: dict[int, Buffer] = {}
        self._opening = threading.Lock()

    def connect(self, staging: Buffer) -> "MooncakeConnection":
        with self._opening:
            self._backend = self._backend or self._open()
            client = self._backend.store
            if staging.address not in self._registered:
                _checked(client.register_buffer(staging.address, len(staging.array)))
                self._registered[staging.address] = staging
        return MooncakeConnection(client)

    def _open(self) -> _SglangMooncake:
        from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
        from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import (
            MooncakeStore,
            MooncakeStoreConfig,
        )

        found = MooncakeStoreConfig.load_from_extra_config(self._options)
        _check_connection(found.local_hostname, found.metadata_server, found.master_server_address)
        # As if alone: the rank is in our names.
        config = HiCacheStorageConfig(
            **dict.fromkeys(("tp_rank", "pp_rank", "attn_cp_rank"), 0),
            **dict.fromkeys(("tp_size", "pp_size", "attn_cp_size"), 1),
            is_mla_model=False,
            enable_storage_metrics=False,
            is_page_first_layout=True,
            model_name=None,
            extra_config=dict(self._options),
        )
        return MooncakeStore(config)


def _check_connection(hostname: str, metadata_server: str, master: str) -> None:
    """Connects in a child first, since Mooncake would hold the GIL for 90 s if its master is down."""
    arguments = [hostname, metadata_server, 0, 0, "tcp", "", master]
    with contextlib.suppress(subprocess.TimeoutExpired):
        child = subprocess.run(
            [sys.executable, "-c", _CHECK_SCRIPT],
            input=json.dumps(arguments).encode(),
            capture_output=True,
            timeout=_CHECK_TIMEOUT_S,
        )
        if not child.returncode:
            return
    raise BackendError("cannot connect to Mooncake's master")


def _checked(code: int, *allowed: int) -> int:
    if code == _NO_ROOM:
        raise BackendFull("Mooncake has no room")
    if code < 0 and code not in allowed:
        raise BackendError(f"Mooncake's error {code}")
    return code


def _arguments(names: list[bytes], values: list[memoryview]) -> tuple[list[str], list[int], list[int]]:
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(value)) for value in values]
    return _text(names), addresses, list(map(len, values))


def _text(names: list[bytes]) -> list[str]:
    return [name.decode() for name in names]


class MooncakeConnection:
    def __init__(self, client: MooncakeClient) -> None:
        self._client = client

    def ping(self) -> None:
        self.missing([b"radixkv:probe"])

    def missing(self, names: list[bytes]) -> list[int]:
        return [
            row for row, code in enumerate(self._client.batch_is_exist(_text(names))) if not _checked(code)
        ]

    def read(self, names: list[bytes], values: list[memoryview]) -> list[int | None]:
        codes = self._client.batch_get_into(*_arguments(names, values))
        absent = (_NOT_FOUND, _NOT_READY)
        return [None if code in absent else _checked(code, _TOO_LONG) for code in codes]

    def write(self, names: list[bytes], values: list[memoryview], ttl_s: float | None) -> None:
        for code in self._client.batch_put_from(*_arguments(names, values)):
            _checked(code, _EXISTS)

    def touch(self, names: list[bytes]) -> None:
        self.missing(names)  # asking renews a lease, by which Mooncake evicts

    def expire(self, names: list[bytes], ttl_s: float) -> None:
        raise BackendError("Mooncake has no expiry")

    def delete(self, names: list[bytes]) -> None:
        for code in self._client.batch_remove(_text(names), force=True):
            _checked(code, _NOT_FOUND)

    def purge(self, group: PurgeGroup) -> Iterator[None]:
        """Deletes whole namespaces even for a prefix, since the client cannot list keys."""
        for pattern in {purge.pattern for purge in group.purges}:
            _checked(self._client.remove_by_regex(f"^{pattern}.*", force=True))
            yield None

    def close(self) -> None:
        """Does nothing: the client is shared, and reconnects by itself."""
