"""Stock SGLang, HiCache and radixkv side by side, and the sentence that follows."""

import json
import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from radixkv.core.layout import KV, KvLayout, Part
from radixkv.harness.server import free_port
from radixkv.shadow.comparison import Estimate, Replica, Setting, Work, compare, estimate
from radixkv.shadow.hicache import HiCacheModel
from radixkv.shadow.model import CacheModel
from radixkv.shadow.simulator import replay
from radixkv.shadow.trace import read_trace
from radixkv.traces.engine import EngineProfile
from radixkv.traces.recorder import TraceRecorder
from radixkv.traces.request import TraceRequest, chain
from tests.launch import conftest as launcher
from tests.plan.test_plan import pasted

launch, parser = launcher.launch, launcher.parser  # fixtures

MIB = 1 << 20
LAYOUT = KvLayout(512, (Part(KV, 1024),), packed=(Part(KV, 550),))
ENGINE = EngineProfile.of("org/model", LAYOUT, gpu_tokens=16_384, prefill_tokens_per_s=900)


def document(number, blocks=8):
    return chain(np.full(blocks, number + 1, np.uint64))


def rounds(documents, blocks):
    return [TraceRequest(n, document(n % documents, blocks), 16 * blocks) for n in range(3 * documents)]


@pytest.fixture
def record(tmp_path):
    def write(requests, engine=ENGINE):
        recorder = TraceRecorder(None, engine.block_size, engine=lambda: engine)
        for request in requests:
            recorder.record(request)
        (tmp_path / "recorded.jsonl").write_bytes(b"".join(recorder.recent()))
        return tmp_path / "recorded.jsonl"

    return write


@pytest.mark.parametrize(
    ("new_model", "host", "blocks", "most"),
    [
        (lambda tiers: CacheModel(tiers, "lru"), 40, 1, 112),  # 8 blocks are copied ahead
        (lambda tiers: CacheModel(tiers, "lru"), 8, 1, 86),
        (lambda tiers: CacheModel(tiers, "lru"), 40, 20, 5),  # a load doubles 20 blocks
        (HiCacheModel, 40, 1, 119),
    ],
)
def test_host_memory_adds_to_the_gpu_pool(new_model, host, blocks, most):
    """Under LRU a cycle hits always if it fits, and less once it is one document longer."""
    tiers = {"gpu": 80, "host-memory": host}
    assert replay(rounds(most, blocks), new_model(tiers)).hit_ratio == pytest.approx(2 / 3)
    assert replay(rounds(most + 1, blocks), new_model(tiers)).hit_ratio < 0.6


def test_sglang_evicts_whole_nodes_of_at_most_one_chunk():
    model = HiCacheModel({"gpu": 50}, LAYOUT)  # a chunk is 16 blocks
    replay([TraceRequest(0, document(0, 40), 0), TraceRequest(1, document(1, 20), 0)], model)
    assert model.lookup(document(0, 40)).blocks == 16


def test_a_read_from_the_disk_ends_where_host_memory_is_full():
    model = CacheModel({"gpu": 20, "host-memory": 4, "nvme": 100}, "lru")
    replay(rounds(3, 20), model)
    assert model.lookup(document(0, 20)).tiers == {"gpu": 0, "host-memory": 0, "nvme": 4}


def test_simulate_packs_the_lower_tiers_and_counts_the_staging_pool(cli, documents):
    def simulate(*options):
        return cli("simulate", documents, "--capacity-blocks", 64, *options, "--json")

    packed = simulate("--host-memory-blocks", 35, "--compression", "INT8")
    assert packed["tiers"]["host-memory"]["capacity_blocks"] == 64  # 128 bytes become 69
    assert packed["hit_ratio"] == simulate("--host-memory-blocks", 64)["hit_ratio"]
    staged = simulate("--nvme-blocks", 1)
    assert list(staged["tiers"]) == ["gpu", "nvme"]
    assert (
        staged["tiers"]["nvme"]["hit_blocks"]
        >= simulate("--host-memory-blocks", 80)["tiers"]["host-memory"]["hit_blocks"]
        > 0
    )


