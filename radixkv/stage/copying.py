"""Gives every replica of a model the newest version of each pin and named cache.

The router keeps none of them. It compares the replicas' versions and carries records across, so any number
of routers can do so at once.
"""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from radixkv.core import wire
from radixkv.stage import hosts as following
from radixkv.stage.hosts import Host
from radixkv.stage.relay import REPLICA_HEADER, Unanswered
from radixkv.tenancy import named

logger = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(30)
_CLIENT_WAITS_S = 5.0
_LEAST_PAUSE_S = 1.0
_MOST_PAUSE_S = 60.0  # between offers to a replica that declines

_Group = tuple[str, str]  # a model, and a kind of record


class _Declined(Exception):
    def __init__(self, message: str, *, answered: bool = True) -> None:
        super().__init__(message)
        self.answered = answered


class _Made(msgspec.Struct):
    name: str


def needed(hosts: list[Host], kind: str) -> list[Host]:
    """The replicas to ask about records of this kind: all but those that another can speak for."""
    current = [host for host in hosts if host.caught_up and kind in host.status.records]
    models = {host.status.model for host in current}
    digests = {host.status.records[kind] for host in current if host.state == "ready"}

    def is_covered(host: Host) -> bool:
        if host.caught_up:  # one that is draining may end at any moment
            return host.state == "draining" and host.status.records.get(kind) in digests
        if not host.status.model:  # we have never heard from it
            return bool(models)
        return host.status.model in models and kind in host.status.records

    return [host for host in hosts if not is_covered(host)]


class Copier:
    def __init__(self, hosts: list[Host], session: aiohttp.ClientSession, admin: dict[str, str]) -> None:
        self._hosts, self._session, self._admin = hosts, session, admin

    async def run(self) -> None:
        """Levels replicas whose digests differ, until cancelled. One that has just come up does not wait."""
        pauses: dict[_Group, tuple[float, float]] = {}  # how long, and until when
        while True:
            new = {host for host in self._hosts if host.is_up and not host.caught_up}
            for group, hosts in self._groups().items():
                pause_s, until_s = pauses.get(group, (0.0, 0.0))
                if len({host.status.records.get(group[1]) for host in hosts}) == 1:
                    pauses.pop(group, None)
                elif time.monotonic() > until_s or new.intersection(hosts):
                    level = await self._level(hosts, group[1])
                    pause_s = _LEAST_PAUSE_S if level else min(2 * pause_s + _LEAST_PAUSE_S, _MOST_PAUSE_S)
                    pauses[group] = pause_s, time.monotonic() + pause_s
            for host in new:
                host.caught_up = host.is_up
            await asyncio.sleep(following.RETRY_S)

    async def spread_change(self, request: web.Request, reply: web.StreamResponse) -> None:
        """If the request made, changed or deleted a named cache, copies that before the client is told.

        Raises Unanswered if the replica died first, since the others would then contradict its answer.
        """
        if not (request.path.startswith(named.ROUTES) and request.method != "GET" and reply.status == 200):
            return
        source = next((host for host in self._hosts if host.name == reply.headers.get(REPLICA_HEADER)), None)
        if source is None or "named" not in source.status.records:
            return
        query = {"kind": "named", "name": named.PREFIX + request.path.rstrip("/").rpartition("/")[2]}
        with suppress(msgspec.DecodeError, TimeoutError):  # `run` makes up for what is left undone
            if request.method == "POST" and isinstance(reply, web.Response):
                query["name"] = msgspec.json.decode(reply.text or "", type=_Made).name
            async with asyncio.timeout(_CLIENT_WAITS_S):
                try:
                    record = await self._call("GET", source, wire.RECORD_ROUTE, query)
                except _Declined as error:
                    if error.answered:
                        return
                    raise Unanswered(source, broke_off=True) from None
                others = set(self._groups().get((source.status.model, "named"), ())) - {source}
                copies = [self._call("PUT", host, wire.RECORD_ROUTE, query, record) for host in others]
                await asyncio.gather(*copies, return_exceptions=True)

    def _groups(self) -> dict[_Group, list[Host]]:
        groups: dict[_Group, list[Host]] = {}
        for host in self._hosts:
            for kind in host.status.records if host.is_up else ():
                groups.setdefault((host.status.model, kind), []).append(host)
        return groups

    async def _level(self, hosts: list[Host], kind: str) -> bool:
        """Copies to each host what it lacks, and returns whether all of that was taken."""
        versions: dict[Host, dict[str, float]] = {}
        newest: dict[str, float] = {}
        problems: dict[Host, Exception] = {}

        async def read(host: Host) -> None:
            try:
                listed = await self._call("GET", host, wire.VERSIONS_ROUTE, {"kind": kind})
                versions[host] = own = msgspec.json.decode(listed, type=dict[str, float])
                newest.update({name: at_s for name, at_s in own.items() if at_s > newest.get(name, -1.0)})
            except (_Declined, msgspec.DecodeError) as error:
                problems[host] = error

        async def fill(host: Host) -> None:
            for name, version_s in newest.items():
                if versions[host].get(name, -1.0) < version_s and host.is_up:
                    sources = [source for source, own in versions.items() if own.get(name) == version_s]
                    try:
                        await self._copy(kind, name, sources, host)
                    except _Declined as error:
                        problems[host] = error

        await asyncio.gather(*map(read, hosts))
        await asyncio.gather(*map(fill, versions))
        for host, problem in problems.items():
            logger.warning("%s may lack some pins or named caches: %r", host.name, str(problem))
        return not problems

    async def _copy(self, kind: str, name: str, sources: list[Host], target: Host) -> None:
        query = {"kind": kind, "name": name}
        source = next((host for host in sources if host.is_up), sources[0])
        record = await self._call("GET", source, wire.RECORD_ROUTE, query)
        await self._call("PUT", target, wire.RECORD_ROUTE, query, record)

    async def _call(
        self, method: str, host: Host, route: str, query: dict[str, str], body: bytes | None = None
    ) -> bytes:
        """Raises _Declined."""
        url = host.at(route).with_query(query)
        try:
            async with self._session.request(
                method, url, data=body, headers=self._admin, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                data = await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            raise _Declined(f"{host.name} did not answer", answered=False) from None
        if reply.status != 200:
            raise _Declined(f"{host.name} answered {reply.status}: {data[:300].decode(errors='replace')}")
        return data
