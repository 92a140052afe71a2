"""Refusals, in the shape of the API that was called."""

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from radixkv.tenancy import shapes


class RefusedError(Exception):
    """A request fails with this HTTP status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def refusal(scope: Scope, status: int, message: str) -> Response:
    api = shapes.api_of(scope["path"].removeprefix(scope.get("root_path", "")))
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(shapes.error(api, status, message), status, headers)
