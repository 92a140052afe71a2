"""`radixkv selftest`, `demo`, `bench ttft` and `bench gpu`, run as a user runs them."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from radixkv.engine.cuda import has_gpu
from radixkv.harness import seeded
from radixkv.harness.server import free_port
from radixkv.harness.walk import COLD, RESTART, TIERS

pytestmark = [pytest.mark.server, pytest.mark.skipif(has_gpu(), reason="set CUDA_VISIBLE_DEVICES='' to run")]

# Loaded by every Python process: in the server, each copy between the pools loses its last page.
FAULTY_COPIES = """
import os
if "RADIXKV_RUNTIME" in os.environ:
    from radixkv.engine.cpu import copies
    runs = copies._runs
    copies._runs = lambda to_rows, from_rows: runs(to_rows[:-16], from_rows[:-16])
"""


def radixkv(*arguments, cwd, **env):
    command = [sys.executable, "-m", "radixkv", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=900)


def with_hook(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def write_config(folder, cache):
    settings = seeded.settings() | {"kv-cache": cache}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))


def test_the_self_test_passes_on_every_tier_and_leaves_the_operators_files_alone(tmp_path):
    (tmp_path / "kv").mkdir()
    (tmp_path / "kv" / "precious").write_text("blocks")
    stores = {"nvme": {"path": "kv"}, "remote": {"url": f"valkey://127.0.0.1:{free_port()}"}}
    write_config(tmp_path, {"mode": "shadow", "tiers": [*TIERS, "remote"], "log": "log.jsonl"} | stores)
    before = sorted(tmp_path.rglob("*"))

    result = radixkv("selftest", "config.yaml", "--prefix-tokens", 256, "--json", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    for name in (*TIERS, *(f"{tier}, under load" for tier in TIERS), "overflowing", RESTART):
        assert checks[name]["answers_judged"]
        assert checks[name]["blocks_compared"] > 0
    assert set(checks["overflowing"]["served_tokens"]) > {"gpu"}
    assert sorted(tmp_path.rglob("*")) == before


def test_the_self_test_fails_when_a_copy_loses_a_page(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_COPIES)
    write_config(tmp_path, {"tiers": ["gpu", "host-memory"]})

    result = radixkv("selftest", "config.yaml", "--prefix-tokens", 256, cwd=tmp_path, **with_hook(tmp_path))

    assert result.returncode == 1, result.stderr
    verdicts = dict(line.split(": ", 1) for line in result.stderr.splitlines() if ": " in line)
    assert verdicts["gpu"] == "ok"
    assert "not the bytes stored" in verdicts["host-memory"]
    assert "logprobs differ" in verdicts["host-memory"]


def test_the_gpu_days_walk_fails_when_a_copy_loses_a_page(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_COPIES)

    result = radixkv("bench", "gpu", "--rehearse", "--only", "walk-8b", cwd=tmp_path, **with_hook(tmp_path))

    assert result.returncode == 1, result.stderr
    [case] = json.loads((tmp_path / "radixkv-gpu.json").read_text())["cases"]
    assert "host-memory: logprobs differ from the GPU hit's" in case["cause"].splitlines()


def test_the_self_test_passes_on_a_seeded_model_with_states(tmp_path):
    result = radixkv("selftest", "seeded:state", "--scratch", tmp_path, "--json", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert [checks[tier]["served_tokens"] for tier in TIERS] == [{tier: 512} for tier in TIERS]


def test_the_demo_reuses_the_prefix_from_every_tier(tmp_path):
    result = radixkv("demo", "--model", "seeded", "--scratch", tmp_path, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    rows = {line[:16].strip(): line for line in result.stdout.splitlines()}
    for name in (*TIERS, RESTART):
        assert " 2,048 " in rows[name]
        assert "same tokens" in rows[name]
    assert not list(tmp_path.iterdir())


def test_the_benchmark_pairs_every_tier_with_stock_hicache(tmp_path):
    options = ["--rounds", 2, "--prefix-tokens", 1024, "--new-tokens", 4, "--scratch", tmp_path, "--json"]
    result = radixkv("bench", "ttft", *options, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["first_token_ms"]
    assert list(rows) == [COLD, *TIERS]
    for row in rows.values():
        assert {name: len(times) for name, times in row["samples"].items()} == {"radixkv": 2, "stock": 2}
