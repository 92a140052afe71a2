"""What each request used, in SQLite.

A row is keyed by its request and replaced as more is known, so no retry can count it twice. It holds token
counts and names the prices of its time; charges are worked out when it is read.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

from radixkv.config.tenants import Prices
from radixkv.tenancy import database
from radixkv.tenancy.usage import Usage

logger = logging.getLogger(__name__)

FILE_NAME = "ledger.sqlite"
_VERSION = 1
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
)"""
_RETRY_S = 0.25

Kind = Literal["answered", "aborted", "reused", "storage"]


class Row(NamedTuple):
    time_s: float
    tenant: str  # empty for the operator
    kind: Kind
    usage: Usage


class Group(NamedTuple):
    day: str
    tenant: str
    kind: Kind
    rows: int
    prices: Prices
    usage: Usage


class Ledger:
    """Writes rows on a thread of its own. All that wait go in one commit, retried until it succeeds."""

    def __init__(self, path: Path, prices: Prices) -> None:
        """Opens or makes the file. Raises OSError or sqlite3.Error."""
        self._connection = connection = database.connect(path, _SCHEMA, _VERSION)
        listed = (prices.model_dump_json(),)
        with connection:
            connection.execute("INSERT OR IGNORE INTO prices (json) VALUES (?)", listed)
            (self._prices,) = connection.execute("SELECT id FROM prices WHERE json = ?", listed).fetchone()
        self.errors = 0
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
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._rows or self._closed)
                rows, committed = self._rows, self._committed
                self._rows, self._committed = {}, _running()
            if not rows:
                self._connection.close()
                return
            self._writing_since_s = time.monotonic()
            self._commit(rows)
            self._writing_since_s = None
            committed.set_result(None)

    def _commit(self, rows: dict[str, Row | None]) -> None:
        errors = self.errors
        while True:
            try:
                with self._connection:
                    for row_id, row in rows.items():
                        self._put(row_id, row)
                return
            except sqlite3.Error as error:
                if self.errors == errors:
                    logger.error("radixkv: cannot write the ledger, and answers wait for it: %s", error)
                self.errors += 1
            time.sleep(_RETRY_S)
            with self._changed:
                rows |= self._rows  # so that a row that was withdrawn meanwhile never lands

    def _put(self, row_id: str, row: Row | None) -> None:
        if row is None:
            self._connection.execute("DELETE FROM usage WHERE id = ?", (row_id,))
        else:
            values = (row_id, row.time_s, row.tenant, row.kind, self._prices, *map(int, row.usage))
            self._connection.execute("REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)


def _running() -> Future[None]:
    """A future that cannot be cancelled, since many requests wait on one commit."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def read(path: Path, first_day: date = date.min, last_day: date = date.max) -> Iterator[Group]:
    """Totals by UTC day, tenant, kind and prices. Safe beside a running server. Raises sqlite3.Error."""
    sums = ", ".join(f"sum({column})" for column in Usage._fields)
    query = f"""
        SELECT date(time_s, 'unixepoch') AS day, tenant, kind, count(*), json, {sums}
        FROM usage JOIN prices ON prices.id = usage.prices
        WHERE day BETWEEN ? AND ? GROUP BY day, tenant, kind, usage.prices"""
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
        database.check_version(connection, _VERSION)
        for day, tenant, kind, rows, prices, *counts in connection.execute(
            query, (str(first_day), str(last_day))
        ):
            yield Group(day, tenant, kind, rows, Prices.model_validate_json(prices), Usage(*counts))
