"""Reads a running server's own routes."""

import os
from collections.abc import Mapping

import httpx
import msgspec
import orjson

from radixkv.cli._terminal import BadInput
from radixkv.config.json_types import JsonObject

API_KEY_VARIABLE = "RADIXKV_API_KEY"
_MAX_REPLY_BYTES = 256 << 20


class ServerClient:
    def __init__(self, address: str) -> None:
        """Takes what people paste: `host:port`, a client's base URL, or one of our routes."""
        address = address.strip()
        try:
            url = httpx.URL(address if "://" in address else f"http://{address}")
        except httpx.InvalidURL as error:
            raise BadInput(f"not a server's address: {error}") from None
        path = url.path.rstrip("/")
        for route in ("/v1", "/metrics", "/radixkv/stats", "/radixkv/trace"):
            path = path.removesuffix(route)
        self._base = f"{url.scheme}://{url.netloc.decode()}{path}"  # without any password

    def __str__(self) -> str:
        return self._base

    def headers(self) -> dict[str, str]:
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise BadInput(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot")
        return {"Authorization": f"Bearer {key}"} if key else {}

    def key_problem(self) -> BadInput:
        problem = "refused the key in" if self.headers() else "wants an API key; put it in"
        return BadInput(f"{self} {problem} {API_KEY_VARIABLE}")

    def get(self, route: str) -> bytes:
        body = bytearray()
        try:
            with httpx.stream("GET", self._base + route, headers=self.headers(), timeout=10) as reply:
                if reply.status_code in (401, 403):
                    raise self.key_problem()
                if reply.status_code != 200:
                    raise BadInput(
                        f"{self}{route} answered {reply.status_code}; is it radixkv in shadow or prod mode?"
                    )
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise BadInput(f"{self}{route} sent more than {_MAX_REPLY_BYTES >> 20} MiB")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise BadInput(f"cannot reach {self}: {error}") from None
        return bytes(body)

    def call(
        self,
        method: str,
        route: str,
        body: object = None,
        timeout_s: float | None = 30,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[int, JsonObject]:
        """Sends JSON, and returns the status and the JSON of the reply. Raises BadInput."""
        headers = {**self.headers(), **(headers or {})}
        timeout = httpx.Timeout(timeout_s, connect=10)
        try:
            reply = httpx.request(method, self._base + route, json=body, headers=headers, timeout=timeout)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise BadInput(f"cannot reach {self}: {error}") from None
        if reply.status_code in (401, 403):
            raise self.key_problem()
        try:
            return reply.status_code, msgspec.json.decode(reply.content, type=JsonObject)
        except msgspec.DecodeError:
            raise BadInput(f"{self}{route} answered {reply.status_code}, and not in JSON") from None

    def stats(self) -> JsonObject:
        try:
            stats = orjson.loads(self.get("/radixkv/stats"))
        except orjson.JSONDecodeError:
            stats = None
        if not isinstance(stats, dict) or "mode" not in stats:
            raise BadInput(f"{self}/radixkv/stats is not radixkv's JSON")
        return stats
