"""The router as an HTTP application: its own few routes, and where all others go."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import orjson
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes
from radixkv.core import wire
from radixkv.stage import control, totals
from radixkv.stage.broadcast import broadcast, is_for_all
from radixkv.stage.copying import Copier
from radixkv.stage.hosts import Host, follow
from radixkv.stage.keying import Keying
from radixkv.stage.members import Members
from radixkv.stage.proxy import Canary, Proxy
from radixkv.stage.relay import REPLICA_HEADER, Call, Unanswered, new_session, refusal
from radixkv.stage.request import read_request
from radixkv.stage.shadowing import Shadowing
from radixkv.stage.supervisor import Supervisor
from radixkv.tenancy.keyring import Keyring
from radixkv.traces.request_tokens import Tokenizer

_OWN_ROUTES = ("/radixkv/stats", "/metrics", control.ROUTE)
_OF_ONE_REPLICA = ("/radixkv/drain", "/radixkv/trace", wire.RESIDENCY_ROUTE)
_STATS_TIMEOUT = aiohttp.ClientTimeout(5)
_INLINE_BYTES = 256 << 10  # longer bodies are read off the event loop


@dataclass
class Router:
    hosts: list[Host]  # those that are there now
    admin_key: str = ""
    canary: Canary | None = None
    shadowing: Shadowing | None = None
    tokenizer: Tokenizer | None = None  # of the servers that are not radixkv
    most_body_bytes: int = 32 << 20
    services: list[Host] = field(default_factory=list)  # names in DNS, each address of which is a replica
    supervisor: Supervisor | None = None  # if the replicas are our own processes

    def runner(self, drain_s: float) -> web.AppRunner:
        app = web.Application(client_max_size=self.most_body_bytes)
        app.cleanup_ctx.append(self._running)
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        # A client that leaves cancels its handler. That closes the replica's connection, and SGLang aborts.
        return web.AppRunner(
            app, handler_cancellation=True, auto_decompress=False, access_log=None, shutdown_timeout=drain_s
        )

    async def _running(self, _: web.Application) -> AsyncIterator[None]:
        self._admin = {"authorization": f"Bearer {self.admin_key}"} if self.admin_key else {}
        self._keyring = Keyring({}, [self.admin_key])
        async with new_session() as self._session:
            block_tokens = self.shadowing.block_tokens if self.shadowing else DEFAULT_BLOCK_TOKENS
            self._keying = Keying(self._session, self._admin, self.tokenizer, block_tokens)
            self._proxy = Proxy(self.hosts, self._keying, self.canary, self.shadowing, self.admin_key)
            self._copier = Copier(self.hosts, self._session, self._admin)
            following = partial(follow, session=self._session, admin=self._admin, router=self._proxy.number)
            members = Members(self.hosts, self.services, following)
            self._control = control.Control(members, self._proxy, self.supervisor)
            tasks = [asyncio.create_task(job) for job in (members.run(), self._copier.run())]
            yield
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self.shadowing:
            self.shadowing.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path, name = request.path.rstrip("/"), request.headers.get(REPLICA_HEADER)
        own = path in _OWN_ROUTES or (path == "/radixkv/trace" and self.shadowing)
        named = next((host for host in self.hosts if host.name == name), None)
        # Naming a replica goes round draining, the canary's share and the cap on load.
        for_admin = own if name is None else not (named and named.foreign)
        matters = for_admin or any(host.foreign for host in self.hosts)
        as_admin = bool(matters and self._keyring.caller(request.headers))
        if for_admin and self.admin_key and not as_admin:
            return refusal(request, 401, "this needs the admin key")
        if name is not None and named is None:
            return refusal(request, 404, f"{REPLICA_HEADER} names no replica; `radixkv hosts` lists them")
        if name is None and path in ("/health", "/ready"):
            return web.Response() if self._proxy.ready() else refusal(request, 503, "no replica is ready")
        if name is None and own and path != control.ROUTE:
            return await self._own(path)
        try:
            if (request.content_length or 0) > self.most_body_bytes:
                raise web.HTTPRequestEntityTooLarge(self.most_body_bytes, 0)
            call = Call(self._session, request, await request.read(), as_admin)
        except web.HTTPRequestEntityTooLarge:
            return refusal(
                request, 413, f"the body is over the limit of {format_bytes(self.most_body_bytes)}"
            )
        try:
            return await self._forward(call, path, named)
        except Unanswered as error:
            if call.stream is None:
                cause = "failed with this request, which is not sent again" if error.broke_off else "is down"
                return refusal(request, 502, f"the replica {cause}")
            if request.transport is not None:
                request.transport.close()  # a stream that ended in order would pass for a whole answer
            return call.stream

    async def _forward(self, call: Call, path: str, named: Host | None) -> web.StreamResponse:
        request = call.request
        if named is None and path == control.ROUTE:
            return await self._control.handle(request, call.body)
        if named is not None and not named.foreign:
            return await call.relay(named, {}, (), lambda reply, piece: None)
        if named is None and path.startswith(_OF_ONE_REPLICA):
            return refusal(request, 400, f"this is for one replica; name it in the header {REPLICA_HEADER}")
        if named is None and is_for_all(request) and (replicas := [h for h in self.hosts if not h.foreign]):
            replies = await broadcast(call, replicas)
            if path == "/radixkv/reload" and replies.status not in (401, 403):
                self._keying.forget_roots()
            return replies
        read = partial(read_request, path, request.headers, call.body)
        wanted = await asyncio.to_thread(read) if len(call.body) > _INLINE_BYTES else read()
        reply = await self._proxy.send(call, wanted, named)
        await self._copier.spread_change(request, reply)
        return reply

    async def _own(self, path: str) -> web.Response:
        if path == "/metrics":
            registry = CollectorRegistry()
            registry.register(_Metrics(self.hosts))
            return web.Response(body=generate_latest(registry), content_type="text/plain", charset="utf-8")
        if path == "/radixkv/trace" and self.shadowing:
            return web.Response(body=await asyncio.to_thread(b"".join, self.shadowing.recorder.recent()))
        stats = totals.stage(await asyncio.gather(*map(self._described, self.hosts)))
        stats["router"] = {
            "expected_hit_tokens": self._proxy.held_tokens_total,
            "canary": self._proxy.canary._asdict() if self._proxy.canary else None,
        }
        return web.Response(body=orjson.dumps(stats), content_type="application/json")

    async def _described(self, host: Host) -> JsonObject:
        stats = None
        if host.foreign:
            stats = self.shadowing.snapshot(host.name) if self.shadowing else None
        elif host.state != "down":
            url = host.at(wire.STATS_ROUTE)
            try:
                async with self._session.get(url, headers=self._admin, timeout=_STATS_TIMEOUT) as reply:
                    stats = orjson.loads(await reply.read()) if reply.status == 200 else None
            except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError):
                pass
        return host.describe() | {"stats": stats}


class _Metrics(Collector):
    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts

    def collect(self) -> Iterator[Metric]:
        for name, text, value in (
            ("ready", "1 if the host takes new requests.", lambda host: host.state == "ready"),
            ("queued_tokens", "Tokens that wait for prefill.", lambda host: host.queued_tokens),
            ("running", "Requests in the host, from anywhere.", lambda host: host.running),
            ("requests_total", "Prompts that the host answered.", lambda host: host.routed_total),
            ("failures_total", "Calls to the host that broke off.", lambda host: host.failed_total),
        ):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"radixkv_router_{name}", text, labels=["host"])
            for host in self._hosts:
                family.add_metric([host.name], value(host))
            yield family
