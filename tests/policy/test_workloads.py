"""The learned policy is safe where frequency misleads. `radixkv bench policy` runs these at full length."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from radixkv.cli import main
from radixkv.shadow.simulator import simulate
from radixkv.traces.workloads import WORKLOADS, ending_conversations


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_stays_within_one_percent_of_lrus_hits_and_five_of_its_recomputation(name):
    workload = WORKLOADS[name]
    requests = workload.generate(max(workload.requests // 10, 3000), 11)
    capacities = {"gpu": workload.capacities[1]}
    lru, ours = (simulate(requests, capacities, policy).hit_ratio for policy in ("lru", "lru-frequency"))
    assert ours >= 0.99 * lru
    assert 1 - ours <= 1.05 * (1 - lru)


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "policy", *map(str, arguments)])


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "a&b.jsonl"
    with path.open("w") as file:
        for request in ending_conversations(150, 1):
            ids = request.ids.tolist()
            line = {"timestamp": request.time_s * 1000, "input_length": 512 * len(ids), "hash_ids": ids}
            print(json.dumps(line), file=file)
    return path


def test_the_benchmark_ranks_policies_on_a_trace(trace):
    rows = {
        line[:28].strip(): float(line[28:].split()[0])
        for line in bench("trace", trace, 300).output.splitlines()
    }
    assert 0 < rows["lru"] < rows["belady"] < 1
    assert rows["lru-frequency, second half"] > 0


def test_the_benchmark_plots_both_admission_rules(trace, tmp_path):
    assert bench("budget", trace, "--plot", tmp_path / "plot.svg").exit_code == 0
    plot = ElementTree.parse(tmp_path / "plot.svg")
    assert len(plot.findall(".//{*}polyline")) == 2
    assert "a&b.jsonl" in "".join(plot.getroot().itertext())


def test_the_benchmark_fills_the_model_whose_cost_it_reports():
    assert "160,000" in bench("cost", "--tokens", 160_000).output


def test_the_benchmark_names_a_bad_line(tmp_path):
    (tmp_path / "bad.jsonl").write_text("\nnot json\n")
    result = bench("trace", tmp_path / "bad.jsonl", 10)
    assert result.exit_code == 2
    assert "line 2" in result.output
