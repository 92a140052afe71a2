"""Gives the HTTP layer its renderer, and SGLang's handlers their repairs, once SGLang has made them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.types import ASGIApp

from radixkv.config import runtime
from radixkv.core import repairs
from radixkv.engine.http.validation import model_limits
from radixkv.engine.scheduler import overrides
from radixkv.render.renderer import Renderer
from radixkv.render.repairing import Repairing
from radixkv.server import limits
from radixkv.server.prompts import Prompts
from radixkv.server.state import ServerState


def install(app: FastAPI, server: ServerState) -> Prompts:
    prompts, lifespan = Prompts(app, server), app.router.lifespan_context
    if problems := overrides.problems(Repairing):
        raise runtime.refusal(f"radixkv cannot attach to this SGLang: {'; '.join(problems)}")

    @asynccontextmanager
    async def living(started: ASGIApp) -> AsyncIterator[Any]:
        async with lifespan(started) as shared:
            _attach(app.state, prompts, server.settings.kv_cache.mode)
            yield shared

    app.router.lifespan_context = living
    return prompts


def _attach(state: State, prompts: Prompts, mode: str) -> None:
    chat, responses = state.openai_serving_chat, getattr(state, "openai_serving_responses", None)
    if responses is not None and mode != "off":
        responses._validate_model = lambda model: None  # any name means the served model, as on chat
    if chat.tokenizer_manager.tokenizer is None:
        return
    prompts.renderer = Renderer(chat, responses, check=lambda body: limits.check_body(body, model_limits()))
    if prompts.in_force - {repairs.BILLING_HEADER}:
        for handler in filter(None, (chat, responses)):
            prompts.renderer.repairer.attach(handler, prompts.in_force, prompts.count)
        state.anthropic_serving._merge_inline_system = not chat.supports_inline_system
