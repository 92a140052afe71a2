"""A router whose replicas join, leave, die and restart while it serves."""

import asyncio
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from radixkv.cli import replicas
from radixkv.stage import members, supervisor
from radixkv.stage.hosts import parse_host
from tests.waiting import eventually


@pytest.fixture
def change(cli, monkeypatch):
    monkeypatch.setenv("RADIXKV_API_KEY", "admin-key")
    monkeypatch.setattr(replicas, "_POLL_S", 0.01)
    return lambda router, *words, **options: cli("replicas", *words, "--router", router.base_url, **options)


def served_by(router, number=0):
    reply = router.post("/generate", json={"input_ids": [number] * 64})
    return reply.raise_for_status().headers["x-radixkv-replica"]


def states(router):
    return {host.name: host.state for host in list(router.router.hosts)}


def held(stub):
    """Makes the stub's answers wait for the event."""
    release = threading.Event()

    async def answer(request):
        await asyncio.to_thread(release.wait, 60)
        return web.json_response({})

    stub.answer = answer
    return release


def test_a_replica_joins_and_another_leaves_once_its_request_has_ended(rig, change):
    old, new = rig.stub("old"), rig.stub("new")
    router, release = rig.router(old), held(old)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(served_by, router)
        eventually(lambda: old.seen)
        for _ in range(2):
            change(router, "add", f"new=127.0.0.1:{new.port}")
        leaving = pool.submit(router.patch, "/radixkv/replicas", json={"remove": "old"}, headers=router.admin)
        eventually(lambda: states(router) == {"old": "draining", "new": "ready"})
        assert (served_by(router), leaving.done()) == ("new", False)
        release.set()
        assert (running.result(), leaving.result().json()) == ("old", {"removed": "old"})
    assert list(router.post("/flush_cache", headers=router.admin).json()["replicas"]) == ["new"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add a=127.0.0.1:1", "a is at"),
        ("add ftp://127.0.0.1:1", "not of the form"),
        ("remove aa", "no replica"),
        ("drain b", "names no replica"),
        ("drain é", "not a replica's name"),
        ("canary abc=101%", "as in"),
        ("restart", "only `radixkv stage`"),
    ],
)
def test_a_bad_change_is_refused_with_its_cause(rig, change, words, cause):
    router = rig.router(rig.stub("a"))
    assert cause in change(router, *words.split(), exit_code=2)
    assert states(router) == {"a": "ready"}


def test_a_change_needs_the_admin_key_and_one_known_field(rig):
    router = rig.router(rig.stub("a"))
    assert router.patch("/radixkv/replicas", json={"remove": "a"}).status_code == 401
    assert router.post("/radixkv/replicas", json={"remove": "a"}, headers=router.admin).status_code == 405
    for body in (b"", b"{}", b'{"remove": 1}', b'{"drop": "a"}', b'{"remove": "a", "canary": "off"}'):
        assert router.patch("/radixkv/replicas", content=body, headers=router.admin).status_code == 400
    assert states(router) == {"a": "ready"}


def test_the_canarys_share_changes_live(rig, change):
    router = rig.router(rig.stub("old", release="1"), rig.stub("new", release="2"))
    for share, names in (("2=100%", {"new"}), ("2=0%", {"old"}), ("Off", {"old", "new"})):
        change(router, "canary", share)
        assert {served_by(router, hash((share, number)) % 10**6) for number in range(16)} == names
    assert "no ready replica runs it" in change(router, "canary", "3=5%")


def test_drain_returns_when_the_replica_has_no_requests(rig, change):
    stub, left = rig.stub("a"), [0, 1, 2, 2]

    async def answer(request):
        return web.json_response({"requests": left.pop() if left else 0})

    stub.answer, router = answer, rig.router(stub)
    change(router, "drain", "a")
    assert not left
    change(router, "resume", "a")
    assert stub.seen[-1][1] == b'{"draining":false}'


