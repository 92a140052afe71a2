"""One server with all three tiers, on the seeded model. Each test starts from a flushed cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from radixkv.harness import seeded, warm
from tests.live import same_answer

pytestmark = pytest.mark.server

PREFIX = seeded.prompt(0, 1027)  # 64 blocks, and three tokens that are always computed
_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def shared(serve_module):
    return serve_module(sglang={"chunked-prefill-size": 256, "admin-api-key": "admin"})


@pytest.fixture
def server(shared):
    shared.http.headers["authorization"] = "Bearer admin"
    shared.flush()
    yield shared
    assert shared.check() == {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}
    assert shared.stats()["engine"]["observer_errors"] == 0


def ask(server, ids=PREFIX, **fields):
    reply = server.generate(ids, **fields)
    return reply, server.decision(reply)


def push_out(server, tier):
    """Other traffic, used more often than the prefix, until the prefix has left `tier`."""
    for _ in range(20):
        if not server.digest(PREFIX)[tier]:
            return
        other = seeded.prompt(next(_seeds), 1027)
        for _ in range(3):
            server.generate(other, 1)
    pytest.fail(f"the prefix never left {tier}")


def segments(server):
    return sorted((server.folder / "kv").rglob("segment-*"))


@pytest.mark.smoke
def test_traffic_pushes_a_chunked_prefix_down_the_tiers_and_it_comes_back_unchanged(server):
    cold, decision = ask(server)
    assert (decision["action"], decision["miss_reason"], decision["tiers"]) == ("miss", "new", {})
    stored = server.digest(PREFIX)
    assert len(set(stored["gpu"])) == 64

    for left, tier in ((None, "gpu"), ("gpu", "host-memory"), ("host-memory", "nvme")):
        if left:
            push_out(server, left)
        reply, decision = ask(server)
        assert decision["tiers"].get(tier, 0) > 0
        assert decision["matched_tokens"] == sum(decision["tiers"].values()) == reply.cached_tokens == 1024
        assert (decision["action"], decision["miss_reason"]) == ("reuse_prefix", None)
        assert (decision["restore_ms"] > 0) == (decision["bytes_restored"] > 0) == (tier != "gpu")
        assert 0 < decision["ttft_ms"] <= reply.total_s * 1000 + 1000
        assert decision["prefill_ms_saved"] > 0
        assert same_answer(reply, cold)
        assert server.digest(PREFIX) == stored


def test_a_miss_names_where_the_match_ended(server):
    server.generate(PREFIX)
    assert ask(server, PREFIX[:512] + seeded.prompt(1, 100))[1]["miss_reason"] == "diverged"
    assert ask(server, PREFIX + seeded.prompt(2, 100))[1]["miss_reason"] == "new"
    _, decision = ask(server, logprob_start_len=0)
    assert (decision["miss_reason"], decision["matched_tokens"]) == ("bypassed", 0)
    server.evict("host-memory")
    server.post("/radixkv/tiers/nvme", {"enabled": False})
    _, decision = ask(server)
    assert (decision["action"], decision["matched_tokens"]) == ("recompute", 0)
    server.post("/radixkv/tiers/nvme", {"enabled": True})
    server.evict("host-memory")
    assert ask(server)[1]["tiers"] == {"nvme": 1024}


@pytest.mark.smoke
def test_several_samples_are_counted_once_as_the_request_arrived(server):
    before = server.stats()
    body = {"input_ids": PREFIX, "sampling_params": {"n": 3, "max_new_tokens": 20}}
    cold = server.post("/generate", body)
    warm = server.post("/generate", body)
    assert [sample["meta_info"]["cached_tokens"] for sample in cold + warm] == [0] * 3 + [1024] * 3
    after = server.stats()
    grown = {key: after[key] - before[key] for key in ("requests", "prompt_tokens", "matched_tokens")}
    assert grown == {"requests": 2, "prompt_tokens": 2 * 1027, "matched_tokens": 1024}


def test_a_batch_of_prompts_is_one_line_in_the_log(server):
    server.generate(PREFIX)
    body = {"input_ids": [PREFIX, seeded.prompt(3, 40)], "sampling_params": {"max_new_tokens": 2}}
    decision = server.decision(server.http.post("/generate", json=body).headers["x-radixkv-request-id"])
    assert (decision["prompt_tokens"], decision["matched_tokens"]) == (1067, 1024)


def test_namespaces_hold_on_every_tier(server):
    spaces = [{}, {"cache_salt": "ab"}, {"extra_key": "ab"}, {"extra_key": "a", "cache_salt": "b"}]
    for space in spaces:
        assert server.generate(PREFIX[:100], **space).cached_tokens == 0
        server.evict("host-memory")
    for space in spaces:
        assert ask(server, PREFIX[:100], **space)[1]["tiers"] == {"nvme": 96}


def test_a_flush_leaves_no_hit_on_any_tier(server):
    server.generate(PREFIX)
    server.evict("gpu")
    server.flush()
    assert server.stats()["tiers"]["nvme"]["used_tokens"] == 0
    assert server.generate(PREFIX).cached_tokens == 0


def test_concurrent_requests_for_one_prefix_share_one_read(server):
    cold = server.generate(PREFIX)
    server.evict("host-memory")
    before = server.stats()["tiers"]["nvme"]["read_blocks_total"]
    body = {"input_ids": [PREFIX] * 2, "sampling_params": {"max_new_tokens": 1}}
    with ThreadPoolExecutor() as pool:
        pair = pool.submit(server.post, "/generate", body)
        replies = list(pool.map(server.generate, [PREFIX] * 3))
    assert [sample["meta_info"]["cached_tokens"] for sample in pair.result()] == [1024, 1024]
    assert all(reply.cached_tokens == 1024 and same_answer(reply, cold) for reply in replies)
    assert server.stats()["tiers"]["nvme"]["read_blocks_total"] - before == 64


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(40 * 256 * 1024 + 5000)
        byte = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte[0] ^ 1]))


def truncate(path):
    with path.open("r+b") as file:
        file.truncate(20 * 256 * 1024)


@pytest.mark.parametrize("damage", [flip_a_bit, truncate])
def test_a_damaged_block_is_recomputed_and_then_hits_again(server, damage):
    cold = server.generate(PREFIX)
    server.evict("host-memory")
    damage(segments(server)[0])
    reply, decision = ask(server)
    assert decision["miss_reason"] == "corrupt"
    assert 0 < decision["matched_tokens"] < 1024, "the good leading blocks are used"
    assert same_answer(reply, cold)
    server.evict("host-memory")
    reply, decision = ask(server)
    assert decision["tiers"] == {"nvme": 1024}
    assert same_answer(reply, cold)


def test_metrics_follow_sglangs_own(server):
    server.generate(PREFIX)
    names = {family.name for family in text_string_to_metric_families(server.get("/metrics"))}
    assert any(name.startswith("sglang") for name in names)
    assert any(name.startswith("radixkv_") for name in names)
    tiers = server.stats()["tiers"]
    assert [tiers[name]["capacity_tokens"] for name in tiers] == [2048, 4096, 16384]
    assert "radixkv tiers, at 16,384 bytes per token" in server.log()


def test_controls_need_the_admin_key_and_bad_input_is_named(server):
    assert server.http.post("/radixkv/check", headers={"authorization": "Bearer no"}).status_code == 401
    assert server.http.post("/radixkv/evict", json={"tier": "tape"}).status_code == 400
    refused = server.http.post("/generate", json={}, headers={"x-radixkv-returns-in": "soon"})
    assert refused.status_code == 400
    assert "x-radixkv-returns-in must be a number" in refused.text
    refused = server.http.post("/generate", json={"input_ids": [1, 2, 10**7]})
    assert (refused.status_code, "must be from 0 to" in refused.text) == (400, True)


def test_clearing_the_stores_leaves_memory_and_pins_alone(server):
    server.http.put("/radixkv/pins/p", json={"input_ids": PREFIX[:256], "tier": "gpu"}).raise_for_status()
    server.check()
    assert server.stats()["tiers"]["nvme"]["used_tokens"] == 256
    server.post("/hicache/storage-backend/clear")
    assert server.stats()["tiers"]["nvme"]["used_tokens"] == 0
    for _ in range(3):
        other = seeded.prompt(next(_seeds), 1027)
        for _ in range(3):
            server.generate(other, 1)
    assert ask(server)[1]["tiers"] == {"gpu": 256}
    server.http.delete("/radixkv/pins/p").raise_for_status()


def test_sleep_empties_memory_and_leaves_the_disk(server):
    cold = server.generate(PREFIX)
    for route in ("/release_memory_occupation", "/resume_memory_occupation"):
        server.post(route, {"tags": ["kv_cache"]})
    reply, decision = ask(server)
    assert decision["tiers"] == {"nvme": 1024}
    assert same_answer(reply, cold)


def test_an_update_that_writes_the_weights_from_outside_ends_all_hits(server):
    for route in ("/begin_weight_update", "/end_weight_update"):
        server.generate(PREFIX)
        assert server.generate(PREFIX).cached_tokens == 1024
        server.post(route, {})
        assert server.generate(PREFIX).cached_tokens == 0


def test_the_checker_is_content_while_requests_load_from_host_memory(server):
    prompts = [seeded.prompt(next(_seeds), 900) for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.generate, ids, 1) for ids in prompts * 5]
        while not replies[-1].done():
            assert server.check().get("problem") is None


def test_blocks_outlive_a_restart_but_not_their_weights(server):
    server.restart()  # with the identity that the weights give it, whatever earlier tests have updated
    server.post("/radixkv/tiers/nvme", {"enabled": False})
    cold = server.generate(PREFIX)
    server.evict("gpu")
    server.post("/radixkv/tiers/nvme", {"enabled": True})
    assert server.stats()["tiers"]["nvme"]["used_tokens"] == 0, "only the shutdown can write the prefix"
    server.env[warm.VARIABLE] = ""  # a new interpreter, as an operator's restart is
    server.restart()
    assert (server.folder / "kv" / "history").stat().st_mode & 0o077 == 0
    assert "without the saved history" not in server.log()
    reply, decision = ask(server)
    assert decision["tiers"] == {"nvme": 1024}
    assert same_answer(reply, cold)

    other = {"model_path": str(seeded.model(seed=1)), "flush_cache": False}
    assert server.post("/update_weights_from_disk", other)["success"]
    updated = server.generate(PREFIX)
    assert updated.cached_tokens == 0
    assert not same_answer(updated, cold)
    server.evict("host-memory")
    reply, decision = ask(server)
    assert decision["tiers"] == {"nvme": 1024}
    assert same_answer(reply, updated)
