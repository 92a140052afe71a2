"""Admits a tenant's request within its limits, and keeps track of the requests that are open."""

import asyncio
from collections.abc import Collection
from typing import Protocol

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.config import roles
from radixkv.server import context
from radixkv.server.context import RequestContext
from radixkv.server.errors import refusal
from radixkv.server.gate import CLIENT_ID, PASSED, REFUSALS
from radixkv.server.state import ServerState
from radixkv.tenancy.limits import Limiter

# These make the model compute nothing.
_FREE_ENDINGS = ("tokenize", "/count_tokens", "/cancel", "/api/show")
_POLL_S = 0.05


class StoredResponses(Protocol):
    """What the engine keeps for `/v1/responses`."""

    def running(self, response_id: str) -> asyncio.Task[object] | None:
        """The task that is generating a background response, if any."""

    def erase(self, tenant: str) -> int:
        """Forgets a tenant's responses and their prompts. Returns how many there were."""


class Admission:
    def __init__(self, server: ServerState, responses: StoredResponses) -> None:
        self._server, self.responses = server, responses
        self._limiter = Limiter()
        self._open: set[RequestContext] = set()
        # A prefill replica's requests are also a decode replica's, which counts them.
        self._has_limits = roles.role(server.settings) != "prefill"
        if server.settings.tenants:
            server.stats.add_section("limits", self._limiter.figures, "tenant")

    async def ended(self, tenants: Collection[str]) -> None:
        """Waits for the requests that these tenants have open now."""
        waiting = {request for request in self._open if request.tenant in tenants}
        while waiting := waiting & self._open:
            await asyncio.sleep(_POLL_S)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def admitting(scope: Scope, receive: Receive, send: Send) -> None:
            request = context.current.get()
            if request is None:
                await (self._unready(scope) or app)(scope, receive, send)
                return
            request.key_id, request.client_id = scope[PASSED][1].key_id, scope.get(CLIENT_ID)
            request.prices = self._server.billing.prices
            if request.tenant is None or scope["method"] != "POST" or request.path.endswith(_FREE_ENDINGS):
                await app(scope, receive, send)
            elif refused := self._refusal(request, scope):
                await refused(scope, receive, send)
            else:
                await self._run(app, request, scope, receive, send)

        return admitting

    def _unready(self, scope: Scope) -> Response | None:
        if scope.get("path", "").endswith("/ready") and not self._server.billing.ready:
            return refusal(scope, 503, "the ledger cannot be written; the state disk is full or hangs")
        return None

    def _refusal(self, request: RequestContext, scope: Scope) -> Response | None:
        # A reload may have come while the body was being read.
        caller = self._server.gate.current(scope[PASSED][1])
        if caller is None or caller.tenant is None:
            return refusal(scope, 401, REFUSALS[401])
        request.namespace = caller.namespace
        request.memory_only |= caller.memory_only
        tenant = self._server.settings.tenants[caller.tenant]
        refused = self._limiter.refusal(caller.tenant, tenant) if self._has_limits else None
        return refused and refusal(scope, 429, refused.message, refused.retry_after_s)

    async def _run(
        self, app: ASGIApp, request: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        tenant = request.tenant or ""
        response_id = (request.body or {}).get("request_id") if request.api == "responses" else None

        def end(_: object = None) -> None:
            self._open.discard(request)
            self._limiter.end(tenant, request)

        def answered() -> None:
            """A background response stays open until it has been generated."""
            task = self.responses.running(response_id) if response_id else None
            if task is None:
                end()
            else:
                task.add_done_callback(end)

        async def watch(message: Message) -> None:
            # Its place is free before the client can know. SGLang's call outlasts a stream by seconds.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                answered()
            await send(message)

        self._open.add(request)
        self._limiter.begin(tenant, request)
        try:
            await app(scope, receive, watch)
        finally:
            answered()
