"""Whether a server fits the machine: its memory, its NUMA nodes, its disk and its CUDA driver."""

import ctypes
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from radixkv.config import ConfigError, disk, load, runtime
from radixkv.engine import cuda
from radixkv.launch import memory
from radixkv.launch.memory import Limit, memory_limit
from tests.launch.conftest import refusal

ROOT = Path(__file__).parents[2]
GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    def machine(gib, gpu=False):
        monkeypatch.setattr(memory, "memory_limit", lambda: Limit(int(gib * GIB), "this cgroup"))
        monkeypatch.setattr(cuda, "has_gpu", lambda: gpu)
        monkeypatch.setattr(cuda, "numa_node", lambda gpu: None)

    return machine


def write(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_quick_start_fits_8_gib_and_not_2(launch, machine):
    machine(8)
    assert launch.typed("--check", str(ROOT / "configs/quickstart.yaml")).exit_code == 0
    machine(2)
    assert "the engine's processes need" in refusal(
        launch.typed("--check", str(ROOT / "configs/quickstart.yaml"))
    )


def test_on_a_cpu_the_weights_count_at_the_width_they_are_run_in(launch, machine, tmp_path, monkeypatch):
    save_file({"w": np.zeros((1024, 4096), np.float16)}, tmp_path / "model/model.safetensors")
    monkeypatch.setattr(memory, "PROCESS_BYTES", 0)
    machine(12 / 1024)
    small = "tiers: [gpu], gpu: {size: 1MiB}"
    assert "model: the weights need 16 MiB of memory, the cache 1 MiB" in refusal(launch(small, "--check"))
    assert launch(small, rest="sglang: {dtype: half}").exit_code == 0
    machine(12 / 1024, gpu=True)
    assert launch(small).exit_code == 0


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_a_store_on_tmpfs_counts_as_memory(launch, machine, monkeypatch):
    machine(24)
    monkeypatch.setattr(disk, "room_bytes", lambda folder: 24 * GIB)
    cache = "tiers: [gpu, host-memory, nvme], host-memory: {size: 12GiB}, nvme: {path: /dev/shm/kv, size: %s}"
    assert "which is on tmpfs, needs 20 GiB of memory" in refusal(launch(cache % "20GiB", "--check"))
    assert launch(cache % "2GiB", "--check").exit_code == 0
    assert not memory.is_in_memory(Path("/proc/kv"))


def test_each_node_holds_its_share_of_the_replica(launch, machine, monkeypatch):
    machine(100, gpu=True)
    monkeypatch.setattr(disk, "room_bytes", lambda folder: 600 * GIB)
    monkeypatch.setattr(memory, "is_in_memory", lambda folder: False)
    cache = "tiers: [gpu, host-memory, nvme], host-memory: {size: 160GiB}, nvme: {path: kv, size: %s}"
    nodes = "sglang: {tp-size: 2, nnodes: %d}"
    assert launch(cache % "1000GiB", rest=nodes % 2).exit_code == 0
    assert "the cache needs 160 GiB" in refusal(launch(cache % "500GiB", rest=nodes % 1))
    assert "1 TiB, this node's share of 2 TiB, does not fit" in refusal(
        launch(cache % "2TiB", rest=nodes % 2)
    )
    assert "less than nnodes" in refusal(launch("", rest="sglang: {node-rank: 1}"))


@pytest.mark.parametrize(
    "groups", ["dp-size: 2", "tp-size: 2, dp-size: 2, enable-dp-attention: true", "tp: 2, attn-dp-size: 2"]
)
def test_groups_divide_every_size_but_a_gpu_pool_in_tokens(launch, groups):
    rest = f"sglang: {{{groups}}}"
    launch("gpu: {size: 1024 tokens}, host-memory: {size: 4096 tokens}", rest=rest)
    assert launch.flags["max-total-tokens"] == 1024
    launch("gpu: {size: 1MiB}", rest=rest)
    assert launch.flags["max-total-tokens"] == 512
    line = refusal(launch("gpu: {size: 1024 tokens}, host-memory: {size: 24 tokens}", rest=rest))
    assert "less than one block of 16 tokens for each of 2 groups" in line


def test_nodes_must_agree_on_the_cache_but_not_on_their_addresses(tmp_path, monkeypatch):
    def digest(text, size="1GiB", folder="a"):
        cache = f"kv-cache: {{tiers: [gpu, nvme], nvme: {{path: {folder}, size: {size}}}}}"
        (tmp_path / "s.yaml").write_text(f"model: a/b\n{cache}\n{text}")
        monkeypatch.setattr(runtime, "settings", lambda: load(tmp_path / "s.yaml"))
        return runtime.shared_digest()

    assert digest("") == digest("port: 1\nsglang: {node-rank: 1}", folder="b") != digest("", size="2GiB")
    tenant = "tenants: {a: {api-keys: [%s], ttl: %s}}"
    assert digest(tenant % ("k", "1h")) == digest(tenant % ("l", "1h")) != digest(tenant % ("k", "2h"))


def test_a_pool_must_fit_the_numa_node_that_sglang_binds_it_to(launch, machine, monkeypatch, tmp_path):
    machine(256, gpu=True)
    write(
        tmp_path,
        {f"sys/devices/system/node/node{n}/meminfo": f"Node {n} MemTotal: {2**27} kB" for n in (0, 1)},
    )
    write(tmp_path, {"bin/numactl": "#!/bin/sh\n"})
    (tmp_path / "bin/numactl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    numa_limit = memory.numa_limit
    monkeypatch.setattr(memory, "numa_limit", lambda node: numa_limit(node, tmp_path))
    monkeypatch.setattr(cuda, "numa_node", lambda gpu: gpu)
    cache = "host-memory: {size: 165GiB}"
    line = refusal(launch(cache, "--check"))
    assert "to NUMA node 0, which has 128 GiB; to use every node, set SGLANG_AUTO_NUMA_BIND=0" in line
    assert launch(cache, rest="sglang: {tp-size: 2}").exit_code == 0
    with monkeypatch.context() as unbound:
        unbound.setenv("SGLANG_AUTO_NUMA_BIND", "0")
        assert launch(cache).exit_code == 0
    write(tmp_path, {"bin/numactl": "#!/bin/sh\nexit 1\n"})
    assert launch(cache).exit_code == 0


def test_only_a_missing_device_means_the_cpu(monkeypatch):
    def has_gpu(status):
        driver = SimpleNamespace(cuInit=lambda _: status, cuGetErrorString=lambda *_: 0)
        monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
        return cuda.has_gpu.__wrapped__()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not has_gpu(100)
    with pytest.raises(ConfigError, match=r"error 803 .* driver 580"):
        has_gpu(803)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_gpu(803)


def test_a_store_that_fills_its_disk_still_fits_it(tmp_path, monkeypatch):
    (tmp_path / "rank-0").mkdir()
    (tmp_path / "rank-0/segment-00000.rkv").write_bytes(os.urandom(2**20))
    (tmp_path / "unrelated").write_bytes(os.urandom(2**20))
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert 2**20 <= disk.room_bytes(tmp_path) < 2 * 2**20


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, Limit(1000 * 1024, "this machine")),
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "8192"}, Limit(4096 + 2048, "this cgroup")),
        ("2:cpu:/\n1:memory:/host/x", {"memory/memory.limit_in_bytes": "1"}, Limit(1 + 2048, "this cgroup")),
    ],
)
def test_the_tightest_memory_limit_holds_and_huge_pages_count(tmp_path, groups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents |= {"proc/self/cgroup": groups, "proc/meminfo": "MemTotal: 1000 kB\nHugetlb: 2 kB\n"}
    write(tmp_path, contents)
    assert memory_limit(tmp_path) == expected
