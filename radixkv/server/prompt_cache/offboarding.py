"""Lists what no tenant owns, and erases what a tenant leaves behind when it goes or turns memory-only."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection

import msgspec
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request

from radixkv.config import Settings
from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject
from radixkv.core.commands import ReportTiers
from radixkv.core.namespaces import number_of, unnamed
from radixkv.server.admission import Admission
from radixkv.server.errors import RefusedError
from radixkv.server.prompt_cache.handlers import body_as
from radixkv.server.prompt_cache.invalidation import Invalidation
from radixkv.server.prompt_cache.named import NamedCaches
from radixkv.server.state import ServerState
from radixkv.tenancy.holds_file import HoldsFile

_REQUESTS_TIMEOUT_S = 300


class _Leaver(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    tenant: str = Field(min_length=1, max_length=64)


class Offboarding:
    def __init__(
        self,
        server: ServerState,
        admission: Admission,
        file: HoldsFile,
        named: NamedCaches,
        invalidation: Invalidation | None,
    ) -> None:
        """There is no `invalidation` outside prod, where the KV is SGLang's own."""
        self._server, self._admission, self._file = server, admission, file
        self._named, self._invalidation = named, invalidation
        # Blocks carry only a namespace's id, so each tenant's namespaces are kept until it is offboarded.
        self._roster = {
            name: msgspec.msgpack.decode(data, type=list[str]) for name, _, data in file.load("tenant")
        }
        self._displaced: set[str] = set()  # tenants whose named caches no longer suit the settings
        self._leaving_disk: set[str] = set()  # namespaces that turned memory-only, until they are erased
        self._enrol()

    def reconfigure(self, before: Settings) -> None:
        """Notes what the server's new settings leave behind. `follow_settings` then removes it."""
        tenants, old_spaces = self._server.settings.tenants, before.namespaces
        self._displaced |= {
            name
            for name, tenant in before.tenants.items()
            if name not in tenants or tenants[name].namespace != tenant.namespace
        }
        self._leaving_disk |= {
            name
            for name, space in self._server.settings.namespaces.items()
            if space.memory_only and name in old_spaces and not old_spaces[name].memory_only
        }
        self._enrol()

    async def follow_settings(self) -> None:
        displaced, self._displaced = self._displaced, set()
        await self._named.end([cache.name for cache in self._named if cache.tenant in displaced])
        if spaces := set(self._leaving_disk):
            tenants = {name for name, own in self._server.settings.tenants.items() if own.namespace in spaces}
            await self._erase(tenants, spaces)
            self._leaving_disk -= spaces

    async def index(self, request: Request) -> JsonObject:
        """Lists each tenant that has left the file, and each namespace id that none is known to have had."""
        tenants, stored = self._server.settings.tenants, await self._unowned_tokens()
        left = {name: spaces for name, spaces in self._roster.items() if name not in tenants}
        listed = {
            name: sum((stored.get(unnamed(number_of(space)), Counter()) for space in spaces), Counter[str]())
            for name, spaces in left.items()
        }
        named = {unnamed(number_of(space)) for spaces in left.values() for space in spaces}
        listed |= {label: tokens for label, tokens in stored.items() if label not in named}
        return {"unowned": [{"tenant": name, "tokens": dict(listed[name])} for name in sorted(listed)]}

    async def has_left(self, name: object) -> bool:
        """Whether this is a former tenant's name, or an entry of the list."""
        if not isinstance(name, str) or name in self._server.settings.tenants:
            return False
        return name in self._roster or unnamed(number_of(name)) in await self._unowned_tokens()

    async def offboard(self, request: Request) -> JsonObject:
        """Takes any name, since a replica that is new to a stage may never have seen the tenant."""
        name, settings = body_as(_Leaver).tenant, self._server.settings
        if name in settings.tenants:
            raise RefusedError(409, f"{quoted(name)} is still a tenant; take it out of the file, and reload")
        found = await self.has_left(name)
        in_use = number_of(name) in {0, *map(number_of, settings.namespaces)}
        removed = await self._erase({name}, self._roster.get(name, [] if in_use else [name]))
        removed["responses"] = self._admission.responses.erase(name)
        if name not in self._server.settings.tenants and name in self._roster:
            del self._roster[name]
            self._file.delete("tenant", name)
        await self._file.settle()
        return {
            "found": found or any(removed.values()),
            "removed": removed,
            "needs_flush": settings.kv_cache.mode in ("stock", "shadow"),
        }

    async def _erase(self, tenants: set[str], spaces: Collection[str]) -> JsonObject:
        try:  # a request that is still open would put its blocks back
            await asyncio.wait_for(self._admission.ended(tenants), _REQUESTS_TIMEOUT_S)
        except TimeoutError:
            cause = f"requests were still open after {_REQUESTS_TIMEOUT_S} s, so nothing is erased; ask again"
            raise RefusedError(504, cause) from None
        caches = sorted(cache.name for cache in self._named if cache.tenant in tenants)
        await self._named.end(caches)
        removed: JsonObject = {"breakpoints": 0, "named_caches": caches, "pins": []}
        if self._invalidation is not None:
            return removed | await self._invalidation.erase_tenants(tenants, spaces)
        for space in spaces:
            self._server.invalidated(space)
        return removed

    async def _unowned_tokens(self) -> dict[str, Counter[str]]:
        """By namespace id and tier, what the local tiers hold for namespaces that are not configured."""
        stored: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for ranks in await self._server.channel.run(ReportTiers()) if self._invalidation else ():
            for tier, figures in ranks[0]["tiers"].items():
                for label, tokens in figures.get("partitions", {}).items():
                    if ":" in label:
                        stored[label][tier] += tokens
        return dict(stored)

    def _enrol(self) -> None:
        for name, tenant in self._server.settings.tenants.items():
            if tenant.namespace not in (spaces := self._roster.setdefault(name, [])):
                spaces.append(tenant.namespace)
                self._file.put("tenant", name, msgspec.msgpack.encode(spaces))
