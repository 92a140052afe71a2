"""A request as the block ids that a replica would give it."""

import asyncio
import logging
import secrets
import tempfile
import time
from array import array
from pathlib import Path

import aiohttp
import msgspec

from radixkv.core import keys, wire
from radixkv.core.layout import KvLayout
from radixkv.core.placement import KeyedPrompt
from radixkv.stage.hosts import Host
from radixkv.stage.request import RoutedRequest, as_seen_by
from radixkv.traces.lines import TraceError
from radixkv.traces.request_log import LoggedRequest
from radixkv.traces.request_tokens import EstimatingTokenizer, ModelTokenizer, Tokenizer

logger = logging.getLogger(__name__)

_MOST_ROOTS = 65_536
_ROOT_LIFE_S = 60.0  # a restart may have moved a key to another tenant
_ROOT_TIMEOUT = aiohttp.ClientTimeout(2)
_INLINE_BYTES = 16 << 10  # longer prompts are tokenised off the event loop
_MOST_TOKENISED_BYTES = 8 << 20


class _Root(msgspec.Struct):
    root: str | None


class Keying:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        admin: dict[str, str],
        foreign: Tokenizer | None,
        block_tokens: int,
    ) -> None:
        """`foreign` and `block_tokens` are for the servers that are not radixkv."""
        self._session, self._admin = session, admin
        self._estimate = EstimatingTokenizer()
        self._foreign, self._block_tokens = foreign or self._estimate, block_tokens
        self._tokenizers: dict[str, asyncio.Task[Tokenizer]] = {}
        self._roots: dict[bytes, tuple[bytes | None, float]] = {}
        self._secret = secrets.token_bytes(16)

    def load(self, host: Host) -> asyncio.Task[Tokenizer]:
        name = host.status.release or host.status.model
        if name not in self._tokenizers:
            self._tokenizers[name] = asyncio.create_task(self._fetch(host, name))
        return self._tokenizers[name]

    def knows(self, host: Host) -> bool:
        return host.foreign or self.load(host).done()

    async def offers(self, hosts: list[Host], asked: RoutedRequest) -> list[tuple[Host, KeyedPrompt]]:
        prompts: dict[tuple[object, ...], KeyedPrompt] = {}
        kinds = [(h.foreign, h.status.model, h.status.release, h.status.keying) for h in hosts]
        for host, kind in zip(hosts, kinds, strict=True):
            if kind not in prompts:
                prompts[kind] = await self._prompt(host, asked)
        return [(host, prompts[kind]) for host, kind in zip(hosts, kinds, strict=True)]

    async def _prompt(self, host: Host, asked: RoutedRequest) -> KeyedPrompt:
        size = self._block_tokens if host.foreign else host.status.block_tokens
        layout = KvLayout(size, (), lookahead_tokens=host.status.lookahead_tokens)
        unread = KeyedPrompt((), 0, size)
        # The root comes first, so that a key which the replica refuses costs no tokenising.
        if asked.prompt is None or (root := await self._root(host, asked.scope)) is None:
            return unread
        if asked.media:
            root = keys.digest(root, asked.media)
        tokenizer = self._foreign
        if not host.foreign:
            loading = self.load(host)
            tokenizer = loading.result() if loading.done() else self._estimate
        if asked.size_bytes > _MOST_TOKENISED_BYTES:
            tokenizer = self._estimate
        prompt = as_seen_by(host.status, asked.prompt)
        try:
            if asked.size_bytes <= _INLINE_BYTES or isinstance(prompt.prompt, list):
                return _keyed(prompt, tokenizer, root, layout)
            return await asyncio.to_thread(_keyed, prompt, tokenizer, root, layout)
        except (ValueError, TypeError, OverflowError):
            return unread

    async def _root(self, host: Host, scope: wire.RootQuery) -> bytes | None:
        question = ascii(scope)
        own = keys.digest(self._secret, host.status.keying, question)
        if not host.status.keying:
            return own  # these ids are only ever guesses
        root, until_s = self._roots.get(own, (None, 0.0))
        if until_s < time.monotonic():
            try:
                async with self._session.post(
                    host.at(wire.ROOT_ROUTE),
                    data=msgspec.json.encode(scope),
                    headers=self._admin,
                    timeout=_ROOT_TIMEOUT,
                    allow_redirects=False,
                ) as reply:
                    answer = msgspec.json.decode(await reply.read(), type=_Root).root
            except (aiohttp.ClientError, TimeoutError, ValueError):
                return root or own
            if len(self._roots) >= _MOST_ROOTS:
                self._roots.clear()
            root = bytes.fromhex(answer) if answer else None
            self._roots[own] = root, time.monotonic() + _ROOT_LIFE_S
        return root

    async def _fetch(self, host: Host, name: str) -> Tokenizer:
        url, timeout = host.at(wire.TOKENIZER_ROUTE), aiohttp.ClientTimeout(60)
        try:
            async with self._session.get(
                url, headers=self._admin, timeout=timeout, allow_redirects=False
            ) as reply:
                files = msgspec.msgpack.decode(await reply.read(), type=dict[str, bytes])
            return await asyncio.to_thread(_tokenizer, files) if files else self._estimate
        except (aiohttp.ClientError, TimeoutError):
            del self._tokenizers[name]  # the next request asks again
        except (TraceError, OSError, msgspec.DecodeError) as error:
            logger.warning("%s: text will be placed by where it went before: %s", host.name, error)
        return self._estimate


def _tokenizer(files: dict[str, bytes]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, Path(name).name).write_bytes(data)
        return ModelTokenizer(folder)


def _keyed(request: LoggedRequest, tokenizer: Tokenizer, root: bytes, layout: KvLayout) -> KeyedPrompt:
    tokens = array("q", tokenizer.tokens(request)[0])
    ids = keys.of_prompt(root, tokens, layout, layout.blocks_in(len(tokens)))[:, 0]
    return KeyedPrompt(ids.tolist(), len(tokens), layout.block_tokens)
