"""Tenants' quotas, reserves and lifetimes, on every local tier of one server."""

import random
import time

import pytest

from radixkv.harness import seeded
from tests.waiting import eventually

pytestmark = pytest.mark.server

SHARE = {"gpu": "768 tokens", "host-memory": "1536 tokens"}
QUOTA = {"gpu": 512, "host-memory": 1024, "nvme": 2048}
TTL_S = 3
TENANTS = {
    "quiet": {"reserved": SHARE, "memory-only": True},
    "alone": {"quota": SHARE, "memory-only": True},
    "loud": {},
    "capped": {"quota": {tier: f"{tokens} tokens" for tier, tokens in QUOTA.items()}},
    "brief": {"ttl": f"{TTL_S}s"},
}
PREFIX = seeded.prompt(0, 259)


@pytest.fixture(scope="module")
def shared(serve_module):
    tenants = {name: {"api-keys": [f"key-{name}"], **limits} for name, limits in TENANTS.items()}
    # Under `lru` the hits do not depend on how long each request took.
    return serve_module({"eviction": "lru"}, sglang={"admin-api-key": "admin"}, tenants=tenants)


@pytest.fixture
def server(shared):
    shared.http.headers["authorization"] = "Bearer admin"
    shared.flush()
    yield shared
    assert shared.check() == {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}
    assert shared.stats()["engine"]["observer_errors"] == 0


def ask(server, tenant, ids):
    server.http.headers["authorization"] = f"Bearer key-{tenant}"
    try:
        return server.generate(ids, 1)
    finally:
        server.http.headers["authorization"] = "Bearer admin"


def used(server, tenant):
    tiers = server.stats()["tiers"]
    return {name: tier["namespaces"][tenant]["used_tokens"] for name, tier in tiers.items()}


def stored_bytes(server):
    """Those that are not zero, in the files that hold blocks."""
    files = (server.folder / "kv").rglob("segment-*")
    return sum(len(data) - data.count(0) for data in (file.read_bytes() for file in files))


def test_a_flood_leaves_a_tenant_the_hits_that_it_gets_alone_at_its_reserved_size(server):
    def hit_rate(tenant, flood):
        draw, cached = random.Random(0), 0
        for step in range(30):
            cached += ask(server, tenant, seeded.prompt(int(draw.paretovariate(0.5)) % 30, 193)).cached_tokens
            if flood:
                ask(server, "loud", seeded.prompt(1000 + step, 400))
        return cached / (30 * 192)

    alone = hit_rate("alone", flood=False)
    server.flush()
    assert alone > 0.25
    assert hit_rate("quiet", flood=True) > alone - 0.02
    assert server.stats()["tiers"]["host-memory"]["evicted_tokens_total"] > 4096


def test_a_quota_holds_on_each_tier_though_there_is_room(server):
    for seed in range(12):
        ask(server, "capped", seeded.prompt(seed, 259))
    eventually(lambda: used(server, "capped") == QUOTA, within_s=30)


def test_nothing_of_a_memory_only_tenant_reaches_the_disk_even_at_shutdown(server):
    ask(server, "quiet", PREFIX)
    server.evict("gpu")
    assert ask(server, "quiet", PREFIX).cached_tokens == 256
    server.restart()
    assert stored_bytes(server) == 0


def test_a_ttl_clears_every_tier_and_the_bytes_leave_the_disk(server):
    written = server.stats()["tiers"]["nvme"]["written_blocks_total"]
    ask(server, "brief", PREFIX)
    eventually(lambda: server.stats()["tiers"]["nvme"]["written_blocks_total"] == written + 16, within_s=30)
    eventually(lambda: not any(used(server, "brief").values()) and stored_bytes(server) == 0, within_s=30)
    reply = ask(server, "brief", PREFIX)
    assert (reply.cached_tokens, server.decision(reply)["miss_reason"]) == (0, "expired")


def test_a_ttl_runs_on_while_the_server_is_down_and_other_tenants_keep_their_blocks(server):
    for tenant in ("loud", "brief"):
        ask(server, tenant, PREFIX)
    server.stop()
    time.sleep(TTL_S + 2)
    server.start()
    assert [ask(server, tenant, PREFIX).cached_tokens for tenant in ("brief", "loud")] == [0, 256]
