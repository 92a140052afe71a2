"""Our own routes for figures and control. All of them are the operator's."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, HTTPException
from fastapi.responses import Response, StreamingResponse
from pydantic import Field, StrictBool
from starlette.routing import BaseRoute

from radixkv.core import commands
from radixkv.core.keys import digest as digest_of
from radixkv.server import state

_COMMAND_TIMEOUT_S = 60.0
_MOST_DIGEST_TOKENS = 65_536

_always = APIRouter()
_recording = APIRouter()
_controls = APIRouter(prefix="/radixkv")


@_always.get("/radixkv/stats")
async def stats() -> Any:
    await state.current.refresh()
    return state.current.stats.snapshot()


@_recording.get("/metrics")
async def metrics() -> Response:
    await state.current.refresh()
    body = await asyncio.to_thread(_engine_metrics) + state.current.stats.prometheus()
    return Response(body, media_type="text/plain; version=0.0.4; charset=utf-8")


def _engine_metrics() -> bytes:
    # SGLang picks the folder that its processes share only as it starts, so the import must wait too.
    from prometheus_client import CollectorRegistry, generate_latest, multiprocess

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)


@_recording.get("/radixkv/trace")
async def trace() -> Response:
    assert state.current.observer is not None
    return StreamingResponse(state.current.observer.recorder.recent(), media_type="application/jsonl")


async def ask(command: commands.Command) -> list[commands.Result]:
    """Every rank's result of a command, or else an HTTP error."""
    try:
        replies = (await state.current.channel.ask(command, _COMMAND_TIMEOUT_S))[0]
    except TimeoutError:
        raise HTTPException(504, f"the scheduler did not answer within {_COMMAND_TIMEOUT_S:.0f} s") from None
    if "error" in replies[0]:
        raise HTTPException(replies[0]["status"], replies[0]["error"])
    return replies


@_controls.post("/tiers/nvme")
async def switch_nvme(enabled: Annotated[StrictBool, Body(embed=True)]) -> Any:
    return (await ask(commands.SwitchNvme(enabled)))[0]


@_controls.post("/evict")
async def evict(tier: Annotated[Literal["gpu", "host-memory"], Body(embed=True)]) -> Any:
    return (await ask(commands.Evict(tier)))[0]


@_controls.post("/check")
async def check() -> Any:
    return min(await ask(commands.Check()), key=lambda result: result["ok"])


@_controls.post("/digest")
async def digest(
    input_ids: Annotated[
        list[Annotated[int, Field(ge=0, lt=2**31)]], Body(embed=True, max_length=_MOST_DIGEST_TOKENS)
    ],
) -> Any:
    ranks = await ask(commands.Digest(input_ids))
    by_tier = {tier: zip(*(rank[tier] for rank in ranks), strict=True) for tier in ranks[0]}
    return {"tiers": {tier: [digest_of(*sums).hex() for sums in blocks] for tier, blocks in by_tier.items()}}


def for_mode(mode: str) -> list[BaseRoute]:
    """Flat, since SGLang 0.5.23 looks for a route's level of access only at the top."""
    return _always.routes + {"shadow": _recording.routes, "prod": _recording.routes + _controls.routes}.get(
        mode, []
    )
