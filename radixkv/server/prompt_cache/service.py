"""Puts the parts together, looks at each request on its way in, and follows the server's life."""

import asyncio
import logging
import os
import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress

from fastapi import FastAPI
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from radixkv.config import Settings, roles, runtime
from radixkv.config.json_types import JsonObject
from radixkv.core import messages
from radixkv.server import context
from radixkv.server.access import FOR_TENANTS, access
from radixkv.server.admission import Admission
from radixkv.server.context import RequestContext
from radixkv.server.errors import RefusedError, refusal
from radixkv.server.port import Prefixes, TokenizedPrompt
from radixkv.server.prompt_cache.copies import Copies, Keeper
from radixkv.server.prompt_cache.handlers import Handler, caller, route
from radixkv.server.prompt_cache.hold_manager import Claim, HoldManager
from radixkv.server.prompt_cache.invalidation import Invalidation
from radixkv.server.prompt_cache.named import NamedCaches
from radixkv.server.prompt_cache.offboarding import Offboarding
from radixkv.server.prompt_cache.pins import PinManager, PinRequest
from radixkv.server.prompts import Prompts
from radixkv.server.state import ServerState
from radixkv.tenancy import breakpoints, named
from radixkv.tenancy.holds import Hold
from radixkv.tenancy.holds_file import HoldsFile, NotSavedError

logger = logging.getLogger(__name__)

_CHAT = ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens")
_NAMING = (*_CHAT, "/v1/responses")
_READINESS = ("/health", "/health_generate", "/ready")
_NO_TOKENS = re.compile(rb'"max_tokens"\s*:\s*0')
_SWEEP_S = 0.5


