"""What the HTTP layer does with a prompt before SGLang reads it: repairs, predictions and the sample."""

import asyncio
import threading
from array import array
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from fastapi import FastAPI, HTTPException
from fastapi.responses import Response

from radixkv.config.json_types import JsonObject
from radixkv.core import billing_line, chat_apis, repairs, wire
from radixkv.explain import live
from radixkv.server.context import RequestContext
from radixkv.server.prompt_cache.handlers import caller
from radixkv.server.state import ServerState
from radixkv.traces.request_tokens import ServerTokenizer

if TYPE_CHECKING:
    from radixkv.render.renderer import Rendered, Renderer

_BILLING_NAME = billing_line.NAME.encode()


class Prompts:
    def __init__(self, app: FastAPI, server: ServerState) -> None:
        """Adds its routes to the app."""
        self._server, self._cache = server, server.settings.kv_cache
        self.in_force, self.chosen = repairs.in_force(self._cache), repairs.chosen(self._cache)
        self.renderer: Renderer | None = None  # set as the server starts, if it has a tokenizer
        self._sample: live.LiveSample | None = None
        self._counts = Counter(dict.fromkeys(sorted(repairs.ALL), 0))
        self._counting = threading.Lock()  # SGLang renders in threads
        app.add_api_route(wire.RENDER_ROUTE, self._tokens, methods=["POST"])
        app.add_api_route(live.ROUTE, self._explain, response_model=None)
        if self._cache.mode in ("shadow", "prod"):
            server.stats.add_section("repairs", lambda: {"requests_total": dict(self._counts)}, "repair")
            server.on_ready(self._keep_sample)

    def count(self, repair: str) -> None:
        with self._counting:
            self._counts[repair] += 1

    async def prepare(self, request: RequestContext) -> None:
        """Drops the billing line in prod. In shadow mode it notes what prod's repairs would have made."""
        has_line = repairs.BILLING_HEADER in self.chosen and _BILLING_NAME in request.raw.lower()
        if has_line and self._cache.mode == "prod" and request.body:
            dropped = billing_line.drop_from_request(request.body)
            if dropped != request.body:
                request.replace_body(dropped)
                self.count(repairs.BILLING_HEADER)
        if self._sample is not None and request.path in chat_apis.PROMPT_ROUTES:
            sender = live.Sender(request.tenant, request.namespace, request.memory_only)
            self._sample.offer(sender, request.path, request.raw)
        body = request.body if self._cache.mode == "shadow" and request.path in chat_apis.ROUTES else None
        if body and (has_line or repairs.may_change_template_input(body)):
            await self._predict(request, body)

    async def render(self, route: str, body: JsonObject, made: frozenset[str]) -> "Rendered":
        """The prompt that these repairs would make of a body. They are not counted. Raises ValueError."""
        if self.renderer is None:
            raise ValueError("this server has no tokenizer, so it takes only input_ids")
        return await asyncio.to_thread(self.renderer.render, route, body, made)

    async def _predict(self, request: RequestContext, body: JsonObject) -> None:
        with suppress(ValueError):  # its route will say what is wrong with it
            rendered = await self.render(request.path, body, self.chosen)
            for repair in rendered.repairs:
                self.count(repair)
            if rendered.repairs and not rendered.has_media:
                request.repaired_tokens = array("q", rendered.tokens)

    async def _keep_sample(self) -> None:
        if self._cache.explain_sample is not None and self.renderer is not None:
            tokenizer, block_tokens = (
                ServerTokenizer(self.renderer, self.in_force),
                self._server.layout.block_tokens,
            )
            self._sample = live.LiveSample(self._cache.explain_sample.amount, tokenizer, block_tokens)
            self._server.on_invalidate(self._sample.erase)
            await self._sample.run()

    async def _tokens(self, route: str) -> Response:
        """Answers a router with the tokens, as uint32, that this body would become on `route`."""
        try:
            rendered = await self.render(route, caller().body or {}, self.in_force)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        return Response(np.array(rendered.tokens, "<u4").tobytes(), media_type="application/octet-stream")

    async def _explain(self, text: bool = False) -> JsonObject:
        if self._sample is None:
            raise HTTPException(
                409, "the server keeps no sample; that needs kv-cache.explain-sample, in shadow mode or prod"
            )
        return self._sample.report(with_text=text)
