"""Two replicas and a real Valkey or Redis. One has a disk above the remote tier, and one has none."""

import signal

import pytest

from radixkv.harness import remote_server, seeded
from tests.live import same_answer
from tests.waiting import eventually

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED),
]

PREFIX = seeded.prompt(0, 515)
TENANTS = {"a": {}, "b": {}, "brief": {"ttl": "1h"}, "private": {"memory-only": True}}


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with remote_server.RemoteServer(tmp_path_factory.mktemp("remote"), password="s3cret-word") as server:
        yield server


@pytest.fixture(scope="module")
def shared(serve_module, remote):
    tenants = {name: {"api-keys": [f"key-{name}"], **limits} for name, limits in TENANTS.items()}
    servers = [
        serve_module(
            {"tiers": tiers, "remote": remote.settings | {"timeout-s": 4}},
            sglang={"admin-api-key": "admin"},
            tenants=tenants,
            wait=False,
        )
        for tiers in (["gpu", "host-memory", "nvme", "remote"], ["gpu", "remote"])
    ]
    return [server.wait_until_ready() for server in servers]


@pytest.fixture
def replicas(shared):
    for server in shared:
        server.http.headers["authorization"] = "Bearer admin"
        eventually(lambda server=server: server.stats()["tiers"]["remote"]["state"] == "ok")
        server.post("/radixkv/invalidate", {"everything": True})
    yield shared
    for server in shared:
        idle = {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}
        eventually(lambda server=server, idle=idle: server.check() == idle)
        assert server.stats()["engine"]["observer_errors"] == 0
        assert "s3cret-word" not in server.log()


def ask(server, ids=PREFIX, tenant="a"):
    """Returns once the request's blocks have reached every tier that takes them."""
    server.http.headers["authorization"] = f"Bearer key-{tenant}"
    reply = server.generate(ids)
    server.http.headers["authorization"] = "Bearer admin"
    eventually(lambda: not server.check()["transfers"])
    return reply, server.decision(reply)


def test_a_prefix_computed_on_one_replica_is_restored_on_the_other_for_its_tenant_alone(replicas):
    first, second = replicas
    cold, _ = ask(first)
    assert ask(second, tenant="b")[0].cached_tokens == 0
    reply, decision = ask(second)
    assert (decision["tiers"], decision["miss_reason"]) == ({"remote": 512}, None)
    assert same_answer(reply, cold)


def test_a_restore_goes_on_from_the_disk_into_the_remote_tier(replicas):
    first, second = replicas
    ask(first, PREFIX[:259])
    first.evict("host-memory")
    cold, _ = ask(second)
    reply, decision = ask(first)
    assert decision["tiers"] == {"nvme": 256, "remote": 256}
    assert same_answer(reply, cold)


def test_a_damaged_block_is_recomputed_and_written_again(replicas, remote):
    first, second = replicas
    cold, _ = ask(first)
    for name in remote.names():
        remote.command("SETRANGE", name, 5000, "damage")
    reply, decision = ask(second)
    assert (reply.cached_tokens, decision["miss_reason"]) == (0, "corrupt")
    assert same_answer(reply, cold)
    second.evict("host-memory")
    assert ask(second)[1]["tiers"] == {"remote": 512}


def test_lifetimes_hold_in_the_remote_tier(replicas, remote):
    first, second = replicas
    ask(first, tenant="private")
    assert remote.names() == []
    ask(first, tenant="brief")
    brief = set(remote.names())
    assert all(3000 < remote.command("TTL", name) <= 3602 for name in brief)
    ask(first, tenant="a")
    assert len(remote.names()) == 2 * len(brief) == 64
    first.post("/radixkv/invalidate", {"tenant": "a"})
    assert set(remote.names()) == brief
    assert ask(second, tenant="a")[0].cached_tokens == 0


def test_a_server_that_hangs_and_then_dies_costs_hits_until_it_is_back(replicas, remote):
    first, second = replicas
    cold, _ = ask(first)
    remote.signal(signal.SIGSTOP)
    hung, decision = ask(second)
    remote.stop()
    second.evict("host-memory")
    dead, _ = ask(second)
    remote.start()
    assert (hung.cached_tokens, dead.cached_tokens, decision["miss_reason"]) == (0, 0, "deadline")
    assert same_answer(hung, cold)
    assert same_answer(dead, cold)

    eventually(lambda: ask(first) and len(remote.names()) == 32)
    eventually(lambda: second.evict("host-memory") or ask(second)[1]["tiers"] == {"remote": 512})


def test_a_flush_that_a_frozen_server_has_missed_is_carried_out_after_a_restart(replicas, remote):
    _, second = replicas
    ask(second)
    eventually(lambda: len(remote.names()) == 32)
    remote.signal(signal.SIGSTOP)
    second.flush()
    second.kill()
    remote.signal(signal.SIGCONT)
    second.start()
    assert ask(second)[0].cached_tokens == 0


def test_under_share_replica_a_replica_reuses_only_its_own_blocks(replicas):
    first, second = replicas
    second.restart({"kv-cache": {"share": "replica"}})
    ask(first)
    assert ask(second)[0].cached_tokens == 0
    second.evict("host-memory")
    assert ask(second)[1]["tiers"] == {"remote": 512}


def test_a_block_that_one_of_three_ranks_has_lost_ends_the_match_on_all(serve, tmp_path):
    with remote_server.RemoteServer(tmp_path) as remote:
        server = serve(
            {"tiers": ["gpu", "remote"], "remote": remote.settings | {"timeout-s": 30}},
            model="llama-tp3",
            sglang={"tp-size": 3},
        )
        ask(server, PREFIX[:259])
        head = set(remote.names())
        cold, _ = ask(server)
        remote.command("DEL", min(set(remote.names()) - head))
        for whole in (False, True):
            server.evict("host-memory")
            reply, decision = ask(server)
            assert 256 <= decision["tiers"]["remote"] == reply.cached_tokens
            assert (reply.cached_tokens == 512) == whole
            assert same_answer(reply, cold)
