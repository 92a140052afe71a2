"""Takes a request to the host that should answer it."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp
from aiohttp import web

from radixkv.config import roles
from radixkv.core import wire
from radixkv.core.placement import KeyedPrompt, Placed, place
from radixkv.stage.copying import needed
from radixkv.stage.hosts import Host
from radixkv.stage.keying import Keying
from radixkv.stage.relay import Call, Unanswered, refusal
from radixkv.stage.request import RoutedRequest
from radixkv.stage.shadowing import Shadowing
from radixkv.tenancy.named import PREFIX as CACHE_PREFIX
from radixkv.tenancy.named import ROUTES as CACHE_ROUTES

_ATTEMPTS = 3
_UNAVAILABLE = (502, 503)
_MOST_HOMES = 100_000
_STORED_ID = re.compile(rb'"(?:id": ?"(resp_\w{1,200})|name": ?"cachedContents/([\w-]{1,200}))"')

Offers = list[tuple[Host, KeyedPrompt]]


class Canary(NamedTuple):
    release: str
    share: float

    @classmethod
    def parse(cls, text: str) -> "Canary":
        """Reads `RELEASE=N%`. Raises ValueError."""
        found = re.fullmatch(r"\s*([\w.-]+)\s*=\s*([0-9]+(?:\.[0-9]+)?)\s*%\s*", text.lower(), re.ASCII)
        if not found or float(found[2]) > 100:
            raise ValueError("expected a release id from `radixkv hosts` and a share, as in 3f2a9c=10%")
        return cls(found[1], float(found[2]) / 100)


class Proxy:
    def __init__(
        self,
        hosts: list[Host],
        keying: Keying,
        canary: Canary | None,
        shadowing: Shadowing | None,
        admin_key: str,
    ) -> None:
        self._hosts, self._keying, self.canary, self._shadowing = hosts, keying, canary, shadowing
        self._admin_key = admin_key
        self.number = secrets.randbelow(2**24) + 1  # tells this router's tickets from others'
        self._serials = itertools.count()
        self._homes: dict[str, str] = {}  # the host of each stored response and named cache; only a shortcut
        self.held_tokens_total = 0

    async def send(self, call: Call, asked: RoutedRequest, named: Host | None) -> web.StreamResponse:
        """Relays a request. Raises Unanswered if a host failed, and no other may be tried."""
        if named is not None:
            with self._placed(await self._keying.offers([named], asked)) as leg:
                return await self._relay(call, leg, ())
        if asked.stored:
            return await self._find(call, asked, asked.stored.rpartition("/")[2])
        failed: set[Host] = set()
        last = None
        for _ in range(_ATTEMPTS):
            hosts = self._side(self._serving(asked.scope.model or "", self.ready(failed)), asked)
            if not hosts:
                break
            try:
                return await self._attempt(call, asked, hosts, failed)
            except Unanswered as error:
                if not await call.may_repeat(error):
                    raise
                failed.add(error.host)
                last = error.reply if error.reply is not None else last
        if last is not None:
            return last
        if failed:
            return refusal(call.request, 502, "no replica answered")
        return refusal(call.request, 503, "no replica is ready")

    def ready(self, failed: Container[Host] = (), *, prefill: bool = False) -> list[Host]:
        hosts = [host for host in self._hosts if host.state == "ready" and host not in failed]
        return [host for host in hosts if (host.status.role == "prefill") == prefill]

    def _serving(self, model: str, hosts: list[Host]) -> list[Host]:
        """The hosts that serve a model; all of them, if none lists it."""
        names = {model, model.partition(":")[0]}
        if any(host.models & names for host in self._hosts):
            return [host for host in hosts if host.models & names or not host.models]
        return hosts

    def _side(self, hosts: list[Host], asked: RoutedRequest) -> list[Host]:
        if self.canary is None:
            return hosts
        release, share = self.canary
        chosen = asked.draw() < share
        return [host for host in hosts if (host.status.release == release) == chosen] or (
            hosts if share else []
        )

    async def _attempt(
        self, call: Call, asked: RoutedRequest, hosts: list[Host], failed: set[Host]
    ) -> web.StreamResponse:
        offers = await self._keying.offers(hosts, asked)
        # Keying takes time, in which a replica may have begun to drain.
        with self._placed([offer for offer in offers if offer[0].state == "ready"] or offers) as leg:
            status, tokens = leg.host.status, leg.prompt.tokens
            if status.role == "decode" and tokens and roles.needs_prefill(tokens, leg.placed.held_tokens):
                able = [h for h in self.ready(failed, prefill=True) if h.status.identity == status.identity]
                if offers := await self._keying.offers(self._side(able, asked), asked):
                    with self._placed(offers) as prefill:
                        return await self._pair(call, prefill, leg)
            return await self._relay(call, leg, _UNAVAILABLE)

    async def _pair(self, call: Call, prefill: "_Leg", decode: "_Leg") -> web.StreamResponse:
        """Sends a request to both replicas. It ends if the prefill one fails, as the other would wait."""
        host = prefill.host
        pair = roles.paired_headers(host.url.raw_host or "", host.status.bootstrap_port or 0, self._admin_key)
        decode.headers |= pair
        decode.placed.still_queued(0)
        computing = asyncio.create_task(call.fetch(host, prefill.headers | pair))
        answering = asyncio.create_task(self._relay(call, decode, _UNAVAILABLE))
        try:
            await asyncio.wait([computing, answering], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done() and call.stream is None:
                reply = computing.result()
                if reply.status >= 400:
                    if reply.status in _UNAVAILABLE:
                        raise Unanswered(host, reply)
                    return reply
            prefill.placed.still_queued(0)
            return await answering
        finally:
            if decode.computed:
                prefill.answered()
            computing.cancel()
            answering.cancel()
            await asyncio.gather(computing, answering, return_exceptions=True)

    async def _find(self, call: Call, asked: RoutedRequest, name: str) -> web.StreamResponse:
        """Asks each replica in turn for a stored response or cache, until one does not answer 404."""
        hosts = [host for host in self._hosts if host.status.role != "prefill"]
        home, elsewhere = self._homes.get(name), (404, *_UNAVAILABLE)
        hosts.sort(key=lambda host: (host.name != home, host.running))
        is_cache = (asked.stored or "").startswith(CACHE_PREFIX) or call.request.path.startswith(CACHE_ROUTES)
        if is_cache:
            # Each replica has a copy, so the request can keep to the rules that others do.
            best = self._side(self._serving(asked.scope.model or "", self.ready()), asked)
            hosts = sorted(needed(hosts, "named"), key=lambda host: host not in best)
        missing, silent = None, set()
        for host in hosts:
            try:
                if host.state == "down":
                    raise Unanswered(host)
                with self._placed(await self._keying.offers([host], asked)) as leg:
                    reply = await self._relay(call, leg, elsewhere)
                if reply.status < 400:
                    self._remember(name, host)
                return reply
            except Unanswered as error:
                if not await call.may_repeat(error):
                    raise
                if error.reply is not None and error.reply.status == 404:
                    missing = error.reply
                else:
                    silent.add(host)
        if missing is not None and silent.isdisjoint(needed(hosts, "named") if is_cache else hosts):
            return missing
        return refusal(call.request, 503, "the replica that may hold this response or cache is not answering")

    def _remember(self, name: str, host: Host) -> None:
        if len(self._homes) >= _MOST_HOMES:
            self._homes.clear()
        self._homes[name] = host.name

    @contextmanager
    def _placed(self, offers: Offers) -> Iterator["_Leg"]:
        placed = place(offers)
        host, ticket = placed.replica, self.number << 32 | next(self._serials) % 2**32
        leg = _Leg(placed, dict(offers)[host], ticket)
        host.requests[ticket] = placed
        try:
            yield leg
        finally:
            del host.requests[ticket]
            placed.end(computed=leg.computed)

    async def _relay(self, call: Call, leg: "_Leg", elsewhere: Container[int]) -> web.StreamResponse:
        host, watch = leg.host, None

        def seen(reply: aiohttp.ClientResponse, piece: bytes) -> None:
            nonlocal watch
            if call.stream is None and reply.ok:
                leg.answered(computed=reply.headers.get("x-radixkv-semantic-cache") != "hit")
                self.held_tokens_total += leg.placed.held_tokens
                if found := _STORED_ID.search(piece, 0, 512):
                    self._remember((found[1] or found[2]).decode(), host)
                if host.foreign and self._shadowing and leg.prompt.tokens:
                    watch = self._shadowing.begin(host.name, leg.prompt, leg.sent_s)
            if watch:
                watch.seen(piece)

        try:
            return await call.relay(host, leg.headers, elsewhere, seen)
        finally:
            if watch:
                watch.end()


class _Leg:
    def __init__(self, placed: Placed[Host], prompt: KeyedPrompt, ticket: int) -> None:
        self.placed, self.host, self.prompt = placed, placed.replica, prompt
        # Of a prompt that we could not read, such as a batch, the replica counts every token.
        expected = f" {placed.queued_tokens}" if prompt.tokens else ""
        self.headers = {} if self.host.foreign else {wire.TICKET_HEADER: f"{ticket}{expected}"}
        self.sent_s = time.monotonic()
        self.computed = False

    def answered(self, *, computed: bool = True) -> None:
        self.computed = computed
        self.host.routed_total += bool(self.prompt.tokens)
        self.placed.still_queued(0)
