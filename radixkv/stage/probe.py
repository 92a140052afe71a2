"""What a model server is and supports, found out by asking it for a few tokens."""

import secrets
import statistics
import time
from typing import Any

import httpx
import orjson

from radixkv.config.json_types import JsonObject

_MOST_REPLY_BYTES = 16 << 20
_KINDS = {"sglang": "SGLang", "vllm": "vLLM", "llamacpp": "llama.cpp"}
_VERSIONS = {"SGLang": "/server_info", "vLLM": "/version", "llama.cpp": "/props"}
_PREFIX_WORDS = 200
_WORDS = ("red", "blue", "green", "sea", "hill", "rain", "snow", "one", "two", "cat", "dog", "sun")
_TIMED_PAIRS = 5
_TELLING_RATIO = 0.6
_CACHED = (
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "prompt_cache_hit_tokens"),
    ("timings", "cache_n"),
)


class ProbeError(Exception):
    pass


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (KeyError, IndexError, TypeError):
        return None
    return value


class Probe:
    def __init__(self, client: httpx.Client, model: str | None) -> None:
        self._client, self._model = client, model

    def run(self) -> JsonObject:
        """Finds out what the server supports. Raises ProbeError, and httpx's errors."""
        status, models = self._call("/v1/models")
        if status in (401, 403):
            raise PermissionError
        if not isinstance(_at(models, "data"), list):
            raise ProbeError(f"/v1/models answered {status} with no list; is the server OpenAI-compatible?")
        self._model = self._model or _at(models, "data", 0, "id")
        engine = _KINDS.get(str(_at(models, "data", 0, "owned_by")), "OpenAI-compatible")
        about = self._call(_VERSIONS[engine])[1] if engine in _VERSIONS else None
        stats = self._call("/radixkv/stats")[1]
        hello = [{"role": "user", "content": "Hello"}]
        answers = {
            "chat": self._generate("/v1/chat/completions", messages=hello),
            "completions": self._generate("/v1/completions", prompt="Hello"),
            "messages": self._generate("/v1/messages", messages=hello),
            "responses": self._call("/v1/responses", input="Hello", max_output_tokens=16, store=False),
            "metrics": self._call("/metrics"),
        }
        supports = {name: status == 200 for name, (status, _) in answers.items()}
        if not (supports["chat"] or supports["completions"]):
            status, reply = answers["chat"]
            if status in (401, 403):
                raise PermissionError
            raise ProbeError(f"it generates no text for the model {self._model}: {status} {str(reply)[:200]}")
        supports["streaming"] = "data:" in str(self._send(supports["chat"], "Hello", stream=True)[0])
        ours = isinstance(_at(stats, "mode"), str)
        return {
            "server": "radixkv" if ours else engine,
            "engine": engine,
            "version": _at(about, "version") or _at(about, "build_info"),
            "model": self._model,
            "mode": _at(stats, "mode"),
            "release": _at(stats, "engine", "release"),
            "tiers": list(_at(stats, "tiers") or ()),
            "supports": supports,
            "prefix": self._reuse(supports["chat"]),
        }

    def _reuse(self, chat: bool) -> JsonObject:
        """Tests whether the server reuses a prefix: by its own count, or else by its times."""
        first_s, second_s = [], []
        for _ in range(_TIMED_PAIRS):
            prefix = " ".join([secrets.token_hex(8), *(secrets.choice(_WORDS) for _ in range(_PREFIX_WORDS))])
            first, seconds = self._send(chat, f"{prefix} One?")
            first_s.append(seconds)
            second, seconds = self._send(chat, f"{prefix} Two?")
            second_s.append(seconds)
            if (cached := _cached(second)) is not None:
                break
        tokens = _at(second, "usage", "prompt_tokens")
        times = {
            "first_ms": 1000 * statistics.median(first_s),
            "second_ms": 1000 * statistics.median(second_s),
        }
        salt = None
        if cached is None or not isinstance(tokens, int):
            reused, evidence = times["second_ms"] < _TELLING_RATIO * times["first_ms"], "time"
        else:
            # The chat template's own opening may be cached already.
            opening = _cached(first) or 0
            reused, evidence = cached - opening > (tokens - opening) / 2, "usage"
            if reused:
                status, salted = self._ask(chat, f"{prefix} Three?", cache_salt=secrets.token_hex(8))
                salt = status == 200 and (_cached(salted) or 0) <= opening
        found = {"reused": reused, "evidence": evidence, "prompt_tokens": tokens, "cached_tokens": cached}
        return found | times | {"cache_salt_isolates": salt}

    def _send(self, chat: bool, text: str, **fields: object) -> tuple[object, float]:
        started_s = time.perf_counter()
        status, reply = self._ask(chat, text, **fields)
        if status != 200 and not fields:
            raise ProbeError(f"it refused a prompt of {_PREFIX_WORDS} words: {status} {str(reply)[:200]}")
        return reply, time.perf_counter() - started_s

    def _ask(self, chat: bool, text: str, **fields: object) -> tuple[int, object]:
        if chat:
            return self._generate(
                "/v1/chat/completions", messages=[{"role": "user", "content": text}], **fields
            )
        return self._generate("/v1/completions", prompt=text, **fields)

    def _generate(self, route: str, **fields: object) -> tuple[int, object]:
        return self._call(route, max_tokens=1, **fields)

    def _call(self, route: str, **fields: object) -> tuple[int, object]:
        body = bytearray()
        json = {"model": self._model, **fields} if fields else None
        with self._client.stream("POST" if fields else "GET", route, json=json) as reply:
            for piece in reply.iter_bytes():
                body += piece
                if len(body) > _MOST_REPLY_BYTES:
                    raise ProbeError(f"{route} sent more than {_MOST_REPLY_BYTES >> 20} MiB")
        try:
            return reply.status_code, orjson.loads(body)
        except orjson.JSONDecodeError:
            return reply.status_code, body.decode(errors="replace")


def _cached(reply: object) -> int | None:
    return next((count for path in _CACHED if isinstance(count := _at(reply, *path), int)), None)
