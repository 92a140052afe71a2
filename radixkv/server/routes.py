"""Our own routes for figures and control. All of them are the operator's."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Body, HTTPException
from fastapi.responses import Response, StreamingResponse
from pydantic import Field, StrictBool
from starlette.routing import BaseRoute

from radixkv.config.json_types import JsonObject
from radixkv.core import commands, keys
from radixkv.server.errors import RefusedError
from radixkv.server.state import ServerState

_MOST_DIGEST_TOKENS = 65_536
_TokenIds = list[Annotated[int, Field(ge=0, lt=2**31)]]


@dataclass
class _Routes:
    server: ServerState

    async def stats(self) -> JsonObject:
        await self.server.refresh()
        return self.server.stats.snapshot()

    async def metrics(self) -> Response:
        await self.server.refresh()
        body = await asyncio.to_thread(_engine_metrics) + self.server.stats.prometheus()
        return Response(body, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def trace(self) -> Response:
        assert self.server.observer is not None
        return StreamingResponse(self.server.observer.recorder.recent(), media_type="application/jsonl")

    async def switch_nvme(self, enabled: Annotated[StrictBool, Body(embed=True)]) -> JsonObject:
        return (await self._run(commands.SwitchNvme(enabled)))[0][0]

    async def evict(self, tier: Annotated[Literal["gpu", "host-memory"], Body(embed=True)]) -> JsonObject:
        groups = await self._run(commands.Evict(tier))
        return {"evicted_tokens": sum(ranks[0]["evicted_tokens"] for ranks in groups)}

    async def check(self) -> JsonObject:
        """Answers with the first problem that any rank has, and with counts summed over the groups."""
        groups = await self._run(commands.Check())
        worst = min((rank for ranks in groups for rank in ranks), key=lambda result: result["ok"])
        counts = [name for name, value in worst.items() if type(value) is int]
        return worst | {
            name: sum(max((rank.get(name, 0) for rank in ranks), key=abs) for ranks in groups)
            for name in counts
        }

    async def digest(
        self, input_ids: Annotated[_TokenIds, Body(embed=True, max_length=_MOST_DIGEST_TOKENS)]
    ) -> JsonObject:
        """Answers with the checksums of the group that holds most of the prompt, and then each group's."""
        groups = list(map(_checksums, await self._run(commands.Digest(input_ids))))
        fullest = max(groups, key=lambda tiers: sum(map(len, tiers.values())))
        return {"tiers": fullest} | ({"groups": groups} if len(groups) > 1 else {})

    async def _run(self, command: commands.Command) -> list[list[commands.Result]]:
        try:
            return await self.server.channel.run(command)
        except RefusedError as error:
            raise HTTPException(error.status, str(error)) from None


def _checksums(ranks: list[commands.Result]) -> commands.Checksums:
    """One checksum for each block of each tier, over all the ranks of a group."""
    by_tier = {tier: zip(*(rank[tier] for rank in ranks), strict=True) for tier in ranks[0]}
    return {
        tier: [keys.digest(*sums).hex() if all(sums) else None for sums in blocks]
        for tier, blocks in by_tier.items()
    }


def _engine_metrics() -> bytes:
    # SGLang picks the folder that its processes share only as it starts, so the import must wait too.
    from prometheus_client import CollectorRegistry, generate_latest, multiprocess

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)


def of(server: ServerState) -> list[BaseRoute]:
    """The routes of the server's mode, unnested: SGLang 0.5.23 finds a route's access level only there."""
    routes, router, mode = _Routes(server), APIRouter(), server.settings.kv_cache.mode
    router.get("/radixkv/stats", response_model=None)(routes.stats)
    if mode in ("shadow", "prod"):
        router.get("/metrics")(routes.metrics)
        router.get("/radixkv/trace")(routes.trace)
    if mode == "prod":
        router.post("/radixkv/tiers/nvme")(routes.switch_nvme)
        router.post("/radixkv/evict")(routes.evict)
        router.post("/radixkv/check")(routes.check)
        router.post("/radixkv/digest")(routes.digest)
    return router.routes
