"""Sends streamed chat completions to an OpenAI-compatible server, and times them."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import httpx
import msgspec
from aiohttp.http import HttpProcessingError

from radixkv.config.json_types import JsonObject
from radixkv.harness.options import Refusal

API_KEY_VARIABLE = "RADIXKV_API_KEY"
_TIMEOUT_S = 600
_TIERS = {"device": "gpu", "host": "host-memory", "storage": "storage"}


class Ask(NamedTuple):
    prompt: str
    new_tokens: int
    background: bool = False
    key: str | None = None  # a tenant's, in place of the endpoint's own


@dataclass
class Sample:
    background: bool = False
    error: str | None = None
    first_token_s: float = 0.0
    total_s: float = 0.0
    answer: str = ""
    # None where the server does not say.
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    cached_tokens: int | None = None
    tiers: dict[str, int] | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _ChunkChoice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Tiers(msgspec.Struct):
    device: int | None = None
    host: int | None = None
    storage: int | None = None


class _Extension(msgspec.Struct):
    cached_tokens_details: _Tiers | None = None


class _Chunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    sglext: _Extension | None = None
    error: object = None


def _take(sample: Sample, chunk: _Chunk, elapsed_s: float) -> None:
    if chunk.error:
        raise ValueError(chunk.error)
    for choice in chunk.choices or ():
        text = choice.delta.content or choice.delta.reasoning_content or choice.delta.reasoning
        if text or choice.finish_reason:  # a chunk with only the role may come before any work
            sample.answer += text or ""
            sample.first_token_s = sample.first_token_s or elapsed_s
            sample.total_s = elapsed_s
        if choice.finish_reason:
            sample.error = "aborted by the server" if choice.finish_reason == "abort" else None
    if usage := chunk.usage:
        sample.prompt_tokens, sample.new_tokens = usage.prompt_tokens, usage.completion_tokens
        sample.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
    if chunk.sglext and (tiers := chunk.sglext.cached_tokens_details):
        sample.tiers = {name: getattr(tiers, key) or 0 for key, name in _TIERS.items()}


class Endpoint:
    def __init__(
        self, address: str, model: str | None = None, key: str | None = None, speed: float = 1
    ) -> None:
        """Takes `host:port`, a client's base URL or the chat route. Asks the server what it serves.

        A modelled server's time runs `speed` times faster than ours, and all times here are the server's.
        """
        self._speed = speed
        key = os.environ.get(API_KEY_VARIABLE, "").strip() if key is None else key
        if not (key.isascii() and key.isprintable()):
            raise Refusal(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot")
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        unpooled = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(headers=self._headers, timeout=30, trust_env=False, limits=unpooled)
        address = address.strip()
        try:
            url = httpx.URL(address if "://" in address else f"http://{address}")
        except httpx.InvalidURL as error:
            raise Refusal(f"not a server's address: {error}") from None
        path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.url = f"{url.scheme}://{url.netloc.decode()}{path}"  # without any password
        listed = self._first_model()
        self.model = model or listed.get("id")
        if not isinstance(self.model, str):
            raise Refusal(f"{self.url}/v1/models lists no model; name one with --model")
        # Other servers may refuse a field that they do not know.
        self._extras = {"return_cached_tokens_details": True} if listed.get("owned_by") == "sglang" else {}

    def now_s(self) -> float:
        return time.perf_counter() * self._speed

    def _first_model(self) -> JsonObject:
        try:
            reply = self._http.get(f"{self.url}/v1/models")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise Refusal(f"cannot reach {self.url}: {error}") from None
        if reply.status_code in (401, 403):
            raise Refusal(f"{self.url} wants a valid API key; put it in {API_KEY_VARIABLE}")
        with suppress(ValueError, LookupError, TypeError):
            return dict(reply.json()["data"][0])
        return {}

    def metrics(self) -> str:
        """Prometheus's text, or nothing."""
        with suppress(httpx.HTTPError):
            return self._http.get(f"{self.url}/metrics", follow_redirects=True).raise_for_status().text
        return ""

    def send(
        self, asks: Sequence[Ask], *, clients: int = 1, times_s: Sequence[float] | None = None
    ) -> list[Sample]:
        """Keeps `clients` requests in flight, or sends each at its time however many are waiting."""
        return asyncio.run(self._send_all(asks, clients, times_s))

    async def _send_all(
        self, asks: Sequence[Ask], clients: int, times_s: Sequence[float] | None
    ) -> list[Sample]:
        seats, started = asyncio.Semaphore(clients), self.now_s()

        async def in_turn(ask: Ask) -> Sample:
            async with seats:
                return await self._send(session, ask, self.now_s())

        async def on_time(ask: Ask, due: float) -> Sample:
            # Timed from when it was due, so that a late client cannot hide a queue.
            await asyncio.sleep((due - self.now_s()) / self._speed)
            return await self._send(session, ask, due)

        async with aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # servers close at 5 s
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
        ) as session:
            if times_s is None:
                return await asyncio.gather(*map(in_turn, asks))
            return await asyncio.gather(*map(on_time, asks, (started + time_s for time_s in times_s)))

    async def _send(self, session: aiohttp.ClientSession, ask: Ask, started: float) -> Sample:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": ask.prompt}],
            "max_tokens": ask.new_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sample = Sample(ask.background, error="the reply was not a finished stream of chat chunks")
        route = f"{self.url}/v1/chat/completions"
        headers = {"authorization": f"Bearer {ask.key}"} if ask.key else None
        try:
            async with session.post(
                route, json=body | self._extras, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    text = (await reply.content.read(300)).decode(errors="replace")
                    raise ValueError(f"status {reply.status}: {text}")
                async for line in reply.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                        _take(sample, msgspec.json.decode(data, type=_Chunk), self.now_s() - started)
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError, RecursionError) as error:
            sample.error = str(error)[:300] or f"no answer in {_TIMEOUT_S} s"
        if (
            self._extras
            and sample.prompt_tokens is not None
            and not sample.cached_tokens
            and not sample.tiers
        ):
            sample.tiers = dict.fromkeys(_TIERS.values(), 0)  # SGLang leaves out the details of a miss
        return sample
