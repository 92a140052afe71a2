"""Puts our layers and routes into SGLang's app.

From the outside in: the gate, SGLang's own layers with its check of keys, the request's context, the
tenants' limits, the check of flushes, the prompt cache, the load, the semantic cache, and the route.
"""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sglang.srt.entrypoints.http_server import app, get_global_state
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.runtime_context import get_serving
from sglang.srt.utils import auth
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from radixkv.config import runtime
from radixkv.core.commands import RPC_METHOD
from radixkv.engine.http import dispatch, prompts, quality, refusals, replica
from radixkv.engine.http.prefixes import SglangPrefixes
from radixkv.engine.http.responses import SglangResponses
from radixkv.server import inspection, reload, routes, semantic_cache, usage
from radixkv.server.access import level_of
from radixkv.server.admission import Admission
from radixkv.server.flush import FlushMiddleware
from radixkv.server.gate import AuthGate
from radixkv.server.middleware import ContextMiddleware
from radixkv.server.prompt_cache.service import PromptCache
from radixkv.server.state import ServerState

# Only tenants make these the operator's.
_FIGURES = ("/radixkv/stats", "/metrics")


def install() -> None:
    settings = runtime.settings()
    server = ServerState(settings, _send_command)
    their_routes = len(app.router.routes)
    app.router.routes += routes.of(server)
    their_layers, app.user_middleware = app.user_middleware, []
    app.add_middleware(ContextMiddleware, server)
    admission = Admission(server, SglangResponses(app.state))
    app.add_middleware(admission.around)
    usage.install(app, server)
    if settings.kv_cache.mode == "prod":
        app.add_middleware(FlushMiddleware, server.channel)
    rendering = prompts.install(app, server)
    prefixes = SglangPrefixes(app.state, server, rendering)
    try:
        prompt_cache = PromptCache(app, server, prefixes, admission, rendering)
    except (OSError, sqlite3.Error) as error:
        raise runtime.refusal(f"state: cannot read holds.sqlite in {settings.state}: {error}") from error
    dispatch.current = dispatch.Dispatcher(server, prompt_cache)
    quality.install(app.state, server)
    reload.install(app, server, prompt_cache)
    inspection.install(app, server, prompt_cache, prefixes)
    replica.install(app, server)
    semantic_cache.install(app, server)
    app.user_middleware = their_layers + app.user_middleware[::-1]  # each was added in front of the last
    refusals.install(app, settings)
    for route in app.router.routes[their_routes:]:
        assert isinstance(route, Route)
        _tell_sglang(route)
    _wrap(server)


def _send_command(command: str, serial: int) -> None:
    message = RpcReqInput(method=RPC_METHOD, parameters={"command": command, "serial": serial})
    get_global_state().tokenizer_manager._dispatch_to_scheduler(message)


def _tell_sglang(route: Route) -> None:
    """Makes SGLang guard an admin route of ours like `/flush_cache`: by its admin key, or its API key."""
    if level_of(route) != "admin" or route.path in _FIGURES:
        return
    if hasattr(auth, "AUTH_LEVELS"):  # 1.0 keeps a table; 0.5 marks the function
        auth.AUTH_LEVELS[route.path] = auth.AuthLevel.ADMIN_OPTIONAL
    else:
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(getattr(route.endpoint, "__func__", route.endpoint))


def _wrap(server: ServerState) -> None:
    """Adds the gate and ties the state to the app's life. The gate waits for SGLang's last layer."""
    build, lifespan = app.build_middleware_stack, app.router.lifespan_context

    def gated() -> ASGIApp:
        keys = (get_serving().api_key, get_serving().admin_api_key)
        server.gate = AuthGate(server.settings.tenants, app.router.routes, keys, _key_that_sglang_wants)
        return server.gate.around(build())

    @asynccontextmanager
    async def living(started: ASGIApp) -> AsyncIterator[object]:
        manager = get_global_state().tokenizer_manager
        if server.settings.tenants and not manager.is_generation:
            raise runtime.refusal("tenants: an embedding model's requests cannot be kept apart")
        server.start(lambda: manager.server_status != ServerStatus.Starting)
        try:
            async with lifespan(started) as shared:
                yield shared
        finally:
            server.close()

    app.build_middleware_stack, app.router.lifespan_context = gated, living


def _key_that_sglang_wants(scope: Scope, as_admin: bool) -> str:
    serving = get_serving()
    if as_admin and auth._get_auth_level_from_app_and_scope(app, scope) != auth.AuthLevel.NORMAL:
        return serving.admin_api_key or serving.api_key
    return serving.api_key
