"""Opens a context for each request that has passed the gate and SGLang's own check of keys."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from radixkv.config.flags import as_switch
from radixkv.config.tenants import WRITING_FLAGS
from radixkv.policy import Signals
from radixkv.server import context, headers
from radixkv.server.access import Target
from radixkv.server.context import RequestContext
from radixkv.server.errors import refusal
from radixkv.server.gate import PASSED
from radixkv.server.json_shape import check_shape
from radixkv.server.limits import PROMPT_ROUTES
from radixkv.server.response import NO_LEDGER, ResponseWriter
from radixkv.server.state import ServerState
from radixkv.tenancy import isolation, shapes
from radixkv.tenancy.keyring import Caller


class ContextMiddleware:
    def __init__(self, app: ASGIApp, server: ServerState) -> None:
        self._app, self._server = app, server
        settings = server.settings
        self._body_size = settings.max_body_size
        self._writing = [
            name for name in WRITING_FLAGS if as_switch(settings.sglang.get(name) or 0) is not False
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        target, caller = scope.get(PASSED, (None, None))
        if scope["type"] != "http" or target is None:
            await self._app(scope, receive, send)
            return
        try:
            opened = await self._open(Request(scope, receive), target, caller)
        except HTTPException as error:
            await refusal(scope, error.status_code, error.detail)(scope, receive, send)
            return
        except ClientDisconnect:
            return
        reply = ResponseWriter(self._server, opened, scope, receive, send)
        token = context.current.set(opened)
        try:
            await self._app(scope, reply.receive, reply.send)
        finally:
            context.current.reset(token)
            self._server.responded(opened)
            # The context is in a cycle with its prompts, and may be collected late.
            opened.raw, opened.body = b"", None

    async def _open(self, request: Request, target: Target, caller: Caller) -> RequestContext:
        try:
            hints, memory_only = self._hints(request), headers.memory_only(request.headers)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        if memory_only and self._writing:
            raise HTTPException(
                400, f"no request can be kept to memory while SGLang has {self._writing[0]} on"
            )
        if target.level == "tenant" and request.method == "POST" and self._server.billing.stalled:
            raise HTTPException(503, NO_LEDGER)
        opened = RequestContext(
            hints,
            caller.tenant,
            caller.namespace,
            caller.memory_only or memory_only,
            api=shapes.api_of(target.path),
            path=target.path,
        )
        # The operator sends SGLang whole tensors.
        limited = target.level != "admin" or target.path.startswith("/radixkv/")
        opened.raw = await self._read(request) if limited else await request.body()
        if limited or target.path in PROMPT_ROUTES:
            try:
                check_shape(opened.raw)
            except ValueError as error:
                raise HTTPException(400, str(error)) from None
        if opened.tenant is not None and opened.api == "responses":
            _keep_to_own_responses(opened, opened.tenant, target)
        return opened

    def _hints(self, request: Request) -> Signals:
        """Reads the hints in the headers. A malformed one raises ValueError in prod, and is else ignored."""
        try:
            return headers.hints(request.headers)
        except ValueError:
            if self._server.settings.kv_cache.mode == "prod":
                raise
            return Signals()

    async def _read(self, request: Request) -> bytes:
        limit_bytes, chunks, size_bytes = self._body_size.amount, [], 0
        if int(request.headers.get("content-length", 0)) <= limit_bytes:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size_bytes := size_bytes + len(chunk)) > limit_bytes:
                    break
            else:
                return b"".join(chunks)
        raise HTTPException(413, f"the request's body is over the limit of {self._body_size}")


def _keep_to_own_responses(opened: RequestContext, tenant: str, target: Target) -> None:
    """Keeps a tenant to its own stored responses. SGLang has one table, with ids that clients choose."""
    body = opened.body or {}
    for named in (target.parameters.get("response_id"), body.get("previous_response_id")):
        if named is not None and not (isinstance(named, str) and isolation.owns_response(tenant, named)):
            raise HTTPException(404, "there is no response with that id")
    if body:
        opened.replace_body(body | {"request_id": isolation.new_response_id(tenant)})
