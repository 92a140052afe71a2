"""SQLite files in the state folder: private, versioned, safe against kill -9, and watched while open."""

import logging
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

_SUFFIXES = ("", "-wal", "-shm")
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_IOERR_SHORT_READ")


class NewerFormat(sqlite3.DatabaseError):
    def __init__(self) -> None:
        super().__init__("it was written by a later release of radixkv")


class _File(NamedTuple):
    inode: int = 0  # 0 if there is no such file
    size_bytes: int = 0


class Database:
    """One file, which is made anew if it is deleted or damaged while it is open.

    SQLite itself would go on writing to a deleted file, without any error. A commit has reached the kernel
    when it returns, and the disk by the next checkpoint: it outlives the process, though perhaps not the
    power. Use it from one thread at a time.
    """

    def __init__(self, path: Path, schema: str, version: int, *, holds_prompts: bool = False) -> None:
        """`schema` must be safe to repeat. A file that `holds_prompts` keeps no bytes that were deleted."""
        self._path, self._schema, self._version, self._holds_prompts = path, schema, version, holds_prompts
        self._connection: sqlite3.Connection | None = None
        self._seen: list[_File] = []
        self._is_suspect = False
        self.faults = 0  # how often the file was found deleted or damaged
        self.losses_s: list[float] = []  # when that cost rows

    def connection(self) -> sqlite3.Connection:
        """Checks the file, and opens or repairs it if need be. Raises OSError or sqlite3.Error."""
        if self._connection is not None and not self._is_intact():
            self._repair(self._connection)
        if self._connection is None:
            if not self._seen and self._path.exists() and not self._path.stat().st_size:
                self._set_aside()
                self._report("was empty", lost=True)
            self._connection = self._connect()
            self._seen = self._files()
        return self._connection

    def failed(self, error: Exception) -> None:
        """Notes an error from the connection. One that shows damage makes the next use repair the file."""
        self._is_suspect |= _is_damage(error)

    def checkpoint(self) -> bool:
        """Moves all commits to the disk and empties the log. Returns False if a reader is in the way."""
        is_busy = self.connection().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        self._seen = self._files()
        return not is_busy

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        _create(self._path)
        connection = sqlite3.connect(self._path, check_same_thread=False)
        try:
            check_version(connection, self._version)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute(f"PRAGMA secure_delete = {self._holds_prompts:d}")
            connection.executescript(
                f"BEGIN IMMEDIATE; {self._schema}; PRAGMA user_version = {self._version:d}; COMMIT"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _files(self) -> list[_File]:
        return [_stat(f"{self._path}{suffix}") for suffix in _SUFFIXES]

    def _is_intact(self) -> bool:
        files = self._files()
        pairs = list(zip(files, self._seen, strict=True))
        if self._is_suspect or any(now.inode != before.inode for now, before in pairs):
            return False
        # A backup tool's checkpoint or a VACUUM shrinks the files too, so that alone proves nothing.
        if any(now.size_bytes < before.size_bytes for now, before in pairs):
            # The last file is mapped into memory, and touching a page that is gone would end the process.
            os.truncate(f"{self._path}-shm", max(files[-1].size_bytes, self._seen[-1].size_bytes))
            if not self._is_sound(self._path):
                self._is_suspect = True
                return False
        self._seen = files
        return True

    def _is_sound(self, path: Path) -> bool:
        try:
            with closing(read_only(path, self._version)) as reader:
                has_tables = reader.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
                return has_tables and reader.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        except sqlite3.Error:
            return False

    def _repair(self, connection: sqlite3.Connection) -> None:
        """Writes the file again from what the open connection can still read, or else starts an empty one."""
        path, found = self._path, _stat(str(self._path))
        copy = self._beside(f"copy-{os.getpid()}")
        copy.unlink(missing_ok=True)
        _create(copy)
        try:
            with closing(sqlite3.connect(copy)) as target:
                connection.backup(target)
                target.execute("PRAGMA journal_mode = DELETE")
            is_whole = self._is_sound(copy)
        except sqlite3.Error as error:
            if not _is_damage(error):
                raise
            is_whole = False
        self.close()  # before any new file exists, since closing deletes the log by its name
        self._is_suspect = False
        if found.inode != self._seen[0].inode and self._is_sound(path):
            kept = copy.replace(self._beside(f"replaced-{time.time_ns()}"))
            if self._holds_prompts:
                kept.unlink()
            self._report("was replaced by another file", lost=True)
            return
        self._set_aside()
        if is_whole:
            copy.replace(path)
        else:
            copy.unlink()
        self._report("was damaged" if found.inode else "was deleted", lost=not is_whole)

    def _set_aside(self) -> None:
        damaged = self._beside(f"damaged-{time.time_ns()}")
        for suffix in _SUFFIXES:
            with suppress(FileNotFoundError):
                file = Path(f"{self._path}{suffix}")
                if self._holds_prompts or suffix == "-shm" or not file.stat().st_size:
                    file.unlink()
                else:
                    file.replace(f"{damaged}{suffix}")

    def _beside(self, word: str) -> Path:
        return self._path.with_stem(f"{self._path.stem}-{word}")

    def _report(self, fault: str, *, lost: bool) -> None:
        self.faults += 1
        self.losses_s += [time.time()] * lost
        outcome = "what it held may be lost" if lost else "it has been written again, whole"
        logger.error("radixkv: %s %s; %s", self._path, fault, outcome)


def read_only(path: Path, version: int) -> sqlite3.Connection:
    """Opens a file for reading, which is safe beside its writer. Raises sqlite3.Error."""
    if not _stat(str(path)).size_bytes:  # SQLite would take it for a new one, and delete its log
        raise sqlite3.DatabaseError("the file is empty or missing")
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    try:
        check_version(connection, version)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def check_version(connection: sqlite3.Connection, version: int) -> None:
    if connection.execute("PRAGMA user_version").fetchone()[0] > version:
        raise NewerFormat


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():  # closing a descriptor would drop the locks of this process's other connections
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


def _stat(path: str) -> _File:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return _File()
    return _File(found.st_ino, found.st_size)


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(_DAMAGE)
