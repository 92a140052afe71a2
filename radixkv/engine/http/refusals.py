"""Answers a bad request with a 400 on every route that takes a prompt.

SGLang answers with a 500 when an odd value trips its own code, such as a chat template or the splitting of a
batch. That happens before the scheduler is involved, so sending the request again cannot help.
"""

import logging
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar

from fastapi import FastAPI, HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.config import Settings
from radixkv.engine.http import validation
from radixkv.server import context
from radixkv.server.errors import refusal
from radixkv.server.limits import PROMPT_ROUTES, check_named_cache
from radixkv.server.middleware import ContextMiddleware
from radixkv.tenancy import named

logger = logging.getLogger(__name__)

_UNREADABLE = "SGLang cannot read this request"
# What code raises when it meets a value of an unexpected shape. A failing machine raises none of these.
_VALUE_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError)
_DEAD_END = "Grammar accept_token failed"
_NO_WAY_ON = "the request's grammar or schema allows no token at this point of the answer"
# A stream of the Responses API gives every failure this code. Inside a string the quotes would be escaped.
_SERVERS_FAULT = re.compile(rb'"code": ?"server_error"')
_OLLAMA_ROUTES = ("/api/chat", "/api/generate")  # their streams have no way to report an error


class _Exchange:
    """One response on its way out. Its start is held back while it may still become a refusal."""

    def __init__(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        self._path, self._scope, self._receive, self._send = path, scope, receive, send
        self._held: Message | None = None
        self.reached_engine = self.refused = self.started = self.ended = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and (
            self._path in _OLLAMA_ROUTES or self._is_misread(message)
        ):
            self._held = message
            return
        held, self._held = self._held, None
        if held is not None and self._is_misread(held):
            await self.refuse(f"{_UNREADABLE}; the server's log says why")
            return
        self.started = True
        if held is not None:
            await self._send(held)
        if self._path == "/v1/responses" and (self.refused or not self.reached_engine):
            self._blame_request(message)
        self.ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def refuse(self, cause: str) -> None:
        self.started = self.ended = True
        await refusal(self._scope, 400, cause)(self._scope, self._receive, self._send)

    def _blame_request(self, message: Message) -> None:
        if message.get("more_body"):  # only a stream may change its length
            message["body"] = _SERVERS_FAULT.sub(b'"code":"invalid_prompt"', message["body"])

    def _is_misread(self, start: Message) -> bool:
        return start["status"] == 500 and not self.reached_engine


_exchange: ContextVar[_Exchange | None] = ContextVar("radixkv_exchange", default=None)


def _checking(app: ASGIApp) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        owner, answer = context.current.get(), app
        try:
            if owner is not None and owner.path in PROMPT_ROUTES:
                if owner.body is None:
                    raise ValueError("the request's body is not a JSON object")
                validation.check_body(owner.path, owner.body)
            elif owner is not None and owner.path in named.ROUTES and owner.body:
                check_named_cache(owner.body, validation.model_limits())
        except ValueError as error:
            answer = refusal(scope, 400, str(error))
        await answer(scope, receive, send)

    return check


def _answering(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        owner = context.current.get()
        if owner is None or owner.path not in PROMPT_ROUTES:
            await app(scope, receive, send)
            return
        exchange = _Exchange(owner.path, scope, receive, send)
        token = _exchange.set(exchange)
        try:
            await app(scope, receive, exchange.send)
        except Exception as error:
            if exchange.ended and isinstance(error, _VALUE_ERRORS):
                # SGLang tries to abort a refused stream two seconds later, and fails. Passing that on would
                # close the connection under the client's next request.
                return
            if exchange.started or (exchange.reached_engine and not isinstance(error, ValueError)):
                raise
            await exchange.refuse(str(error) if isinstance(error, ValueError) else _unreadable(error))
        finally:
            _exchange.reset(token)

    return answer


async def blaming_the_request(outputs: AsyncGenerator) -> AsyncGenerator:
    """Wraps one `generate_request`, so that the failures which its request caused raise ValueError."""
    owner, exchange = context.current.get(), _exchange.get()
    if exchange is not None:
        exchange.reached_engine = True
    try:
        async with aclosing(outputs):
            async for output in outputs:
                reason = output["meta_info"].get("finish_reason") if isinstance(output, dict) else None
                if reason and exchange:
                    exchange.refused |= reason.get("status_code") == 400
                    if _DEAD_END in (reason.get("message") or ""):
                        raise ValueError(_NO_WAY_ON)
                yield output
    except Exception as error:
        if exchange is None or owner is None:
            raise
        if isinstance(error, HTTPException) and _DEAD_END in str(error.detail):
            error = ValueError(_NO_WAY_ON)
        elif isinstance(error, _VALUE_ERRORS) and not owner.prompts:
            error = ValueError(_unreadable(error))
        exchange.refused = isinstance(error, ValueError)
        raise error from error.__cause__


def _unreadable(error: Exception) -> str:
    """Words an error for the client. The log gets only its type, since its text may quote the prompt."""
    logger.warning("radixkv: %s, and raised %s", _UNREADABLE, type(error).__name__)
    return f"{_UNREADABLE}: {type(error).__name__}: {str(error)[:300]}"


def install(app: FastAPI, settings: Settings) -> None:
    """Checks bodies ahead of our other layers, and watches the route from inside them all.

    Call it when the app has SGLang's layers, the request's context and then our other layers.
    """
    if settings.kv_cache.mode in ("shadow", "prod") or settings.tenants:
        opening = [layer.cls for layer in app.user_middleware].index(ContextMiddleware)  # type: ignore[arg-type]
        app.user_middleware.insert(opening + 1, Middleware(_checking))
        app.user_middleware.append(Middleware(_answering))
