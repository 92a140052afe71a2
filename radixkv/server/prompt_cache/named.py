"""Named caches: Gemini's `cachedContents` routes, each cache's hold, and its storage in the ledger.

In a stage every replica has a copy of each cache. Only the one that made it bills its storage.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable, Iterator

import msgspec
from starlette.requests import Request

from radixkv.config import roles
from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.server import billing
from radixkv.server.errors import RefusedError, explained
from radixkv.server.port import Prefix, Prefixes
from radixkv.server.prompt_cache.handlers import body_as, caller
from radixkv.server.prompt_cache.hold_manager import HeldPrefix, HoldManager
from radixkv.server.prompt_cache.versions import Versions
from radixkv.server.state import ServerState
from radixkv.tenancy import named
from radixkv.tenancy.holds import Hold, NoRoomError
from radixkv.tenancy.holds_file import HoldsFile, Table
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
        self._file, self._bill = file, server.billing.store
        self._caches = {
            name: msgspec.msgpack.decode(data, type=NamedCache)
            for name, _, data in file.load("named") + file.load("named-copy")
        }
        self._making: set[str] = set()
        self._id = next((name for name, _, _ in file.load("maker")), "")
        self.versions = Versions("named", file, self._caches)
        self.versions.include((cache.name, cache.expires_s) for cache in self._caches.values())
        self._metered_s = time.time()

    def __len__(self) -> int:
        return len(self._caches)

    def __iter__(self) -> Iterator[NamedCache]:
        """Every tenant's caches that have not expired."""
        now_s = time.time()
        return (cache for cache in self._caches.values() if cache.expires_s > now_s)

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
        if roles.role(self._server.settings) is not None:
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
            maker=self._own_id(),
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
        self._making.add(cache.name)
        try:
            if owner.warming is not None:
                await self._prefixes.compute(prefix, held.prompt)
            if cache.name not in self._caches:
                raise RefusedError(409, "the cache expired, or was invalidated, while it was being made")
            await self._publish(cache)
        except BaseException:
            self._drop(cache.name)
            self.versions.deleted(cache.name)
            raise
        finally:
            self._making.remove(cache.name)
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
        self._extend_hold(cache)
        await self._publish(cache)
        return cache.resource()

    async def delete(self, request: Request) -> JsonObject:
        await self.end([self._addressed(request).name])
        return {}

    async def end(self, names: list[str]) -> None:
        """Ends caches, and their copies on other replicas."""
        for name in names:
            self.versions.deleted(name)
        await self._end(names, time.time())

    def content(self, name: str) -> JsonObject | None:
        if (cache := self._caches.get(name)) is None:
            return None
        return msgspec.structs.asdict(cache) | {"maker": cache.maker or self._own_id()}

    async def adopt(self, name: str, record: wire.Record) -> None:
        """Takes another replica's copy. Its KV is restored or computed when a request first names it."""
        cache = msgspec.convert(record.content, NamedCache | None)
        if cache is not None and cache.name != name:
            raise ValueError("content.name: it is not the record's name")
        if cache is None or cache.expires_s <= time.time():
            if self.versions.is_newer(name, record):
                await self._end([name], min(time.time(), cache.expires_s if cache else record.version_s))
            # The version comes second, so that after a crash the deletion is sent again.
            if self.versions.is_newer(name, record):
                self.versions.copied(name, record)
            return
        prefix = self._prefix(cache)
        held = await self._held_part(prefix)
        if not self.versions.is_newer(name, record):
            return
        self._prefixes.check(held.prompt)
        try:
            self._hold(cache, self._namespace(cache), prefix, held)
        except NoRoomError as error:
            raise RefusedError(409, f"the cache does not fit: {error}") from None
        cache.metered_s = self._caches.get(name, cache).metered_s
        self._caches[name] = cache
        self._extend_hold(cache)
        self._put(cache)
        self.versions.copied(name, record, durable=not cache.memory_only)
        await self._file.settle()

    async def _end(self, names: Iterable[str], now_s: float) -> None:
        """Ends caches here. Storage goes into the ledger before their records go, so a crash loses none."""
        ended = [self._caches.pop(name) for name in names if name in self._caches]
        for cache in ended:
            if self._manager is not None:
                self._manager.holds.release(cache.name)
        await asyncio.gather(*(self._meter(cache, now_s) for cache in ended))
        for cache in ended:
            if cache.name not in self._caches:  # a newer copy may have come meanwhile
                self._drop(cache.name)
        await self._file.settle()

    async def restore(self) -> None:
        """Holds the saved caches again, and ends those that no longer suit the template, tiers or quotas."""
        for cache in [cache for cache in self._caches.values() if not cache.memory_only]:
            try:
                namespace, prefix = self._namespace(cache), self._prefix(cache)
                held = await self._held_part(prefix)
                if self._caches.get(cache.name) is cache and cache.expires_s > time.time():
                    self._hold(cache, namespace, prefix, held)
            except (ValueError, NoRoomError) as error:
                cause = explained(error) if isinstance(error, ValueError) else str(error)
                logger.warning("radixkv: %s ends early: %r", cache.name, cause)
                cache.expires_s = min(cache.expires_s, time.time())
                self.versions.forget(cache.name)  # other replicas may still have room for it

    async def sweep(self, now_s: float) -> None:
        if expired := [name for name, cache in self._caches.items() if cache.expires_s <= now_s]:
            await self._end(expired, now_s)
        if now_s - self._metered_s >= _METER_EVERY_S:
            self._metered_s = now_s
            await asyncio.gather(*(self._meter(cache, now_s) for cache in self._caches.values()))

    def _addressed(self, request: Request) -> NamedCache:
        return self.find(named.PREFIX + request.path_params["id"])

    def _of(self, tenant: str | None) -> list[NamedCache]:
        return [cache for cache in self if cache.tenant == tenant]

    def _check_limits(self, new: NamedCache) -> None:
        caches = [*self._of(new.tenant), new]
        if len(caches) > named.MOST_CACHES or sum(c.size_bytes for c in caches) > named.MOST_TENANT_BYTES:
            limit = f"{named.MOST_CACHES} caches, or {named.MOST_TENANT_BYTES // 2**20} MiB of content"
            raise RefusedError(429, f"the limit of {limit}, is reached; delete some")

    def _namespace(self, cache: NamedCache) -> str:
        """Raises ValueError if the tenants' settings do not allow the cache."""
        settings = self._server.settings
        if cache.tenant is None:
            return ""
        if (tenant := settings.tenants.get(cache.tenant)) is None:
            raise ValueError("its tenant is gone")
        if settings.namespaces[tenant.namespace].memory_only and not cache.memory_only:
            raise ValueError("its tenant is now memory-only")
        return tenant.namespace

    def _own_id(self) -> str:
        """Names this replica as a cache's maker, for as long as its state folder lasts."""
        if not self._id:
            self._id = secrets.token_hex(8)
            self._file.put("maker", self._id, b"")
        return self._id

    def _is_own(self, cache: NamedCache) -> bool:
        return cache.maker in ("", self._id)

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

    def _extend_hold(self, cache: NamedCache) -> None:
        if self._manager is not None and (hold := self._manager.holds.by_name.get(cache.name)):
            self._manager.extend(hold, cache.expires_s)

    async def _publish(self, cache: NamedCache) -> None:
        """Saves a client's change as the cache's newest version."""
        self._put(cache)
        self.versions.changed(cache.name, cache.expires_s, durable=not cache.memory_only)
        if not cache.memory_only:
            await self._file.settle()

    def _put(self, cache: NamedCache) -> None:
        if not cache.memory_only:
            # Copies lie apart, since a release that does not know them would bill their storage.
            table: Table = "named" if self._is_own(cache) else "named-copy"
            self._file.put(table, cache.name, msgspec.msgpack.encode(cache))

    def _drop(self, name: str) -> None:
        self._caches.pop(name, None)
        self._file.delete("named", name)
        self._file.delete("named-copy", name)
        if self._manager is not None:
            self._manager.holds.release(name)

    async def _meter(self, cache: NamedCache, now_s: float) -> None:
        if cache.name in self._making or not self._is_own(cache):
            return
        days = cache.storage(now_s)
        for day_s, token_seconds in days if self._manager is not None else ():
            if row := self._bill(f"{cache.name}/{day_s}", cache.tenant, day_s, token_seconds):
                await asyncio.wait([asyncio.wrap_future(row)], timeout=billing.TIMEOUT_S)
        if len(days) > 1 and self._caches.get(cache.name) is cache:  # past days keep their prices
            cache.metered_s = now_s
            self._put(cache)
            await self._file.settle()
