"""The files of one store. Only names that the format defines are ever opened or removed."""

import contextlib
import ctypes
import errno
import fcntl
import logging
import os
import socket
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from radixkv.store import layout
from radixkv.store.calls import Calls
from radixkv.store.layout import RECORD, Manifest
from radixkv.store.types import Slots, StoreError, StoreLocked

logger = logging.getLogger("radixkv.store")

# Not os.posix_fallocate: where the file system cannot preallocate, that writes to every page.
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_RECORDS_PER_READ = 1 << 15


class File:
    """An open file that closes with its last reference, so a hung call never meets a reused descriptor."""

    def __init__(self, path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        weakref.finalize(self, os.close, self.fd).atexit = False
        status = os.fstat(self.fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        os.set_blocking(self.fd, True)
        if flags & os.O_RDWR and status.st_mode & 0o077:
            with contextlib.suppress(OSError):
                os.fchmod(self.fd, 0o600)
        self.inode = status.st_ino
        self.direct = False

    def set_direct(self, on: bool) -> None:
        flags = fcntl.fcntl(self.fd, fcntl.F_GETFL) & ~os.O_DIRECT
        with contextlib.suppress(OSError):  # the file system has no direct I/O
            fcntl.fcntl(self.fd, fcntl.F_SETFL, flags | os.O_DIRECT * on)
            self.direct = on

    def size_bytes(self) -> int:
        return os.fstat(self.fd).st_size

    def is_linked(self) -> bool:
        try:
            return self.path.lstat().st_ino == self.inode
        except FileNotFoundError:
            return False


def lock_holder(lock: File) -> str:
    text = os.pread(lock.fd, 200, 0).decode(errors="replace")
    return "".join(filter(str.isprintable, text)) or "another process"


def _flock(lock: File, mode: int) -> File:
    for wait_s in (0.05, 0):  # twice, since `store info` holds the lock for an instant
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock.fd, mode | fcntl.LOCK_NB)
            return lock
        time.sleep(wait_s)
    raise StoreLocked(f"{lock.path.parent} is in use by {lock_holder(lock)}")


def share_lock(path: Path) -> File | None:
    """Keeps servers out for as long as the result is held, and writes nothing."""
    try:
        return _flock(File(path / layout.LOCK, os.O_RDONLY), fcntl.LOCK_SH)
    except FileNotFoundError:
        return None


def take_lock(path: Path) -> File:
    lock = _flock(File(path / layout.LOCK), fcntl.LOCK_EX)
    with contextlib.suppress(OSError):  # a full disk loses only the holder's name
        os.ftruncate(lock.fd, 0)
        os.pwrite(lock.fd, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
    return lock


def read_manifest(path: Path) -> Manifest | None:
    try:
        file = File(path / layout.MANIFEST, os.O_RDONLY)
    except FileNotFoundError:
        return None
    return Manifest.parse(os.read(file.fd, 1 << 16))


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Replaces the manifest atomically and durably."""
    draft = File(path / layout.MANIFEST_DRAFT, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    calls = Calls("write")
    calls.write_bytes(draft.fd, 0, manifest.dump())
    calls.run()
    os.fsync(draft.fd)
    os.replace(draft.path, path / layout.MANIFEST)
    sync_folder(path)


def _make_folder(path: Path) -> None:
    """Makes a rank's folder and the server's folder around it, for this user alone."""
    with contextlib.suppress(FileExistsError):  # if it is a file, the next line says so
        path.parent.mkdir(0o700, parents=True)
    path.mkdir(0o700, exist_ok=True)


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def segment_numbers(path: Path) -> list[int]:
    return sorted(int(found[1]) for found in map(layout.SEGMENT.fullmatch, os.listdir(path)) if found)


def _is_regular(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def remove_files(path: Path, names: list[str]) -> list[str]:
    """Deletes these regular files, and returns a message for each that had to stay."""
    problems = []
    for name in names:
        try:
            if stat.S_ISREG((path / name).lstat().st_mode):
                os.unlink(path / name)
        except FileNotFoundError:
            pass
        except OSError as error:
            problems.append(f"cannot delete {path / name}: {error.strerror}")
    return problems


def read_records(index: File, manifest: Manifest) -> Iterator[tuple[Slots, NDArray[np.void], Slots]]:
    """Reads the index in small batches of (slots, their records, slots with a damaged record)."""
    for first in range(0, manifest.capacity_blocks, _RECORDS_PER_READ):
        count = min(_RECORDS_PER_READ, manifest.capacity_blocks - first)
        data = os.pread(index.fd, count * RECORD.itemsize, first * RECORD.itemsize)
        records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
        if not len(records):
            return
        sound = layout.sealed(records, manifest.salt)
        yield (
            np.flatnonzero(sound) + first,
            records[sound],
            np.flatnonzero(~sound & (records["id"] != 0)) + first,
        )


class Folder:
    """A locked folder that holds a store of the wanted shape, whatever it held before."""

    def __init__(self, path: Path, wanted: Manifest) -> None:
        self.path = path
        self.segments: dict[int, File] = {}
        self.undeletable_files = 0
        self._creating = threading.Lock()
        self.released = False
        _make_folder(path)
        read_manifest(path)  # an unknown version is refused before even the lock is written
        self._lock = take_lock(path)
        try:
            self._adopt(read_manifest(path), wanted)
        except BaseException:
            self.unlock()
            raise

    def _adopt(self, found: Manifest | None, wanted: Manifest) -> None:
        resized = found and replace(found, capacity_blocks=wanted.capacity_blocks)
        if resized is None:
            reason = "its manifest is missing or damaged"
        elif (resized.identity, resized.block_bytes) != (wanted.identity, wanted.block_bytes):
            reason = "it was written for another model or other settings"
        elif resized.segments > layout.MAX_SEGMENTS:
            reason = "its segments are too small for the new size"
        else:
            self.manifest = resized
            self._reopen()
            if resized != found:
                write_manifest(self.path, resized)
            return
        if segment_numbers(self.path):
            logger.warning("Emptying the store in %s: %s", self.path, reason)
        self.manifest = wanted
        self.erase()  # first, to make room on a full disk
        write_manifest(self.path, wanted)

    def _reopen(self) -> None:
        manifest = self.manifest
        self.index = File(self.path / layout.INDEX)
        if self.index.size_bytes() > manifest.capacity_blocks * RECORD.itemsize:
            os.ftruncate(self.index.fd, manifest.capacity_blocks * RECORD.itemsize)
        for number in segment_numbers(self.path):
            if number >= manifest.segments:
                self._remove([layout.segment_name(number)])
                continue
            with contextlib.suppress(OSError):  # `blocked_segments` reports it
                self.segments[number] = self._open_segment(number)

    def _open_segment(self, number: int) -> File:
        file = File(self.path / layout.segment_name(number))
        wanted_bytes, found_bytes = self.manifest.segment_bytes(number), file.size_bytes()
        if found_bytes > wanted_bytes:
            os.ftruncate(file.fd, wanted_bytes)
        elif found_bytes == 0 and _fallocate(file.fd, 0, 0, wanted_bytes):
            # Preallocation only buys speed: without it, writes extend the file while there is room.
            os.ftruncate(file.fd, 0)
        file.set_direct(True)
        return file

    def segment_for_writing(self, number: int) -> File:
        if (file := self.segments.get(number)) is None:
            with self._creating:
                self.require_ownership()
                file = self.segments[number] = self.segments.get(number) or self._open_segment(number)
        return file

    def existing_segment(self, number: int) -> File | None:
        """The segment's file if there is one, even one that could not be deleted or opened before."""
        if number in self.segments or _is_regular(self.path / layout.segment_name(number)):
            return self.segment_for_writing(number)
        return None

    def remove_spare_segments(self) -> list[str]:
        """Deletes the segments beyond the capacity, and returns a message for each that had to stay."""
        self.require_ownership()
        spare = [number for number in segment_numbers(self.path) if number >= self.manifest.segments]
        return remove_files(self.path, list(map(layout.segment_name, spare)))

    def _remove(self, names: list[str]) -> None:
        for problem in remove_files(self.path, names):
            self.undeletable_files += 1
            logger.warning("The store goes on, but %s", problem)

    def erase(self) -> None:
        """Deletes every block's bytes."""
        with self._creating:
            self.require_ownership()
            self.segments = {}
            self._remove([layout.INDEX, *map(layout.segment_name, segment_numbers(self.path))])
            self.index = File(self.path / layout.INDEX)

    def relock(self) -> None:
        """Takes the folder again if it, or its lock, was deleted under us."""
        self.require_ownership()
        if not self._lock.is_linked():
            _make_folder(self.path)
            read_manifest(self.path)
            self._lock = take_lock(self.path)

    def is_whole(self) -> bool:
        return self.index.is_linked() and (self.path / layout.MANIFEST).exists()

    def deleted_segments(self) -> list[int]:
        return [number for number, file in list(self.segments.items()) if not file.is_linked()]

    def blocked_segments(self) -> set[int]:
        """Segments whose name is taken by something that cannot be written."""
        blocked = set()
        for number in segment_numbers(self.path):
            if number < self.manifest.segments and number not in self.segments:
                try:
                    File(self.path / layout.segment_name(number), os.O_RDWR)
                except OSError:
                    blocked.add(number)
        return blocked

    def sync(self, beat: Callable[[], None]) -> None:
        for file in [*self.segments.values(), self.index]:
            os.fdatasync(file.fd)
            beat()
        sync_folder(self.path)

    def save(self, manifest: Manifest) -> None:
        self.require_ownership()
        write_manifest(self.path, manifest)

    def require_ownership(self) -> None:
        """Raises once the store is closed, so that a late thread leaves the folder to its next owner."""
        if self.released:
            raise StoreError("the store is closed")

    def unlock(self) -> None:
        self.released = True
        self.segments = {}  # or their room would stay taken after the next owner deletes them
        fcntl.flock(self._lock.fd, fcntl.LOCK_UN)
