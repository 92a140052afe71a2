"""Where the NVMe tier and the state go by default, and how much room the tier has."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from radixkv.config.size import Size

LARGEST_DEFAULT_BYTES = 256 * 2**30
SMALLEST_DEFAULT_BYTES = 64 * 2**20


def default_folder(port: int) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache).absolute() / "radixkv" / f"port-{port}"


def default_state_folder(port: int) -> Path:
    """Apart from the cache, which an operator may delete at any time."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state).absolute() / "radixkv" / f"port-{port}"


def default_size(folder: Path) -> Size:
    """A quarter of the room, rounded down to a power of two so that it seldom changes between starts."""
    quarter = min(max(room_bytes(folder) // 4, SMALLEST_DEFAULT_BYTES), LARGEST_DEFAULT_BYTES)
    return Size(amount=1 << (quarter.bit_length() - 1), unit="bytes")


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def is_writable(folder: Path) -> bool:
    """Whether this process can write in the folder, or create it if it is missing."""
    existing = nearest_existing(folder)
    # /proc and /sys tell root that they are writable, but have no blocks.
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK) and os.statvfs(existing).f_blocks > 0


def room_bytes(folder: Path) -> int:
    """Free space on the folder's disk, plus what an earlier run of the store holds and will reuse."""
    held_bytes = 0
    with suppress(OSError):
        for file in folder.glob("rank-*/**/*"):
            held_bytes += file.lstat().st_blocks * 512
    return shutil.disk_usage(nearest_existing(folder)).free + held_bytes
