"""The outermost layer: finds the route and the caller, and turns away whoever may not pass.

Without tenants it refuses nothing, and SGLang's own keys apply. With them, SGLang has a random API key that
only this layer presents, so a way round it would be closed too. SGLang never sees a tenant's key.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.config.tenants import Tenant
from radixkv.server.access import Target, target_of
from radixkv.server.errors import refusal
from radixkv.tenancy.keyring import KEY_HEADERS, OPERATOR, Caller, Keyring

PASSED = "radixkv.passed"  # in the scope: the target and the caller
CLIENT_ID = "radixkv.client_id"  # in the scope: the client's own id for the request
_ID_HEADER = b"x-request-id"
_ID = re.compile(rb"[ -~]{1,256}")
_CREDENTIALS = (b"authorization", *map(str.encode, KEY_HEADERS))
REFUSALS = {
    401: "send a valid API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`",
    403: "this route needs the admin key",
    404: "there is no such route",
}


class AuthGate:
    def __init__(
        self,
        tenants: Mapping[str, Tenant],
        routes: Sequence[BaseRoute],
        admin_keys: Iterable[str | None],
        inner_key: Callable[[Scope, bool], str],
    ) -> None:
        """`inner_key` is the key that SGLang wants for a request, given whether its route is the admin's."""
        self._admin_keys = list(admin_keys)
        self.set_tenants(tenants)
        self._routes, self._inner_key = routes, inner_key
        self._target = lru_cache(maxsize=256)(self._find)
        self.refusals = dict.fromkeys(map(str, REFUSALS), 0)

    def set_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        self._keyring = Keyring(tenants, self._admin_keys) if tenants else None

    def current(self, caller: Caller) -> Caller | None:
        """What a reload has made of a caller that passed before it; None if its key has been revoked."""
        return caller if self._keyring is None else self._keyring.current(caller)

    def caller(self, headers: Mapping[str, str]) -> Caller | None:
        return OPERATOR if self._keyring is None else self._keyring.caller(headers)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                send = _echoing_id(scope, send)
            status = None if scope["type"] == "lifespan" else self._admit(scope)
            if status is None:
                await app(scope, receive, send)
                return
            self.refusals[str(status)] += 1
            if scope["type"] == "websocket":
                await send({"type": "websocket.close", "code": 1008})
            else:
                await refusal(scope, status, REFUSALS[status])(scope, receive, send)

        return guarded

    def _admit(self, scope: Scope) -> int | None:
        """The status with which to refuse the request, if any."""
        headers, method = Headers(scope=scope), scope.get("method")
        # A browser sends this without a key. SGLang's CORS layer answers it, and no route runs.
        if method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers:
            return None
        target = self._target(scope["type"], method, scope["path"], scope.get("root_path", ""))
        level = target.level if target else "admin"
        if level == "open":
            return None
        caller = self.caller(headers)
        if caller is None:
            return 401
        if caller.tenant is not None and level == "admin":
            return 403 if target else 404
        if self._keyring is not None:
            _present(scope, self._inner_key(scope, level == "admin"))
        elif "authorization" not in headers and (
            key := next(filter(None, map(headers.get, KEY_HEADERS)), None)
        ):
            _present(scope, key)
        scope[PASSED] = (target, caller)
        return None

    def _find(self, kind: str, method: str | None, path: str, root_path: str) -> Target | None:
        scope: Scope = {"type": kind, "method": method, "path": path, "root_path": root_path, "headers": []}
        return target_of(self._routes, scope)


def _echoing_id(scope: Scope, send: Send) -> Send:
    """Makes any response repeat the client's id. One that is long, or not plain text, is ignored."""
    client_id = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
    if not _ID.fullmatch(client_id):
        return send
    scope[CLIENT_ID] = client_id.decode()

    async def echo(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [header for header in message.get("headers", ()) if header[0] != _ID_HEADER]
            message["headers"] = [*others, (_ID_HEADER, client_id)]
        await send(message)

    return echo


def _present(scope: Scope, key: str) -> None:
    headers = [header for header in scope["headers"] if header[0] not in _CREDENTIALS]
    scope["headers"] = [*headers, (b"authorization", f"Bearer {key}".encode())]