def test_replicas_follow_dns_and_stay_while_it_fails(rig, change, monkeypatch):
    listed, lookups = ["127.0.0.1"], []

    async def addresses_of(name):
        lookups.append(name)
        if not listed:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return listed

    monkeypatch.setattr(members, "addresses_of", addresses_of)
    monkeypatch.setattr(members, "LOOKUP_EVERY_S", 0.01)
    port = rig.stub("a").port
    rig.stub("b", address="127.0.0.2", port=port)
    first, second = f"127.0.0.1:{port}", f"127.0.0.2:{port}"
    router = rig.router(services=[parse_host(f"replicas.test:{port}")])
    assert (served_by(router), lookups[0]) == (first, "replicas.test")
    listed.append("127.0.0.2")
    eventually(lambda: states(router) == {first: "ready", second: "ready"})
    assert "DNS lists" in change(router, "remove", first, exit_code=2)
    listed, before = [], len(lookups)
    eventually(lambda: len(lookups) > before + 5)
    assert states(router) == {first: "ready", second: "ready"}
    listed = ["127.0.0.2"]
    eventually(lambda: states(router) == {second: "ready"})
    assert served_by(router) == second


async def test_the_systems_resolver_gives_one_address_for_a_host_with_two_families():
    assert await members.addresses_of("localhost") == ["127.0.0.1"]


class StubProcess:
    """Stands for a replica's process. Ending it cuts off whatever the stub is answering."""

    def __init__(self, stub, starts):
        self._stub, self.status = stub, None if starts else 1
        self._starting = threading.Thread(target=stub.start if starts else int)
        self._starting.start()

    def poll(self):
        return self.status

    def terminate(self):
        def end():
            self._starting.join()
            self._stub.stop()
            self.status = 0

        threading.Thread(target=end).start()


@pytest.fixture
def stage(rig, monkeypatch):
    """A router with a supervisor. `processes` has each start, and `fault` spoils the file or a start."""
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.05)
    stubs = [rig.stub(name) for name in "ab"]
    router = rig.router(*stubs)
    router.stubs, router.processes, router.fault = stubs, [], None
    for stub in stubs:
        stub.stop()

    def spawn(number):
        process = StubProcess(stubs[number], router.fault != "start")
        router.processes.append((stubs[number].name, time.monotonic(), process))
        return process

    def check():
        if router.fault == "file":
            raise ValueError("line 3 is wrong")

    router.router._control.supervisor = keeper = supervisor.Supervisor(router.router.hosts, spawn, check)

    async def begin():
        return asyncio.create_task(keeper.run())

    async def end():
        running.cancel()
        await asyncio.wait([running])

    running = rig.run(begin())
    eventually(lambda: all(replica.serves for replica in keeper._replicas))
    yield router
    rig.run(end())


def started(stage):
    return "".join(name for name, *_ in stage.processes[2:])


def test_a_dead_replica_is_started_again_after_ever_longer_pauses(stage):
    stage.fault = "start"
    stage.processes[0][2].terminate()
    eventually(lambda: len(started(stage)) >= 4)
    times_s = [time_s for _, time_s, _ in stage.processes[2:6]]
    assert all(b - a >= 0.1 * 2**n for n, (a, b) in enumerate(itertools.pairwise(times_s)))
    assert served_by(stage) == "b"
    stage.fault = None
    eventually(lambda: states(stage) == {"a": "ready", "b": "ready"})


def test_replicas_restart_in_turn_and_no_request_fails(stage, change):
    async def slowly(request):
        await asyncio.sleep(0.1)
        return web.Response()

    def client(number):
        while not done.is_set():
            served_by(stage, number)

    done = threading.Event()
    for stub in stage.stubs:
        stub.answer = slowly
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        try:
            eventually(lambda: all(stub.seen for stub in stage.stubs))
            assert "Restarted a, b" in change(stage, "restart")
            change(stage, "restart", "b")
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert started(stage) == "abb"


def test_a_restart_stops_before_it_costs_the_last_replica(stage, change):
    stage.fault = "file"
    assert "line 3 is wrong" in change(stage, "restart", exit_code=2)
    assert not started(stage)
    stage.fault = "start"
    assert "a did not come back" in change(stage, "restart", exit_code=2)
    assert "no other replica is ready" in change(stage, "restart", "b", exit_code=2)
    assert (served_by(stage), "b" in started(stage)) == ("b", False)
    stage.fault = None
    assert "Restarted a, b" in change(stage, "restart")


async def test_a_replica_that_never_served_is_not_started_again():
    hosts = [parse_host("a=127.0.0.1:1")]
    with pytest.raises(supervisor.NotStartedError, match="a did not start"):
        await supervisor.Supervisor(hosts, lambda _: StubProcess(None, False), list).run()
