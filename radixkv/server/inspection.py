"""The admin's views into the cache, `top` and `lookup`. Neither changes it, nor shows any text."""

import asyncio
import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from fastapi import FastAPI
from starlette.requests import Request

from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject
from radixkv.core import commands, keys
from radixkv.core.chat_apis import route_of
from radixkv.core.commands import Place
from radixkv.core.keys import Keys
from radixkv.policy import Ids
from radixkv.server.errors import RefusedError
from radixkv.server.observer import Observer
from radixkv.server.port import Prefixes
from radixkv.server.prompt_cache.handlers import caller, route
from radixkv.server.prompt_cache.service import PromptCache
from radixkv.server.recent import PrefixIndex, SharedPrefix
from radixkv.server.state import ServerState
from radixkv.tenancy import named, shapes
from radixkv.tenancy.holds import Hold
from radixkv.tenancy.isolation import extra_key_for

MOST_ROWS = 100
RECENT_S = 60
APIS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
    "generate": "/generate",
}
_BLOCKS_PER_SEARCH = 32_768
_SEARCH_TIMEOUT_S = 25.0
_PAUSE_S = 0.002  # between a search's steps, which may be waiting for the remote tier
_CANDIDATES_PER_ROW = 4  # of the longest prompts, since some will have been evicted


def install(app: FastAPI, server: ServerState, prompt_cache: PromptCache, prefixes: Prefixes) -> None:
    finder = _Finder(server)
    app.add_api_route("/radixkv/top", route(_Top(finder, prompt_cache).answer), response_model=None)
    lookup = route(_Lookup(finder, prompt_cache, prefixes).answer)
    app.add_api_route("/radixkv/lookup", lookup, methods=["POST"], response_model=None)


class _Finder:
    """Asks the schedulers, or in shadow mode the model, where prefixes lie."""

    def __init__(self, server: ServerState) -> None:
        self.server = server
        self._tickets = itertools.count(1)

    def observer(self) -> Observer:
        """Raises ValueError in a mode that has none."""
        if self.server.observer is None:
            mode = self.server.settings.kv_cache.mode
            raise ValueError(f"this needs kv-cache.mode: prod or shadow, and the server's is {mode}")
        return self.server.observer

    async def by_keys(self, path: Keys, namespace: str, lora_id: str | None) -> Place:
        return (await self._search([path], namespace, lora_id))[0]

    async def by_ids(self, paths: Sequence[Ids]) -> list[Place]:
        """Ids name blocks only in the local tiers, so the remote tier is left out."""
        places: list[Place] = []
        batches = np.cumsum([len(ids) for ids in paths]) // _BLOCKS_PER_SEARCH
        for _, batch in itertools.groupby(zip(batches, paths, strict=True), key=lambda pair: pair[0]):
            places += await self._search([np.column_stack([ids, np.zeros_like(ids)]) for _, ids in batch])
        return places

    async def _search(
        self, paths: list[Keys], namespace: str | None = None, lora_id: str | None = None
    ) -> list[Place]:
        """Each path's place in the data-parallel group that has most of it."""
        if shadow := self.observer().shadow:
            return [Place(*shadow.locate(path[:, 0].copy())) for path in paths]
        ticket, until_s = next(self._tickets), time.monotonic() + _SEARCH_TIMEOUT_S
        command = commands.Locate(ticket, [path.tobytes() for path in paths], namespace, lora_id)
        while (left_s := until_s - time.monotonic()) > 0:
            groups = await self.server.channel.run(command, left_s)
            if all("places" in rank for ranks in groups for rank in ranks):
                found = msgspec.convert(
                    [[r["places"] for r in ranks] for ranks in groups], list[list[list[Place]]]
                )
                # A block is usable only if every rank of its group has its share.
                by_group = [[min(one, key=_blocks) for one in zip(*ranks, strict=True)] for ranks in found]
                return [max(one, key=_blocks) for one in zip(*by_group, strict=True)]
            command = commands.Locate(ticket)
            await asyncio.sleep(_PAUSE_S)
        raise RefusedError(504, f"the scheduler did not finish searching within {_SEARCH_TIMEOUT_S:.0f} s")

    def described(self, place: Place | None) -> JsonObject:
        if place is None:
            return {"cached_tokens": None, "tiers": None}
        size = self.server.layout.block_tokens
        tiers = {tier: blocks * size for tier, blocks in place.tiers.items() if blocks}
        return {"cached_tokens": sum(tiers.values()), "tiers": tiers}


