"""What the remote store asks of a server."""

from collections.abc import Iterator
from typing import Protocol

from radixkv.store.memory import Buffer
from radixkv.store.remote.purges import PurgeGroup


class BackendError(Exception):
    """The message names the cause, and holds no secret."""


class BackendFull(BackendError):
    """The server has no room, and evicts nothing to make some."""


class Connection(Protocol):
    """Used by one thread. Every call may block, and raises if the server fails."""

    def ping(self) -> None: ...

    def missing(self, names: list[bytes]) -> list[int]:
        """The positions of the names that do not exist."""

    def read(self, names: list[bytes], values: list[memoryview]) -> list[int | None]:
        """Reads the values that exactly fit their buffers. Returns each one's size, or None if absent."""

    def write(self, names: list[bytes], values: list[memoryview], ttl_s: float | None) -> None: ...

    def touch(self, names: list[bytes]) -> None:
        """Marks them as used, in this order."""

    def expire(self, names: list[bytes], ttl_s: float) -> None: ...

    def delete(self, names: list[bytes]) -> None: ...

    def purge(self, group: PurgeGroup) -> Iterator[None]:
        """Deletes what `RemoteStore.purge` describes, or more. Yields after each call."""

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str:
        """The server's address without any secret, for the log."""

    @property
    def can_expire(self) -> bool: ...

    def connect(self, staging: Buffer) -> Connection:
        """Opens a connection. Every value that it reads or writes will lie in `staging`."""
