"""`plan` and `simulate` learn the engine from a trace, from a router, or from the model's config."""

import json
from dataclasses import replace

import msgspec
import orjson
import pytest

from radixkv.core.layout import KV, KvLayout, Part
from radixkv.shadow.trace import read_trace
from radixkv.traces import recorded
from radixkv.traces.engine import EngineProfile
from radixkv.traces.recorder import TraceRecorder

MIB = 1 << 20
SMALL = ("--max-host-memory", "256MiB", "--max-nvme", "0", "--jobs", 1, "--json")
PLAIN = EngineProfile.of("org/model", KvLayout.plain(512, 2048), gpu_tokens=8192, prefill_tokens_per_s=900)
STATES = KvLayout(512, (Part(KV, 1000), Part("state", point_bytes=MIB)), point_grid_tokens=1536)


@pytest.fixture
def record(documents, tmp_path):
    def write(engine, name="recorded.jsonl"):
        recorder = TraceRecorder(None, 512, engine=lambda: engine)
        for request in read_trace(documents):
            recorder.record(replace(request, engine_cached_tokens=256))
        (tmp_path / name).write_bytes(b"".join(recorder.recent()))
        return tmp_path / name

    return write


def stats_of(engine, **more):
    return {"mode": "shadow", "requests": 150, "engine": msgspec.to_builtins(engine), **more}


def test_a_servers_trace_gives_the_same_plan_as_the_server(cli, http, record):
    path = record(PLAIN)
    http.routes = {"/radixkv/stats": lambda: orjson.dumps(stats_of(PLAIN)), "/radixkv/trace": path.read_bytes}
    plan = cli("plan", path, *SMALL)
    assert plan == cli("plan", http.url, *SMALL) == cli("plan", path, "--model", "ORG/Model", *SMALL)
    assumed = plan["assumptions"]
    assert (assumed["gpu_bytes"], assumed["prefill_tokens_per_s"]) == (16 * MIB, 900)
    assert (plan["today_measured"], plan["today_hit_rate"]) == (True, 256 / 4096)


def test_any_line_of_a_trace_is_still_version_1(record):
    lines = record(PLAIN).read_bytes().splitlines()
    assert all(msgspec.json.decode(line, type=recorded._Recorded).radixkv_trace == 1 for line in lines)
    assert recorded.engine_of(json.loads(lines[77])) == PLAIN
    assert b"engine" not in record(None).read_bytes().replace(b"engine_cached_tokens", b"")


@pytest.mark.parametrize(("engine", "options"), [(None, ()), (PLAIN, ()), (PLAIN, ("--gpu-size", "1GiB"))])
def test_a_larger_pool_than_the_servers_is_not_counted_as_a_saving(
    cli, record, model_config, engine, options
):
    model = () if options else ("--model", model_config)
    plan = cli("plan", record(engine), *model, *options, *SMALL)
    assert list(plan["recommended"]["size_bytes"]) == ["gpu"]
    assert (plan["today_measured"], plan["recommended"]["net_per_month"]) == (False, 0)
    assert "--gpu-size" in plan["cautions"][0]
    assert "block-size: 512" in plan["config"]


def test_a_router_is_planned_replica_by_replica(cli, http, record):
    traces = {name: record(PLAIN, name) for name in ("a", "b")}
    hosts = [{"name": name, "stats": stats_of(PLAIN)} for name in traces]
    hosts += [{"name": "p", "role": "prefill", "stats": stats_of(PLAIN)}, {"name": "down", "stats": None}]
    http.routes["/radixkv/stats"] = lambda: orjson.dumps(stats_of(PLAIN, hosts=hosts))
    http.routes["/radixkv/trace"] = lambda: traces[http.replica].read_bytes()
    one, stage = cli("plan", traces["a"], *SMALL), cli("plan", http.url, *SMALL)
    assert (stage["requests"], stage["assumptions"]["replicas"], stage["config"]) == (300, 2, one["config"])
    assert stage["recommended"]["hit_rate"] == one["recommended"]["hit_rate"]
    for figure in ("saved_per_month", "cost_per_month"):
        assert stage["recommended"][figure] == pytest.approx(2 * one["recommended"][figure])
    assert stage["cautions"][0].startswith("down is left out")

    hosts[1]["stats"]["engine"]["bytes_per_token"] = 4096
    assert "replicas differ" in cli("plan", http.url, exit_code=2)


def test_a_recorded_layout_limits_hits_to_its_resume_points(cli, record):
    path = record(EngineProfile.of("org/model", STATES, gpu_tokens=8192))
    result = cli("simulate", path, "--capacity-blocks", 1000, "--json")
    # A point lies after 6 of a document's 8 blocks.
    assert (result["hit_blocks"], result["no_resume_point_blocks"]) == (120 * 6, 120 * 2)
    assert (result["bytes_per_token"], result["bytes_per_resume_point"]) == (1000, MIB)
    other = cli("simulate", path, "--capacity-blocks", 1000, "--policy", "belady", "--json")
    assert (other["hit_blocks"], len(other["notes"])) == (120 * 8, 1)

    plan = cli("plan", path, *SMALL)
    assert plan["assumptions"]["gpu_bytes"] == 8192 * 1900
    assert "gpu: {size: 8192 tokens}" in plan["config"]
    assert plan["curves"]["host-memory"][-1]["hit_rate"] == pytest.approx(0.6)


def test_a_named_model_gives_its_resume_points(cli, documents, model_config):
    hybrid = {"model_type": "qwen3_next", "num_hidden_layers": 8, "head_dim": 64}
    model_config.write_text(json.dumps(json.loads(model_config.read_text()) | hybrid))
    assumed = cli("plan", documents, "--model", model_config, *SMALL)["assumptions"]
    assert (assumed["bytes_per_token"], assumed["bytes_per_resume_point"]) == (1024, 6 * (2 * MIB + 49_152))
    output = cli("simulate", documents, "--model", model_config, "--capacity-blocks", 1000)
    assert "A token takes 1,024 bytes and a resume point 12." in output

    model_config.write_text(json.dumps(hybrid | {"compress_ratios": [4]}))
    assert "cannot be sized" in cli("plan", documents, "--model", model_config, exit_code=2)
    assert "cannot be sized" in cli("simulate", documents, "--model", model_config, "--capacity-blocks", 9)
