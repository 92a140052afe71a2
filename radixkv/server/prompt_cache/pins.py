"""Pins: prefixes that are computed before anyone asks, and held until they are removed."""

import asyncio
import logging
from array import array
from dataclasses import dataclass, replace

from starlette.requests import Request

from radixkv.config import ConfigError, Settings, roles
from radixkv.config.json_types import JsonObject
from radixkv.config.pins import MOST_PINS, PinTier, check_pin
from radixkv.core import wire
from radixkv.core.request import FOREVER_S
from radixkv.server import context
from radixkv.server.errors import RefusedError, explained
from radixkv.server.port import Prefix, Prefixes
from radixkv.server.prompt_cache.handlers import body_as
from radixkv.server.prompt_cache.hold_manager import HeldPrefix, HoldManager
from radixkv.server.prompt_cache.versions import Versions
from radixkv.server.state import ServerState
from radixkv.tenancy.holds import Hold, NoRoomError, Owner
from radixkv.tenancy.holds_file import HoldsFile
from radixkv.tenancy.isolation import extra_key_for

logger = logging.getLogger(__name__)


class PinRequest(Prefix):
    tier: PinTier = "gpu"


@dataclass(slots=True)
class _Pin:
    request: PinRequest
    configured: bool
    error: str | None = None


def hold_name(name: str) -> str:
    return f"pin/{name}"


def configured_pins(settings: Settings) -> dict[str, PinRequest]:
    """The settings' pins, with their files read. Raises ConfigError."""
    pins = {}
    for name, pin in settings.pins.prompts.items() if roles.role(settings) != "decode" else ():
        try:
            pins[name] = PinRequest(system=pin.text(), tier=pin.tier, tenant=pin.tenant, adapter=pin.adapter)
        except ValueError as error:
            raise ConfigError(str(error), f"pins.prompts.{name}") from None
    return pins


