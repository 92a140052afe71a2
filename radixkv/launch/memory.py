"""How much memory a server on this machine may take."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from radixkv.config import disk
from radixkv.config.flags import as_switch

# What each of the engine's processes takes before it holds a model, as measured on a CPU.
PROCESS_BYTES = 800 * 2**20


class Limit(NamedTuple):
    size_bytes: int
    holder: str


def memory_limit(root: Path = Path("/")) -> Limit:
    """The machine's memory, or the tightest limit of our cgroup and its ancestors.

    This is what could ever fit, not what is free now: the page cache gives way, and `--check` may run
    beside the server that it is about to replace.
    """
    fields = dict(line.split(":") for line in (root / "proc/meminfo").read_text().splitlines())
    total_bytes, huge_bytes = (
        int(fields.get(name, "0").split()[0]) * 1024 for name in ("MemTotal", "Hugetlb")
    )
    # MemTotal includes the reserved huge pages, but a cgroup charges them apart from its memory limit.
    limits = [Limit(size_bytes + huge_bytes, "this cgroup") for size_bytes in _cgroup_limits(root)]
    return min([Limit(total_bytes, "this machine"), *limits], key=lambda limit: limit.size_bytes)


def numa_limit(node: int, root: Path = Path("/")) -> Limit | None:
    """The memory of the NUMA node to which SGLang would bind a rank, or None if it cannot bind one."""
    nodes = root / "sys/devices/system/node"
    total = re.search(r"MemTotal:\s*([0-9]+)", _text(nodes / f"node{node}/meminfo"))
    if not (total and (nodes / "node1").is_dir() and shutil.which("numactl")):
        return None
    # A container may forbid memory policies, and SGLang then binds only the cores.
    if subprocess.run(["numactl", f"--membind={node}", "true"], capture_output=True).returncode:
        return None
    return Limit(int(total[1]) * 1024, f"NUMA node {node}")


def binds_to_numa_nodes() -> bool:
    return as_switch(os.environ.get("SGLANG_AUTO_NUMA_BIND", "1")) is not False


def is_in_memory(folder: Path) -> bool:
    """Whether files in the folder take memory, as on tmpfs."""
    existing = disk.nearest_existing(folder).resolve()
    # Of two mounts at one place, the later hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[place] for place in (existing, *existing.parents) if place in kinds), None)
    return kind in ("tmpfs", "ramfs")


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # In a container the mount's root is our own group, and the longer paths do not exist.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (value := _text(mount / folder / name).strip()).isdigit():
                yield int(value)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
