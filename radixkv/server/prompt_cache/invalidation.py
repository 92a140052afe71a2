"""`POST /radixkv/invalidate`: makes part of the cache unreachable, and waits until its bytes are gone."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request

from radixkv.config import Settings
from radixkv.config.errors import did_you_mean, quoted
from radixkv.core.commands import CountErasures, Invalidate, TokenPrefix
from radixkv.engine.http.prefixes import Prefix, Prefixes
from radixkv.server import state
from radixkv.server.prompt_cache.handlers import RefusedError, body_as
from radixkv.server.prompt_cache.hold_manager import HoldManager
from radixkv.server.prompt_cache.named import NamedCaches
from radixkv.server.prompt_cache.pins import PinManager
from radixkv.tenancy.holds import Hold
from radixkv.tenancy.isolation import extra_key_for

_TIMEOUT_S = 600
_POLL_S = 0.05


class _Selection(Prefix):
    everything: Literal[True] | None = None

    def check(self) -> None:
        """A body that lost its fields on the way must not empty the cache."""
        narrowed = self.forms or self.tenant or self.adapter
        if bool(narrowed) == bool(self.everything):
            raise ValueError('give a tenant, an adapter or a prefix, or else only {"everything": true}')
        if (self.cache_salt or self.extra_key) and not self.forms:
            raise ValueError("cache_salt and extra_key go with a prefix")


@dataclass
class Invalidation:
    settings: Settings
    manager: HoldManager
    prefixes: Prefixes
    pins: PinManager
    named: NamedCaches

    async def invalidate(self, request: Request) -> Any:
        scope = body_as(_Selection)
        scope.check()
        namespace = self._namespace(scope.tenant)
        commands: list[Invalidate] = []
        holds: list[Hold] = []
        tokens = await self.prefixes.tokens(scope) if scope.forms else None
        async with self.pins.lock:
            # Nothing is awaited from here until the first command is sent, so no new hold slips between.
            if tokens is None:
                commands.append(Invalidate(namespace, scope.adapter))
                holds += self._within(scope, namespace)
            else:
                lora_id = self._lora_id(scope.adapter)
                for space in ["", *self.settings.namespaces] if namespace is None else [namespace]:
                    key = extra_key_for(space, scope.extra_key)
                    prefix = TokenPrefix(tokens.tolist(), key, scope.cache_salt or None, lora_id)
                    commands.append(Invalidate(space, prefix=prefix))
                    root = self.manager.root(key, scope.cache_salt, scope.adapter)
                    path = self.manager.path(root, tokens, len(tokens) // self.manager.block_tokens)
                    holds += self.manager.holds.through(path[-1])
            caches = sorted(hold.name for hold in holds if hold.kind == "named")
            pins = self.pins.invalidate({hold.name for hold in holds}, self._whole_tenants(scope, namespace))
            for hold in holds:
                self.manager.holds.release(hold.name)
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    await self._erase(commands, namespace, caches)
            except TimeoutError:
                raise RefusedError(504, f"erasing took over {_TIMEOUT_S} s; ask again") from None
        breakpoints = sum(hold.kind == "breakpoint" for hold in holds)
        return {"removed": {"breakpoints": breakpoints, "named_caches": caches, "pins": pins}}

    async def _erase(self, commands: list[Invalidate], namespace: str | None, caches: list[str]) -> None:
        ask = state.current.channel.ask
        try:
            for command in commands:
                result = (await ask(command, _TIMEOUT_S))[0][0]
                if "error" in result:
                    raise RefusedError(result["status"], result["error"])
            state.current.invalidated(namespace)
        finally:
            await self.named.end(caches)
        while True:
            ranks = [rank for group in await ask(CountErasures(), _TIMEOUT_S) for rank in group]
            if error := next(
                filter(None, (rank.get("problem") or rank.get("error") for rank in ranks)), None
            ):
                raise RefusedError(503, f"it no longer hits, but its bytes could not all be erased: {error}")
            if not any(rank["pending"] for rank in ranks):
                return
            await asyncio.sleep(_POLL_S)

    def _namespace(self, tenant: str | None) -> str | None:
        tenants = self.settings.tenants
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
        """A pin that failed has no hold to be found by, but its text is still stored."""
        if scope.forms or scope.adapter:
            return set()
        names = {
            name for name, tenant in self.settings.tenants.items() if namespace in (None, tenant.namespace)
        }
        return {*names, None} if namespace is None else {*names}
