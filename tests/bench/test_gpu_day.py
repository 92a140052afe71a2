"""`radixkv bench gpu`: its runner on cases that fail in every way, and a short rehearsal on real servers."""

import json
import sys
import time

import psutil
import pytest

from radixkv.bench.gpu import cases
from radixkv.bench.gpu.runner import FINDINGS_FILE, CaseGroup, CaseResult, CaseRunner, GpuReport
from radixkv.engine.cuda import has_gpu
from tests.waiting import eventually

GIB = 1 << 30
FIND = f"""
import json, os, sys, time
def find(*problems, **figures):
    with open({FINDINGS_FILE!r}, "a") as file:
        print(json.dumps(dict(name="step", problems=problems, figures=figures)), file=file)
"""
SCRIPTS = {
    "good": "find()",
    "wrong": "find('bytes differ'); find()",
    "crashes": "find(); raise MemoryError('no room')",
    "silent": "",
    "hangs": "find(pid=os.getpid()); print('compiling', flush=True); time.sleep(600)",
    "queued": "find()",
    "reads": "find(seen=json.load(open('../result.json')))",
}


def run(folder, budget_s, *stages):
    report = GpuReport(True, {}, budget_s, [CaseResult(name) for stage in stages for name in stage.names])

    def command_of(name):
        return [sys.executable, "-S", "-c", FIND + SCRIPTS[name]]

    CaseRunner(report, command_of, folder, folder / "result.json", 1, time.monotonic(), print).run(stages)
    return report, {case["name"]: case for case in json.loads((folder / "result.json").read_text())["cases"]}


def test_each_failure_is_recorded_before_the_next_case_starts_and_stops_none(tmp_path):
    report, got = run(
        tmp_path, 600, CaseGroup(1, ["wrong", "crashes", "silent", "good"]), CaseGroup(1, ["reads"])
    )

    assert not report.ok
    assert got["wrong"]["cause"] == "step: bytes differ"
    assert got["crashes"]["cause"].endswith("MemoryError: no room")
    seen = got["reads"]["findings"][0]["figures"]["seen"]["cases"]
    assert [case["status"] for case in seen[:4]] == ["failed", "failed", "failed", "passed"]
    assert got["reads"]["status"] == "passed"


def test_a_case_that_hangs_loses_only_its_stage_and_keeps_its_findings(tmp_path):
    report, got = run(tmp_path, 600, CaseGroup(1, ["hangs", "queued"]), CaseGroup(99, ["good"]))

    assert not report.ok
    assert [case["status"] for case in got.values()] == ["out of time", "out of time", "passed"]
    assert got["hangs"]["cause"].endswith("compiling")
    assert eventually(lambda: not psutil.pid_exists(got["hangs"]["findings"][0]["figures"]["pid"]))


def test_every_case_is_in_one_stage():
    assert [name for stage in cases.STAGES for name in stage.names] == list(cases.CASES)


@pytest.mark.parametrize(
    ("name", "gpu_gib", "cause"),
    [
        ("graphs", [], "it needs a GPU, and a CPU has no stand-in for it"),
        ("data-parallel", [80], "it needs 2 GPUs, and this host has 1"),
        ("data-parallel", [80, 80], None),
        ("throughput", [24], "it needs 72 GiB of GPU memory"),
        ("flashinfer", [80], "flashinfer is not installed"),
    ],
)
def test_a_case_that_the_host_cannot_run_names_what_it_lacks(tmp_path, monkeypatch, name, gpu_gib, cause):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    setup = cases.GpuSetup(str(tmp_path), {}, False, [size * GIB for size in gpu_gib])
    assert cases.CASES[name].obstacle(setup) == cause


@pytest.mark.skipif(has_gpu(), reason="this host has a GPU")
def test_without_a_gpu_only_a_rehearsal_runs(cli, tmp_path):
    assert "--rehearse" in cli("bench", "gpu", "--output", tmp_path / "result.json", exit_code=2)
    assert "folder is missing" in cli("bench", "gpu", "--rehearse", "--output", tmp_path / "a/b", exit_code=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.server
def test_a_rehearsal_walks_the_tiers_and_times_the_servers(cli, tmp_path):
    only = ["--only", "walk-8b", "--only", "throughput"]
    cli("bench", "gpu", "--rehearse", *only, "--scratch", tmp_path, "--output", tmp_path / "result.json")

    [file] = tmp_path.iterdir()
    result = json.loads(file.read_text())
    walk, throughput = (
        {each["name"]: each["figures"] for each in case["findings"]} for case in result["cases"]
    )
    assert result["rehearsal"]
    for tier in ("gpu", "host-memory", "nvme"):
        assert walk[tier]["served"] == {tier: 512}
    assert walk["another prefix"]["gap_to_cold"] > 0.01
    runs = throughput["agents"]["throughput"]
    assert [run["contender"] for run in runs] == ["hicache", "radixkv", "radixkv-2"]
    assert throughput["agents"]["setup"]["servers"]["hicache"]["hicache-write-policy"] == "write_back"
    for run in runs:
        assert 0 < run["recomputed_tokens"] < run["prompt_tokens"]
