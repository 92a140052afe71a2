"""The HTTP process's state, with schedulers that a test plays over the real event socket."""

import asyncio
import uuid

import httpx
import pytest
from fastapi import FastAPI

from radixkv.config import Settings
from radixkv.core import commands, link, messages
from radixkv.core.layout import KvLayout
from radixkv.server import routes
from radixkv.server.flush import FlushMiddleware
from radixkv.server.gate import AuthGate
from radixkv.server.middleware import ContextMiddleware
from radixkv.server.state import ServerState


class Schedulers:
    """`results` has, for a type of command, each group's list of its ranks' results."""

    def __init__(self, settings, started):
        self.told, self.results = [], {}
        self.server = server = ServerState(settings, self._receive)
        self._senders = [link.Sender(group) for group in range(started.groups)]
        app = FastAPI(routes=routes.of(server))
        app.post("/flush_cache")(lambda: "flushed")
        layers = ContextMiddleware(FlushMiddleware(app, server.channel), server)
        server.gate = AuthGate({}, app.routes, (), lambda *_: "")
        gated = server.gate.around(layers)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(gated), base_url="http://replica")
        self.send(0, started)

    def send(self, group, *events):
        self._senders[group].send(*events)
        self.server.channel.drain()

    def _receive(self, text, serial):
        self.told.append(command := commands.decode(text))
        for group in reversed(range(len(self._senders))) if serial else ():
            reply = messages.Reply(serial, self.results[type(command)][group])
            # One group answers at once, and each of the others a little later.
            asyncio.get_running_loop().call_later(
                0.01 * (len(self._senders) - group), self.send, group, reply
            )


@pytest.fixture
def start(tmp_path, monkeypatch):
    address, started = f"inproc://{uuid.uuid4().hex}", []
    monkeypatch.setattr(link, "address", lambda: address)

    def start(mode="prod", layout=None, tenants=None, **engine):
        cache = {"mode": mode, "nvme": {"path": tmp_path, "size": "1GiB"}, "log": tmp_path / "log.jsonl"}
        settings = {"model": "a/b", "state": tmp_path, "kv-cache": cache, "tenants": tenants or {}}
        capacities = {"gpu": 4096, "host-memory": 8192, "nvme": 65_536}
        event = messages.Started(layout or KvLayout.plain(16, 100), 4096, capacities, **engine)
        started.append(Schedulers(Settings.model_validate(settings), event))
        return started[-1]

    yield start
    for schedulers in started:
        assert schedulers.server.guard.errors == 0
        schedulers.server.close()
