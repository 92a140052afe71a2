"""A replica's side of a stage: it tells routers what it holds, how busy it is, and how it keys a request.

All routes are the admin's. Block ids are hashes from a root that only these routes give out.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import StrictBool
from sglang.srt.entrypoints.openai.protocol import Tool
from starlette.datastructures import Headers

from radixkv.config import Settings, roles
from radixkv.core import commands, keys, messages, wire
from radixkv.engine.scheduler import identity
from radixkv.server import state
from radixkv.server.load import Load, LoadMiddleware
from radixkv.tenancy.isolation import extra_key_for

_BLANK_TOOL = Tool(function={"name": ""}).model_dump()
_BEAT_S = 0.05
_MOST_UNSENT_BYTES = 256 << 20  # a router this far behind is cut off, and starts again


def _manager() -> Any:
    from sglang.srt.entrypoints.http_server import get_global_state

    return get_global_state().tokenizer_manager


class _Watcher:
    def __init__(self) -> None:
        self.unsent = bytearray()
        self.cut_off = False


class _Replica:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prod = settings.kv_cache.mode == "prod"
        # In `off` and `stock` no scheduler reports, so there the model is known only by its name.
        self._release = identity.release(settings.model, settings.kv_cache)
        self.load = Load()
        self._identified: messages.Identified | None = None
        self._watchers: set[_Watcher] = set()
        self._next_serial: int | None = None  # None while a complete report is awaited
        self._draining = False

    def receive(self, event: messages.Event) -> None:
        if isinstance(event, messages.Started):
            self._release = event.release
            state.current.stats.set_engine({"release": event.release, "role": roles.role(self._settings)})
        elif isinstance(event, messages.Identified):
            self._identified = event
        elif isinstance(event, messages.Residency) and self._watchers:
            if event.complete or event.serial == self._next_serial:
                self._next_serial = event.serial + 1
                self._pass_on(event)
            elif self._next_serial is not None:
                self._watch()

    async def holdings(self) -> Response:
        if _manager().gracefully_exit:
            raise HTTPException(503, "the server is shutting down")
        return StreamingResponse(self._frames(), media_type="application/octet-stream")

    async def root(self, request: Request) -> Any:
        try:
            scope = msgspec.json.decode(await request.body(), type=wire.RootQuery)
            headers = Headers(raw=[(name.encode(), value.encode("latin-1")) for name, value in scope.keys])
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        caller = state.current.gate.caller(headers)
        if self._identified is None or caller is None:
            return {"root": None}
        extra_key = extra_key_for(caller.namespace, scope.extra_key)
        root = keys.root(self._identified.identity, extra_key, scope.cache_salt or None, self._adapter(scope))
        return {"root": root.hex()}

    async def tokenizer(self) -> Response:
        """Its files, with the chat template in use, so that a router needs no copy of the model."""
        files = await asyncio.to_thread(_saved, _manager().tokenizer)
        return Response(msgspec.msgpack.encode(files), media_type="application/msgpack")

    async def stats(self) -> Any:
        """`/radixkv/stats` may want the API key, which a router does not have."""
        if self._settings.kv_cache.mode in ("shadow", "prod"):
            await state.current.refresh()
        return state.current.stats.snapshot()

    async def drain(self, draining: Annotated[StrictBool, Body(embed=True)]) -> Any:
        self._draining = draining
        return {"draining": draining, "requests": len(self.load.open) - 1}  # less this one

    def _watch(self) -> None:
        self._next_serial = None
        state.current.channel.tell(commands.Watch(bool(self._watchers)))

    def _pass_on(self, event: messages.Residency) -> None:
        frame = wire.frame(wire.Change(*(getattr(event, name) for name in wire.Change.__struct_fields__)))
        for watcher in self._watchers:
            watcher.cut_off |= len(watcher.unsent) > _MOST_UNSENT_BYTES
            if not watcher.cut_off:
                watcher.unsent += frame

    async def _frames(self) -> AsyncIterator[bytes]:
        watcher = _Watcher()
        self._watchers.add(watcher)
        try:
            if self._prod:
                self._watch()
            sent, sent_at_s = None, 0.0
            # SGLang 1.0 does not exit while a connection is open.
            while not watcher.cut_off and (self.load.open or not _manager().gracefully_exit):
                status = self._status()
                if status != sent or time.monotonic() - sent_at_s > wire.HEARTBEAT_S:
                    sent, sent_at_s = status, time.monotonic()
                    watcher.unsent += wire.frame(status)
                if watcher.unsent:
                    frames, watcher.unsent = watcher.unsent, bytearray()
                    yield bytes(frames)
                await asyncio.sleep(_BEAT_S)
        finally:
            self._watchers.discard(watcher)
            if self._prod and not self._watchers and not _manager().gracefully_exit:
                self._watch()

    def _status(self) -> wire.Status:
        manager, cache, known = _manager(), self._settings.kv_cache, self._identified
        leaving = self._draining or manager.gracefully_exit
        return wire.Status(
            state="draining" if leaving else "ready" if manager.is_ready() else "starting",
            model=manager.served_model_name,
            release=self._release,
            keying=keys.digest(known.identity, *known.adapters).hex() if known else "",
            block_tokens=state.current.engine.layout.block_tokens
            if state.current.engine
            else cache.block_size,
            drops_billing_line=self._prod and not cache.keep_billing_header,
            blank_tool=_BLANK_TOOL,
            identity=keys.digest(known.identity).hex() if known else "",
            remote="remote" in cache.tiers and cache.share == "stage",
            speeds=self.load.speeds(),
            requests=self.load.requests(),
            **roles.describe(self._settings),
        )

    def _adapter(self, scope: wire.RootQuery) -> bytes | None:
        """As SGLang reads them: `model: BASE:ADAPTER` comes before `lora_path`."""
        manager, model = _manager(), scope.model or ""
        name = model.removeprefix(manager.served_model_name).partition(":")[2].strip() or scope.lora_path
        if not name:
            return None
        assert self._identified is not None
        reference = manager.lora_registry.get_all_adapters().get(name)
        # An adapter has no digest until its first request, and no blocks in memory either.
        return self._identified.adapters.get(reference.lora_id if reference else "", name.encode())


def _saved(tokenizer: Any) -> dict[str, bytes]:
    if not hasattr(tokenizer, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def install(app: FastAPI, settings: Settings) -> None:
    replica = _Replica(settings)
    state.current.on_event(replica.receive)
    state.current.on_event(replica.load.measure)
    app.add_middleware(LoadMiddleware, load=replica.load)
    app.add_api_route(wire.RESIDENCY_ROUTE, replica.holdings)
    app.add_api_route(wire.STATS_ROUTE, replica.stats)
    app.add_api_route(wire.TOKENIZER_ROUTE, replica.tokenizer)
    app.add_api_route(wire.ROOT_ROUTE, replica.root, methods=["POST"])
    app.add_api_route("/radixkv/drain", replica.drain, methods=["POST"])
