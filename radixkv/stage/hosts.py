"""The servers behind a router, and how it follows each."""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec
from yarl import URL

from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.core.placement import Placed, Replica

logger = logging.getLogger(__name__)

SILENCE_S = 15.0  # after this a host counts as hung, and its requests are given up
RETRY_S = 0.25
_CHECK_S = 5.0
_CHECK_TIMEOUT = aiohttp.ClientTimeout(60)  # SGLang's health check waits for the prefill in progress
_ALIVE_TIMEOUT = aiohttp.ClientTimeout(SILENCE_S)
_MOST_FRAME_BYTES = 1 << 30


@dataclass(eq=False, kw_only=True)
class Host(Replica):
    name: str
    url: URL
    foreign: bool = False  # not radixkv: it never gets the admin key
    status: wire.Status = field(default_factory=wire.Status)
    problem: str = "not reached yet"
    held_back: bool = False  # this router sends it nothing new
    caught_up: bool = False  # since it was last down, it has been offered the others' pins and named caches
    models: frozenset[str] = frozenset()
    requests: dict[int, Placed["Host"]] = field(default_factory=dict)  # this router's, by ticket
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each call in flight
    routed_total: int = 0
    failed_total: int = 0
    _others: list[int] = field(default_factory=list)  # queued tokens of each request that is not ours

    @property
    def state(self) -> str:
        return "down" if self.problem else "draining" if self.held_back else self.status.state

    @property
    def is_up(self) -> bool:
        """Whether it can answer, though it may be draining."""
        return not self.problem and self.status.state != "starting"

    def at(self, path: str) -> URL:
        """The URL of a path on this host, encoded as the client encoded it."""
        return URL(str(self.url).rstrip("/") + path, encoded=True)

    def lost(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning("%s is down: %s", self.name, problem)
        self.problem, self.caught_up = problem, False

    def heard(self, status: wire.Status, router: int) -> None:
        """Takes in a status. Tickets whose high bits are `router` are this router's, and counted already."""
        before = self.state
        self.status, self.problem = status, ""
        if self.state != before:
            logger.info("%s is %s", self.name, self.state)
        self.speeds, self.remote = status.speeds, status.identity if status.remote else ""
        self.view.needs_points = status.needs_points
        others = []
        for ticket, tokens in status.requests:
            if ticket >> 32 != router:
                others.append(tokens)
            elif placed := self.requests.get(ticket):
                placed.still_queued(tokens)
        self.queued_tokens += sum(others) - sum(self._others)
        self.running += len(others) - len(self._others)
        self._others = others

    def describe(self) -> JsonObject:
        return {
            "name": self.name,
            "url": str(self.url),
            "kind": "other" if self.foreign else "radixkv",
            "state": self.state,
            "problem": self.problem or None,
            "release": self.status.release or None,
            "role": self.status.role,
            "queued_tokens": self.queued_tokens,
            "running": self.running,
            "speeds": msgspec.structs.asdict(self.speeds),
            "routed_total": self.routed_total,
            "failed_total": self.failed_total,
            "known_blocks": self.view.blocks(),
        }


def parse_host(text: str, *, foreign: bool = False) -> Host:
    """Reads `[NAME=]URL`, as people paste it. Raises ValueError."""
    named = re.match(r"([^=:/]*)=", text)
    name, address = (named[1].strip(), text[named.end() :].strip()) if named else (None, text.strip())
    try:
        url = URL(address if "://" in address else f"http://{address}")
        valid = url.scheme in ("http", "https") and url.port and re.fullmatch(r"[\w.:-]+", url.raw_host or "")
    except ValueError:
        valid = False
    # Not echoed if it may hold a password.
    if not valid or url.user or url.password or url.query_string or url.fragment:
        shown = "an address" if "@" in text or "?" in text else quoted(text)
        raise ValueError(f"{shown} is not of the form [NAME=]http://HOST:PORT")
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise ValueError(f"{quoted(name)} is not a name: use up to 64 letters, digits, dots and dashes")
    url = url.with_path(url.path.rstrip("/").removesuffix("/v1"))
    return Host(name=name or url.raw_authority, url=url, foreign=foreign)


async def is_healthy(host: Host, session: aiohttp.ClientSession) -> bool:
    """Asks the host now. Its HTTP process can outlive its scheduler, so its reports prove too little."""
    if host.problem:
        return False
    try:
        async with session.get(host.at("/health"), timeout=_ALIVE_TIMEOUT, allow_redirects=False) as reply:
            return reply.status < 500
    except (aiohttp.ClientError, TimeoutError):
        return False


class _Refused(Exception):
    pass


async def follow(host: Host, session: aiohttp.ClientSession, admin: dict[str, str], router: int) -> None:
    """Keeps a host's state up to date until cancelled, connecting again whenever it must."""
    while True:
        try:
            await (_poll(host, session, router) if host.foreign else _stream(host, session, admin, router))
        except TimeoutError:
            host.lost("it has gone silent")
            for deadline in host.deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
        except (aiohttp.ClientError, asyncio.IncompleteReadError):
            host.lost("no connection")
        except _Refused as error:
            host.lost(str(error))
        except (msgspec.DecodeError, TypeError):
            host.lost("its reports are not in radixkv's format")
        await asyncio.sleep(RETRY_S)


async def _stream(host: Host, session: aiohttp.ClientSession, admin: dict[str, str], router: int) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
    url = host.at(wire.RESIDENCY_ROUTE)
    async with session.get(url, headers=admin, timeout=timeout, allow_redirects=False) as reply:
        if reply.status in (401, 403):
            raise _Refused("it wants its admin key; give the router that key in RADIXKV_ADMIN_KEY")
        if reply.status == 503:
            raise _Refused("it is shutting down")
        if reply.status != 200:
            raise _Refused(f"it answered {reply.status}; if it is not radixkv, register it with --server")
        host.view.apply(wire.Change(complete=True))
        while True:
            size = int.from_bytes(await reply.content.readexactly(wire.LENGTH_BYTES), "big")
            if size > _MOST_FRAME_BYTES:
                raise msgspec.DecodeError
            message = wire.decode(await reply.content.readexactly(size))
            if isinstance(message, wire.Change):
                host.view.apply(message)
            else:
                host.models = frozenset([message.model])
                host.heard(message, router)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


async def _poll(host: Host, session: aiohttp.ClientSession, router: int) -> None:
    """Checks a server that is not radixkv. The router has no key for it, so only a 5xx counts as down."""
    options: JsonObject = {"timeout": _CHECK_TIMEOUT, "allow_redirects": False}
    while True:
        async with session.get(host.at("/health"), **options) as reply:
            if reply.status >= 500:
                raise _Refused(f"/health answered {reply.status}")
        if host.problem:
            async with session.get(host.at("/v1/models"), **options) as reply:
                with suppress(msgspec.DecodeError):
                    listed = msgspec.json.decode(await reply.read(), type=_Models)
                    host.models = frozenset(model.id for model in listed.data)
        host.heard(wire.Status(state="ready"), router)
        await asyncio.sleep(_CHECK_S)
