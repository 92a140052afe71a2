import json
from dataclasses import replace

import orjson
import pytest

from radixkv.config import load
from radixkv.shadow.trace import read_trace
from radixkv.telemetry import Decision, Stats
from radixkv.traces.recorder import TraceRecorder

MIB = 1 << 20
SMALL = ("--gpu-size", "16MiB", "--max-host-memory", "256MiB", "--max-nvme", "8GiB", "--jobs", 2)


@pytest.fixture
def plan(cli, documents, model_config):
    return lambda *options: cli("plan", documents, "--model", model_config, *SMALL, "--json", *options)


def pasted(block, folder):
    (folder / "pasted.yaml").write_text(f"model: org/model\n{block}")
    return load(folder / "pasted.yaml").kv_cache


def test_curves_are_the_simulators_and_savings_follow_from_the_assumptions(cli, plan, documents):
    result = plan("--prefill-tokens-per-s", 1000, "--gpu-hour-price", 3, "--host-memory-speed", "10.24MB/s")
    simulate = ("simulate", documents, "--capacity-blocks", 32, "--json")
    assert result["today_hit_rate"] == cli(*simulate, "--policy", "lru")["hit_ratio"]
    host = result["curves"]["host-memory"]
    assert [option["size_bytes"]["host-memory"] // MIB for option in host] == [8, 16, 32, 64, 128]
    assert host[3]["hit_rate"] == pytest.approx(cli(*simulate, "--host-memory-blocks", 128)["hit_ratio"])
    assert host[4]["hit_rate"] == pytest.approx(result["best_hit_rate"]) == 0.8

    tokens, duration_s = 150 * 4096, 149 * 24
    saved_s = (0.8 - result["today_hit_rate"]) * tokens / 1000
    saved_s -= host[4]["tier_hit_rates"]["host-memory"] * tokens / 10_000
    assert host[4]["saved_per_month"] == pytest.approx(saved_s / duration_s * 730 * 3)
    assert host[4]["cost_per_month"] == 2 * 128 / 1024


@pytest.mark.parametrize(
    ("options", "tiers"),
    [
        ((), ["gpu", "host-memory"]),
        (("--max-host-memory", 0, "--drive-writes-per-day", 100), ["gpu", "nvme"]),
        (("--host-memory-price", 100, "--nvme-speed", "1MB/s", "--host-memory-speed", "1MB/s"), ["gpu"]),
        (("--gpu-size", "200MiB"), ["gpu"]),
        (("--max-host-memory", "64MiB", "--nvme-speed", "30MB/s", "--drive-writes-per-day", 100), None),
    ],
)
def test_a_tier_is_bought_only_if_it_pays_and_the_block_loads(plan, tmp_path, options, tiers):
    tiers = tiers or ["gpu", "host-memory", "nvme"]
    result = plan(*options)
    sizes = result["recommended"]["size_bytes"]
    assert list(sizes) == tiers
    for tier, verdict in filter(all, result["verdicts"].items()):
        pays = verdict["best_with"]["net_per_month"] > verdict["best_without"]["net_per_month"]
        assert verdict["earns_its_place"] == (tier in tiers) == pays
    cache = pasted(result["config"], tmp_path)
    pools = {"gpu": cache.gpu, "host-memory": cache.host_memory, "nvme": cache.nvme}
    assert {tier: pools[tier].size.bytes(1024) for tier in cache.tiers} == sizes


def test_the_nvme_curve_keeps_to_the_write_budget_and_shows_what_it_costs(plan):
    curves = plan("--drive-writes-per-day", 2)["curves"]
    budgeted, unlimited = curves["nvme"], curves["nvme-unlimited-writes"]
    days, block_bytes = 149 * 24 / 86_400, 512 * 1024
    for option in budgeted:
        allowed_bytes = 2 * option["size_bytes"]["nvme"] * days
        assert option["nvme_bytes_written_per_day"] * days <= allowed_bytes + block_bytes
    assert unlimited[-1]["nvme_bytes_written_per_day"] == pytest.approx(120 * MIB / (149 * 24) * 86_400)
    assert unlimited[1]["hit_rate"] > budgeted[1]["hit_rate"]


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, (), 1024),
        ({}, ("--kv-cache-dtype", "FP8_E4M3"), 512),
        ({}, ("--tp-size", 8), 4096),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, ("--tp-size", 2), 2 * 576 * 2 * 2),
    ],
)
def test_bytes_per_token_follow_the_model_and_the_flags(plan, model_config, config, options, expected):
    model_config.write_text(json.dumps(json.loads(model_config.read_text()) | config))
    result = plan("--model", model_config.parent, "--max-nvme", "0", "--max-host-memory", "1MiB", *options)
    assert result["assumptions"]["bytes_per_token"] == expected
    assert result["verdicts"] == {"host-memory": None, "nvme": None}


def test_a_server_supplies_the_trace_the_engine_and_todays_hit_rate(cli, http, documents, tmp_path):
    stats, recorder = Stats("shadow", lambda: 0), TraceRecorder(None, 512)
    http.routes["/radixkv/stats"] = lambda: orjson.dumps(stats.snapshot())
    http.routes["/radixkv/trace"] = lambda: b"".join(recorder.recent())
    assert "no requests" in cli("plan", http.url, exit_code=2)

    stats.set_engine({"model": "m", "bytes_per_token": 2048, "gpu_tokens": 8192, "prefill_tokens_per_s": 900})
    stats.record(Decision(action="miss", request_id="r", time=0, prompt_tokens=1))
    for request in read_trace(documents):
        recorder.record(replace(request, engine_cached_tokens=512))
    output = cli("plan", http.url, "--max-nvme", "64MiB")
    assert "Hit rate today: 12.5% (measured)" in output
    assert "900 tokens/s" in output
    cache = pasted(output[output.index("kv-cache:") :], tmp_path)
    assert (cache.block_size, cache.gpu.size.tokens(2048), cache.tiers) == (512, 8192, ("gpu", "host-memory"))


def test_a_log_without_times_needs_a_rate(cli, jsonl, model_config):
    options = ("plan", jsonl([{"input_ids": list(range(64))}] * 5), "--model", model_config, *SMALL)
    assert "--requests-per-s" in cli(*options, exit_code=2)
    assert cli(*options, "--requests-per-s", 0.5, "--json")["duration_s"] == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--gpu-size", "12"), "needs a unit"),
        (("--gpu-size", "1KiB"), "less than one block"),
        (("--nvme-price", "nan"), "not between"),
        (("--block-tokens", 16), "not 16 tokens long"),
        (("--dtype", "int3"), "int3"),
        (("--model", "./absent/config.json"), "cannot read"),
        (("--html", "absent/plan.html"), "cannot write"),
    ],
)
def test_bad_options_name_their_cause(cli, documents, model_config, options, cause):
    assert cause in cli("plan", documents, "--model", model_config, *options, exit_code=2)
