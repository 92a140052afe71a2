"""When each pin or named cache was last changed, so that a stage's replicas can agree on the newest.

A version outlives its record. That is how a replica that was down learns of a deletion.
"""

import math
import time
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

import msgspec
import xxhash
from sortedcontainers import SortedList

from radixkv.core.request import FOREVER_S
from radixkv.core.wire import Record
from radixkv.tenancy.holds_file import HoldsFile, Table

_MOST_VERSIONS = 100_000  # beyond this the deletions that would lapse first are forgotten
_PIN_DELETION_LIFE_S = 30 * 86_400


class _Version(NamedTuple):
    version_s: float
    until_s: float  # as in `Record`
    durable: bool = True


class Versions:
    def __init__(self, kind: Literal["named", "pin"], file: HoldsFile, records: Container[str]) -> None:
        """`records` is the owner's own table. A name that has a version and is not there was deleted."""
        self._table: Table = "named-version" if kind == "named" else "pin-version"
        self._file, self._records = file, records
        self._versions: dict[str, _Version] = {}
        self._by_end: SortedList = SortedList()  # (until_s, name)
        self._digest = 0
        for name, until_s, data in file.load(self._table):
            if name in records or until_s < FOREVER_S:
                self._insert(name, _Version(msgspec.msgpack.decode(data, type=float), until_s))
            else:
                file.delete(self._table, name)

    def include(self, records: Iterable[tuple[str, float]]) -> None:
        """Gives the lowest version to each (name, until_s) that was saved without one."""
        for name, until_s in records:
            if name not in self._versions:
                self._insert(name, _Version(0.0, until_s))

    def digest(self) -> str:
        """A value that two replicas share exactly when they have the same versions."""
        now_s = time.time()
        while self._by_end and self._by_end[0][0] <= now_s:
            self.forget(self._by_end[0][1])
        return f"{self._digest:x}"

    def listed(self) -> dict[str, float]:
        return {name: version.version_s for name, version in self._versions.items()}

    def record(self, name: str) -> Record | None:
        """The record, without its content."""
        version = self._versions.get(name)
        return Record(version.version_s, version.until_s, None) if version else None

    def is_newer(self, name: str, record: Record) -> bool:
        return name not in self._versions or self._versions[name].version_s < record.version_s

    def changed(self, name: str, until_s: float = FOREVER_S, *, durable: bool = True) -> None:
        """Notes a change that was made here. It wins over the last one, even if that one's clock was fast."""
        old = self._versions.get(name, _Version(0.0, 0.0))
        self._set(name, _Version(_after(old.version_s), max(until_s, old.until_s), durable))

    def deleted(self, name: str) -> None:
        if old := self._versions.get(name):
            until_s = min(old.until_s, time.time() + _PIN_DELETION_LIFE_S)
            self._set(name, _Version(_after(old.version_s), until_s, old.durable))

    def copied(self, name: str, record: Record, *, durable: bool = True) -> None:
        """Notes a change that came from another replica."""
        self._set(name, _Version(record.version_s, record.until_s, durable))

    def forget(self, name: str) -> None:
        """Drops a version with no trace, so that any other replica's copy comes back."""
        if old := self._versions.pop(name, None):
            self._by_end.remove((old.until_s, name))
            self._digest ^= _hashed(name, old)
            self._file.delete(self._table, name)

    def _set(self, name: str, version: _Version) -> None:
        self.forget(name)
        self._insert(name, version)
        if version.durable:
            self._file.put(self._table, name, msgspec.msgpack.encode(version.version_s), version.until_s)
        self.digest()
        if len(self._versions) > _MOST_VERSIONS:
            self.forget(next((name for _, name in self._by_end if name not in self._records), ""))

    def _insert(self, name: str, version: _Version) -> None:
        self._versions[name] = version
        self._by_end.add((version.until_s, name))
        self._digest ^= _hashed(name, version)


def _after(time_s: float) -> float:
    return max(time.time(), math.nextafter(time_s, math.inf))


def _hashed(name: str, version: _Version) -> int:
    return xxhash.xxh3_64_intdigest(f"{name} {version.version_s!r}".encode())
