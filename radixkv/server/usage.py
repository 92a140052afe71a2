"""Bills over HTTP: every tenant's for the operator, and its own for a tenant."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request

from radixkv.config.json_types import JsonObject
from radixkv.server.access import access
from radixkv.server.errors import RefusedError
from radixkv.server.prompt_cache.handlers import caller, route
from radixkv.server.state import ServerState
from radixkv.tenancy import report


class _Bills:
    def __init__(self, ledger: Path | None) -> None:
        self._ledger = ledger
        # A large ledger takes seconds to read, so tenants take turns, each with one reading at a time.
        self._thread = ThreadPoolExecutor(1, "radixkv-bills")
        self._reading: set[str] = set()

    async def everyones(self, request: Request) -> JsonObject:
        return await self._read(report.Query.model_validate(dict(request.query_params)), None)

    async def own(self, request: Request) -> JsonObject:
        query, tenant = report.Query.model_validate(dict(request.query_params)), caller().tenant or ""
        if query.tenant not in (None, tenant):
            raise RefusedError(403, "another tenant's use needs the admin key, and /radixkv/usage")
        if tenant in self._reading:
            raise RefusedError(429, "this tenant's use is already being read")
        self._reading.add(tenant)
        try:
            return await self._read(query.model_copy(update={"tenant": tenant}), self._thread)
        finally:
            self._reading.remove(tenant)

    async def _read(self, query: report.Query, thread: ThreadPoolExecutor | None) -> JsonObject:
        if self._ledger is None:
            raise ValueError("this server keeps no ledger, since it has neither tenants nor prices")
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, report.bill, self._ledger, query)
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise RefusedError(503, f"cannot read the ledger: {cause}") from None


def install(app: FastAPI, server: ServerState) -> None:
    bills = _Bills(server.billing.path)
    app.add_api_route("/radixkv/usage", route(bills.everyones), response_model=None)
    if server.settings.tenants:
        app.add_api_route("/v1/usage", access("tenant")(route(bills.own)), response_model=None)
