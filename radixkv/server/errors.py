"""Refusals, in the shape of the API that was called."""

from pydantic import ValidationError
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from radixkv.tenancy import shapes


class RefusedError(Exception):
    """A request fails with this HTTP status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def explained(error: ValueError) -> str:
    """Words an error for the client. Pydantic's own text would quote the prompt."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors(include_input=False)[0]
    place = ".".join(str(part)[:64] for part in first["loc"][:8])
    cause = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return f"{place}{': ' if place else ''}{cause.removeprefix('Value error, ')}"


def refusal(scope: Scope, status: int, message: str, retry_after_s: int = 0) -> Response:
    api = shapes.api_of(scope["path"].removeprefix(scope.get("root_path", "")))
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if retry_after_s:
        headers["retry-after"] = str(retry_after_s)
    return JSONResponse(shapes.error(api, status, message), status, headers)
