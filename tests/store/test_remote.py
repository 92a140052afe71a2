"""The remote store on real servers: a single one, one with TLS and a password, and a cluster."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.config.remote import Remote
from radixkv.engine.scheduler.sglang_store import open_store
from radixkv.harness.remote_server import RemoteServer
from radixkv.store import Meta, StoreError, StoreUnusable
from radixkv.store.remote import store as remote_store
from radixkv.store.remote.purges import OwedPurges, Purge
from radixkv.store.remote.valkey import Valkey, ValkeyConnection
from tests.store.blocks import BLOCK_BYTES, Memory, chain, content, impatient, memory_for, outcome, until
from tests.store.remote import (
    PASSWORD,
    find,
    get,
    heals,
    holds,
    names,
    needs_server,
    open_remote,
    put,
    start_get,
    start_put,
)

pytestmark = needs_server
KINDS = {"single": {}, "tls": {"tls": True, "password": PASSWORD}, "cluster": {"nodes": 3}}
KEYS = chain(1, 30)
TENANT, ADAPTER = 0xFFFFFFFF << 32, 0xFFFFFFFF
on_every_kind = pytest.mark.parametrize("server", KINDS, indirect=True)
on_both_shapes = pytest.mark.parametrize("server", ["single", "cluster"], indirect=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started = {}
    yield (
        lambda kind: (
            started.get(kind)
            or started.setdefault(kind, RemoteServer(tmp_path_factory.mktemp(kind), **KINDS[kind]).start())
        )
    )
    for server in started.values():
        server.stop()


@pytest.fixture
def server(request, servers):
    server = servers(getattr(request, "param", "single"))
    for node in range(len(server.ports)):
        server.command("FLUSHALL", node=node)
    return server


@pytest.fixture
def own_server(tmp_path):
    """For a test that harms it."""
    with RemoteServer(tmp_path) as server:
        yield server


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(remote_store, "BATCH_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(remote_store, "LARGEST_BATCH_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(remote_store, "_FIRST_LOOKUP_BLOCKS", 8)
    monkeypatch.setattr(remote_store, "_NAMES_PER_CALL", 16)
    stores = []
    yield lambda *arguments, **options: stores.append(open_remote(*arguments, **options)) or stores[-1]
    for store in stores:
        store.close(0.1)


@pytest.fixture
def store(server, connect):
    return connect(server.settings)


@on_every_kind
def test_what_one_replica_writes_another_reads(server, store):
    other = open_store(Remote(**server.settings, timeout_s=30), identity=b"model", block_bytes=BLOCK_BYTES)
    assert (find(other, KEYS), put(store, KEYS[:25], skew=3)) == (0, (25, None))
    assert (find(other, KEYS), find(other, KEYS[20:])) == (25, 5)
    assert get(other, KEYS, order=np.random.default_rng(0).permutation(30)) == (25, "missing")
    assert get(other, KEYS[7:25], spans=1) == (18, None)
    other.close()


def test_other_identities_and_namespaces_see_nothing(server, store, connect):
    put(store, KEYS, 5)
    other = connect(server.settings, identity=b"other")
    assert (find(store, KEYS, 4), find(other, KEYS, 5), get(other, KEYS, 5)) == (0, 0, (0, "missing"))
    assert (outcome(other.purge()), find(store, KEYS, 5)) == ((0, None), 30)


def test_blocks_that_come_without_pages_are_renewed_and_never_written(server, store):
    put(store, KEYS[:4], expires_s=time.time() + 100)
    memory = memory_for(store, KEYS[10:]).fill(KEYS[10:])
    assert outcome(store.put(KEYS, memory.pages, Meta(0, 0, time.time() + 1000), start=10)) == (30, None)
    assert holds(store, KEYS) == [True] * 4 + [False] * 6 + [True] * 20
    assert get(store, KEYS[10:]) == (20, None)
    assert int(server.command("TTL", *names(KEYS[:1]))) > 500
    assert outcome(store.put(KEYS, memory.pages.take(slice(0)), Meta(0), start=30)) == (30, None)


def test_a_long_write_moves_in_larger_batches_and_a_long_read_does_not(server, connect, monkeypatch):
    monkeypatch.setattr(remote_store, "LARGEST_BATCH_BYTES", 16 * BLOCK_BYTES)
    store, keys = connect(server.settings), chain(1, 96)
    server.command("CONFIG", "RESETSTAT")
    assert heals(store, keys)
    calls = server.command("INFO", "commandstats")
    assert b"cmdstat_mset:calls=6," in calls
    assert b"cmdstat_mget:calls=24," in calls


def test_a_put_writes_only_what_is_missing(server, store):
    writing = [start_put(store, KEYS) for _ in range(3)]
    assert [outcome(transfer) for transfer in writing] == [(30, None)] * 3
    written = store.stats()["written_blocks_total"]
    server.command("DEL", *names(KEYS[[3, 20, 21]]))
    assert (find(store, KEYS), heals(store, KEYS)) == (3, True)
    assert store.stats()["written_blocks_total"] == written + 3


def test_a_path_is_marked_as_used_from_its_end(server, store):
    put(store, KEYS[:8])
    server.command("CONFIG", "SET", "slowlog-log-slower-than", 0)
    put(store, KEYS[:10])
    commands = [entry[3] for entry in server.command("SLOWLOG", "GET", 20)]
    assert next(words for words in commands if words[1:] and words[1] in names(KEYS)) == [
        b"TOUCH",
        *names(KEYS[:10])[::-1],
    ]


@on_both_shapes
def test_blocks_expire_and_each_use_renews_them(store):
    client = store._lanes.server.client()
    put(store, KEYS[:20], 0, time.time() + 1000)
    put(store, KEYS[:10], 0, time.time() + 5000)
    assert [round(client.ttl(name), -3) for name in names(KEYS[:20])] == [5000] * 10 + [1000] * 10
    client.close()
    put(store, KEYS, 0, time.time() + 0.01)
    until(lambda: not find(store, KEYS) and not find(store, KEYS[-1:]))


def test_the_values_are_as_the_docs_describe(server, store):
    put(store, KEYS[:2], 0xAB)
    name = (
        f"radixkv:1:{xxhash.xxh3_128_hexdigest(b'model')}:00000000000000ab:{KEYS[1].tobytes().hex()}".encode()
    )
    head, block = b"radixkv\x01" + KEYS[0, 0].tobytes(), content(KEYS)[1].tobytes()
    checksum = xxhash.xxh3_64_intdigest(name + head + block).to_bytes(8, "little")
    assert server.command("GET", name) == head + checksum + block


DAMAGE = {
    "payload": lambda value, _: value[:-1] + bytes([value[-1] ^ 1]),
    "version": lambda value, _: value[:7] + b"\2" + value[8:],
    "parent": lambda value, _: value[:8] + bytes(8) + value[16:],
    "short": lambda value, _: value[:-1],
    "empty": lambda *_: b"",
    "long": lambda value, _: value + b"!",
    "another key's": lambda _, read: read(names(KEYS)[0]),
    "another tenant's": lambda _, read: read(names(KEYS, 9)[6]),
    "another model's": lambda _, read: read(names(KEYS, identity=b"other")[6]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_block_is_never_served_and_is_written_again(server, store, connect, damage):
    put(store, KEYS, 9)
    put(connect(server.settings, identity=b"other"), KEYS)
    put(store, KEYS)
    for name in names(KEYS[[6, 29]]):
        server.command(
            "SET", name, DAMAGE[damage](server.command("GET", name), lambda n: server.command("GET", n))
        )
    assert (get(store, KEYS), find(store, KEYS)) == ((6, "corrupt"), 6)
    assert store.stats()["corrupt_blocks_total"] > 0
    assert heals(store, KEYS)


@on_both_shapes
def test_a_purge_takes_what_matches_and_the_puts_before_it(server, store):
    spaces = [1 << 32, 1 << 32 | 7, 2 << 32, 2 << 32 | 7]
    server.command("SET", "{b}someone else's", "key")
    for namespace, mask, left in (
        (1 << 32, TENANT, [2, 3]),
        (7, ADAPTER, [0, 2]),
        (1, 1, [0, 2]),
        (0, 0, []),
    ):
        earlier = [start_put(store, KEYS, space) for space in spaces]
        purge, later = store.purge(namespace, mask), start_put(store, KEYS[:2], spaces[1])
        assert {outcome(transfer)[1] for transfer in (*earlier, purge, later)} == {None}
        kept = [name for at in left for name in names(KEYS, spaces[at])] + names(KEYS[:2], spaces[1])
        assert set(server.names()) == {b"{b}someone else's", *kept}


@on_both_shapes
def test_a_purged_prefix_takes_all_that_follows_it_even_across_an_evicted_block(server, store):
    fork, twig = np.concatenate([KEYS[:4], chain(2, 5)]), np.concatenate([KEYS[:12], chain(3, 5)])
    for path in (KEYS, fork, twig):
        put(store, path)
    client = store._lanes.server.client()
    client.delete(names(KEYS[20:21]))
    client.close()
    assert outcome(store.purge(prefix=KEYS[:10])) == (0, None)
    assert set(server.names()) == set(names(fork))


@on_both_shapes
def test_holds_answers_for_unrelated_keys(server, store):
    put(store, KEYS[:20], 5)
    asked = np.random.default_rng(0).integers(0, 30, 50)
    assert holds(store, KEYS[asked], 5) == (asked < 20).tolist()
    assert (holds(store, KEYS), holds(store, KEYS[:0])) == ([False] * 30, [])
    store.set_enabled(False)
    refused = store.holds(KEYS, 5)
    assert (refused.done, refused.error, refused.present.tolist()) == (True, "unavailable", [False] * 30)


def test_a_stream_is_padded_with_zeros_and_its_padding_is_verified(server, store):
    keys, last = KEYS[:9], names(KEYS[8:9])[0]
    assert put(store, keys, stream=1, spans=3000, short_bytes=100) == (9, None)
    value = server.command("GET", last)
    assert value[24:] == content(keys)[8, :-100].tobytes() + bytes(100)
    reads = [start_get(store, keys, stream=seed, short_bytes=100 + seed) for seed in range(6)]
    assert [outcome(read) for read in reads] == [(9, None)] * 6
    assert get(store, keys[:8]) == (8, None)
    server.command("SET", last, value[:-1] + b"\1")
    assert get(store, keys, stream=1, short_bytes=100) == (8, "corrupt")


def test_random_use_agrees_with_a_set_of_paths_and_their_side_chains(server, store):
    def keys_of(path):
        return np.concatenate([chain(int(path[: end + 1]), 1) for end in range(len(path))])

    def pieces_of(path):
        return chain(int("9" + path), 3)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.tuples(st.integers(0, 3), st.text("12", min_size=1, max_size=6)), min_size=5, max_size=15)
    )
    def play(steps):
        held, sides = set(), set()
        outcome(store.purge())
        for seed, (action, path) in enumerate(steps):
            keys, heads = keys_of(path), [path[: end + 1] for end in range(len(path))]
            assert find(store, keys) == get(store, keys, stream=seed)[0] == len(held.intersection(heads))
            if action:
                put(store, keys, stream=seed + 1)
                held.update(heads)
                for head in heads[action - 1 :: 2]:
                    put(store, pieces_of(head), parent=int(keys_of(head)[-1, 0]), stream=seed, short_bytes=7)
                    sides.add(head)
                continue
            outcome(store.purge(prefix=keys))
            held = {other for other in held if not other.startswith(path)}
            for head in heads[::-1]:
                if not held & {head + "1", head + "2"}:
                    held.discard(head)
            sides &= held
        pieces = {name for path in sides for name in names(pieces_of(path))}
        assert set(server.names()) == {names(keys_of(path))[-1] for path in held} | pieces
        for path in sorted(sides)[:2]:
            assert get(store, pieces_of(path), stream=0, short_bytes=7) == (3, None)

    play()


@on_both_shapes
def test_many_purges_share_one_scan(server, store, monkeypatch):
    spaces, fork = [tenant << 32 for tenant in range(1, 7)], np.concatenate([KEYS[:2], chain(2, 2)])
    for space in spaces:
        assert put(store, KEYS[:4], space) == put(store, fork, space) == (4, None)
    scans, scan = [], ValkeyConnection._scan
    monkeypatch.setattr(ValkeyConnection, "_scan", lambda *given: scans.append(1) or scan(*given))
    targets = [(0, KEYS[:3]), (1, KEYS[:3]), (1, fork), (2, None), (2, fork), (3, KEYS[:0]), (5, fork[:1])]
    purge = store.purge_many((spaces[at], TENANT, prefix) for at, prefix in targets)
    assert (outcome(purge), len(scans)) == ((0, None), 1)
    left = [(find(store, KEYS, space), find(store, fork, space)) for space in spaces]
    assert left == [(2, 4), (0, 0), (0, 0), (4, 4), (4, 4), (0, 0)]


@pytest.mark.parametrize("next_identity", [b"model", b"other weights"])
def test_a_purge_that_a_frozen_server_missed_is_taken_up_after_a_restart(
    own_server, connect, tmp_path, monkeypatch, next_identity
):
    owed = tmp_path / "state" / "owed"
    store = connect(own_server.settings, owed_path=owed)
    for tenant in (1, 2, 3):
        put(store, KEYS, tenant << 32)
    own_server.signal(signal.SIGSTOP)
    with impatient(store):
        until(lambda: store.find(KEYS, 0).wait(30) and not store.available)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    assert outcome(store.purge(1 << 32, TENANT)) == (0, "unavailable")
    assert set(synced) == {str(owed), str(owed.parent), str(tmp_path)}
    store.purge(2 << 32, TENANT, KEYS[:1])
    assert (store.purges_owed, store.purge_error) == (2, "unavailable")
    store.close(0)

    store = connect(own_server.settings, next_identity, owed_path=owed)
    assert (store.purges_owed, store.available) == (2, False)
    asked = [store.find(KEYS, 1 << 32), store.holds(KEYS, 1 << 32), start_get(store, KEYS, 1 << 32)]
    assert [outcome(transfer) for transfer in asked] == [(0, "unavailable")] * 3
    own_server.signal(signal.SIGCONT)
    until(lambda: store.available)
    assert set(own_server.names()) == set(names(KEYS, 3 << 32))
    assert (store.purges_owed, store.purge_error, owed.exists()) == (0, None, False)


def test_a_purge_that_the_server_refuses_is_tried_until_it_is_confirmed(own_server, connect):
    store = connect(own_server.settings)
    put(store, KEYS)
    own_server.command("ACL", "SETUSER", "default", "-unlink")
    assert (outcome(store.purge()), store.purges_owed, find(store, KEYS)) == ((0, "io"), 1, 0)
    assert store.purge_error
    own_server.command("ACL", "SETUSER", "default", "+unlink")
    until(lambda: not store.purges_owed)
    assert own_server.names() == []


def test_a_purge_that_is_asked_for_again_stays_owed_when_the_first_is_confirmed(tmp_path):
    purge = Purge("0" * 32, 0, 0, (2**64 - 1,))
    owed = OwedPurges(tmp_path / "owed", "1" * 32)
    (first, _), _ = owed.add([purge]), owed.add([purge])
    owed.confirm(first)
    assert list(owed.snapshot()) == list(OwedPurges(tmp_path / "owed", "1" * 32).snapshot()) == [purge]


def test_a_purge_that_cannot_be_recorded_is_an_error_and_still_runs(server, connect, tmp_path):
    store = connect(server.settings, owed_path=tmp_path / "state" / "owed")
    put(store, KEYS)
    (tmp_path / "state").write_text("in the way")
    with pytest.raises(StoreError, match=r"cannot record a purge in .*state/owed"):
        store.purge()
    until(lambda: not store.purges_owed)
    assert server.names() == []
    with pytest.raises(StoreUnusable, match="Is a directory"):
        connect(server.settings, owed_path=tmp_path)


@pytest.mark.parametrize(
    "text", [b'{"identity":"ab', b"\0\xff", b'{"identity":"*","namespace":0,"mask":0,"prefix":[]}']
)
def test_a_damaged_record_of_purges_costs_this_models_blocks_and_no_others(
    server, store, connect, tmp_path, text
):
    put(store, KEYS, 5)
    put(connect(server.settings, b"other"), KEYS)
    (tmp_path / "owed").write_bytes(text)
    restarted = connect(server.settings, owed_path=tmp_path / "owed")
    until(lambda: restarted.available)
    assert set(server.names()) == set(names(KEYS, identity=b"other"))


def test_a_server_that_dies_in_a_read_costs_hits_and_is_found_again(own_server, connect, caplog):
    store = connect(own_server.settings)
    assert heals(store, KEYS)
    own_server.signal(signal.SIGSTOP)
    transfers = [start_get(store, KEYS), store.find(KEYS, 0), start_put(store, chain(2, 9))]
    own_server.stop()
    assert [(blocks, bool(error)) for blocks, error in map(outcome, transfers)] == [(0, True)] * 3
    until(lambda: not store.available)
    assert get(store, KEYS) == put(store, KEYS) == outcome(store.purge()) == (0, "unavailable")
    own_server.start()
    until(lambda: heals(store, KEYS))
    store.close()
    assert caplog.text.count(": switched off") == caplog.text.count("so reads resume") == 1


def test_a_hung_server_holds_no_pages_and_comes_back_with_its_blocks(own_server, connect):
    store = connect(own_server.settings)
    assert heals(store, KEYS)
    own_server.signal(signal.SIGSTOP)
    cancelled, waiting = start_get(store, KEYS[:4]), start_get(store, KEYS[:4])
    until(
        lambda: sum(worker.task is not None for worker in store._lanes.workers if worker.lane == "read") == 2
    )
    cancelled.cancel()
    purge = store.purge(1, 1)
    assert (cancelled.done, cancelled.error, waiting.done) == (True, "cancelled", False)
    with impatient(store):
        until(lambda: store.stats()["state"] == "failed")
    assert outcome(waiting)[0] == 0
    assert outcome(purge) == (0, "unavailable")
    for transfer in (cancelled, waiting):
        transfer.memory.fill(chain(2, 4))
    own_server.signal(signal.SIGCONT)
    until(lambda: get(store, KEYS) == (30, None) and not store.stats()["pending_reads"])
    assert all(transfer.memory.holds(chain(2, 4)) for transfer in (cancelled, waiting))


@pytest.mark.parametrize("server", ["cluster"], indirect=True)
def test_a_cluster_with_a_hung_node_is_switched_off_until_it_is_whole(server, store):
    assert heals(store, KEYS)
    server.signal(signal.SIGSTOP, node=2)
    try:
        with impatient(store):
            assert get(store, KEYS)[0] < 30
            until(lambda: store.find(KEYS, 0).wait(30) and not store.available)
    finally:
        server.signal(signal.SIGCONT)
    until(lambda: get(store, KEYS) == (30, None))


def test_a_cluster_is_found_again_without_the_node_in_the_url(tmp_path, connect):
    with RemoteServer(tmp_path, nodes=2) as server:
        store, first = connect(server.settings), server.command("CLUSTER", "MYID")
        assert heals(store, KEYS)
        server.signal(signal.SIGSTOP, node=0)
        with impatient(store):
            until(lambda: store.find(KEYS, 0).wait(30) and not store.available)
        server.signal(signal.SIGKILL, node=0)
        server.command("CLUSTER", "FORGET", first, node=1)
        server.command("CLUSTER", "ADDSLOTSRANGE", 0, 8191, node=1)
        until(lambda: heals(store, KEYS))


def test_the_store_starts_before_its_server(own_server, connect):
    own_server.stop()
    store = connect(own_server.settings)
    until(lambda: store.stats()["state"] == "failed")
    own_server.start()
    until(lambda: heals(store, KEYS))


def test_a_full_server_still_serves_and_purges(own_server, connect, caplog):
    store = connect(own_server.settings)
    put(store, KEYS)
    own_server.command("CONFIG", "SET", "maxmemory", 1)
    assert put(store, chain(2, 4)) == (0, "full")
    until(lambda: put(store, chain(2, 4)) and "writes are switched off" in caplog.text)
    assert (get(store, KEYS), outcome(store.purge()), own_server.names()) == ((30, None), (0, None), [])
    own_server.command("CONFIG", "SET", "maxmemory", 0)
    until(lambda: heals(store, KEYS))


@pytest.mark.parametrize(
    ("server", "mistake", "cause"),
    [
        ("tls", {"password": "not-the-s3cret"}, "WRONGPASS"),
        ("tls", {"password": None}, "NOAUTH"),
        ("tls", {"tls-ca": None}, "certificate"),
        ("tls", {"cluster": True}, "remove 'cluster: true'"),
        ("cluster", {"cluster": False}, "set 'cluster: true'"),
    ],
    indirect=["server"],
)
def test_a_wrong_setting_is_named_and_no_password_is(server, connect, caplog, capfd, mistake, cause):
    store = connect(server.settings | mistake)
    until(lambda: "switched off" in caplog.text)
    assert (store.stats()["state"], cause in caplog.text) == ("failed", True)
    assert "s3cret" not in caplog.text + "".join(capfd.readouterr()) + repr(store._lanes.server)


def test_an_unusable_authority_is_refused_at_once(tmp_path):
    (tmp_path / "text").write_text("not a certificate")
    for name, cause in (("text", "no PEM certificate"), ("absent", "No such file")):
        with pytest.raises(StoreUnusable, match=cause):
            open_store(
                Remote(url="rediss://127.0.0.1:1", tls_ca=tmp_path / name), identity=b"", block_bytes=1
            )


def test_a_user_and_a_database_in_the_url(own_server, connect):
    own_server.command("ACL", "SETUSER", "kv", "on", f">{PASSWORD}", "~radixkv:*", "+@all", "-@admin")
    store = connect({"url": own_server.url.replace("//", "//kv:s3cret%20p%40ss%2Fword@") + "/3"})
    assert heals(store, KEYS)
    assert "db3:keys=30" in own_server.command("INFO", "keyspace").decode()
    assert "user=kv" in own_server.command("CLIENT", "LIST").decode()


def test_workers_survive_any_exception(server, connect, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Valkey, "client", lambda _: 1 / 0)
        store = connect(server.settings)
        until(lambda: "division by zero" in caplog.text)
    until(lambda: heals(store, KEYS))


def test_closing_finishes_writes_and_gives_back_every_thread(server, connect):
    before = set(threading.enumerate())
    store = connect(server.settings)
    with pytest.raises(ValueError, match="not 30 blocks"):
        store.put(KEYS, Memory(3).pages, Meta(0))
    writing = start_put(store, KEYS)
    store.close(30)
    assert (writing.done, len(server.names()), get(store, KEYS)) == (True, 30, (0, "unavailable"))
    until(lambda: set(threading.enumerate()) <= before)