class PromptCache:
    def __init__(
        self, app: FastAPI, server: ServerState, prefixes: Prefixes, admission: Admission, prompts: Prompts
    ) -> None:
        """Adds its routes and its layer to the app. Raises OSError or sqlite3.Error."""
        self._server, settings = server, server.settings
        self._file = file = HoldsFile(settings.state / "holds.sqlite")
        self._prefixes, self._prompts = prefixes, prompts
        self._manager = manager = (
            HoldManager(settings, file, server.channel.tell) if settings.kv_cache.mode == "prod" else None
        )
        self._named = caches = NamedCaches(server, manager, prefixes, file)
        self._restored = asyncio.Event()
        self._identity: bytes | None = None
        self._pins_lost = asyncio.Event()
        self._warming = False

        keepers: dict[str, Keeper] = {} if roles.role(settings) else {"named": caches}
        copies = Copies(keepers, self._restored)
        server.record_digests = copies.digests
        handlers: dict[str, Handler] = copies.handlers()
        for path in named.ROUTES:
            handlers |= {f"POST {path}": caches.create, f"GET {path}": caches.index}
            path += "/{id}"
            handlers |= {f"GET {path}": caches.get, f"PATCH {path}": caches.extend}
            handlers[f"DELETE {path}"] = caches.delete
        controls = ("GET /radixkv/pins", "PUT /radixkv/pins/{name}", "DELETE /radixkv/pins/{name}")
        if manager is None:
            handlers |= dict.fromkeys((*controls, "POST /radixkv/invalidate"), _only_in_prod)
        else:
            self._pins = pins = PinManager(server, manager, prefixes, file)
            self._invalidation = Invalidation(server, manager, prefixes, pins, caches)
            self._warming = len(pins) > 0
            if roles.role(settings) != "decode":
                keepers["pin"] = pins
            handlers |= zip(controls, (pins.index, pins.put, pins.delete), strict=True)
            handlers["POST /radixkv/invalidate"] = self._invalidate
            server.on_event(self._handle)
            server.on_ready(self._keep_pins)
            server.on_ready(lambda: self._keep_holds(manager))
            server.stats.add_section("prompt_cache", lambda: self._stats(manager))
        invalidation = None if manager is None else self._invalidation
        self._offboarding = Offboarding(server, admission, file, caches, invalidation)
        handlers |= {
            "GET /radixkv/offboard": self._offboarding.index,
            "POST /radixkv/offboard": self._offboard,
        }
        for line, handler in handlers.items():
            method, path = line.split()
            endpoint = access("admin" if path.startswith("/radixkv/") else "tenant")(route(handler))
            app.add_api_route(path, endpoint, methods=[method], response_model=None)
        app.add_middleware(self._around)
        server.on_ready(self._keep_named)
        server.on_close(self._close)

    @property
    def holds(self) -> Mapping[str, Hold]:
        """Every hold, by name. Only prod has any."""
        return self._manager.holds.by_name if self._manager else {}

    @property
    def named(self) -> NamedCaches:
        return self._named

    async def check_pins(self, settings: Settings, pins: dict[str, PinRequest]) -> None:
        """Raises ConfigError unless a reload could hold these pins."""
        if self._manager is not None:
            await self._pins.check(settings, pins)

    def reconfigure(self, before: Settings, pins: dict[str, PinRequest]) -> list[str]:
        """Takes on new settings, and names the pins that change. Call `follow_settings` next."""
        self._offboarding.reconfigure(before)
        if self._manager is None:
            return []
        self._manager.reconfigure(self._server.settings)
        return self._pins.reconfigure(pins)

    async def follow_settings(self) -> list[str]:
        """Brings pins and named caches into line with the settings. Returns what is wrong with any pin."""
        await self._restored.wait()
        await self._offboarding.follow_settings()
        return [] if self._manager is None else await self._pins.warm()

    def claim(self, owner: RequestContext, prompt: TokenizedPrompt) -> Claim | None:
        """The holds that a prompt reads and writes, if there are any."""
        manager, offsets = self._manager, self._prefixes.offsets
        if manager is None or not prompt.text_tokens:
            return None
        if owner.warming is not None:
            hold, path = owner.warming
            alive = manager.holds.by_name.get(hold.name) is hold
            return Claim(manager.carry(owner, prompt.rid, [hold] * alive, path))
        marks = offsets.marks(owner.outline, prompt.input_ids) if owner.outline and offsets else []
        if not marks and not manager.holds.counts[owner.namespace]:
            return None
        adapters = self._prefixes.adapters() if prompt.lora_id else {}
        adapter = next((name for name in adapters if adapters[name] == prompt.lora_id), prompt.lora_id)
        return manager.claim(owner, prompt, adapter, marks)

    def _around(self, app: ASGIApp) -> ASGIApp:
        async def prepared(scope: Scope, receive: Receive, send: Send) -> None:
            answer, owner = app, context.current.get()
            try:
                if self._warming and owner is None and scope.get("path", "").endswith(_READINESS):
                    raise RefusedError(503, "the pins are being computed")
                if owner is not None and owner.path in FOR_TENANTS:
                    await self._prepare(owner)
            except ValueError as error:
                answer = refusal(scope, 400, str(error))
            except RefusedError as error:
                answer = refusal(scope, error.status, str(error))
            await answer(scope, receive, send)

        return prepared

    async def _prepare(self, owner: RequestContext) -> None:
        """Rewrites a request's body and reads its breakpoints. It parses only a body that may need that."""
        if b"cache" in owner.raw and owner.body and (name := named.name_in(owner.body)) is not None:
            if owner.path not in _NAMING:
                raise ValueError("cached_content: only chat completions, messages and responses take it")
            cache = self._named.find(name)
            owner.memory_only |= cache.memory_only
            owner.replace_body(cache.completed(owner.body, owner.api))
        await self._prompts.prepare(owner)
        if self._manager is None:
            return  # outside prod the rest are hints that change nothing, and so cannot be wrong
        if owner.path == "/v1/messages" and _NO_TOKENS.search(owner.raw):
            _allow_no_tokens(owner)
        if b"cache" in owner.raw and (body := owner.body):
            if not isinstance(body.get("prompt_cache_key"), str | None):
                raise ValueError("prompt_cache_key: expected a string")
            if owner.path in _CHAT and b"cache_control" in owner.raw:
                outline = breakpoints.outline(body)
                if outline.marks and body.get("input_ids") is None:
                    owner.outline = outline
                    await self._prefixes.read_vocabulary()

    async def _invalidate(self, request: Request) -> JsonObject:
        await self._restored.wait()  # a named cache is found by its hold
        try:
            body = caller().body or {}
            if body.keys() == {"tenant"} and await self._offboarding.has_left(body["tenant"]):
                return {"removed": (await self._offboarding.offboard(request))["removed"]}
            return await self._invalidation.invalidate(request)
        finally:
            self._pins_lost.set()

    async def _offboard(self, request: Request) -> JsonObject:
        await self._restored.wait()
        try:
            return await self._offboarding.offboard(request)
        finally:
            self._pins_lost.set()

    def _handle(self, event: messages.Event) -> None:
        assert self._manager is not None
        match event:
            case messages.Admitted():
                self._manager.admitted(event)
            case messages.Started():
                self._manager.start(event)
            case messages.Identified(identity=identity):
                before, self._identity = self._identity, identity
                if before not in (None, identity):
                    self._handle(messages.Flushed())
            case messages.Flushed(stores_kept=stores_kept):
                self._manager.emptied(stores_kept)
                self._pins_lost.set()

    async def _keep_pins(self) -> None:
        if problems := await self._pins.warm():
            runtime.refusal(problems[0])
            os.kill(os.getpid(), signal.SIGTERM)
            return
        self._warming = False
        while await self._pins_lost.wait():
            self._pins_lost.clear()
            await self._pins.warm()

    async def _keep_holds(self, manager: HoldManager) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            manager.sweep(time.time())
            with suppress(NotSavedError):  # the file counts and logs them
                await self._file.settle(durably=False)

    async def _keep_named(self) -> None:
        try:
            await self._named.restore()
        finally:
            self._restored.set()
        with suppress(NotSavedError):
            await self._file.settle(durably=False)  # the tenants' namespaces
        while True:
            with suppress(NotSavedError):
                await self._named.sweep(time.time())
            await asyncio.sleep(_SWEEP_S)

    def _close(self) -> None:
        with suppress(NotSavedError):
            self._file.commit().result()

    def _stats(self, manager: HoldManager) -> JsonObject:
        counts = {"pins": len(self._pins), "named_caches": len(self._named)}
        return manager.stats() | counts | {"file_errors_total": self._file.errors}


def _allow_no_tokens(request: RequestContext) -> None:
    """Gets `max_tokens: 0`, which only caches the prompt, past SGLang's schema. A patch then restores it."""
    body = request.body
    if body is not None and type(body.get("max_tokens")) is int and body["max_tokens"] == 0:
        request.prefill_only = True
        request.replace_body(body | {"max_tokens": 1})


async def _only_in_prod(request: Request) -> JsonObject:
    raise ValueError(
        "this needs kv-cache.mode: prod; in other modes the cache is SGLang's, and has /flush_cache"
    )
