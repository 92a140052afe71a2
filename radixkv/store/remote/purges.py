"""What a purge covers, and the record of those that the server has not confirmed yet."""

import contextlib
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from radixkv.store.folder import logger, sync_folder
from radixkv.store.remote.values import name_pattern
from radixkv.store.types import StoreError, StoreUnusable

_Word = Annotated[int, msgspec.Meta(ge=0)]


class Purge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One identity's blocks whose namespace has these bits under `mask`: all of them, or a prefix."""

    identity: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]  # its digest, as in the names
    namespace: _Word
    mask: _Word
    prefix: tuple[_Word, ...]  # the ids of a path from the root; empty for every block

    @property
    def pattern(self) -> str:
        return name_pattern(self.identity, self.namespace, self.mask)


class PurgeGroup:
    """Purges of one identity, which one scan of the server can serve."""

    def __init__(self, purges: list[Purge]) -> None:
        self._by_mask: dict[int, dict[int, list[Purge]]] = defaultdict(lambda: defaultdict(list))
        first, shared_mask = purges[0], purges[0].mask
        for purge in purges:
            self._by_mask[purge.mask][purge.namespace & purge.mask].append(purge)
            shared_mask &= purge.mask & ~(purge.namespace ^ first.namespace)
        self.purges = purges
        self.pattern = name_pattern(first.identity, first.namespace, shared_mask)  # may match more

    def prefixes(self, namespace: int) -> list[tuple[int, ...]]:
        """What goes from a namespace. An empty prefix stands for all of it."""
        return [
            purge.prefix for mask, own in self._by_mask.items() for purge in own.get(namespace & mask, ())
        ]


def by_identity(purges: Iterable[Purge]) -> list[PurgeGroup]:
    groups = defaultdict(list)
    for purge in purges:
        groups[purge.identity].append(purge)
    return [PurgeGroup(own) for own in groups.values()]


class OwedPurges:
    """The purges that were asked for and are not confirmed. With a path, they outlive the process.

    The file has a line of JSON for each, and is deleted once none is owed. A crash may leave a
    confirmed purge in it, and repeating that costs only hits.
    """

    def __init__(self, path: Path | None, identity: str) -> None:
        self._path = path
        self._lock = threading.Lock()  # held across the file's I/O
        self._serials = itertools.count()
        self._owed = {purge: next(self._serials) for purge in (_read(path, identity) if path else [])}

    def __len__(self) -> int:
        return len(self._owed)

    def snapshot(self) -> dict[Purge, int]:
        """Each purge with the serial number of its latest request."""
        return self._owed.copy()

    def add(self, purges: list[Purge]) -> tuple[dict[Purge, int], StoreError | None]:
        """Returns their serial numbers, and the error if they are owed but could not be recorded."""
        with self._lock:
            added = {purge: next(self._serials) for purge in purges}
            self._owed.update(added)
            try:
                if self._path:
                    _append(self._path, purges)
            except OSError as error:
                return added, StoreError(f"cannot record a purge in {self._path}: {error.strerror}")
            return added, None

    def confirm(self, done: dict[Purge, int]) -> None:
        """Forgets these purges, except any that was asked for again since."""
        with self._lock:
            settled = [purge for purge, serial in done.items() if self._owed.get(purge) == serial]
            if self._path and len(settled) == len(self._owed):
                with contextlib.suppress(OSError):
                    self._path.unlink()
            for purge in settled:
                del self._owed[purge]


def _read(path: Path, identity: str) -> list[Purge]:
    try:
        lines = path.read_bytes().split()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreUnusable(f"cannot read the purges that are owed from {path}: {error.strerror}") from None
    purges, damaged = [], False
    for line in lines:
        try:
            purges.append(msgspec.json.decode(line, type=Purge))
        except (msgspec.DecodeError, ValueError, RecursionError):
            damaged = True
    if damaged:
        logger.warning("%s is damaged, so all of this model's blocks are purged from the remote tier", path)
        purges.append(Purge(identity, 0, 0, ()))
    return purges


def _append(path: Path, purges: list[Purge]) -> None:
    """Durable on return, with every folder that had to be made."""
    new = list(itertools.takewhile(lambda entry: not entry.exists(), [path, *path.parents]))
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(b"\n" + msgspec.json.Encoder().encode_lines(purges))  # clear of a line that was cut short
        file.flush()
        os.fsync(file.fileno())
    for folder in {path.parent, *(entry.parent for entry in new)}:
        sync_folder(folder)
