"""Window, state and sparse models in prod: every tier gives the cold answer."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from radixkv.harness import remote_server, seeded
from tests.kinds.sabotage import Sabotage
from tests.live import AT_REST, assert_at_rest, fresh_ids, same_answer
from tests.plan.sizes import assert_sized_as_built
from tests.waiting import eventually

pytestmark = pytest.mark.server

KINDS = os.environ.get("RADIXKV_TEST_KINDS", "window state sparse").split()
TENANTS = {
    "brief": {"api-keys": ["key-brief"], "ttl": "4s"},
    "a": {"api-keys": ["key-a"]},
    "small": {"api-keys": ["key-small"], "quota": {"nvme": "1536 tokens"}},
}


@pytest.fixture(scope="module")
def sabotage(tmp_path_factory):
    return Sabotage(tmp_path_factory.mktemp("sabotage"), os.environ.get("PYTHONPATH", ""))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    if not remote_server.program():
        yield None
        return
    with remote_server.RemoteServer(tmp_path_factory.mktemp("remote")) as server:
        yield server


@pytest.fixture(scope="module", params=KINDS)
def shared(request, serve_module, sabotage, remote):
    cache = {"nvme": {"size": "256MiB"}}
    if remote:
        cache |= {"tiers": ["gpu", "host-memory", "nvme", "remote"], "remote": remote.settings}
    flags = {"admin-api-key": "admin", "chunked-prefill-size": 512}
    server = serve_module(cache, model=request.param, sglang=flags, env=sabotage.env, tenants=TENANTS)
    yield server
    server.kill()


@pytest.fixture
def server(shared):
    shared.http.headers["authorization"] = "Bearer admin"
    shared.post("/radixkv/invalidate", {"everything": True})
    yield shared
    shared.http.headers["authorization"] = "Bearer admin"
    eventually(lambda: shared.check() == AT_REST or not shared.check()["ok"], within_s=20)
    assert_at_rest(shared)


@pytest.fixture
def with_points(server):
    if not server.stats()["engine"]["point_bytes"]:
        pytest.skip("this kind needs no resume points")
    return server


def cold(server, ids, new_tokens=4):
    reply = server.generate(ids, new_tokens, cache_salt=uuid.uuid4().hex)
    assert reply.cached_tokens == 0
    return reply


def tiers_of(server, reply):
    return server.decision(reply)["tiers"]


@pytest.mark.smoke
def test_each_local_tier_gives_the_cold_answer_and_a_restart_too(server):
    assert_sized_as_built(server)
    base = fresh_ids(1100)
    first = server.generate(base)
    reference = seeded.reference_logprobs(Path(server.settings["model"]), base, first.tokens)
    assert first.logprobs == pytest.approx(reference, abs=1e-3)
    asked, grid = [], max(server.stats()["engine"]["point_grid_tokens"], 64)
    for tier, leave in [
        ("gpu", lambda: None),
        ("host-memory", lambda: server.evict("gpu")),
        ("nvme", lambda: server.evict("host-memory")),
        ("nvme", server.restart),
    ]:
        leave()
        ids = base + fresh_ids(40)
        reply = server.generate(ids)
        assert tiers_of(server, reply) == {tier: 1100 // grid * grid}
        asked.append((ids, reply))
    for ids, reply in asked:
        assert same_answer(reply, cold(server, ids))


def test_the_remote_tier_gives_the_cold_answer(server, remote):
    if remote is None:
        pytest.skip(remote_server.NOT_INSTALLED)
    base = fresh_ids(700)
    server.generate(base)
    server.evict("host-memory")
    server.post("/radixkv/tiers/nvme", {"enabled": False})
    ids = base + fresh_ids(40)
    reply = server.generate(ids)
    server.post("/radixkv/tiers/nvme", {"enabled": True})
    assert tiers_of(server, reply).keys() == {"remote"}
    assert reply.cached_tokens >= 640
    assert same_answer(reply, cold(server, ids))


def test_zeroing_the_extra_pool_changes_the_answer(server, sabotage):
    base = fresh_ids(700)
    server.generate(base)
    server.evict("host-memory")
    ids = base + fresh_ids(10)
    with sabotage:
        reply = server.generate(ids)
    assert reply.cached_tokens >= 640
    assert not same_answer(reply, cold(server, ids))


@pytest.mark.parametrize("prompt_tokens", [1000, 1026])
def test_the_next_turn_hits_although_the_answer_and_the_templates_tail_are_dropped(server, prompt_tokens):
    prompt = fresh_ids(prompt_tokens)
    server.generate(prompt, 300)
    server.evict("host-memory")
    ids = prompt[:-3] + fresh_ids(50)
    reply = server.generate(ids)
    assert reply.cached_tokens >= 960
    assert same_answer(reply, cold(server, ids))


@pytest.mark.parametrize("from_disk", [False, True])
def test_a_fork_is_cut_short_once_and_then_has_its_point(with_points, from_disk):
    server, base = with_points, fresh_ids(1500)
    server.generate(base)
    replies = []
    for _ in range(2):
        if from_disk:
            server.evict("host-memory")
        ids = base[:780] + fresh_ids(100)
        replies.append(server.generate(ids))
    assert replies[0].cached_tokens < 768
    assert server.decision(replies[0])["miss_reason"] == "no_resume_point"
    assert replies[1].cached_tokens == 768
    assert same_answer(replies[1], cold(server, ids))


def test_a_pin_hits_at_once_and_keeps_its_point_on_the_gpu_through_a_flood(with_points):
    server, prefix = with_points, fresh_ids(330)
    server.http.put(
        "/radixkv/pins/p", json={"input_ids": prefix, "tier": "gpu", "tenant": "a"}
    ).raise_for_status()
    server.http.headers["authorization"] = "Bearer key-a"
    for _ in range(45):
        server.generate(fresh_ids(70), 1)
    ids = prefix + fresh_ids(20)
    reply = server.generate(ids)
    assert tiers_of(server, reply) == {"gpu": 320}
    assert same_answer(reply, cold(server, ids))


def test_a_quota_counts_every_part_and_an_invalidation_leaves_none(server):
    def on_disk(tenant):
        server.http.headers["authorization"] = "Bearer admin"
        server.evict("host-memory")
        return server.stats()["tiers"]["nvme"]["namespaces"][tenant]["used_tokens"]

    prompts = [fresh_ids(400) for _ in range(5)]
    for tenant in ("a", "small"):
        server.http.headers["authorization"] = f"Bearer key-{tenant}"
        for ids in prompts:
            server.generate(ids)
    used, engine = on_disk("a"), server.stats()["engine"]
    assert used * engine["bytes_per_token"] >= 5 * (384 * engine["bytes_per_token"] + engine["point_bytes"])
    assert 0 < on_disk("small") <= 1536
    for ids in prompts:
        server.post("/radixkv/invalidate", {"tenant": "a", "input_ids": ids[:128]})
    assert on_disk("a") == 0
    server.http.headers["authorization"] = "Bearer key-a"
    assert [server.generate(ids).cached_tokens for ids in prompts] == [0] * 5


def test_a_ttl_ends_every_part_on_every_tier(server):
    def held():
        server.http.headers["authorization"] = "Bearer admin"
        server.check()
        tiers = server.stats()["tiers"]
        return [tiers[tier]["namespaces"]["brief"]["used_tokens"] for tier in ("gpu", "host-memory", "nvme")]

    server.http.headers["authorization"] = "Bearer key-brief"
    server.generate(fresh_ids(400))
    assert min(held()) >= 384
    eventually(lambda: held() == [0, 0, 0], pause_s=0.3)
    assert not server.stats()["tiers"]["host-memory"]["used_bytes"]


def test_a_damaged_disk_costs_the_hit_and_not_the_answer(server):
    base = fresh_ids(400)
    server.generate(base)
    server.evict("host-memory")
    for segment in (server.folder / "kv").rglob("segment-*"):
        with segment.open("r+b") as file:
            file.write(os.urandom(segment.stat().st_size))
    ids = base + fresh_ids(10)
    reply = server.generate(ids)
    assert "nvme" not in tiers_of(server, reply)
    assert same_answer(reply, cold(server, ids))


def test_conversations_that_overflow_both_pools_keep_their_answers(server):
    system = fresh_ids(300)

    def converse(_):
        ids, turns = system + fresh_ids(200), []
        for _ in range(3):
            reply = server.generate(ids, 8)
            turns.append((ids, reply))
            ids = ids + reply.tokens + fresh_ids(150)
        return turns

    with ThreadPoolExecutor(8) as pool:
        conversations = list(pool.map(converse, range(10)))
    last_turns = [turns[-1] for turns in conversations]
    assert sum(reply.cached_tokens >= 576 for _, reply in last_turns) >= 8
    for ids, reply in last_turns:
        assert same_answer(reply, cold(server, ids, 8))
