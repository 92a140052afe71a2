"""Usage and errors, as each API spells them."""

from typing import Literal

import orjson

from radixkv.config.json_types import JsonObject
from radixkv.tenancy.usage import Usage

Api = Literal["openai", "anthropic", "responses", "gemini", "native"]

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_GOOGLE_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_USAGE = b'"usage":'
_NO_USAGE = b'"usage":null'


def api_of(path: str) -> Api:
    if path.startswith("/v1/messages"):
        return "anthropic"
    if path.startswith("/v1/responses"):
        return "responses"
    if path.startswith(("/v1beta/", "/v1/cachedContents")):
        return "gemini"
    return "openai" if path.startswith(("/v1/", "/invocations")) else "native"


def error(api: Api, status: int, message: str) -> JsonObject:
    if api == "anthropic":
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    if api == "gemini":
        kind = _GOOGLE_STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
        return {"error": {"code": status, "message": message, "status": kind}}
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def with_error_envelope(api: Api, status: int, body: bytes) -> bytes:
    """Adds the API's error object to one of SGLang's flat errors, whose own fields stay."""
    if not body.startswith(b'{"object":"error"'):
        return body
    flat = orjson.loads(body)
    return orjson.dumps(flat | error(api, status, flat.get("message", "")))


def has_usage(data: bytes) -> bool:
    return data.count(_USAGE) > data.count(_NO_USAGE)


def with_usage(api: Api, usage: Usage, body: bytes) -> bytes:
    """Puts the billed usage into a whole answer, or into one event of a stream."""
    answer = orjson.loads(body)
    if not isinstance(answer, dict):
        return body
    for holder in (answer, answer.get("message"), answer.get("response")):
        if isinstance(holder, dict) and isinstance(holder.get("usage"), dict):
            _fill(api, usage, holder["usage"])
    return orjson.dumps(answer)


def events_with_usage(api: Api, usage: Usage, chunk: bytes) -> bytes:
    """Puts the billed usage into each event of a chunk. SGLang never divides an event."""
    return b"\n".join(
        b"data: " + with_usage(api, usage, line[5:])
        if line.startswith(b"data:") and has_usage(line)
        else line
        for line in chunk.split(b"\n")
    )


def _fill(api: Api, usage: Usage, shown: JsonObject) -> None:
    if api == "anthropic":
        shown["input_tokens"] = usage.uncached_tokens
        shown["cache_read_input_tokens"] = usage.read_tokens
        shown["cache_creation_input_tokens"] = usage.written_tokens
        shown["cache_creation"] = {
            "ephemeral_5m_input_tokens": usage.written_5m_tokens,
            "ephemeral_1h_input_tokens": usage.written_1h_tokens,
        }
        return
    name = "input_tokens" if api == "responses" else "prompt_tokens"
    details = {"cached_tokens": 0, "cache_write_tokens": 0} | (shown.get(f"{name}_details") or {})
    if shown.get(name) == usage.prompt_tokens:  # else it is a running count for one prompt of a batch
        details |= {"cached_tokens": usage.read_tokens, "cache_write_tokens": usage.written_tokens}
    shown[f"{name}_details"] = details