def test_estimates_follow_from_the_speeds():
    work = Work(stored_bytes_per_token=1000)
    work.add_request(10_000, 101)
    work.add_hit({"gpu": 2000, "host-memory": 4000, "nvme": 2000})
    speeds = {"host_memory_bytes_per_s": 4e7, "nvme_bytes_per_s": 1e7, "gpu_memory_bytes_per_s": 1.005e10}
    replica = Replica(1000, 40_200, prefill_tokens_per_s=2000, decode_tokens_per_s=25, **speeds)
    found = estimate(work, replica)
    # Prefill takes 1 s, the copies 0.1 s and 0.05 s, and the read 0.2 s. Four requests share a step of
    # 40 ms, and each reads its KV in 1 ms.
    assert (found.hit_rate, found.first_token_ms) == (0.8, pytest.approx(1300))
    assert found.requests_per_s == pytest.approx(1 / (1.15 + 1.1))
    assert found.decoding_share == pytest.approx(1.1 / 2.25)
    slow = estimate(work, replica._replace(nvme_bytes_per_s=1))
    assert slow.first_token_ms == pytest.approx(2100), "a disk that is slower than prefill is not read"
    deep = estimate(work, replica._replace(attention_s=1e-7))
    assert deep.first_token_ms == pytest.approx(1300 + 1e-4 * 2000 * (9000 - 1024))


@pytest.mark.parametrize(
    ("speeds", "setting", "choice", "words"),
    [
        (
            (1, 1.02, 1.03, 1.04),
            {},
            "stock",
            "Don't adopt radixkv for speed: stock SGLang does about as well.",
        ),
        ((1, 1, 1, 1), {"is_full": False}, "stock", "too little to fill"),
        ((1, 2, 2.05, 2.08), {}, "hicache", "HiCache (FLAGS) does about as well"),
        ((1, 2, 1.5, 1.8), {}, "hicache", "does better"),
        ((1, 2, 2.4, 3), {}, "radixkv", "Adopt radixkv with THESE, for an estimated 1.20 times HiCache's"),
        ((1, 2, 2, 3), {}, "radixkv-int8", "only if you accept lossy KV"),
        ((1, 2, 2.4, 3), {"int8_is_on": True}, "radixkv-int8", "with THESE, for an estimated 1.50 times"),
    ],
)
def test_the_verdict_is_the_simplest_cache_that_none_beats(speeds, setting, choice, words):
    names = ("stock", "hicache", "radixkv", "radixkv-int8")
    estimates = {name: Estimate(0.5, 1000, speed, 0.1) for name, speed in zip(names, speeds, strict=True)}
    result = compare(estimates, Setting("THESE", "FLAGS", **setting))
    assert result.choice == choice
    assert words in result.verdict
    assert "decoding" not in result.verdict


@pytest.mark.parametrize(("theirs_ms", "ours_ms", "choice"), [(900, 600, "radixkv"), (30, 10, "stock")])
def test_a_much_sooner_first_token_counts_and_decoding_is_named(theirs_ms, ours_ms, choice):
    estimates = {"stock": Estimate(0.5, theirs_ms, 1, 0.9), "radixkv": Estimate(0.6, ours_ms, 1.01, 0.9)}
    result = compare(estimates, Setting("THESE", "FLAGS"))
    assert result.choice == choice
    assert all(words in result.verdict for words in ("decoding is the limit", "FP8 KV", "speculative"))


