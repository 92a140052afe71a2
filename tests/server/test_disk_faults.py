"""A live server on a disk that is slow, hung or full. Nothing here asserts a speed."""

import errno
import itertools
import os

import pytest

from radixkv.harness import seeded
from radixkv.launch import guard
from tests.store.faults import ServerDisk
from tests.waiting import eventually

pytestmark = pytest.mark.server

_seeds = itertools.count()


@pytest.fixture(scope="module")
def shared(serve_module, tmp_path_factory):
    disk = ServerDisk(tmp_path_factory.mktemp("faults") / "disk")
    return serve_module({"restore": "auto", "shutdown-timeout-s": 2}, env=disk.env), disk


@pytest.fixture
def server(shared):
    server, disk = shared
    yield server
    disk.heal()
    if server.running:
        eventually(lambda: nvme(server)["state"] == "ok" and not nvme(server)["quarantined_tokens"])
        assert server.check() == {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}


@pytest.fixture
def disk(shared):
    return shared[1]


def nvme(server):
    return server.stats()["tiers"]["nvme"]


def stored_prefix(server):
    """A new prefix that is on disk alone, and a way to ask for it that checks the answer."""
    prefix = seeded.prompt(next(_seeds), 1027)
    cold = server.generate(prefix)
    server.evict("host-memory")

    def ask():
        reply = server.generate(prefix)
        assert reply.tokens == cold.tokens
        assert reply.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
        return server.decision(reply)

    return ask


def hits_from_disk(server, ask):
    server.evict("host-memory")
    return ask()["tiers"] == {"nvme": 1024}


def test_a_slow_disk_is_passed_over_until_it_recovers(server, disk):
    ask = stored_prefix(server)
    disk.set("read", bytes_per_s=2e6)
    assert ask()["miss_reason"] == "deadline"
    server.evict("host-memory")
    decision = ask()
    assert (decision["action"], decision["restore_ms"]) == ("recompute", 0)
    disk.heal()
    eventually(lambda: hits_from_disk(server, ask))


def test_a_hung_read_fails_no_request_and_survives_a_flush(server, disk):
    ask = stored_prefix(server)
    eventually(lambda: hits_from_disk(server, ask))
    server.evict("host-memory")
    disk.set("read", hang=True)
    assert ask()["miss_reason"] == "deadline"
    server.flush()
    assert nvme(server)["quarantined_tokens"] == 1024, "the hung read may still fill these pages"
    other = seeded.prompt(next(_seeds), 1027)
    cold = server.generate(other)
    server.evict("gpu")
    stored = server.digest(other)["host-memory"]
    disk.heal()
    eventually(lambda: not nvme(server)["quarantined_tokens"])
    assert server.digest(other)["host-memory"] == stored
    assert server.generate(other).logprobs == pytest.approx(cold.logprobs, abs=1e-3)


def test_a_request_aborted_during_its_read_leaves_nothing_behind(server, disk):
    prefix = seeded.prompt(next(_seeds), 1027)
    server.generate(prefix)
    eventually(lambda: hits_from_disk(server, lambda: server.decision(server.generate(prefix))))
    server.evict("host-memory")
    disk.set("read", hang=True)
    body = {
        "input_ids": prefix,
        "rid": "impatient",
        "stream": True,
        "sampling_params": {"max_new_tokens": 900},
    }
    with server.http.stream("POST", "/generate", json=body) as response:
        server.post("/abort_request", {"rid": "impatient"})
        assert b'"abort"' in response.read()
    assert server.decision(response.headers["x-radixkv-request-id"])["prompt_tokens"] == 1027


def test_what_a_full_disk_missed_is_written_at_its_next_use(server, disk):
    disk.set("write", errno=errno.ENOSPC)
    before = nvme(server)["write_errors_total"]
    ask = stored_prefix(server)
    assert ask()["matched_tokens"] == 0
    assert nvme(server)["write_errors_total"] > before
    assert "No space left on device" in server.log()
    disk.heal()
    eventually(lambda: hits_from_disk(server, ask))


def test_hung_writes_leave_host_memory_usable_and_let_the_server_stop(server, disk):
    disk.set("write", hang=True)
    prompts = [seeded.prompt(next(_seeds), 515) for _ in range(12)]  # more than the host pool holds
    for prompt in prompts:
        server.generate(prompt, 1)
    again = [server.decision(server.generate(prompt, 1)) for prompt in reversed(prompts[6:])]
    assert sum(decision["tiers"].get("host-memory", 0) for decision in again) >= 1024
    sessions = {os.getsid(process.pid) for process in server.processes()}
    assert server.stop() == 0
    assert [pid for session in sessions for pid in guard.members(session)] == []
