"""A replica's side of a stage: it tells routers what it holds, how busy it is, and how it keys a request.

All routes are the admin's. Block ids are hashes from a root that only these routes give out.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
import sglang
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import StrictBool
from sglang.srt.entrypoints.http_server import get_global_state
from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.datastructures import Headers

from radixkv.config import roles, runtime
from radixkv.config.json_types import JsonObject
from radixkv.core import keys, repairs, wire
from radixkv.engine.scheduler import identity
from radixkv.server.load import LoadMiddleware
from radixkv.server.state import ServerState
from radixkv.tenancy.isolation import extra_key_for

_BLANK_TOOL = Tool(function={"name": ""}).model_dump()
_RENDERING_FLAGS = ("chat-template", "default-chat-template-kwargs", "reasoning-parser", "tool-call-parser")
_BEAT_S = 0.05
_MOST_UNSENT_BYTES = 256 << 20  # a router this far behind is cut off, and starts again


def _manager() -> TokenizerManager:
    return get_global_state().tokenizer_manager


class _Outbox:
    """The frames that one router has yet to be sent."""

    def __init__(self) -> None:
        self.unsent = bytearray()
        self.cut_off = False

    def put(self, message: wire.Status | wire.Change) -> None:
        self.cut_off |= len(self.unsent) > _MOST_UNSENT_BYTES
        if not self.cut_off:
            self.unsent += wire.frame(message)


class _ReplicaRoutes:
    def __init__(self, server: ServerState) -> None:
        self._server, self._settings = server, server.settings
        self._prod = server.settings.kv_cache.mode == "prod"
        # In `off` and `stock` no scheduler reports, so there the model is known only by its name.
        self._release = identity.release(server.settings.model, server.settings.kv_cache)
        self._draining = False

    async def residency(self) -> Response:
        if _manager().gracefully_exit:
            raise HTTPException(503, "the server is shutting down")
        return StreamingResponse(self._frames(), media_type="application/octet-stream")

    async def root(self, request: Request) -> JsonObject:
        """Answers with the root key of a client's request, or with none if the client would be refused."""
        try:
            query = msgspec.json.decode(await request.body(), type=wire.RootQuery)
            headers = Headers(raw=[(name.encode(), value.encode("latin-1")) for name, value in query.keys])
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        caller, known = self._server.gate.caller(headers), self._server.identity
        if not known.model or caller is None:
            return {"root": None}
        extra_key = extra_key_for(caller.namespace, query.extra_key)
        return {"root": known.root(extra_key, query.cache_salt, _lora_id(query)).hex()}

    async def tokenizer(self) -> Response:
        """Answers with its files and the chat template, so that a router needs no copy of the model."""
        files = await asyncio.to_thread(_saved, _manager().tokenizer)
        return Response(msgspec.msgpack.encode(files), media_type="application/msgpack")

    async def stats(self) -> JsonObject:
        """Answers as `/radixkv/stats`, which may want the API key that a router does not have."""
        await self._server.refresh()
        return self._server.stats.snapshot()

    async def drain(self, draining: Annotated[StrictBool, Body(embed=True)]) -> JsonObject:
        self._draining = draining
        return {"draining": draining, "requests": len(self._server.load.open) - 1}  # less this one

    async def _frames(self) -> AsyncIterator[bytes]:
        outbox, server = _Outbox(), self._server
        try:
            if self._prod:
                server.residency.subscribe(outbox.put)
            sent, sent_at_s = None, 0.0
            # SGLang 1.0 does not exit while a connection is open.
            while not outbox.cut_off and (server.load.open or not _manager().gracefully_exit):
                status = self._status()
                if status != sent or time.monotonic() - sent_at_s > wire.HEARTBEAT_S:
                    sent, sent_at_s = status, time.monotonic()
                    outbox.put(status)
                if outbox.unsent:
                    frames, outbox.unsent = outbox.unsent, bytearray()
                    yield bytes(frames)
                await asyncio.sleep(_BEAT_S)
        finally:
            if self._prod and not _manager().gracefully_exit:
                server.residency.unsubscribe(outbox.put)

    @cached_property
    def _rendering(self) -> str:
        """A digest of all that decides a request's tokens, besides the model."""
        if (tokenizer := _manager().tokenizer) is None:
            return ""
        flags, made = runtime.flags(), sorted(repairs.in_force(self._settings.kv_cache))
        facts = (
            self._release,
            sglang.__version__,
            tokenizer.chat_template,
            made,
            *map(flags.get, _RENDERING_FLAGS),
        )
        return keys.digest(ascii(facts)).hex()

    def _status(self) -> wire.Status:
        manager, server = _manager(), self._server
        leaving = self._draining or manager.gracefully_exit
        return wire.Status(
            state="draining" if leaving else "ready" if manager.is_ready() else "starting",
            model=manager.served_model_name,
            release=server.engine.release if server.engine else self._release,
            keying=server.identity.keying,
            block_tokens=server.layout.block_tokens,
            lookahead_tokens=server.layout.lookahead_tokens,
            needs_points=bool(server.layout.point_bytes),
            rendering=self._rendering,
            drops_billing_line=server.drops_billing_line,
            blank_tool=_BLANK_TOOL,
            identity=keys.digest(server.identity.model).hex() if server.identity.model else "",
            remote=server.shares_remote,
            speeds=server.load.speeds(),
            requests=server.load.requests(),
            records=server.record_digests(),
            **roles.describe(self._settings),
        )


def _lora_id(query: wire.RootQuery) -> str | None:
    """The adapter that a request names. As in SGLang, `model: BASE:ADAPTER` comes before `lora_path`."""
    manager, model = _manager(), query.model or ""
    name = model.removeprefix(manager.served_model_name).partition(":")[2].strip() or query.lora_path
    reference = manager.lora_registry.get_all_adapters().get(name) if name else None
    return reference.lora_id if reference else name


def _saved(tokenizer: object) -> dict[str, bytes]:
    if not hasattr(tokenizer, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def install(app: FastAPI, server: ServerState) -> None:
    routes = _ReplicaRoutes(server)
    app.add_middleware(LoadMiddleware, load=server.load)
    app.add_api_route(wire.RESIDENCY_ROUTE, routes.residency)
    app.add_api_route(wire.STATS_ROUTE, routes.stats, response_model=None)
    app.add_api_route(wire.TOKENIZER_ROUTE, routes.tokenizer)
    app.add_api_route(wire.ROOT_ROUTE, routes.root, methods=["POST"])
    app.add_api_route("/radixkv/drain", routes.drain, methods=["POST"])