class PinManager:
    def __init__(
        self, server: ServerState, manager: HoldManager, prefixes: Prefixes, file: HoldsFile
    ) -> None:
        """Raises ValueError if a pin's file can no longer be read."""
        self._server, self._manager, self._prefixes, self._file = server, manager, prefixes, file
        self._configured = configured_pins(server.settings)
        self._pins = {name: _Pin(request, True) for name, request in self._configured.items()}
        for name, _, data in file.load("pin"):
            if name in self._pins:
                file.delete("pin", name)
            else:
                self._pins[name] = _Pin(PinRequest.model_validate_json(data), False)
        own = [name for name, pin in self._pins.items() if not pin.configured]
        self.versions = Versions("pin", file, self._pins)
        self.versions.include((name, FOREVER_S) for name in own)
        self.lock = asyncio.Lock()  # around whatever changes pins

    def __len__(self) -> int:
        return len(self._pins)

    async def check(self, settings: Settings, configured: dict[str, PinRequest]) -> None:
        """Raises ConfigError unless these pins could be held under these settings. Changes nothing."""
        table, planned = self._manager.holds, []
        for name, request in configured.items():
            old, held = self._pins.get(name), table.by_name.get(hold_name(name))
            is_same = old is not None and old.request == request
            try:
                if is_same and held is not None and held.owner == self._owner(request, settings):
                    planned.append((replace(held), table.path_of(held)))
                elif held is not None or not is_same:  # one that has been failing must not block a reload
                    planned.append((await self._planned(name, request, settings))[:2])
            except ValueError as error:
                raise ConfigError(explained(error), f"pins.prompts.{name}") from None
        leaving = {name for name, pin in self._pins.items() if pin.configured} | configured.keys()
        if misfit := table.try_out(self._manager.rooms(settings), map(hold_name, leaving), planned):
            name = misfit[0].name.removeprefix(hold_name(""))
            raise ConfigError(f"the pin does not fit: {misfit[1]}", f"pins.prompts.{name}")

    def reconfigure(self, configured: dict[str, PinRequest]) -> list[str]:
        """Sets the pins that the next `warm` takes on, and describes how they differ from the last."""
        before, self._configured = self._configured, configured
        return [
            f"pins.prompts.{name}: "
            + ("added" if name not in before else "changed" if name in configured else "removed")
            for name in before | configured
            if before.get(name) != configured.get(name)
        ]

    async def warm(self) -> list[str]:
        """Computes each pin that the schedulers do not hold. Returns what is wrong with configured ones."""
        async with self.lock:
            self._follow_settings()
            for name, pin in self._pins.items():
                hold = self._manager.holds.by_name.get(hold_name(name))
                if hold is None or hold.block_id is None:
                    await self._restore(name, pin)
        return [
            f"pins.prompts.{name}: {pin.error}"
            for name, pin in self._pins.items()
            if pin.configured and pin.error
        ]

    def invalidate(self, holds: set[str], tenants: set[str | None]) -> list[str]:
        """Removes the API's pins that have one of these holds or tenants. Returns their names."""
        names = [
            name
            for name, pin in self._pins.items()
            if not pin.configured and (hold_name(name) in holds or pin.request.tenant in tenants)
        ]
        for name in names:
            self._remove(name)
        return names

    async def index(self, request: Request) -> JsonObject:
        holds, size = self._manager.holds, self._manager.block_tokens
        return {
            "pins": [self._shown(name) for name in sorted(self._pins)],
            "budget": {
                tier: {"used_tokens": holds.pinned_blocks(tier) * size, "capacity_tokens": room.pins * size}
                for tier, room in holds.rooms.items()
            },
        }

    async def put(self, request: Request) -> JsonObject:
        name, wanted = request.path_params["name"], body_as(PinRequest)
        if not wanted.forms:
            raise ValueError("give the prefix as system, messages, text or input_ids")
        async with self.lock:
            old = self._changeable(name)
            if old is None and len(self._pins) >= MOST_PINS:
                raise RefusedError(409, f"the limit of {MOST_PINS} pins is reached")
            held = self._manager.holds.by_name.get(hold_name(name))
            try:
                await self._place(name, wanted)
                if not self._memory_only(wanted):
                    self._file.put("pin", name, wanted.model_dump_json(exclude_none=True).encode())
                await self._file.settle()
            except Exception:
                if self._manager.holds.by_name.get(hold_name(name)) is not held:
                    self._manager.holds.release(hold_name(name))
                    if old is not None:
                        await self._restore(name, old)
                raise
            self._pins[name] = _Pin(wanted, False)
            self.versions.changed(name, durable=not self._memory_only(wanted))
            return self._shown(name)

    async def delete(self, request: Request) -> JsonObject:
        name = request.path_params["name"]
        async with self.lock:
            if self._changeable(name) is None:
                raise RefusedError(404, "there is no such pin")
            self._remove(name)
            await self._file.settle()
        return {"deleted": name}

    def content(self, name: str) -> JsonObject | None:
        pin = self._pins.get(name)
        return pin.request.model_dump(exclude_none=True) if pin and not pin.configured else None

    async def adopt(self, name: str, record: wire.Record) -> None:
        """Takes another replica's pin. If it cannot be held here, it is kept and shows its error."""
        wanted = None if record.content is None else PinRequest.model_validate(record.content)
        async with self.lock:
            if not self.versions.is_newer(name, record):
                return
            old, durable = self._pins.get(name), True
            if wanted is None:
                if old is not None and not old.configured:
                    self._remove(name)
            else:
                self._changeable(name)
                check_pin(name, wanted.tier, wanted.tenant, [wanted.tier], self._server.settings.tenants)
                durable = not self._memory_only(wanted)
                if old is None or old.request != wanted:
                    await self._restore(name, pin := _Pin(wanted, False))
                    self._pins[name] = pin
                    if durable:
                        self._file.put("pin", name, wanted.model_dump_json(exclude_none=True).encode())
            self.versions.copied(name, record, durable=durable)
            await self._file.settle()

    def _changeable(self, name: str) -> _Pin | None:
        pin = self._pins.get(name)
        if pin is not None and pin.configured:
            raise RefusedError(409, f"the pin {name} is in the settings file; change it there")
        return pin

    def _follow_settings(self) -> None:
        """Takes on the configured pins, and releases each hold that no longer suits its pin's tenant."""
        holds, settings = self._manager.holds, self._server.settings
        for name, pin in list(self._pins.items()):
            hold, wanted = holds.by_name.get(hold_name(name)), self._configured.get(name)
            if wanted != (pin.request if pin.configured else None):
                del self._pins[name]
                self.versions.forget(name)  # other replicas keep an API pin of this name until they reload
                self._file.delete("pin", name)
                holds.release(hold_name(name))
            elif hold is not None and hold.owner != self._owner(pin.request, settings):
                holds.release(hold.name)
        for name, request in self._configured.items():
            self._pins.setdefault(name, _Pin(request, True))

    def _memory_only(self, pin: PinRequest) -> bool:
        return _placing(pin, self._server.settings)[1]

    def _owner(self, pin: PinRequest, settings: Settings) -> Owner:
        namespace, memory_only = _placing(pin, settings)
        is_possible = pin.tier in self._manager.holds.rooms and not (memory_only and pin.tier == "nvme")
        if not is_possible:
            return Owner(namespace, pin.adapter, ())  # like no hold's, so the pin is placed anew and fails
        return self._manager.owner(namespace, pin.adapter, memory_only, pin.tier)

    def _remove(self, name: str) -> None:
        del self._pins[name]
        self.versions.deleted(name)
        self._file.delete("pin", name)
        self._manager.holds.release(hold_name(name))

    def _shown(self, name: str) -> JsonObject:
        pin, hold = self._pins[name], self._manager.holds.by_name.get(hold_name(name))
        return {
            "name": name,
            "source": "settings" if pin.configured else "api",
            **pin.request.model_dump(include={"tenant", "adapter", "tier"}),
            "tokens": hold.blocks * self._manager.block_tokens if hold else 0,
            "error": pin.error,
        }

    async def _restore(self, name: str, pin: _Pin) -> None:
        try:
            await self._place(name, pin.request)
            pin.error = None
        except Exception as error:  # one pin must not keep the others, or the server, from starting
            pin.error = explained(error) if isinstance(error, ValueError) else str(error)
            self._manager.holds.release(hold_name(name))
            logger.warning("radixkv: the pin %s is not held: %r", name, pin.error)

    async def _planned(self, name: str, pin: PinRequest, settings: Settings) -> tuple[Hold, list[int], array]:
        """A pin's hold, its path, and the prompt that computes it. Raises ValueError."""
        if roles.role(settings) == "decode":
            raise ValueError("a decode replica computes no prompts; pin on the prefill replicas")
        check_pin(name, pin.tier, pin.tenant, self._manager.holds.rooms, settings.tenants)
        blocks, tokens = HeldPrefix.of(await self._prefixes.tokens(pin), self._manager.layout)
        self._prefixes.check(tokens)
        namespace, memory_only = _placing(pin, settings)
        root = self._manager.root(extra_key_for(namespace, pin.extra_key), pin.cache_salt, pin.adapter)
        owner = self._manager.owner(namespace, pin.adapter, memory_only, pin.tier)
        return (
            Hold(hold_name(name), "pin", owner, FOREVER_S),
            self._manager.path(root, tokens, blocks),
            tokens,
        )

    async def _place(self, name: str, pin: PinRequest) -> None:
        """Holds a pin and computes it. Raises ValueError or RefusedError."""
        hold, path, tokens = await self._planned(name, pin, self._server.settings)
        namespace, memory_only = hold.owner.namespace, self._memory_only(pin)
        try:
            self._manager.holds.add(hold, path)
        except NoRoomError as error:
            raise RefusedError(409, f"the pin does not fit: {error}") from None
        own = context.RequestContext(
            namespace=namespace, memory_only=memory_only, traffic=False, warming=(hold, path)
        )
        groups = self._server.engine.groups if self._server.engine else 1
        outer = context.current.set(own)
        try:
            # A request for it may go to any data-parallel group, so every group has it.
            for group in range(groups):
                await self._prefixes.compute(pin, tokens, group if groups > 1 else None)
        finally:
            context.current.reset(outer)
            self._server.responded(own)
        if memory_only:  # an earlier pin of this name may not have been
            self._file.delete("pin", name)


def _placing(pin: PinRequest, settings: Settings) -> tuple[str, bool]:
    """A pin's namespace, and whether that is memory-only. A tenant that has left has none."""
    if pin.tenant not in settings.tenants:
        return "", False
    namespace = settings.tenants[pin.tenant].namespace
    return namespace, any(own.memory_only for own in settings.tenants.values() if own.namespace == namespace)
