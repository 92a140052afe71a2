"""Named caches: Gemini's `cachedContents` routes, each cache's hold, and its storage in the ledger."""

import asyncio
import logging
import secrets
import time

import msgspec
from starlette.requests import Request

from radixkv.config import roles
from radixkv.config.json_types import JsonObject
from radixkv.server import billing
from radixkv.server.errors import RefusedError
from radixkv.server.port import Prefix, Prefixes
from radixkv.server.prompt_cache.handlers import body_as, caller, explained
from radixkv.server.prompt_cache.hold_manager import HeldPrefix, HoldManager
from radixkv.server.state import ServerState
from radixkv.tenancy import named
from radixkv.tenancy.holds import Hold, NoRoomError
from radixkv.tenancy.holds_file import HoldsFile
from radixkv.tenancy.isolation import extra_key_for
from radixkv.tenancy.named import NamedCache

logger = logging.getLogger(__name__)

_METER_EVERY_S = 60
_PAGE = 100


class NamedCaches:
    def __init__(
        self,
        server: ServerState,
        manager: HoldManager | None,
        prefixes: Prefixes,
        file: HoldsFile,
    ) -> None:
        """With no `manager`, outside prod, a cache only saves sending its content, and costs nothing."""
        self._server, self._manager, self._prefixes = server, manager, prefixes
        self._settings, self._file, self._bill = server.settings, file, server.billing.store
        self._caches = {
            name: msgspec.msgpack.decode(data, type=NamedCache) for name, _, data in file.load("named")
        }
        self._metered_s = time.time()

    def __len__(self) -> int:
        return len(self._caches)

    def find(self, name: str) -> NamedCache:
        """The caller's cache. Raises the same RefusedError if it is unknown, expired or another tenant's."""
        cache = self._caches.get(name)
        if cache is None or cache.tenant != caller().tenant or cache.expires_s <= time.time():
            raise RefusedError(404, "there is no such cached content; it may have expired")
        return cache

    async def create(self, request: Request) -> JsonObject:
        owner, now_s = caller(), time.time()
        if len(owner.raw) > named.MOST_BYTES:
            raise RefusedError(413, f"a cache may have {named.MOST_BYTES // 2**20} MiB of content")
        if roles.role(self._settings) is not None:
            raise ValueError("a cache lives on one replica, so prefill and decode replicas cannot keep one")
        wanted = body_as(named.Creation)
        cache = NamedCache(
            name=named.PREFIX + secrets.token_hex(16),
            tenant=owner.tenant,
            model=wanted.model,
            display_name=wanted.display_name,
            messages=wanted.messages(),
            functions=wanted.functions(),
            size_bytes=len(owner.raw),
            memory_only=owner.memory_only,
            created_s=now_s,
            updated_s=now_s,
            expires_s=wanted.at_s(now_s),
            metered_s=now_s,
        )
        prefix = self._prefix(cache)
        held = await self._held_part(prefix)
        self._prefixes.check(held.prompt)
        self._check_limits(cache)
        cache.tokens = held.blocks * self._server.layout.block_tokens
        try:
            owner.warming = self._hold(cache, owner.namespace, prefix, held)
        except NoRoomError as error:
            raise RefusedError(429, f"the cache does not fit: {error}") from None
        self._caches[cache.name] = cache
        try:
            if owner.warming is not None:
                await self._prefixes.compute(prefix, held.prompt)
            if cache.name not in self._caches:
                raise RefusedError(409, "the cache expired, or was invalidated, while it was being made")
            await self._save(cache)
        except BaseException:
            self._drop(cache.name)
            raise
        return cache.resource()

    async def index(self, request: Request) -> JsonObject:
        size = request.query_params.get("pageSize", "0")
        if not (size.isascii() and size.isdigit() and len(size) < 10):
            raise ValueError("pageSize: expected a number")
        after, most = request.query_params.get("pageToken", ""), int(size) or _PAGE
        names = sorted(cache.name for cache in self._of(caller().tenant) if cache.name > after)
        page: JsonObject = {"cachedContents": [self._caches[name].resource() for name in names[:most]]}
        return page | ({"nextPageToken": names[most - 1]} if len(names) > most else {})

    async def get(self, request: Request) -> JsonObject:
        return self._addressed(request).resource()

    async def extend(self, request: Request) -> JsonObject:
        cache, wanted, now_s = self._addressed(request), body_as(named.Expiry), time.time()
        if wanted.ttl is None and wanted.expire_time is None:
            raise ValueError("give ttl or expireTime; nothing else of a cache can be changed")
        cache.expires_s, cache.updated_s = wanted.at_s(now_s), now_s
        if self._manager is not None and (hold := self._manager.holds.by_name.get(cache.name)):
            self._manager.extend(hold, cache.expires_s)
        await self._save(cache)
        return cache.resource()

    async def delete(self, request: Request) -> JsonObject:
        await self.end([self._addressed(request).name])
        return {}

    async def end(self, names: list[str]) -> None:
        """Ends caches. Their storage goes into the ledger before their records go, so a crash loses none."""
        now_s = time.time()
        ended = [self._caches.pop(name) for name in names if name in self._caches]
        for cache in ended:
            if self._manager is not None:
                self._manager.holds.release(cache.name)
        await asyncio.gather(*(self._meter(cache, now_s) for cache in ended))
        for cache in ended:
            self._drop(cache.name)
        await self._file.settle()

    async def restore(self) -> None:
        """Holds the saved caches again, and ends those that no longer suit the template, tiers or quotas."""
        for cache in [cache for cache in self._caches.values() if not cache.memory_only]:
            tenant = self._settings.tenants.get(cache.tenant or "")
            try:
                if cache.tenant is not None and tenant is None:
                    raise ValueError("its tenant is gone")
                if tenant and self._settings.namespaces[tenant.namespace].memory_only:
                    raise ValueError("its tenant is now memory-only")
                prefix = self._prefix(cache)
                held = await self._held_part(prefix)
                if cache.name in self._caches and cache.expires_s > time.time():
                    self._hold(cache, tenant.namespace if tenant else "", prefix, held)
            except (ValueError, NoRoomError) as error:
                cause = explained(error) if isinstance(error, ValueError) else str(error)
                logger.warning("radixkv: %s ends early: %r", cache.name, cause)
                cache.expires_s = min(cache.expires_s, time.time())

    async def sweep(self, now_s: float) -> None:
        if expired := [name for name, cache in self._caches.items() if cache.expires_s <= now_s]:
            await self.end(expired)
        if now_s - self._metered_s >= _METER_EVERY_S:
            self._metered_s = now_s
            await asyncio.gather(*(self._meter(cache, now_s) for cache in self._caches.values()))

    def _addressed(self, request: Request) -> NamedCache:
        return self.find(named.PREFIX + request.path_params["id"])

    def _of(self, tenant: str | None) -> list[NamedCache]:
        now_s = time.time()
        return [
            cache for cache in self._caches.values() if cache.tenant == tenant and cache.expires_s > now_s
        ]

    def _check_limits(self, new: NamedCache) -> None:
        caches = [*self._of(new.tenant), new]
        if len(caches) > named.MOST_CACHES or sum(c.size_bytes for c in caches) > named.MOST_TENANT_BYTES:
            limit = f"{named.MOST_CACHES} caches, or {named.MOST_TENANT_BYTES // 2**20} MiB of content"
            raise RefusedError(429, f"the limit of {limit}, is reached; delete some")

    def _prefix(self, cache: NamedCache) -> Prefix:
        adapter = self._prefixes.adapter_in(cache.model)
        return Prefix(messages=cache.messages, tools=cache.chat_tools(), adapter=adapter)

    async def _held_part(self, prefix: Prefix) -> HeldPrefix:
        return HeldPrefix.of(await self._prefixes.tokens(prefix), self._server.layout)

    def _hold(
        self, cache: NamedCache, namespace: str, prefix: Prefix, held: HeldPrefix
    ) -> tuple[Hold, list[int]] | None:
        """Holds a cache in prod, and returns the hold with its path. Raises NoRoomError."""
        if (manager := self._manager) is None:
            return None
        root = manager.root(extra_key_for(namespace), None, prefix.adapter)
        path = manager.path(root, held.prompt, held.blocks)
        hold = manager.holds.by_name.get(cache.name)
        if hold is None or hold.end != path[-1]:
            owner = manager.owner(namespace, prefix.adapter, cache.memory_only)
            manager.holds.add(hold := Hold(cache.name, "named", owner, cache.expires_s), path)
        return hold, path

    async def _save(self, cache: NamedCache) -> None:
        if not cache.memory_only:
            self._file.put("named", cache.name, msgspec.msgpack.encode(cache))
            await self._file.settle()

    def _drop(self, name: str) -> None:
        self._caches.pop(name, None)
        self._file.delete("named", name)
        if self._manager is not None:
            self._manager.holds.release(name)

    async def _meter(self, cache: NamedCache, now_s: float) -> None:
        days = cache.storage(now_s)
        for day_s, token_seconds in days if self._manager is not None else ():
            if row := self._bill(f"{cache.name}/{day_s}", cache.tenant, day_s, token_seconds):
                await asyncio.wait([asyncio.wrap_future(row)], timeout=billing.TIMEOUT_S)
        if len(days) > 1 and cache.name in self._caches:  # past days keep the prices that they had
            cache.metered_s = now_s
            await self._save(cache)
