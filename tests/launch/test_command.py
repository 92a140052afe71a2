"""`python -m radixkv.launch`, up to the point where it would start the engine."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from radixkv.config import load
from radixkv.launch import checks
from tests.launch.conftest import refusal

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["quickstart", "shadow", "production"])
def test_check_prints_settings_that_load_again_and_imports_nothing_slow(tmp_path, name, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = ROOT / f"configs/{name}.yaml"
    command = [sys.executable, "-X", "importtime", "-m", "radixkv.launch", "--check", "--config", file]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "sglang", "transformers"}
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "resolved.json").write_text(done.stdout)
    assert load(tmp_path / "resolved.json") == load(file)


def test_check_hides_keys(launch):
    result = launch("", "--check", rest="sglang: {api_key: hunter2, ssl-keyfile-password: '7', dtype: half}")
    shown = json.loads(result.stdout)["sglang"]
    assert shown == {"api-key": "<hidden>", "ssl-keyfile-password": "<hidden>", "dtype": "half"}


def test_check_hides_the_secrets_of_tenants_and_of_the_remote_tier(launch):
    cache = "secret: hunter2-a, tiers: [gpu, remote], remote: {url: 'valkey://:hunter2-b@127.0.0.1:1'}"
    result = launch(cache, "--check", rest="tenants: {acme: {api-keys: [hunter2-c]}}")
    assert json.loads(result.stdout)["tenants"]["acme"]["api-keys"] == ["<hidden>"]
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ("reserved: {gpu: 600KiB}", "tenants.b.reserved.gpu: the reserved shares add up to more than"),
        ("reserved: {gpu: 1MiB}, quota: {gpu: 64 tokens}", "is more than the quota of 64 tokens"),
        ("quota: {host-memory: 1KiB}", "tenants.b.quota.host-memory: 1 KiB is less than one block"),
    ],
)
def test_shares_that_cannot_fit_are_refused_whatever_their_units(launch, limits, cause):
    tenants = (
        f"tenants: {{a: {{api-keys: [k], reserved: {{gpu: 512 tokens}}}}, b: {{api-keys: [l], {limits}}}}}"
    )
    assert cause in refusal(launch("gpu: {size: 1024 tokens}", rest=tenants))


def test_the_pool_that_stages_a_lower_tier_counts_as_memory(launch):
    cache = "tiers: [gpu, remote], remote: {url: 'valkey://127.0.0.1:1'}, gpu: {size: 400TiB}"
    assert "the cache needs 900 TiB of memory" in refusal(launch(cache))


def test_events_listen_on_the_host_alone_and_on_a_free_port(launch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        flags = f"sglang: {{kv-events-config: {{endpoint: 'tcp://*:{port}', topic: kv}}}}"
        assert f"port {port} is already in use" in refusal(launch("events: true", rest=flags))
    assert "carry every prompt's token ids" in launch("events: true", rest=flags).stderr
    expected = {"publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{port}", "topic": "kv", "bind": True}
    assert launch.flags["kv-events-config"] == expected


def test_a_conflict_names_its_line(launch):
    line = refusal(launch("", "--check", rest="sglang:\n  dtype: half\n  hicache_ratio: 2"))
    assert "s.yaml: line 6: sglang.hicache-ratio: refused in mode prod" in line


def test_a_pool_in_bytes_becomes_whole_blocks(launch):
    result = launch("gpu: {size: 1 MB}")
    assert launch.flags["max-total-tokens"] == 976
    assert "the 'gpu' tier means the engine's own KV pool" in result.stderr


def test_what_would_surprise_is_warned_of(launch):
    assert "warning: kv-cache.mode is off" in launch("mode: off").stderr
    assert "nvme is not in kv-cache.tiers" in launch("nvme: {size: 1GiB}").stderr
    assert "remote is not in kv-cache.tiers" in launch("remote: {url: 'valkey://127.0.0.1:1'}").stderr
    tenants = "tenants: {a: {api-keys: [k], quota: {nvme: 1GiB}}}"
    assert "has limits on nvme" in launch("", rest=tenants).stderr
    assert "apply only in mode prod" in launch("mode: stock", rest=tenants).stderr
    assert "warning" not in launch("").stderr


@pytest.mark.parametrize(
    ("cache", "cause"),
    [
        ("host-memory: {size: 900TB}", "kv-cache.host-memory.size: the cache needs 818.5 TiB of memory"),
        ("host-memory: {size: 900G tokens}", "kv-cache.host-memory.size: the cache needs 838.2 TiB"),
        ("gpu: {size: 900TB}", "kv-cache.gpu.size: the cache needs"),
        ("tiers: [gpu, nvme], nvme: {size: 900PB}", "kv-cache.nvme.size: 799.4 PiB does not fit"),
        ("host-memory: {size: 8KiB}", "less than one block"),
        ("gpu: {size: 8KiB}", "less than one block"),
        ("tiers: [gpu, nvme], nvme: {path: s.yaml/kv}", "s.yaml is not a folder"),
        ("log: /proc/kv/log", "/proc is not writable"),
        ("log: model", "is a folder; name a file"),
        ("log: same, trace: same", "need different files"),
    ],
)
def test_what_cannot_work_here_gets_one_line(launch, cache, cause):
    line = refusal(launch(cache))
    assert "s.yaml: line 3: " in line
    assert cause in line


def test_a_store_that_cannot_be_written_is_done_without(launch):
    result = launch("tiers: [gpu, nvme], nvme: {path: /proc/kv, size: 1GiB}")
    assert result.exit_code == 0
    assert "/proc/kv is not writable, so the server runs without the nvme tier" in result.stderr


def test_two_namespaces_with_one_id_are_refused(launch):
    tenants = "tenants: {tenant-32375: {api-keys: [k]}, tenant-42866: {api-keys: [l]%s}}"
    line = refusal(launch("", "--check", rest=tenants % ""))
    assert "tenants.tenant-42866: its namespace has the same 32-bit id as 'tenant-32375'" in line
    assert launch("", "--check", rest=tenants % ", namespace: other").exit_code == 0


def test_check_reports_every_fault_of_a_file_in_one_run(launch):
    rest = """\
