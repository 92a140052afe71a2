"""When a request goes into the ledger."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from operator import sub
from pathlib import Path

from radixkv.config import Settings, runtime
from radixkv.config.json_types import JsonObject
from radixkv.config.tenants import Prices
from radixkv.server.context import RequestContext
from radixkv.tenancy.ledger import FILE_NAME, Kind, Ledger, Row
from radixkv.tenancy.usage import Usage

# An answer waits this long for its row, and is then withheld.
TIMEOUT_S = 10.0


class Billing:
    """Puts requests in the ledger. It does nothing on a server with neither tenants nor prices."""

    def __init__(
        self, settings: Settings, count: Callable[[str | None, Mapping[str, int]], None] | None = None
    ) -> None:
        """`count` is given each tenant's billed tokens, by their price, once a response has ended."""
        self._ledger, self._count = None, count
        self._withheld = 0
        # A prefill replica's requests are also a decode replica's, which bills them.
        self._bills_requests = str(settings.sglang.get("disaggregation-mode")).lower() != "prefill"
        if settings.metered:
            path = settings.state / FILE_NAME
            try:
                self._ledger = Ledger(path, settings.prices or Prices())
            except (OSError, sqlite3.Error) as error:
                raise runtime.refusal(f"state: cannot open the ledger {path}: {error}") from None

    @property
    def path(self) -> Path | None:
        return self._ledger.path if self._ledger else None

    @property
    def prices(self) -> Prices | None:
        return self._ledger.prices if self._ledger else None

    def set_prices(self, prices: Prices | None) -> None:
        if self._ledger is not None:
            self._ledger.prices = prices or Prices()

    @property
    def ready(self) -> bool:
        """Whether a new request could be recorded, and so answered."""
        return self._ledger is None or not (self._ledger.is_failing or self.stalled)

    @property
    def stalled(self) -> bool:
        return self._ledger is not None and self._ledger.stalled_s > TIMEOUT_S

    def note(self, request: RequestContext) -> None:
        """Brings the request's row up to date, in the background."""
        if self._ledger is None or not (request.traffic and self._bills_requests):
            return
        usage, row = request.usage, None
        if usage.prompt_tokens and not request.failed:
            whole = not request.unfinished and request.finish_reason != "abort"
            kind: Kind = "reused" if request.reused else "answered" if whole else "aborted"
            sender = request.key_id, request.client_id
            row = Row(request.time_s, request.tenant or "", kind, usage, request.prices, *sender)
        if row != request.billed:
            request.billed, request.committed = row, self._ledger.write(request.id, row)
        # An open response's row may yet be withdrawn. An ended one's may still grow, if its client left.
        if request.closed and row is not None and usage != request.counted and self._count:
            self._count(request.tenant, Usage(*map(sub, usage, request.counted)).by_price())
            request.counted = usage

    async def commit(self, request: RequestContext) -> bool:
        """Waits until the row is durable. If that takes too long, withdraws it and returns False."""
        self.note(request)
        if request.billed is None or request.committed is None or request.committed.done():
            return True
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await asyncio.wrap_future(request.committed)
        except TimeoutError:
            self._withheld += 1
            request.failed = True
            self.note(request)
        return not request.failed

    def store(
        self, row_id: str, tenant: str | None, time_s: float, token_seconds: int
    ) -> Future[None] | None:
        """Sets a row of storage. The same id again replaces it."""
        row = Row(time_s, tenant or "", "storage", Usage(stored_token_seconds=token_seconds))
        return self._ledger.write(row_id, row) if self._ledger else None

    def figures(self) -> JsonObject:
        assert self._ledger is not None
        return {
            "errors_total": self._ledger.errors,
            "damaged_total": self._ledger.database.faults,
            "withheld_answers_total": self._withheld,
            "stalled_seconds": self._ledger.stalled_s,
        }

    def close(self) -> None:
        if self._ledger is not None:
            self._ledger.close(TIMEOUT_S)
