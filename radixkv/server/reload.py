"""`POST /radixkv/reload`: applies the settings file's tenants, prices and pins to the running server.

Everything is read and checked before anything changes. Requests that have been admitted run to their end.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fastapi import FastAPI
from starlette.requests import Request

from radixkv.config import ConfigError, Settings, conflicts, runtime
from radixkv.config.document import Document
from radixkv.config.flags import as_switch, canonical
from radixkv.config.json_types import JsonObject
from radixkv.config.key_files import with_keys
from radixkv.config.loader import check_across_sections, checked
from radixkv.config.origin import LIVE
from radixkv.core import commands, keys, namespaces
from radixkv.server.errors import RefusedError
from radixkv.server.prompt_cache.handlers import route
from radixkv.server.prompt_cache.pins import PinRequest, configured_pins
from radixkv.server.prompt_cache.service import PromptCache
from radixkv.server.state import ServerState

logger = logging.getLogger(__name__)

_READ_TIMEOUT_S = 60.0


class _Reading(NamedTuple):
    settings: Settings  # the running ones, with the file's live sections
    pins: dict[str, PinRequest]
    needs_restart: list[str]
    document: Document


class Reloader:
    def __init__(self, server: ServerState, prompt_cache: PromptCache) -> None:
        self._server, self._prompt_cache = server, prompt_cache
        self._origin = runtime.origin()
        self._lock = asyncio.Lock()  # held until the new keys are in force, and not while their effects last

    async def reload(self, request: Request) -> JsonObject:
        server = self._server
        if server.observer is not None and server.engine is None:
            raise RefusedError(503, "the server is still starting")
        async with self._lock:
            try:
                settings, pins, needs_restart, _ = await self._checked()
            except (ConfigError, ExceptionGroup) as error:
                faults = error.exceptions if isinstance(error, ExceptionGroup) else [error]
                raise RefusedError(400, f"nothing changed: {'; '.join(map(str, faults))}") from None
            before = server.settings
            server.replace_settings(settings)
            changed = [*_changes(before, settings), *self._prompt_cache.reconfigure(before, pins)]
        logger.info(
            "radixkv: reloaded, with %d changes; a restart is due for %r", len(changed), needs_restart
        )
        for namespace in _with_shorter_ttl(before, settings):
            server.invalidated(namespace)  # its stored answers were given the longer one
        try:
            if settings.tenants and settings.kv_cache.mode == "prod":
                limits = namespaces.limits_of(settings, server.layout)
                await server.channel.run(commands.SetTenants(time.time(), limits))
            problems = await self._prompt_cache.follow_settings()
        except RefusedError as error:
            raise RefusedError(error.status, f"the keys and prices are in force, but {error}") from None
        return {
            "changed": changed,
            "needs_restart": needs_restart,
            "problems": problems,
            "digest": _digest(settings),
        }

    async def _checked(self) -> _Reading:
        """Raises ConfigError, or a group of them."""
        thread = ThreadPoolExecutor(1, "radixkv-reload")  # its own, since a mount that hangs would keep it
        try:
            reading = await asyncio.wait_for(asyncio.wrap_future(thread.submit(self._read)), _READ_TIMEOUT_S)
        except TimeoutError:
            raise ConfigError(f"reading {self._origin.file} took over {_READ_TIMEOUT_S:g} s") from None
        finally:
            thread.shutdown(wait=False)
        try:
            reading = reading._replace(settings=await with_keys(reading.settings))
            await self._prompt_cache.check_pins(reading.settings, reading.pins)
        except ConfigError as error:
            error.place = reading.document.place(error.key)
            raise
        return reading

    def _read(self) -> _Reading:
        document, running = self._origin.read(), self._server.settings

        def check(wanted: Settings) -> _Reading:
            settings = running.model_copy(update={name: getattr(wanted, name) for name in LIVE})
            _check_can_change(running, settings)
            check_across_sections(settings)
            namespaces.check_ids(settings)
            self._check_shares(running, settings)
            restart = self._origin.needing_restart(running, wanted, document)
            return _Reading(settings, configured_pins(settings), restart, document)

        return checked(document, check)

    def _check_shares(self, running: Settings, settings: Settings) -> None:
        """The launcher may not have known the tiers' sizes, so what it let pass stands until it is edited."""
        engine = self._server.engine
        if engine is not None and _shares(running) != _shares(settings):
            tier_tokens = {tier: tokens * engine.groups for tier, tokens in engine.capacities.items()}
            namespaces.check_shares(settings, tier_tokens, engine.layout)


def _check_can_change(running: Settings, settings: Settings) -> None:
    """Refuses what would need other flags or hooks than the engine was started with."""
    if bool(running.tenants) != bool(settings.tenants):
        raise ConfigError("switching tenants on or off needs a restart", "tenants")
    if settings.metered and not running.metered:
        raise ConfigError("starting a ledger needs a restart", "prices")
    for name, value in settings.sglang.items():
        if value is not None and (
            reason := conflicts.reason(canonical(name), as_switch(value) is not False and value, settings)
        ):
            raise ConfigError(f"refused {reason}; the server runs with it until a restart", f"sglang.{name}")


def _shares(settings: Settings) -> dict[str, object]:
    spaces = settings.namespaces.items()
    return {name: (space.quota, space.reserved) for name, space in spaces if space.quota or space.reserved}


def _changes(before: Settings, after: Settings) -> Iterator[str]:
    """Names what differs, and never a value."""
    yield from (f"tenants.{name}: removed" for name in before.tenants if name not in after.tenants)
    for name, tenant in after.tenants.items():
        if (old := before.tenants.get(name)) is None:
            yield f"tenants.{name}: added"
            continue
        for field, described in type(tenant).model_fields.items():
            if getattr(tenant, field) != getattr(old, field):
                yield f"tenants.{name}.{described.alias}: changed"
    if before.prices != after.prices:
        yield "prices: changed"
    if before.pins.budget != after.pins.budget:
        yield "pins.budget: changed"


def _with_shorter_ttl(before: Settings, after: Settings) -> list[str]:
    old_s = {name: space.ttl_s or math.inf for name, space in before.namespaces.items()}
    return [
        name for name, space in after.namespaces.items() if (space.ttl_s or math.inf) < old_s.get(name, 0)
    ]


def _digest(settings: Settings) -> str:
    """Shows whether replicas have read the same tenants, keys and prices."""
    shared = settings.model_dump_json(
        include={"tenants", "prices"}, exclude={"tenants": {"__all__": {"api_key_files"}}}
    )
    return keys.digest(shared)[:3].hex()


def install(app: FastAPI, server: ServerState, prompt_cache: PromptCache) -> None:
    endpoint = route(Reloader(server, prompt_cache).reload)
    app.add_api_route("/radixkv/reload", endpoint, methods=["POST"], response_model=None)