def _blocks(place: Place) -> int:
    return sum(place.tiers.values())


class _Top:
    def __init__(self, finder: _Finder, prompt_cache: PromptCache) -> None:
        self._finder, self._server, self._prompt_cache = finder, finder.server, prompt_cache
        self._turn = asyncio.Lock()  # so that many watchers cost the scheduler no more than one

    async def answer(self, request: Request) -> JsonObject:
        rows = request.query_params.get("rows", "10")
        if not (rows.isascii() and rows.isdigit() and len(rows) < 9 and 1 <= int(rows) <= MOST_ROWS):
            raise ValueError(f"rows: expected a number from 1 to {MOST_ROWS}")
        async with self._turn:
            return await self._report(int(rows))

    async def _report(self, rows: int) -> JsonObject:
        server, prompts = self._server, list(self._finder.observer().recent.prompts)
        index = await asyncio.to_thread(PrefixIndex, prompts)
        hottest = await self._prefixes(index, await asyncio.to_thread(index.hottest, rows))
        longest = await self._prefixes(
            index, await asyncio.to_thread(index.largest, rows * _CANDIDATES_PER_ROW)
        )
        largest = heapq.nlargest(rows, longest, key=lambda row: row["cached_tokens"])
        holds, named_caches = await self._holds(index, rows), await self._named_caches(index, rows)
        await server.refresh()
        since_s = time.time() - RECENT_S
        latest = [prompt for prompt in prompts if prompt.tokens and prompt.time_s >= since_s]
        return {
            "stats": server.stats.snapshot(),
            "last_minute": {
                "requests": len(latest),
                "prompt_tokens": sum(prompt.tokens for prompt in latest),
                "matched_tokens": sum(prompt.matched_tokens for prompt in latest),
            },
            "namespaces": {name: tenant.namespace for name, tenant in server.settings.tenants.items()},
            "hottest": hottest,
            "largest": [row for row in largest if row["cached_tokens"]],
            "holds": holds,
            "named_caches": named_caches,
        }

    async def _prefixes(self, index: PrefixIndex, prefixes: list[SharedPrefix]) -> list[JsonObject]:
        paths, now_s = list(map(index.ids_of, prefixes)), time.time()
        return [
            {
                "prefix": f"{ids.item(-1) >> 32:08x}",
                "owners": sorted({prompt.tenant for prompt in index.prompts_of(prefix) if prompt.tenant}),
                "tokens": prefix.blocks * self._server.layout.block_tokens,
                "requests": prefix.requests,
                "idle_s": max(now_s - max(prompt.time_s for prompt in index.prompts_of(prefix)), 0),
                **self._finder.described(place),
            }
            for prefix, ids, place in zip(prefixes, paths, await self._finder.by_ids(paths), strict=True)
        ]

    async def _holds(self, index: PrefixIndex, rows: int) -> list[JsonObject]:
        """Pins first, and then the longest breakpoints."""
        every = (hold for hold in self._prompt_cache.holds.values() if hold.kind != "named")
        holds = heapq.nlargest(rows, every, key=lambda hold: (hold.kind == "pin", hold.blocks))
        owners = defaultdict(list)
        for name, tenant in self._server.settings.tenants.items():
            owners[tenant.namespace].append(name)
        return [
            {
                "kind": hold.kind,
                "name": hold.name.removeprefix("pin/") if hold.kind == "pin" else None,
                "owners": owners[hold.owner.namespace],
                "tokens": hold.blocks * self._server.layout.block_tokens,
                "expires_in_s": None if hold.kind == "pin" else max(hold.until_s - time.time(), 0),
                **where,
            }
            for hold, where in zip(holds, await self._whereabouts(index, holds), strict=True)
        ]

    async def _named_caches(self, index: PrefixIndex, rows: int) -> list[JsonObject]:
        caches = heapq.nlargest(rows, self._prompt_cache.named, key=lambda cache: cache.tokens)
        holds = [self._prompt_cache.holds.get(cache.name) for cache in caches]
        return [
            {
                "name": cache.name,
                "display_name": cache.display_name,
                "owners": [cache.tenant] if cache.tenant else [],
                "tokens": cache.tokens,
                "expires_in_s": max(cache.expires_s - time.time(), 0),
                **where,
            }
            for cache, where in zip(caches, await self._whereabouts(index, holds), strict=True)
        ]

    async def _whereabouts(self, index: PrefixIndex, holds: Sequence[Hold | None]) -> list[JsonObject]:
        """The tier that each hold is promised, and where it lies now if a recent prompt shows its path."""
        paths = await asyncio.to_thread(
            lambda: [index.path_to(h.block_id, h.blocks) if h else None for h in holds]
        )
        places = iter(await self._finder.by_ids([ids for ids in paths if ids is not None]))
        return [
            {
                "kept_on": hold and hold.owner.tiers[0],
                **self._finder.described(None if ids is None else next(places)),
            }
            for hold, ids in zip(holds, paths, strict=True)
        ]


