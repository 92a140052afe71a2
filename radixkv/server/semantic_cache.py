"""Puts the semantic answer cache in front of SGLang's chat routes."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.config import Settings
from radixkv.config.roles import PAIR_HEADER
from radixkv.semantic import wire
from radixkv.semantic.question import Question, read_question
from radixkv.server import context
from radixkv.server.context import RequestContext
from radixkv.server.errors import refusal
from radixkv.server.state import ServerState

if TYPE_CHECKING:
    from radixkv.semantic.cache import AnswerCache, Lookup

HEADER = "x-radixkv-semantic-cache"

_CHAT_ROUTES = ("/v1/chat/completions", "/v1/messages")
# Known by route and not by the scheduler's events, which `off` and `stock` do not send.
_OUTDATES_ANSWERS = re.compile(
    r"flush_cache|update_weight|weight_update|load_lora_adapter|checkpoint/restore"
)
# With these SGLang changes the response, or pairs the request with one on another server.
_ENGINE_HEADERS = ("x-sgl", "x-override-", PAIR_HEADER)
_LARGEST_RESPONSE_BYTES = 4 << 20
_EXPIRY_INTERVAL_S = 10


class SemanticCacheMiddleware:
    def __init__(self, app: ASGIApp, server: ServerState, cache: "AnswerCache") -> None:
        self._app, self._server, self._cache = app, server, cache

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        opened = context.current.get()
        if opened is not None and opened.path in _CHAT_ROUTES and scope.get("method") == "POST":
            await self._chat(opened, scope, receive, send)
        elif opened is not None and _OUTDATES_ANSWERS.search(opened.path):
            await self._outdating(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _outdating(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def clear_first(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._cache.clear()
            await send(message)

        try:
            await self._app(scope, receive, clear_first)
        except BaseException:  # an update that fails may have changed some weights
            self._cache.clear()
            raise

    async def _chat(self, opened: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        choice = headers.get(HEADER, "on").strip().lower()
        if choice not in ("on", "off"):
            await refusal(scope, 400, f"{HEADER} must be `on` or `off`")(scope, receive, send)
            return
        if wants_fresh_answer(headers, self._cache.settings.ttl):
            choice = "off"
        question = None
        for_engine = opened.prefill_only or any(name.startswith(_ENGINE_HEADERS) for name in headers)
        if choice == "on" and not for_engine:
            question = read_question(opened.body, opened.tenant, opened.api)
        if question is None:
            opened.semantic = self._cache.bypass("opted_out" if choice == "off" else "unsupported").logged()
            await self._app(scope, receive, send)
            return
        lookup = asyncio.create_task(self._look_up(opened, question))
        # In shadow mode the engine starts at once, and only the response's last byte waits for the lookup.
        if self._cache.settings.mode == "prod" and (found := await lookup).outcome == "hit":
            assert found.entry is not None
            answer = found.entry.answer
            self._server.reused_answer(opened, answer.prompt_tokens, answer.output_tokens)
            await _replay(opened, answer)(scope, receive, send)
        else:
            await self._app(scope, receive, self._recording(opened, question, lookup, send))

    async def _look_up(self, opened: RequestContext, question: Question) -> "Lookup":
        found = await self._cache.look_up(opened.namespace, question)
        opened.semantic = found.logged()
        return found

    def _recording(
        self, opened: RequestContext, question: Question, lookup: "asyncio.Task[Lookup]", send: Send
    ) -> Send:
        body, keep = bytearray(), False

        async def record(message: Message) -> None:
            nonlocal keep
            if message["type"] == "http.response.start":
                keep = message["status"] == 200
            elif message["type"] == "http.response.body":
                if keep:
                    body.extend(message.get("body", b""))
                    keep = len(body) <= _LARGEST_RESPONSE_BYTES
                if not message.get("more_body"):
                    found = await lookup
                    if keep and found.vector is not None and (answer := _answer(opened, bytes(body))):
                        self._cache.store(opened.namespace, question, found, answer, opened.id)
            await send(message)

        return record


def wants_fresh_answer(headers: Headers, ttl_s: float) -> bool:
    """Whether the request's cache directives rule out an answer that may be `ttl_s` old, or keeping one."""
    for directive in ",".join(headers.getlist("cache-control") + headers.getlist("pragma")).split(","):
        name, _, value = (part.strip(' \t"') for part in directive.lower().partition("="))
        if name in ("no-cache", "no-store"):
            return True
        if name == "max-age" and not (value.isdecimal() and float(value) >= ttl_s):
            return True
    return False


def _answer(opened: RequestContext, body: bytes) -> wire.Answer | None:
    # The engine's own word, since /v1/messages reports an aborted answer as `end_turn`.
    if opened.finish_reason not in ("stop", "length"):
        return None
    usage = opened.usage
    return wire.read(opened.api, body, _wants_stream(opened), usage.prompt_tokens, usage.output_tokens)


def _wants_stream(opened: RequestContext) -> bool:
    return bool((opened.body or {}).get("stream"))


def _replay(opened: RequestContext, answer: wire.Answer) -> Response:
    if not _wants_stream(opened):
        return Response(
            wire.whole(opened.api, answer), headers={HEADER: "hit"}, media_type="application/json"
        )
    options = (opened.body or {}).get("stream_options") or {}
    events = wire.stream(opened.api, answer, bool(options.get("include_usage")))
    response = Response(b"".join(events), headers={HEADER: "hit"}, media_type="text/event-stream")
    del response.headers["content-length"]  # a layer further out completes the usage
    return response


def _ttls_s(settings: Settings) -> dict[str, float]:
    return {name: limits.ttl_s for name, limits in settings.namespaces.items() if limits.ttl_s}


def install(app: FastAPI, server: ServerState) -> None:
    """Adds the semantic cache, if it is on. Raises EmbedderError."""
    settings = server.settings
    if settings.semantic_cache.mode == "off":
        return
    logging.getLogger("faiss.loader").setLevel(logging.WARNING)  # it lists each build that it did not find
    from radixkv.semantic.cache import AnswerCache
    from radixkv.semantic.embedder import Embedder

    # On a CPU the scheduler is forked from this thread, and would hang if OpenMP had ever run on it.
    with ThreadPoolExecutor(1) as loader:
        embedder = loader.submit(Embedder, settings.semantic_cache.model).result()
    cache = AnswerCache(settings.semantic_cache, embedder, _ttls_s(settings))

    async def expire() -> None:
        while True:
            await asyncio.sleep(_EXPIRY_INTERVAL_S)
            cache.expire()

    server.on_ready(expire)
    server.on_settings(lambda changed: cache.set_ttls(_ttls_s(changed)))
    server.on_invalidate(cache.clear)
    server.stats.add_section("semantic", cache.stats)
    app.add_middleware(SemanticCacheMiddleware, server=server, cache=cache)