prot: 1
host: ${RADIXKV_ABSENT}
sglang:
  shedule-policy: lpm
  dtype: flaot32
  hicache-ratio: 2
  enable-lmcache: true
  admin-apikey: hunter2
tenants:
  a.b: {api-keys: [hunter2], ttl: soon}
"""
    result = launch("evicton: lru, block-size: 24, host-memory: {size: 900TB}", "--check", rest=rest)
    assert (result.exit_code, result.stdout) == (2, "")
    assert sorted(re.findall(r"line (\d+): ([^:]+):", result.stderr)) == [
        ("10", "sglang.enable-lmcache"),
        ("11", "sglang.admin-apikey"),
        ("13", "tenants.a.b.ttl"),
        ("3", "kv-cache.block-size"),
        ("3", "kv-cache.evicton"),
        ("3", "kv-cache.host-memory.size"),
        ("4", "prot"),
        ("5", "host"),
        ("7", "sglang.shedule-policy"),
        ("8", "sglang.dtype"),
        ("9", "sglang.hicache-ratio"),
    ]
    assert "did you mean 'schedule-policy'" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("cache", "rest"),
    [
        ("mode: shadwo", "sglang: {hicache-ratio: 2}"),
        ("tiers: [gpu, remote], remote: {url: 'http://cache'}", ""),
        ("", "tenants: {a: {api-keys: ['${RADIXKV_ABSENT}']}}"),
    ],
)
def test_one_fault_does_not_read_as_several(launch, cache, rest):
    assert "s.yaml: line " in refusal(launch(cache, "--check", rest=rest))


def test_a_model_that_chooses_its_page_size_is_given_none(launch, tmp_path):
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["architectures"] = ["MiniMaxM3SparseForConditionalGeneration"]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    launch("")
    assert "page-size" not in launch.flags
    launch("block-size: 128")
    assert launch.flags["page-size"] == 128


def test_with_no_writable_home_the_engine_gets_one_for_its_caches(launch, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"HOME": "/proc/nobody", "XDG_CACHE_HOME": ""})
    assert "HOME is not writable" in launch("").stderr
    assert launch.home_was_writable
    assert launch.settings.state.is_relative_to(os.environ.get("XDG_STATE_HOME", "/proc/nobody"))
    assert not os.path.exists(os.environ["HOME"])


def test_shadow_may_ask_about_a_larger_machine(launch, tmp_path):
    sizes = "tiers: [gpu, host-memory, nvme], host-memory: {size: 900TB}, nvme: {path: kv, size: 900PB}"
    assert launch(f"mode: shadow, {sizes}").exit_code == 0
    assert not (tmp_path / "kv").exists()


def test_a_model_that_is_not_there_is_named(launch, tmp_path):
    assert "line 1: model: there is no folder" in refusal(launch("", model="./absent"))
    assert "is neither a folder" in refusal(launch("", model="models/mine/final"))
    (tmp_path / "empty").mkdir()
    assert "holds no config.json" in refusal(launch("", model="empty"))


def test_a_busy_port_stops_a_launch_but_not_a_check(launch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"line 2: port: port {port} is already in use" in refusal(launch("", port=port))
        assert launch("", "--check", port=port).exit_code == 0


def test_a_second_server_on_one_folder_is_refused(launch, tmp_path):
    cache = "tiers: [gpu, nvme], nvme: {path: kv, size: 64MiB}"
    assert launch(cache).exit_code == 0
    assert (tmp_path / "kv").stat().st_mode & 0o777 == 0o700
    with checks.folder_lock(tmp_path / "kv"):
        assert f"{tmp_path / 'kv'} is in use by another server" in refusal(launch(cache))


def test_an_untested_sglang_needs_the_override(launch, monkeypatch):
    monkeypatch.setattr(checks, "TESTED_SGLANG", ("9.9",))
    monkeypatch.delenv("RADIXKV_ALLOW_UNTESTED_SGLANG", raising=False)
    assert "is untested; install 9.9" in refusal(launch(""))
    monkeypatch.setenv("RADIXKV_ALLOW_UNTESTED_SGLANG", "1")
    assert launch("").exit_code == 0
