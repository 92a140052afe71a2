"""How much memory this machine or container has."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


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


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in text_of(root / "proc/self/cgroup").splitlines():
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
            if (value := text_of(mount / folder / name).strip()).isdigit():
                yield int(value)


def text_of(path: Path) -> str:
    """A file's text; empty if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
