"""What the benchmarks of the stores share: block sizes, a scratch folder, and the summary of trials."""

import contextlib
import ctypes
import os
import statistics
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import click

# 16 tokens of 16-bit KV: layers x KV heads x head size, for K and V.
BLOCK_BYTES = {"smollm2": 16 * 2 * 2 * 30 * 3 * 64, "8b": 16 * 2 * 2 * 32 * 8 * 128}
OURS = "radixkv"
Figures = dict[str, float]
Trials = dict[str, list[Figures]]  # by contender, then by round

folder_option = click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    show_default=True,
    help="Measure the disk that holds this folder.",
)


@contextlib.contextmanager
def scratch_folder(parent: Path, needed_bytes: int) -> Iterator[Path]:
    try:
        status = os.statvfs(parent)
        if status.f_bavail * status.f_frsize < needed_bytes:
            raise click.UsageError(f"{parent} has less than the {needed_bytes >> 20} MiB that this needs")
        scratch = tempfile.TemporaryDirectory(prefix="radixkv-bench-", dir=parent)
    except OSError as error:
        raise click.UsageError(f"cannot write in {parent}: {error.strerror}") from None
    with scratch as name:
        yield Path(name)


def sync_file_system(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    ctypes.CDLL(None).syncfs(fd)
    os.close(fd)


def flush_files(folder: Path) -> None:
    """Takes the folder's files out of the page cache."""
    sync_file_system(folder)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def busy_interpreter() -> Iterator[None]:
    """The worst that a scheduler can do: it gives up the GIL only when forced to."""
    spinning = True

    def spin() -> None:
        while spinning:
            pass

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        spinning = False
        thread.join()


def summarise(trials: Trials, baselines: list[str], baseline_name: str) -> dict[str, Figures]:
    """Each contender's medians, and its speeds as shares of the fastest baseline's.

    Shares are taken round by round, because the speed of a shared machine drifts.
    """
    results = {
        name: {key: statistics.median(trial[key] for trial in own) for key in own[0]}
        for name, own in trials.items()
    }
    for key in ("read", "write") if baselines else ():
        best = max(baselines, key=lambda name: results[name][key])
        for name, own in trials.items():
            shares = [mine[key] / other[key] for mine, other in zip(own, trials[best], strict=True)]
            results[name][f"{key}_of_{baseline_name}"] = statistics.median(shares)
    return results