class _Lookup:
    def __init__(self, finder: _Finder, prompt_cache: PromptCache, prefixes: Prefixes) -> None:
        self._finder, self._server = finder, finder.server
        self._prompt_cache, self._prefixes = prompt_cache, prefixes

    async def answer(self, request: Request) -> JsonObject:
        server, shadow = self._server, self._finder.observer().shadow
        tenant, api = request.query_params.get("tenant"), request.query_params.get("api")
        if api is not None and api not in APIS:
            raise ValueError(f"api: expected one of {', '.join(APIS)}")
        if not (body := caller().body):
            raise ValueError("the body must be a request, as a JSON object")
        namespace, path = self._namespace(tenant), APIS.get(api or "") or route_of(body)
        prompt = await self._prefixes.prompt(path, self._with_named_cache(body, path, tenant))
        if lora_id := prompt.lora_id:
            # An adapter's digest is part of the root key. A search makes the scheduler report it.
            await self._finder.by_keys(keys.NO_KEYS, namespace, lora_id)
        root = (shadow or server.identity).root(
            extra_key_for(namespace, prompt.extra_key), prompt.cache_salt, lora_id
        )
        layout, tokens = server.layout, prompt.input_ids
        blocks = layout.blocks_in(len(tokens) - 1)  # the last token is always computed
        block_keys = await asyncio.to_thread(keys.of_prompt, root, tokens, layout, blocks)
        place = await self._finder.by_keys(block_keys, namespace, lora_id)
        return {
            "mode": server.settings.kv_cache.mode,
            "path": path,
            "prompt_tokens": len(tokens),
            **self._finder.described(place),
            "no_resume_point_tokens": place.no_resume_point * layout.block_tokens,
            "silent_tiers": place.silent_tiers,
        }

    def _namespace(self, tenant: str | None) -> str:
        tenants = self._server.settings.tenants
        if tenant is None and tenants:
            raise ValueError("tenant: name one, since each tenant has a cache of its own")
        if tenant is not None and tenant not in tenants:
            raise ValueError(f"tenant: there is no tenant {quoted(tenant)}")
        return "" if tenant is None else tenants[tenant].namespace

    def _with_named_cache(self, body: JsonObject, path: str, tenant: str | None) -> JsonObject:
        if (name := named.name_in(body)) is None:
            return body
        for cache in self._prompt_cache.named:
            if (cache.name, cache.tenant) == (name, tenant):
                return cache.completed(body, shapes.api_of(path))
        raise RefusedError(404, "there is no such cached content; it may have expired")
