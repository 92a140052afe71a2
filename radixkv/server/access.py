"""Who may use which route. Whatever is not listed or marked here is the operator's."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

from starlette.routing import BaseRoute, Match
from starlette.types import Scope

Level = Literal["open", "tenant", "admin"]

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., object])

OPEN = ("/health", "/health_generate", "/liveness", "/ping", "/ready")
FOR_TENANTS = (
    "/api/chat",
    "/api/generate",
    "/api/show",
    "/api/tags",
    "/detokenize",
    "/generate",
    "/invocations",
    "/tokenize",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/detokenize",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/models",
    "/v1/models/{model:path}",
    "/v1/responses",
    "/v1/responses/{response_id}",
    "/v1/responses/{response_id}/cancel",
    "/v1/score",
    "/v1/tokenize",
    "/vertex_generate",
)


class Target(NamedTuple):
    path: str  # as the route declares it, however the request spelt it
    level: Level
    parameters: dict[str, object]


def access(level: Level) -> Callable[[_Endpoint], _Endpoint]:
    """Marks the function of one of our routes."""

    def mark(endpoint: _Endpoint) -> _Endpoint:
        endpoint.__dict__["radixkv_access"] = level
        return endpoint

    return mark


def level_of(route: BaseRoute) -> Level:
    path = getattr(route, "path", "")
    listed: Level = "open" if path in OPEN else "tenant" if path in FOR_TENANTS else "admin"
    return getattr(getattr(route, "endpoint", None), "radixkv_access", listed)


def target_of(routes: Iterable[BaseRoute], scope: Scope) -> Target | None:
    """Finds a request's route as the app will, so that no spelling of a path gets another route's level."""
    for route in routes:
        match, found = route.matches(scope)
        if match is Match.FULL:
            return Target(getattr(route, "path", ""), level_of(route), found.get("path_params", {}))
    return None
