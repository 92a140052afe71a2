import json
import os

import pytest
from click.testing import CliRunner

from radixkv.bench.restore import break_even_tokens
from radixkv.cli import main
from radixkv.store import admin, layout
from tests.store.blocks import BLOCK_BYTES, chain, flip, open_store, put, segment, snapshot
from tests.store.remote import needs_server


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def ranks(verb, folder, key):
    return [rank[key] for rank in json.loads(run("store", verb, folder, "--json").stdout)["ranks"]]


@pytest.fixture
def folder(tmp_path):
    for rank in (0, 2, 10):
        store = open_store(tmp_path / f"rank-{rank}")
        put(store, chain(1, 20 + rank))
        store.close()
    (tmp_path / "history").write_bytes(b"visits")
    return tmp_path


def test_info_lists_each_rank_and_who_uses_it(folder):
    store = open_store(folder / "rank-2")
    assert ranks("info", folder, "used_blocks") == [20, 22, 30]
    lines = run("store", "info", folder).stdout.splitlines()
    store.close()
    assert "20 of 64 blocks" in lines[0]
    assert [f"in use by process {os.getpid()}" in line for line in lines] == [False, True, False]
    assert ranks("info", folder / "rank-2", "in_use_by") == [None]


def test_verify_counts_damage_and_changes_nothing(folder):
    assert (run("store", "verify", folder).exit_code, ranks("verify", folder, "good_blocks")) == (
        0,
        [20, 22, 30],
    )
    flip(segment(folder / "rank-0"), 3 * BLOCK_BYTES)
    os.truncate(segment(folder / "rank-0", 1), 2 * BLOCK_BYTES)
    flip(folder / "rank-2" / layout.INDEX, 70)
    segment(folder / "rank-10", 1).unlink()
    before = snapshot(folder)
    assert run("store", "verify", folder).exit_code == 1
    assert ranks("verify", folder, "damaged_blocks") == [3, 0, 14]
    assert ranks("verify", folder, "damaged_records") == [0, 1, 0]
    assert snapshot(folder) == before


def test_clear_removes_blocks_and_history_and_nothing_else(folder):
    others = [folder / "notes.txt", folder / "rank-0" / "notes.txt", folder / "rank-7" / layout.INDEX]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert [run("store", "clear", folder).exit_code for _ in range(2)] == [0, 0]
    assert ranks("info", folder, "used_blocks") == ranks("info", folder, "disk_bytes") == [0, 0, 0]
    assert not (folder / "history").exists()
    assert [path.read_text() for path in others] == ["mine"] * 3


def test_a_damaged_manifest_is_reported_and_can_be_cleared(folder):
    (folder / "rank-0" / layout.MANIFEST).write_text("{")
    assert "damaged" in run("store", "info", folder).stdout
    assert [run("store", verb, folder).exit_code for verb in ("verify", "clear")] == [1, 0]
    assert not segment(folder / "rank-0").exists()


@pytest.mark.parametrize("verb", ["verify", "clear"])
def test_a_store_in_use_or_of_an_unknown_version_is_refused(folder, verb):
    store = open_store(folder / "rank-10")
    result = run("store", verb, folder)
    store.close()
    assert (result.exit_code, "in use by process" in result.stderr) == (2, True)
    assert ranks("info", folder, "used_blocks") == [20, 22, 30]
    (folder / "rank-2" / layout.MANIFEST).write_text('{"version": 9}')
    before = snapshot(folder)
    result = run("store", verb, folder)
    assert (result.exit_code, "version 9" in result.stderr, snapshot(folder)) == (2, True, before)


@pytest.mark.parametrize("verb", ["info", "verify", "clear"])
def test_a_wrong_folder_gets_one_line_and_is_left_alone(tmp_path, verb):
    (tmp_path / "history").write_text("a shell's")
    causes = {".": "holds no radixkv store", "history": "Not a directory", "no\x1b[31m": "No such file"}
    for name, cause in causes.items():
        result = run("store", verb, tmp_path / name)
        assert (result.exit_code, result.stderr.count("\n"), cause in result.stderr) == (2, 1, True)
        assert "\x1b" not in result.stderr
    assert os.listdir(tmp_path) == ["history"]


def test_fewer_ranks_free_the_others_share(folder):
    admin.empty_spare_ranks(folder, 3)
    assert ranks("info", folder, "used_blocks") == [20, 22, 0]


def test_bench_store_reports_and_cleans_up(tmp_path):
    options = ["--size-mib", 2, "--rounds", 1, "--index-blocks", 4096, "--no-peers", "--json"]
    report = json.loads(run("bench", "store", "--folder", tmp_path, *options).stdout)
    assert (report["smollm2"]["blocks"], report["8b"]["block_bytes"]) == (5, 2 << 20)
    assert report["8b"]["results"]["radixkv"]["read"] > 0
    assert "put 128 new blocks" in report["index"]["call_cpu_us"]
    assert os.listdir(tmp_path) == []


def test_bench_restore_needs_a_gpu_unless_tiny(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    result = run("bench", "restore")
    assert (result.exit_code, "needs a CUDA GPU" in result.stderr) == (2, True)
    lines = run("bench", "restore", "--tiny", "--max-tokens", 50, "--rounds", 1, "--folder", tmp_path).stdout
    assert [line.split()[0] for line in lines.splitlines()[2:]] == [
        "16",
        "32",
        "48",
        "Break-even",
        "Break-even",
    ]


def test_the_benchmarks_model_gives_the_same_logits_from_cached_kv():
    import torch

    from radixkv.bench.restore.model import SHAPES, Model

    torch.manual_seed(0)
    model, prompt = Model(SHAPES["tiny"], 17, torch.device("cpu")), torch.arange(17)
    whole = model.forward(prompt, 0)
    assert torch.allclose(model.forward(prompt[16:], 16), whole, atol=1e-4)
    model.kv.zero_()
    assert not torch.allclose(model.forward(prompt[16:], 16), whole, atol=1e-2)


@pytest.mark.parametrize(
    ("restore_ms", "tokens"), [([5, 5, 5], 100), ([15, 15, 15], 150), ([5, 30, 20], 250), ([5, 5, 31], None)]
)
def test_break_even_is_where_restoring_stays_ahead(restore_ms, tokens):
    rows = [{"tokens": 100 * n, "prefill_ms": 10 * n, "ms": ms} for n, ms in enumerate(restore_ms, 1)]
    assert break_even_tokens(rows, "ms") == tokens


@needs_server
def test_bench_remote_compares_with_the_servers_tool():
    report = json.loads(run("bench", "remote", "--size-mib", 8, "--rounds", 2, "--json").stdout)
    assert [(part["blocks"], len(part["results"])) for part in report.values()] == [(22, 5), (4, 5)]
    assert report["8b"]["results"]["radixkv"]["read"] > 0
