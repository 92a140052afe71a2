"""`POST /radixkv/invalidate`: makes part of the cache unreachable, and waits until its bytes are gone."""

import asyncio
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from starlette.requests import Request

from radixkv.config.errors import did_you_mean, quoted
from radixkv.config.json_types import JsonObject
from radixkv.core.commands import CountErasures, Invalidate, TokenPrefix
from radixkv.core.layout import KvLayout
from radixkv.server.errors import RefusedError
from radixkv.server.port import Prefix, Prefixes
from radixkv.server.prompt_cache.handlers import body_as
from radixkv.server.prompt_cache.hold_manager import HeldPrefix, HoldManager
from radixkv.server.prompt_cache.named import NamedCaches
from radixkv.server.prompt_cache.pins import PinManager
from radixkv.server.state import ServerState
from radixkv.tenancy.holds import Hold
from radixkv.tenancy.isolation import extra_key_for

_TIMEOUT_S = 600
_POLL_S = 0.05


class _Selection(Prefix):
    everything: Literal[True] | None = None

    def check(self) -> None:
        """Raises ValueError unless it selects something. An empty body must not empty the cache."""
        narrowed = self.forms or self.tenant or self.adapter
        if bool(narrowed) == bool(self.everything):
            raise ValueError('give a tenant, an adapter or a prefix, or else only {"everything": true}')
        if (self.cache_salt or self.extra_key) and not self.forms:
            raise ValueError("cache_salt and extra_key go with a prefix")


@dataclass
class Invalidation:
    server: ServerState
    manager: HoldManager
    prefixes: Prefixes
    pins: PinManager
    named: NamedCaches

    async def invalidate(self, request: Request) -> JsonObject:
        scope = body_as(_Selection)
        scope.check()
        namespace = self._namespace(scope.tenant)
        holds: list[Hold] = []
        tokens = self._whole_blocks(await self.prefixes.tokens(scope)) if scope.forms else None
        async with self.pins.lock:
            # Nothing is awaited from here until the first command is sent, so no new hold slips between.
            if tokens is None:
                command = Invalidate(namespace, scope.adapter)
                holds += self._within(scope, namespace)
            else:
                prefix = TokenPrefix(
                    tokens.tolist(), "", scope.cache_salt or None, self._lora_id(scope.adapter)
                )
                spaces = ["", *self.server.settings.namespaces] if namespace is None else [namespace]
                extra_keys = {space: extra_key_for(space, scope.extra_key) for space in spaces}
                command = Invalidate(namespace, prefix=prefix, extra_keys=extra_keys)
                for key in (key for space, key in extra_keys.items() if self.manager.holds.counts[space]):
                    root = self.manager.root(key, scope.cache_salt, scope.adapter)
                    path = self.manager.path(root, tokens, self.manager.layout.blocks_in(len(tokens)))
                    holds += self.manager.holds.through(path[-1])
            caches = sorted(hold.name for hold in holds if hold.kind == "named")
            pins = self.pins.invalidate({hold.name for hold in holds}, self._whole_tenants(scope, namespace))
            for hold in holds:
                self.manager.holds.release(hold.name)
            await self._erase([command], caches)
        breakpoints = sum(hold.kind == "breakpoint" for hold in holds)
        return {"removed": {"breakpoints": breakpoints, "named_caches": caches, "pins": pins}}

    async def erase_tenants(self, tenants: Collection[str], namespaces: Collection[str]) -> JsonObject:
        """Erases these tenants' pins, and all blocks and breakpoints of these namespaces.

        Other tenants in those namespaces keep their pins and named caches, which are computed again.
        """
        async with self.pins.lock:
            pins = self.pins.invalidate(set(), {*tenants})
            before = len(self.manager.holds.by_name)
            self.manager.emptied(False, namespaces)
            breakpoints = before - len(self.manager.holds.by_name)
            await self._erase([Invalidate(namespace) for namespace in namespaces], [])
        return {"breakpoints": breakpoints, "pins": pins}

    async def _erase(self, commands: list[Invalidate], caches: list[str]) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                try:
                    for command in commands:
                        await self.server.channel.run(command, _TIMEOUT_S)
                        self.server.invalidated(command.namespace)
                finally:
                    await self.named.end(caches)
                await self._confirmed()
        except TimeoutError:
            raise RefusedError(504, f"erasing took over {_TIMEOUT_S} s; ask again") from None

    async def _confirmed(self) -> None:
        """Waits until every store has erased what it was told to."""
        while True:
            groups = await self.server.channel.run(CountErasures(), _TIMEOUT_S)
            ranks = [rank for group in groups for rank in group]
            if error := next((rank["problem"] for rank in ranks if rank.get("problem")), None):
                raise RefusedError(503, f"it no longer hits, but its bytes could not all be erased: {error}")
            if not any(rank["pending"] for rank in ranks):
                return
            await asyncio.sleep(_POLL_S)

    def _whole_blocks(self, tokens: array) -> array:
        """Cuts a prefix to whole blocks, whether or not a resume point lies there. Raises ValueError."""
        layout = self.manager.layout
        blocks_only = KvLayout(layout.block_tokens, (), lookahead_tokens=layout.lookahead_tokens)
        return HeldPrefix.of(tokens, blocks_only).prompt

    def _namespace(self, tenant: str | None) -> str | None:
        tenants = self.server.settings.tenants
        if tenant is not None and tenant not in tenants:
            raise ValueError(f"there is no tenant {quoted(tenant)}{did_you_mean(tenant, tenants)}")
        return None if tenant is None else tenants[tenant].namespace

    def _lora_id(self, adapter: str | None) -> str | None:
        if adapter is not None and adapter not in self.prefixes.adapters():
            raise ValueError(f"no adapter {quoted(adapter)} is loaded")
        return adapter and self.prefixes.adapters()[adapter]

    def _within(self, scope: _Selection, namespace: str | None) -> list[Hold]:
        return [
            hold
            for hold in self.manager.holds.by_name.values()
            if namespace in (None, hold.owner.namespace) and scope.adapter in (None, hold.owner.adapter)
        ]

    def _whole_tenants(self, scope: _Selection, namespace: str | None) -> set[str | None]:
        """The tenants that lose all their pins. One that failed has no hold, but its text is stored."""
        if scope.forms or scope.adapter:
            return set()
        names = {
            name
            for name, tenant in self.server.settings.tenants.items()
            if namespace in (None, tenant.namespace)
        }
        return {*names, None} if namespace is None else {*names}
