"""A response on its way out: its usage is completed, and its end waits for the ledger."""

import re

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from radixkv.server.context import RequestContext
from radixkv.server.errors import refusal
from radixkv.server.state import ServerState
from radixkv.tenancy import shapes

NO_LEDGER = "the server cannot record usage at the moment; nothing was charged"

# Tool calls are parsed by each route, long after the scheduler has seen a plain stop. Inside a JSON string
# these quotes would be escaped, so generated text cannot match.
_TOOL_CALL = re.compile(
    rb'"(?:finish_reason": ?"tool_calls|stop_reason": ?"tool_use|type": ?"function_call)"'
)


class ResponseWriter:
    def __init__(
        self, server: ServerState, request: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._server, self._request = server, request
        self._scope, self._receive, self._send = scope, receive, send
        self._body_read = self._client_left = False
        self._start: Message | None = None  # of a whole JSON answer, whose length may yet change

    async def receive(self) -> Message:
        """Gives the app the request's body, with whatever our layers have changed in it."""
        if not self._body_read:
            self._body_read = True
            return {"type": "http.request", "body": self._request.raw, "more_body": False}
        message = await self._receive()
        self._client_left |= message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._started(message)
            return
        last = not message.get("more_body")
        self._request.called_tool |= bool(_TOOL_CALL.search(message.get("body", b"")))
        start, self._start = self._start, None
        if start is not None and last:
            await self._whole(start, message.get("body", b""))
        else:
            if start is not None:
                await self._send(start)
            await self._part(message, last)
        if last:  # SGLang keeps the call open for two more seconds after a stream's last byte
            self._server.responded(self._request)

    async def _started(self, message: Message) -> None:
        headers = MutableHeaders(scope=message)
        headers.append("x-radixkv-request-id", self._request.id)
        # SGLang reports a client's leaving as an error, to nobody. That request is billed as aborted.
        self._request.failed = message["status"] >= 400 and not self._client_left
        if headers.get("content-type", "").startswith("application/json"):
            self._start = message
        else:
            await self._send(message)

    async def _whole(self, start: Message, body: bytes) -> None:
        request = self._request
        if start["status"] >= 400:
            body = shapes.with_error_envelope(request.api, start["status"], body)
        elif self._shows_usage(body):
            body = shapes.with_usage(request.api, request.usage, body)
        if not await self._server.billing.commit(request):
            await refusal(self._scope, 503, NO_LEDGER)(self._scope, self._receive, self._send)
            return
        MutableHeaders(scope=start)["content-length"] = str(len(body))
        await self._send(start)
        await self._send({"type": "http.response.body", "body": body})

    async def _part(self, message: Message, last: bool) -> None:
        request, billing = self._request, self._server.billing
        if self._shows_usage(message.get("body", b"")):
            message["body"] = shapes.events_with_usage(request.api, request.usage, message["body"])
        # A client may stop reading at the last token, so nothing from there on goes out before the row is in.
        if last or not request.unfinished:
            if not await billing.commit(request):
                raise ConnectionAbortedError(NO_LEDGER)
        elif request.billed is None:
            billing.note(request)  # should the server die, the stream stays on record as aborted
        await self._send(message)

    def _shows_usage(self, data: bytes) -> bool:
        request = self._request
        return request.api != "native" and shapes.has_usage(data) and request.usage.prompt_tokens > 0
