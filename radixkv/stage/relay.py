"""One client's request, sent to one host as it came."""

import asyncio
from collections.abc import AsyncIterator, Callable, Container, Mapping
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from radixkv.config import roles
from radixkv.core import wire
from radixkv.stage.hosts import Host, is_healthy
from radixkv.tenancy import shapes

REPLICA_HEADER = "x-radixkv-replica"
_REQUEST_ID = "x-request-id"
_OF_ONE_HOP = (
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "host", "expect", "content-length"),
)
_NOT_PASSED = frozenset(map(str.lower, (*_OF_ONE_HOP, REPLICA_HEADER, wire.TICKET_HEADER, *roles.HEADERS)))


class Unanswered(Exception):
    """A host failed, or declined with `reply`. With `broke_off`, it may have begun on the request."""

    def __init__(self, host: Host, reply: web.Response | None = None, *, broke_off: bool = False) -> None:
        self.host, self.reply, self.broke_off = host, reply, broke_off


class _Stream(web.StreamResponse):
    _send_headers_immediately = False  # they go in one packet with the first piece


def new_session() -> aiohttp.ClientSession:
    """A client session that adds no header, keeps no cookie and unpacks no body."""
    return aiohttp.ClientSession(
        # uvicorn closes a connection after 5 idle seconds, and a request sent just then would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


def refusal(request: web.Request, status: int, message: str) -> web.Response:
    return own_reply(request, shapes.error(shapes.api_of(request.path), status, message), status)


def own_reply(request: web.Request, content: object, status: int = 200) -> web.Response:
    """A reply that the router wrote. Like a replica's, it echoes the client's id for the request."""
    echoed = request.headers.get(_REQUEST_ID, "")
    headers = {_REQUEST_ID: echoed} if echoed and echoed.isascii() and echoed.isprintable() else {}
    return web.json_response(content, status=status, headers=headers)


def _passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    barred = _NOT_PASSED | {name.strip() for name in headers.get("connection", "").lower().split(",")}
    return CIMultiDict([(name, value) for name, value in headers.items() if name.lower() not in barred])


class Call:
    def __init__(
        self, session: aiohttp.ClientSession, request: web.Request, body: bytes, as_admin: bool
    ) -> None:
        self._session, self._as_admin = session, as_admin
        self.request, self.body = request, body
        self.stream: web.StreamResponse | None = None  # set once the client has been sent anything

    async def may_repeat(self, failure: Unanswered) -> bool:
        """Whether to try another host. A request that its replica died with may have been the cause."""
        if self.stream is not None:
            return False
        return not failure.broke_off or await is_healthy(failure.host, self._session)

    async def fetch(self, host: Host, headers: Mapping[str, str] | None = None) -> web.Response:
        """The whole reply, not yet sent. Raises Unanswered."""
        async with self._reply(host, headers or {}) as reply:
            return web.Response(status=reply.status, headers=_named(reply, host), body=await reply.read())

    async def relay(
        self,
        host: Host,
        headers: Mapping[str, str],
        elsewhere: Container[int],
        seen: Callable[[aiohttp.ClientResponse, bytes], None],
    ) -> web.StreamResponse:
        """Passes a reply on, and each piece to `seen`. Raises Unanswered, for a status in `elsewhere` too."""
        async with self._reply(host, headers) as reply:
            named = _named(reply, host)
            if reply.status in elsewhere:
                raise Unanswered(
                    host, web.Response(status=reply.status, headers=named, body=await reply.read())
                )
            # The status waits for the first byte of the body: until then a failure can be hidden.
            piece = await reply.content.readany()
            seen(reply, piece)
            if reply.content.at_eof():
                return web.Response(status=reply.status, headers=named, body=piece)
            self.stream = _Stream(status=reply.status, headers=named)
            self.stream.content_length = reply.content_length
            await self.stream.prepare(self.request)
            while piece:
                await self.stream.write(piece)
                seen(reply, piece := await reply.content.readany())
        return self.stream

    @asynccontextmanager
    async def _reply(self, host: Host, added: Mapping[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        request, deadline = self.request, asyncio.timeout(None)
        headers = _passed_on(request.headers)
        headers.update(added)
        if host.foreign and self._as_admin:
            for name in wire.KEY_HEADERS:
                headers.popall(name, None)
        try:
            async with deadline:
                host.deadlines.add(deadline)
                url = host.at(request.rel_url.raw_path_qs)
                async with self._session.request(
                    request.method, url, headers=headers, data=self.body or None, allow_redirects=False
                ) as reply:
                    yield reply
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            client = request.transport
            if client is not None and not client.is_closing():
                host.failed_total += 1
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            if unsent:
                host.lost("no connection")
            raise Unanswered(host, broke_off=not unsent) from None
        finally:
            host.deadlines.discard(deadline)


def _named(reply: aiohttp.ClientResponse, host: Host) -> CIMultiDict[str]:
    headers = _passed_on(reply.headers)
    headers[REPLICA_HEADER] = host.name
    return headers
