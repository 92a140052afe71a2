"""Puts our layers and routes into SGLang's app.

From the outside in: the gate, SGLang's own layers with its check of keys, exchanges, the prompt cache,
holdings, answers, and the route.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sglang.srt.entrypoints.http_server import app, get_global_state
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.runtime_context import get_serving
from sglang.srt.utils import auth
from starlette.types import ASGIApp, Scope

from radixkv.config import runtime
from radixkv.engine.http import replica
from radixkv.server import prompt_cache, routes, semantic_cache, state
from radixkv.server.access import level_of
from radixkv.server.gate import AuthGate
from radixkv.server.middleware import ContextMiddleware

# Only tenants make these the operator's.
_FIGURES = ("/radixkv/stats", "/metrics")


def install() -> None:
    settings = runtime.settings()
    state.current = state.ServerState(settings)
    their_routes = len(app.router.routes)
    app.router.routes += routes.for_mode(settings.kv_cache.mode)
    their_layers, app.user_middleware = app.user_middleware, []
    app.add_middleware(ContextMiddleware, state.current)
    for part in (prompt_cache, replica, semantic_cache):
        part.install(app, settings)
    app.user_middleware = their_layers + app.user_middleware[::-1]  # each was added in front of the last
    for route in app.router.routes[their_routes:]:
        _tell_sglang(route)
    _wrap()


def _tell_sglang(route: Any) -> None:
    """Our admin routes follow SGLang's rule for `/flush_cache`: its admin key, or else its API key."""
    if level_of(route) != "admin" or route.path in _FIGURES:
        return
    if hasattr(auth, "AUTH_LEVELS"):  # 1.0 keeps a table; 0.5 marks the function
        auth.AUTH_LEVELS[route.path] = auth.AuthLevel.ADMIN_OPTIONAL
    else:
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(getattr(route.endpoint, "__func__", route.endpoint))


def _wrap() -> None:
    """SGLang adds layers until it serves, so the gate goes round the stack only as that is built."""
    server, build, lifespan = state.current, app.build_middleware_stack, app.router.lifespan_context

    def gated() -> ASGIApp:
        keys = (get_serving().api_key, get_serving().admin_api_key)
        server.gate = AuthGate(server.settings.tenants, app.router.routes, keys, _key_that_sglang_wants)
        return server.gate.around(build())

    @asynccontextmanager
    async def living(started: Any) -> AsyncIterator[Any]:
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
