"""What the remote store asks of a server."""

from collections.abc import Iterator
from typing import Protocol

from radixkv.store.memory import Buffer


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
        """Each value's size, or None if it has none. Only a value of its buffer's size need be read."""

    def write(self, names: list[bytes], values: list[memoryview], ttl_s: float | None) -> None: ...

    def touch(self, names: list[bytes]) -> None:
        """Marks them as used, in this order."""

    def expire(self, names: list[bytes], ttl_s: float) -> None: ...

    def delete(self, names: list[bytes]) -> None: ...

    def purge(self, pattern: str, prefix: list[int] | None) -> Iterator[None]:
        """Deletes what `RemoteStore.purge` describes, or more. Yields after each call."""

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str:
        """Safe to log."""

    @property
    def can_expire(self) -> bool: ...

    def connect(self, staging: Buffer) -> Connection:
        """Every value that the connection reads or writes will lie in `staging`."""
