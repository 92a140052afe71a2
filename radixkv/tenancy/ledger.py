"""What each request used, in SQLite.

A row is keyed by its request and replaced as more is known, so no retry can count it twice. It holds token
counts and names the prices of its time; charges are worked out when it is read.
"""

import logging
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from datetime import date
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from radixkv.config.tenants import Prices
from radixkv.core.keys import digest
from radixkv.tenancy import database
from radixkv.tenancy.usage import Usage

logger = logging.getLogger(__name__)

FILE_NAME = "ledger.sqlite"
_VERSION = 1
# The first release knew only `prices` and `usage`. Opening its ledger adds the rest, and leaves the version
# and those two tables alone, so that a server can be rolled back.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS prices (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS usage (
    id TEXT PRIMARY KEY,
    time_s REAL NOT NULL,
    tenant TEXT NOT NULL,
    kind TEXT NOT NULL,
    prices INTEGER NOT NULL REFERENCES prices,
    uncached_tokens INTEGER NOT NULL,
    read_tokens INTEGER NOT NULL,
    written_5m_tokens INTEGER NOT NULL,
    written_1h_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    stored_token_seconds INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS usage_by_tenant ON usage (tenant, time_s);
CREATE TABLE IF NOT EXISTS senders (
    id TEXT PRIMARY KEY,
    key_id TEXT NOT NULL,
    client_request_id TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS losses (time_s REAL PRIMARY KEY)"""
# Succeeds only on a disk that has room again. Withdrawing a row that was never written would on any disk.
_PROBE = "CREATE TABLE IF NOT EXISTS probe AS SELECT randomblob(65536); DROP TABLE probe"
_RETRY_S = 0.25
_WATCH_S = 1.0
_EPOCH = date(1970, 1, 1)

Kind = Literal["answered", "aborted", "reused", "storage"]


class Row(NamedTuple):
    time_s: float
    tenant: str  # empty for the operator
    kind: Kind
    usage: Usage
    prices: Prices | None = None  # None for those that are in force when it is written
    key_id: str = ""
    client_request_id: str | None = None


class Group(NamedTuple):
    day: str
    tenant: str
    kind: Kind
    rows: int
    prices: Prices
    usage: Usage
    key_id: str = ""


class Ledger:
    """Writes rows on a thread of its own. All that wait go in one commit, retried until it succeeds."""

    def __init__(self, path: Path, prices: Prices) -> None:
        """Opens or makes the file. Raises OSError or sqlite3.Error."""
        self.path, self.prices = path, prices
        self.database = database.Database(path, _SCHEMA, _VERSION)
        self._put_all({})
        self.errors = 0
        self.is_failing = False  # whether the latest attempt to write ended in an error
        self._changed = threading.Condition()
        self._rows: dict[str, Row | None] = {}
        self._committed = _running()
        self._writing_since_s: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="radixkv-ledger", daemon=True)
        self._thread.start()

    def write(self, row_id: str, row: Row | None) -> Future[None]:
        """Sets a row, or with None withdraws it. Never blocks; the future is done once it is committed."""
        with self._changed:
            self._rows[row_id] = row
            self._changed.notify()
            return self._committed

    @property
    def stalled_s(self) -> float:
        """How long the commit under way has taken so far."""
        since_s = self._writing_since_s
        return 0.0 if since_s is None else time.monotonic() - since_s

    def close(self, timeout_s: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        """Commits even with no rows, because that checks the file."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._rows or self._closed, _WATCH_S)
                rows, committed, is_last = self._rows, self._committed, self._closed and not self._rows
                self._rows, self._committed = {}, _running()
            self._writing_since_s = time.monotonic()
            self._commit(rows)
            self._writing_since_s = None
            committed.set_result(None)
            if is_last:
                self.database.close()
                return

    def _commit(self, rows: dict[str, Row | None]) -> None:
        while True:
            try:
                if self.is_failing:
                    self.database.connection().executescript(_PROBE)
                    self._take_changes(rows)
                self._put_all(rows)
                self.is_failing = False
                return
            except (OSError, sqlite3.Error) as error:
                if not self.is_failing:
                    logger.error("radixkv: cannot write the ledger, and answers wait for it: %s", error)
                self.database.failed(error)
                self.is_failing = True
                self.errors += 1
            time.sleep(_RETRY_S)

    def _take_changes(self, rows: dict[str, Row | None]) -> None:
        with self._changed:
            rows |= self._rows  # so that a row that was withdrawn meanwhile never lands

    def _put_all(self, rows: dict[str, Row | None]) -> None:
        with self.database.connection() as connection:
            for time_s in self.database.losses_s:
                connection.execute("INSERT OR IGNORE INTO losses VALUES (?)", (time_s,))
            for row_id, row in rows.items():
                if row is None:
                    connection.execute("DELETE FROM usage WHERE id = ?", (row_id,))
                    connection.execute("DELETE FROM senders WHERE id = ?", (row_id,))
                else:
                    _put(connection, row_id, row, _as_json(row.prices or self.prices))
        self.database.losses_s.clear()


def _put(connection: sqlite3.Connection, row_id: str, row: Row, prices: str) -> None:
    connection.execute("INSERT OR IGNORE INTO prices (json) VALUES (?)", (prices,))
    connection.execute(
        "REPLACE INTO usage VALUES (?, ?, ?, ?, (SELECT id FROM prices WHERE json = ?), ?, ?, ?, ?, ?, ?)",
        (row_id, row.time_s, row.tenant, row.kind, prices, *map(int, row.usage)),
    )
    if row.key_id or row.client_request_id:
        sender = (row_id, row.key_id, row.client_request_id)
        connection.execute("INSERT OR IGNORE INTO senders VALUES (?, ?, ?)", sender)


@cache
def _as_json(prices: Prices) -> str:
    return prices.model_dump_json()


def _running() -> Future[None]:
    """A future that cannot be cancelled, since many requests wait on one commit."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def read(
    path: Path, first_day: date = date.min, last_day: date = date.max, tenant: str | None = None
) -> Iterator[Group]:
    """Totals by UTC day, tenant, key, kind and prices. Safe beside a running server. Raises sqlite3.Error."""
    sums = ", ".join(f"sum({column})" for column in Usage._fields)
    with closing(database.read_only(path, _VERSION)) as connection:
        has_keys = _has_table(connection, "senders")
        key_id = "(SELECT key_id FROM senders WHERE senders.id = usage.id)" if has_keys else "NULL"
        query = f"""
            SELECT date(floor_s, 'unixepoch') AS day, tenant, kind, count(*), json, key, {sums}
            FROM (SELECT *, CAST(time_s AS INTEGER) AS floor_s, coalesce({key_id}, '') AS key FROM usage) AS u
            JOIN prices ON prices.id = u.prices
            WHERE time_s >= :start AND time_s < :end {"" if tenant is None else "AND tenant = :tenant"}
            GROUP BY day, tenant, key, kind, u.prices"""
        wanted = {"start": _start_s(first_day), "end": _start_s(last_day) + 86_400, "tenant": tenant}
        for day, name, kind, rows, prices, key, *counts in connection.execute(query, wanted):
            yield Group(day, name, kind, rows, Prices.model_validate_json(prices), Usage(*counts), key)


def losses(path: Path, first_day: date) -> list[float]:
    """When the file was found to have lost rows that may be of that day or later. Raises sqlite3.Error."""
    with closing(database.read_only(path, _VERSION)) as connection:
        if not _has_table(connection, "losses"):
            return []
        rows = connection.execute("SELECT time_s FROM losses WHERE time_s >= ?", (_start_s(first_day),))
        return [time_s for (time_s,) in rows]


def identity(path: Path) -> str:
    """The same for one file, by whichever path or server it is reached. Raises OSError."""
    found = path.stat()
    return digest(socket.gethostname(), f"{found.st_dev} {found.st_ino}", str(path.resolve())).hex()


def _has_table(connection: sqlite3.Connection, name: str) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None


def _start_s(day: date) -> int:
    return (day - _EPOCH).days * 86_400
