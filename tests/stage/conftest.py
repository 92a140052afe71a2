"""Small real HTTP servers that stand where replicas would, to fail on demand, and a router before them."""

import asyncio
import threading
from array import array

import httpx
import msgspec
import pytest
from aiohttp import web
from yarl import URL

from radixkv.core import keys, wire
from radixkv.core.layout import KvLayout
from radixkv.stage import hosts
from radixkv.stage.router import Router
from tests.waiting import eventually

ADMIN = "admin-key"


class Stub:
    """`answer` handles whatever is not one of the router's own questions."""

    def __init__(self, run, name, address="127.0.0.1", port=0, **status):
        self.run, self.name, self.address, self.port = run, name, address, port
        self.status = wire.Status(**{"state": "ready", "keying": "k", "model": "m"} | status)
        self.seen, self.changes, self.silent, self.healthy = [], [], False, True
        self.start()

    def start(self):
        async def start():
            app = web.Application(client_max_size=1 << 30)
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(
                app, handler_cancellation=True, shutdown_timeout=0.01, auto_decompress=False
            )
            await self._runner.setup()
            await web.TCPSite(self._runner, self.address, self.port).start()
            self.port = self._runner.addresses[0][1]

        self.run(start())

    def stop(self):
        if self._runner.server:
            self.run(self._runner.cleanup())

    def hold(self, tokens, tier="gpu", key=None, point=False):
        """Reports a prompt's blocks, and with `point` a resume point after the last."""
        root = self._root(wire.RootQuery((("authorization", f"Bearer {key}"),) if key else ()))
        layout = KvLayout(16, (), lookahead_tokens=self.status.lookahead_tokens)
        ids = keys.of_prompt(root, array("q", tokens), layout, len(tokens))[:, 0]
        points = keys.point_ids(ids[-1:]).tobytes() if point else b""
        self.changes.append(wire.Change(**{tier: ids.tobytes() + points}))

    async def answer(self, request):
        return web.json_response({"from": self.name})

    def _root(self, scope):
        return keys.digest(self.status.keying, repr(scope.keys), scope.cache_salt)

    async def _handle(self, request):
        if request.path == wire.RESIDENCY_ROUTE:
            if request.headers.get("authorization") != f"Bearer {ADMIN}":
                return web.Response(status=401)
            stream, sent = web.StreamResponse(), 0
            await stream.prepare(request)
            while True:
                news = self.changes[sent:]
                sent += len(news)
                if not self.silent:
                    await stream.write(b"".join(map(wire.frame, [*news, self.status])))
                await asyncio.sleep(0.01)
        if request.path == wire.ROOT_ROUTE:
            scope = msgspec.json.decode(await request.read(), type=wire.RootQuery)
            return web.json_response({"root": self._root(scope).hex()})
        if request.path == "/health" and "authorization" not in request.headers:
            return web.Response(status=200 if self.healthy else 503)
        if request.path == wire.TOKENIZER_ROUTE:
            return web.Response(body=msgspec.msgpack.encode({}))
        self.seen.append((request, await request.read()))
        return await self.answer(request)


class Rig:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stops = []

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def stub(self, name, **status):
        stub = Stub(self.run, name, **status)
        self._stops.append(stub.stop)
        return stub

    def router(self, *stubs, foreign=(), admin_key=ADMIN, wait=True, **options):
        """A client of a new router. Its `hosts` are the router's, by name."""
        known = {
            stub.name: hosts.Host(
                name=stub.name, url=URL(f"http://127.0.0.1:{stub.port}"), foreign=stub in foreign
            )
            for stub in (*stubs, *foreign)
        }

        router = Router(list(known.values()), admin_key, **options)

        async def start():
            runner = router.runner(0.01)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        runner = self.run(start())
        client = httpx.Client(base_url=f"http://127.0.0.1:{runner.addresses[0][1]}", timeout=60, verify=False)
        client.hosts, client.admin = known, {"authorization": f"Bearer {admin_key}"}
        client.router = router
        self._stops += [lambda: self.run(runner.cleanup()), client.close]
        if wait:
            eventually(lambda: all(host.state != "down" for host in known.values()))
            eventually(lambda: client.get("/health").is_success)
        return client

    def close(self):
        for stop in reversed(self._stops):
            stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(hosts, "RETRY_S", 0.02)
    rig = Rig()
    yield rig
    rig.close()
