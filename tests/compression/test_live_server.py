"""Servers with `compression: int8`: every tier gives one answer, which is near the exact one."""

import json
import os

import pytest

from radixkv.harness import options, remote_server, seeded
from radixkv.harness.server import ServerError
from radixkv.harness.walk import logprob_gap, overwriting
from tests.live import AT_REST, assert_at_rest, fresh_ids
from tests.plan.sizes import assert_sized_as_built
from tests.waiting import eventually

pytestmark = pytest.mark.server

KINDS = os.environ.get("RADIXKV_TEST_KINDS", "window").split()
INT8 = {"compression": "int8"}
# Random weights make much more of a small error than trained ones do.
NEAR = 0.1


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    if not remote_server.program():
        yield None
        return
    with remote_server.RemoteServer(tmp_path_factory.mktemp("remote")) as server:
        yield server


@pytest.fixture(scope="module")
def server(serve_module, remote):
    cache = INT8 | {"host-memory": {"size": "24MiB"}, "quality-sample": 1}
    if remote:
        cache |= {"tiers": ["gpu", "host-memory", "nvme", "remote"], "remote": remote.settings}
    return serve_module(cache)


def quality_lines(server, reply):
    return [d for d in server.decisions() if (d["request_id"], d["stage"]) == (reply.request_id, "quality")]


def settle(server):
    eventually(lambda: not server.stats()["quality"]["waiting"], within_s=60)
    eventually(lambda: server.check() == AT_REST, within_s=20)
    assert_at_rest(server)


def ask_from(server, tier, ids):
    overwriting(len(ids))(server, tier)
    reply = server.generate(ids)
    assert server.decision(reply)["tiers"].keys() == {tier}
    return reply


def assert_near_and_not_exact(reply, exact):
    assert 1e-5 < logprob_gap(reply, exact) < NEAR


def test_every_tier_gives_the_same_answer_from_the_same_bytes(server, remote):
    ids = fresh_ids(650)
    exact = server.generate(ids)
    from_host = ask_from(server, "host-memory", ids)
    assert_near_and_not_exact(from_host, exact)
    unpacked = server.digest(ids)["gpu"]
    replies = [ask_from(server, "nvme", ids)]
    if remote:
        server.evict("host-memory")
        server.post("/radixkv/tiers/nvme", {"enabled": False})
        replies.append(server.generate(ids))
        server.post("/radixkv/tiers/nvme", {"enabled": True})
        assert server.decision(replies[-1])["tiers"] == {"remote": 640}
    assert server.digest(ids)["gpu"] == unpacked
    assert [reply.logprobs for reply in replies] == [from_host.logprobs] * len(replies)
    settle(server)


def test_the_log_says_when_kv_was_compressed_also_for_a_later_hit_on_the_gpu(server):
    ids = fresh_ids(650)
    replies = [server.generate(ids), server.generate(ids), ask_from(server, "host-memory", ids)]
    replies += [server.generate(ids), server.generate(ids[:330] + fresh_ids(10))]
    found = [server.decision(reply) for reply in replies]
    assert [line["compressed_tokens"] for line in found] == [0, 0, 640, 640, 320]
    assert found[-1]["tiers"] == {"gpu": 320}


@pytest.mark.parametrize("temperature", [0, 5])
def test_an_answer_is_scored_again_without_touching_the_cache_or_the_stats(server, temperature):
    ids = fresh_ids(650)
    server.generate(ids)
    settle(server)
    server.evict("gpu")
    before = server.stats()
    sampling = {"temperature": temperature}
    reply = server.generate(ids, 12, return_logprob=False, sampling_params=sampling)
    assert "output_top_logprobs" not in reply.meta
    (line,) = eventually(lambda: quality_lines(server, reply))
    assert (line["compressed_tokens"], line["scored_tokens"]) == (640, 12)
    assert line["agreed_tokens"] >= 10  # hardly any of the hot answer's own tokens is the likeliest
    settle(server)
    after = server.stats()
    assert after["quality"]["tokens_total"] - before["quality"]["tokens_total"] == 12
    assert [after[key] - before[key] for key in ("requests", "prompt_tokens")] == [1, 650]
    assert after["tiers"]["gpu"]["used_tokens"] == 640
    assert after["tiers"]["nvme"]["used_tokens"] == before["tiers"]["nvme"]["used_tokens"]


def test_sizes_and_transfers_count_packed_bytes(server):
    assert_sized_as_built(server)
    stats = server.stats()
    exact_bytes, packed_bytes = (stats["engine"][f"{kind}bytes_per_token"] for kind in ("", "stored_"))
    assert exact_bytes / packed_bytes == pytest.approx(4 * 64 / 75, rel=0.01)  # this server's KV is float32
    assert stats["tiers"]["host-memory"]["capacity_tokens"] == (24 << 20) // packed_bytes // 64 * 64
    ids = fresh_ids(650)
    server.generate(ids)
    assert server.decision(ask_from(server, "nvme", ids))["bytes_restored"] == 640 * packed_bytes


def test_a_damaged_block_is_computed_again(server, remote):
    ids = fresh_ids(650)
    exact = server.generate(ids)
    server.evict("host-memory")
    if remote:
        remote.command("FLUSHALL")
    for segment in (server.folder / "kv").rglob("segment-*"):
        with segment.open("r+b") as file:
            file.write(os.urandom(segment.stat().st_size))
    reply = server.generate(ids)
    assert server.decision(reply)["miss_reason"] == "corrupt"
    assert logprob_gap(reply, exact) < 1e-5


def test_packed_blocks_outlast_a_restart_and_never_reach_an_exact_server(server):
    ids = fresh_ids(650)
    exact = server.generate(ids)
    server.restart()
    restored = server.generate(ids)
    assert restored.cached_tokens == 640
    assert_near_and_not_exact(restored, exact)
    server.restart({"kv-cache": {"compression": "none"}})
    assert server.generate(ids).cached_tokens == 0
    server.kill()


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_model(serve, kind):
    """`kind` is as in `seeded:KIND`, so it may name a draft."""
    settings, ids = options.model_settings(f"seeded:{kind}", {"chunked-prefill-size": 512}), fresh_ids(660)
    server = serve(INT8, model=settings["model"], sglang=settings["sglang"], env={"OMP_NUM_THREADS": "1"})
    assert_sized_as_built(server)
    exact = server.generate(ids)
    from_host, from_disk = (ask_from(server, tier, ids) for tier in ("host-memory", "nvme"))
    assert_near_and_not_exact(from_host, exact)
    assert from_disk.logprobs == pytest.approx(from_host.logprobs, abs=1e-5)
    assert_at_rest(server)


def test_kv_of_8_bits_is_refused(serve):
    with pytest.raises(ServerError, match="already takes 8 bits"):
        serve(INT8, sglang={"kv-cache-dtype": "fp8_e4m3"})


def test_the_self_test_checks_restores_and_scores_int8_beside_fp8(cli, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(seeded.settings() | {"kv-cache": INT8}))
    lengths = ("--prefix-tokens", 256, "--quality-tokens", 256)
    report = cli("selftest", config, *lengths, "--scratch", tmp_path, "--json", env={"OMP_NUM_THREADS": "1"})
    assert all(check["blocks_compared"] for check in report["checks"] if "host-memory" in check["name"])
    exact, int8, fp8 = report["quality"]
    assert exact["kl"] == 0 < int8["kl"] < fp8["kl"]
    assert exact["same_tokens"] == exact["tokens"] == int8["tokens"] > 1000
