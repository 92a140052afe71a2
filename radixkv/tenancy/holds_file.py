"""What holds, pins and named caches need after a restart. The file is made when something is first saved."""

import asyncio
import logging
import sqlite3
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from radixkv.tenancy.database import Database

logger = logging.getLogger(__name__)

Table = Literal["hold", "named", "pin", "named-copy", "named-version", "pin-version", "maker", "tenant"]

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    until_s REAL NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (kind, name)
)"""
_PUT = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)"
_RENEW = "UPDATE records SET until_s = ? WHERE kind = ? AND name = ?"
_DELETE = "DELETE FROM records WHERE kind = ? AND name = ?"


class NotSavedError(Exception):
    """The file could not be written. The message names the cause."""


class HoldsFile:
    """The SQLite file. Changes wait in memory until a commit, which runs on a thread of its own."""

    def __init__(self, path: Path) -> None:
        """Opens the file, if there is one. Raises OSError or sqlite3.Error."""
        self._path = path
        self._database = Database(path, _SCHEMA, _VERSION, holds_prompts=True)
        self._exists = path.exists()
        if self._exists:
            self._database.connection()
        self._names: set[tuple[Table, str]] = set()
        self._changes: deque[tuple[str, tuple[object, ...]]] = deque()
        self._thread = ThreadPoolExecutor(1, "radixkv-holds")
        self.errors = 0

    def load(self, table: Table) -> list[tuple[str, float, bytes]]:
        """(name, until_s, data) of each record. Call it before any commit."""
        query = "SELECT name, until_s, data FROM records WHERE kind = ? ORDER BY rowid"
        rows = self._database.connection().execute(query, (table,)).fetchall() if self._exists else []
        self._names.update((table, row[0]) for row in rows)
        return rows

    def put(self, table: Table, name: str, data: bytes, until_s: float = 0.0) -> None:
        self._names.add((table, name))
        self._changes.append((_PUT, (table, name, until_s, data)))

    def renew(self, table: Table, name: str, until_s: float) -> None:
        if (table, name) in self._names:
            self._changes.append((_RENEW, (until_s, table, name)))

    def delete(self, table: Table, name: str) -> None:
        if (table, name) in self._names:
            self._names.remove((table, name))
            self._changes.append((_DELETE, (table, name)))

    def commit(self, durably: bool = False) -> Future[None]:
        """Writes the waiting changes. If `durably`, they reach the disk, and deleted bytes leave it."""
        return self._thread.submit(self._write, durably)

    async def settle(self, durably: bool = True) -> None:
        """Commits, and waits until that is done. Raises NotSavedError."""
        if durably or self._changes:
            await asyncio.wrap_future(self.commit(durably))

    def _write(self, durably: bool) -> None:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        if not changes and not self._exists:
            return
        try:
            connection, self._exists = self._database.connection(), True
            with connection:
                for change in changes:
                    connection.execute(*change)
            changes = []
            if durably and not self._database.checkpoint():
                raise sqlite3.OperationalError("another program is reading it")
        except (OSError, sqlite3.Error) as error:
            # A lost record is only a miss after a restart, but a deleted one must not come back.
            self._changes.extendleft(change for change in reversed(changes) if change[0] == _DELETE)
            self._database.failed(error)
            self.errors += 1
            if self.errors == 1:
                logger.error(
                    "radixkv: cannot write %s: %s; further errors are only counted", self._path, error
                )
            cause = error.strerror if isinstance(error, OSError) else error
            raise NotSavedError(f"the server cannot write its state: {cause}") from error