def test_plan_gives_each_cache_the_same_memory_and_ends_in_the_verdict(cli, record, documents, tmp_path):
    path = record(read_trace(documents))
    options = ("plan", path, "--max-host-memory", "48MiB", "--max-nvme", 0, "--jobs", 1)
    plan = cli(*options, "--json")
    rates = {name: found["hit_rate"] for name, found in plan["comparison"]["estimates"].items()}
    hicache = replay(read_trace(path), HiCacheModel({"gpu": 32, "host-memory": 96}, LAYOUT))
    assert (rates["stock"], rates["hicache"]) == (plan["today_hit_rate"], hicache.hit_ratio)
    assert rates["radixkv"] == pytest.approx(plan["recommended"]["hit_rate"])
    packed = cli(*options, "--compression", "int8", "--json")
    assert rates["radixkv-int8"] == pytest.approx(packed["recommended"]["hit_rate"])
    assert rates["radixkv-int8"] > rates["hicache"] + 0.15
    assert pasted(packed["config"], tmp_path).compression == "int8"

    output = cli(*options)
    assert output.splitlines()[-1] == f"# {plan['comparison']['verdict']}"
    assert plan["comparison"]["choice"] == "radixkv-int8"
    assert pasted(output[output.index("kv-cache:") :], tmp_path).compression == "none"

    roomy = cli("plan", path, "--max-nvme", 0, "--jobs", 1, "--json")["comparison"]
    assert roomy["choice"] == "hicache"
    assert "--hicache-write-policy write_back --hicache-ratio 8)" in roomy["verdict"]


def test_only_radixkv_gets_the_repaired_prompts(cli, record):
    pick = random.Random(0)
    sent = [TraceRequest(10 * n, document(100 + n), 4096) for n in range(40)]
    path = record(replace(r, repaired=replace(r, ids=document(pick.randrange(2)))) for r in sent)
    assert json.loads(path.read_text().splitlines()[0])["radixkv_trace"] == 1
    result = cli("plan", path, "--jobs", 1, "--requests-per-s", 1, "--json")["comparison"]
    assert [found["hit_rate"] for found in result["estimates"].values()] == [0, 0.95]
    assert result["choice"] == "radixkv"
    assert cli("simulate", path, "--capacity-blocks", 32, "--json")["hit_ratio"] == 0.95


def test_kv_that_cannot_be_packed_has_no_int8_row(cli, documents, model_config):
    options = (
        "plan",
        documents,
        "--model",
        model_config,
        "--gpu-size",
        "16MiB",
        "--max-nvme",
        0,
        "--jobs",
        1,
    )
    options += ("--kv-cache-dtype", "fp8_e4m3")
    assert list(cli(*options, "--json")["comparison"]["estimates"]) == ["stock", "hicache", "radixkv"]
    assert "16 bits" in cli(*options, "--compression", "int8", exit_code=2)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), ("--compression", "int8")),
        (("--max-total-tokens", "16384"), ()),
        (("--page-size", "512", "--mem-fraction-static", "0.8", "--schedule-policy", "lpm"), ()),
        (("--enable-hierarchical-cache", "--hicache-ratio", "3"), ("--drive-writes-per-day", 1000)),
        (("--enable-hierarchical-cache", "--hicache-size", "1"), ("--host-memory-price", 1e6)),
    ],
)
def test_the_printed_settings_start_beside_the_servers_own_flags(
    cli, launch, record, documents, tmp_path, flags, options
):
    room = {"host-memory": 50 * MIB, "nvme": 300 * MIB}
    names = tuple(flag[2:] for flag in flags if "total" in flag or "cache" in flag)
    path = record(read_trace(documents), msgspec.structs.replace(ENGINE, room_bytes=room, flags=names))
    output = cli("plan", path, "--jobs", 1, *options)
    (tmp_path / "plan.yaml").write_text(output[output.index("kv-cache:") :])
    result = launch.typed(
        str(tmp_path / "plan.yaml"), "--model-path", "./model", "--port", str(free_port()), *flags
    )
    assert result.exit_code == 0, result.output
    assert int(launch.flags["max-total-tokens"]) == 16_384
    cache = launch.settings.kv_cache
    assert "host-memory" not in cache.tiers or cache.host_memory.size.amount <= room["host-memory"]
    assert "nvme" not in cache.tiers or cache.nvme.size.amount <= room["nvme"]
