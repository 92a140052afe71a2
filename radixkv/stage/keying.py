"""A request as the block ids that a replica would give it.

Only a replica knows exactly which tokens it makes of a text, so one is asked. Token ids need no asking.
"""

import asyncio
import secrets
import time
from array import array
from contextlib import suppress

import aiohttp
import msgspec
import numpy as np

from radixkv.core import keys, wire
from radixkv.core.layout import KvLayout
from radixkv.core.placement import KeyedPrompt
from radixkv.stage.block_ids import BlockIds, packed
from radixkv.stage.hosts import Host
from radixkv.stage.request import RoutedRequest
from radixkv.traces.request_log import LoggedRequest
from radixkv.traces.request_tokens import EstimatingTokenizer, Tokenizer

_MOST_ROOTS = 65_536
_ROOT_LIFE_S = 60.0  # a restart may have moved a key to another tenant
_ROOT_TIMEOUT = aiohttp.ClientTimeout(2)
_INLINE_BYTES = 16 << 10  # longer prompts are estimated and hashed off the event loop
_MOST_TOKENISED_BYTES = 8 << 20
_RENDER_TIMEOUT_S, _RENDER_S_PER_BYTE = 3.0, 2e-6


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
        self._foreign, self._block_tokens = foreign, block_tokens
        self._roots: dict[bytes, tuple[bytes | None, float]] = {}
        self._ids = BlockIds()
        self._secret = secrets.token_bytes(16)

    def forget_roots(self) -> None:
        """Call it when a key may have moved to another tenant."""
        self._roots.clear()

    async def offers(self, hosts: list[Host], asked: RoutedRequest) -> list[tuple[Host, KeyedPrompt]]:
        prompts: dict[tuple[object, ...], KeyedPrompt] = {}
        kinds = {
            h: (h.foreign, h.status.model, h.status.rendering, h.status.release, h.status.keying)
            for h in hosts
        }
        for host in sorted(hosts, key=lambda host: host.running):  # the idlest of each kind is asked
            if kinds[host] not in prompts:
                prompts[kinds[host]] = await self._prompt(host, asked)
        return [(host, prompts[kinds[host]]) for host in hosts]

    async def _prompt(self, host: Host, asked: RoutedRequest) -> KeyedPrompt:
        size = self._block_tokens if host.foreign else host.status.block_tokens
        layout = KvLayout(size, (), lookahead_tokens=host.status.lookahead_tokens)
        unread, prompt = KeyedPrompt((), 0, size), asked.prompt
        # The root comes first, so that a key which the replica refuses costs no tokenising.
        if prompt is None or (root := await self._root(host, asked.scope)) is None:
            return unread
        if asked.media:
            root = keys.digest(root, asked.media)
        try:
            if isinstance(prompt.prompt, list):
                return self._keyed(packed(prompt.prompt), root, layout)
            tokens = await self._tokens(host, asked, prompt)
            if len(asked.data) <= _INLINE_BYTES:
                return self._keyed(tokens, root, layout)
            return await asyncio.to_thread(self._keyed, tokens, root, layout)
        except (ValueError, TypeError, OverflowError):
            return unread

    def _keyed(self, tokens: array, root: bytes, layout: KvLayout) -> KeyedPrompt:
        return KeyedPrompt(self._ids.of(root, tokens, layout), len(tokens), layout.block_tokens)

    async def _tokens(self, host: Host, asked: RoutedRequest, prompt: LoggedRequest) -> array:
        """The host's tokens if they can be had, and else an estimate, whose ids are only ever guesses."""
        if len(asked.data) <= _MOST_TOKENISED_BYTES:
            with suppress(aiohttp.ClientError, TimeoutError, ValueError):
                if host.foreign and self._foreign is not None:
                    return await asyncio.to_thread(_tokenised, prompt, self._foreign)
                if rendering := host.status.rendering:
                    if rendering not in asked.rendered:
                        asked.rendered[rendering] = await self._rendered(host, prompt.route, asked.data)
                    return asked.rendered[rendering]
        if len(asked.data) <= _INLINE_BYTES:
            return _tokenised(prompt, self._estimate)
        return await asyncio.to_thread(_tokenised, prompt, self._estimate)

    async def _rendered(self, host: Host, route: str, data: bytes) -> array:
        url = host.at(wire.RENDER_ROUTE).with_query(route=route)
        async with asyncio.timeout(_RENDER_TIMEOUT_S + _RENDER_S_PER_BYTE * len(data)) as deadline:
            host.deadlines.add(deadline)  # it is cut short if the host goes silent
            try:
                async with self._session.post(
                    url, data=data, headers=self._admin, allow_redirects=False, raise_for_status=True
                ) as reply:
                    return array("q", np.frombuffer(await reply.read(), "<u4").astype(np.int64).tobytes())
            finally:
                host.deadlines.discard(deadline)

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


def _tokenised(request: LoggedRequest, tokenizer: Tokenizer) -> array:
    return packed(tokenizer.tokens(request)[0])
