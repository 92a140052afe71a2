"""SGLang's command line, given to the launcher or to `radixkv init`."""

import json
import shlex

import pytest
from click.testing import CliRunner

from radixkv import cli
from radixkv.config import Size, load
from radixkv.engine import flag_review
from radixkv.engine.arguments import command_line
from radixkv.harness.server import free_port
from tests.launch.conftest import refusal

pytestmark = pytest.mark.smoke

EVERY_KIND = """--model ./model --tp=2 --speculative-algo NGRAM --chunked-prefill-size -1 --trust-remote-code
    --bucket-e2e-request-latency 0.5 2 --json-model-override-args '{"a": "${b}"}' --weight-version 1.10
    --no-enable-tf32-matmul --served-model-name no --random-seed 1 --random-seed 007 --api-key=-hunter2
    --host localhost --mem-fraction-static 0.85"""
HICACHE = "--model-path ./model --tp 2 --enable-hicache --hicache-write-policy write_back"


@pytest.fixture
def typed(launch):
    return lambda text: launch.typed(*shlex.split(text), "--port", str(free_port()))


def test_sglang_gets_what_it_would_have_read_itself(launch, typed, parser, tmp_path):
    assert typed(EVERY_KIND).exit_code == 0
    direct = vars(parser.parse_args(shlex.split(EVERY_KIND)))
    defaults = vars(parser.parse_args(["--model-path", ""]))
    ours = vars(parser.parse_args(command_line(parser, launch.flags)))
    given = {name: value for name, value in direct.items() if value != defaults[name]}
    assert len(given) >= 12
    assert {name: ours[name] for name in given} == given | {"model_path": str(tmp_path / "model")}


def test_the_command_line_overrides_sglangs_file_which_overrides_ours(launch, tmp_path):
    (tmp_path / "theirs.yaml").write_text(
        "tensor_parallel_size: 2\nlog-level: debug\ndtype: half\nnuma-node: [0, 1]"
    )
    ours = "sglang: {tp: 4, log-level: error, random-seed: 3}"
    result = launch(
        "mode: stock", "--config", "theirs.yaml", "--dtype", "bfloat16", "--mode", "shadow", rest=ours
    )
    assert result.exit_code == 0
    assert launch.settings.kv_cache.mode == "shadow"
    expected = {"random-seed": 3, "tp-size": 2, "log-level": "debug", "dtype": "bfloat16"}
    assert launch.settings.sglang == expected | {"numa-node": [0, 1]}


def test_config_takes_either_kind_of_file(launch, tmp_path):
    (tmp_path / "theirs.yaml").write_text("model-path: ./model\nport: 31000\ntrust-remote-code: true")
    (tmp_path / "ours.yaml").write_text("model: ./model\nport: 31000\nsglang: {trust-remote-code: true}")
    theirs, ours = (launch.typed("--check", "--config", name).stdout for name in ("theirs.yaml", "ours.yaml"))
    assert json.loads(theirs) == json.loads(ours)
    (tmp_path / "theirs.yaml").write_text("model: ./model\ntp-sise: 2")
    assert "theirs.yaml: line 2: sglang.tp-sise: SGLang has no" in refusal(
        launch.typed("--config", "theirs.yaml")
    )
    assert "give one settings file" in launch.typed("ours.yaml", "--config", "ours.yaml").stderr


def test_an_option_for_a_tier_adds_that_tier(launch, typed, tmp_path):
    typed("--model-path ./model --nvme-size 64MiB --nvme-path kv --gpu-size '512 tokens'")
    cache = launch.settings.kv_cache
    assert (cache.tiers, cache.nvme.path) == (("gpu", "host-memory", "nvme"), tmp_path / "kv")
    assert (cache.nvme.size.amount, launch.flags["max-total-tokens"]) == (64 << 20, 512)
    typed("--model-path ./model --tiers gpu,nvme --nvme-size 64MiB")
    assert launch.settings.kv_cache.tiers == ("gpu", "nvme")


def test_hicaches_flags_become_tiers(launch, typed, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "old"))
    result = typed(f"{HICACHE} --hicache-size 1 --hicache-storage-backend file")
    cache = launch.settings.kv_cache
    assert (cache.tiers, cache.nvme.path) == (("gpu", "host-memory", "nvme"), tmp_path / "old/radixkv")
    assert cache.host_memory.size == Size.model_validate("2 GB")
    assert launch.flags["hicache-write-policy"] == "write_through"
    assert "SGLang does not get enable-hierarchical-cache, hicache-write-policy" in result.stderr

    typed(f"{HICACHE} --hicache-ratio 3 --mode shadow")
    assert (launch.settings.kv_cache.host_memory.ratio, launch.flags["hicache-write-policy"]) == (
        3,
        "write_back",
    )
    assert "no such store" in typed(f"{HICACHE} --hicache-storage-backend hf3fs").stderr
    assert typed(f"{HICACHE} --hicache-storage-backend hf3fs --tiers gpu,host-memory").exit_code == 0

    store = """--hicache-storage-backend-extra-config '{"master_server_address": "127.0.0.1:1"}'"""
    shown = json.loads(typed(f"--check {HICACHE} --hicache-storage-backend mooncake {store}").stdout)
    assert shown["kv-cache"]["remote"]["options"] == {"master_server_address": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--shedule-policy lpm", "the command line: sglang.shedule-policy: SGLang has no such flag; did you"),
        ("--speculative-num 3", "it could be speculative-num-steps or speculative-num-draft-tokens"),
        ("--disable-radix", "the command line: sglang.disable-radix-cache: refused in mode prod"),
        ("--tp", "it needs a value"),
        ("--tp 0", "sglang.tp-size: expected a whole number, at least 1"),
        ("--trust-remote-code s.yaml", "a settings file goes before SGLang's flags"),
        ("--api-key hunter2 hunter2", "it takes one value"),
        ("--api-kye=hunter2", "did you mean 'api-key'"),
        ("--api-key:hunter2", "write each flag as --name value"),
        ("--nvme-size 20", "the command line: kv-cache.nvme.size: '20' needs a unit"),
    ],
)
def test_a_mistake_is_named_and_shows_no_key(typed, words, cause):
    result = typed(f"--model-path ./model {words}")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "hunter2" not in result.output


def test_init_writes_the_file_that_equals_the_command_line(launch, parser, tmp_path, monkeypatch):
    words = shlex.split(f"{HICACHE} --hicache-ratio 2.5 {EVERY_KIND} --nvme-size 64MiB --port {free_port()}")
    written = CliRunner().invoke(cli.main, ["init", "--", *words], catch_exceptions=False)
    assert "hunter2" not in written.output
    assert "set RADIXKV_API_KEY" in written.stderr
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/s.yaml").write_text(written.stdout)
    monkeypatch.setenv("RADIXKV_API_KEY", "-hunter2")

    launch.typed(*words)
    settings, flags = launch.settings, launch.flags
    assert launch.typed("elsewhere/s.yaml").exit_code == 0
    assert load("elsewhere/s.yaml").kv_cache == settings.kv_cache
    assert parser.parse_args(command_line(parser, launch.flags)) == parser.parse_args(
        command_line(parser, flags)
    )


def test_the_review_runs_in_a_process_that_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    found = flag_review.review([("tp", ["2"]), ("tq", [])], {"dtype": "flaot32"})
    assert (found.flags, [*found.typed_faults], [*found.file_faults]) == ({"tp-size": "2"}, ["tq"], ["dtype"])
    assert list(tmp_path.iterdir()) == []
