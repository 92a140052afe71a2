"""What the routes of this package share: reading a body, and turning a failure into a refusal."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from radixkv.config.json_types import JsonObject
from radixkv.server import context
from radixkv.server.errors import RefusedError, explained, refusal
from radixkv.tenancy.holds_file import NotSavedError

Handler = Callable[[Request], Awaitable[JsonObject]]

_Model = TypeVar("_Model", bound=BaseModel)


def caller() -> context.RequestContext:
    opened = context.current.get()
    assert opened is not None, "only open routes have no context"
    return opened


def body_as(model: type[_Model]) -> _Model:
    """Reads the current request's body. Raises ValueError."""
    if (body := caller().body) is None:
        raise ValueError("the body must be a JSON object")
    return model.model_validate(body)


def route(handler: Handler) -> Callable[[Request], Awaitable[object]]:
    async def endpoint(request: Request) -> object:
        try:
            return await handler(request)
        except ValueError as error:
            return refusal(request.scope, 400, explained(error))
        except RefusedError as error:
            return refusal(request.scope, error.status, str(error))
        except NotSavedError as error:
            return refusal(request.scope, 503, str(error))

    return endpoint
