"""How much memory a server on this machine may take."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil

from radixkv.config import disk
from radixkv.config.flags import as_switch
from radixkv.config.memory import Limit as Limit
from radixkv.config.memory import memory_limit as memory_limit
from radixkv.config.memory import text_of

# What each of the engine's processes takes before it holds a model, as measured on a CPU.
PROCESS_BYTES = 800 * 2**20


def numa_limit(node: int, root: Path = Path("/")) -> Limit | None:
    """The memory of the NUMA node to which SGLang would bind a rank, or None if it cannot bind one."""
    nodes = root / "sys/devices/system/node"
    total = re.search(r"MemTotal:\s*([0-9]+)", text_of(nodes / f"node{node}/meminfo"))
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
