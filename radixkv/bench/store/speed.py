"""`radixkv bench store`: our store beside the raw disk and its peers, and what its index costs."""

import contextlib
import ctypes
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from radixkv.bench.store.contenders import Contender, BenchPool

# 16 tokens of 16-bit KV: layers x KV heads x head size, for K and V.
BLOCK_BYTES = {"smollm2": 16 * 2 * 2 * 30 * 3 * 64, "8b": 16 * 2 * 2 * 32 * 8 * 128}
OURS = "radixkv"
READS = 3  # of each written copy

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


def _trial(contender: "Contender", pool: "BenchPool", parent: Path, busy_gil: bool) -> dict[str, float]:
    figures = {}
    with scratch_folder(parent, pool.size_bytes) as folder, contender(folder, pool) as (write, read):
        sync_file_system(folder)
        started_s = time.perf_counter()
        write()
        sync_file_system(folder)  # bytes that only reached the page cache are not written yet
        figures["write"] = pool.size_bytes / 1e9 / (time.perf_counter() - started_s)
        reads = []
        for _ in range(READS):
            flush_files(folder)
            pool.target[:] = 0
            with busy_interpreter() if busy_gil else contextlib.nullcontext():
                started_s, cpu_s = time.perf_counter(), time.process_time()
                read()
                reads.append((time.perf_counter() - started_s, time.process_time() - cpu_s))
            if not pool.restored():
                raise RuntimeError("it read back other bytes than it wrote")
    read_s, cpu_s = sorted(reads)[READS // 2]
    figures |= {"read": pool.size_bytes / 1e9 / read_s, "read_cpu_s_per_gb": cpu_s * 1e9 / pool.size_bytes}
    return figures


def measure_speed(
    parent: Path, block_bytes: int, size_bytes: int, rounds: int, limit_s: float, peers: bool, busy_gil: bool
) -> dict[str, Any]:
    from radixkv.bench.store import contenders as movers, peers as peer_movers

    pool = store_contenders.BenchPool(max(1, size_bytes // block_bytes), block_bytes)
    contenders = store_contenders.RAW | {OURS: store_contenders.ours} | (store_peers.PEERS if peers else {})
    trials: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    skipped = {}
    deadline_s = time.monotonic() + limit_s
    for turn in range(rounds):
        names = list(trials)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            try:
                with contextlib.redirect_stdout(sys.stderr):  # where some peers log
                    trials[name].append(_trial(contenders[name], pool, parent, busy_gil))
            except Exception as error:  # a peer can fail in any way, and the rest still count
                if name == OURS or isinstance(error, click.UsageError):
                    raise
                skipped[name] = f"{type(error).__name__}: {error}"
                del trials[name]
        if time.monotonic() > deadline_s:
            break

    results = {
        name: {key: statistics.median(trial[key] for trial in own) for key in own[0]}
        for name, own in trials.items()
    }
    raws = [name for name in trials if name in store_contenders.RAW]
    for key in ("read", "write") if raws else ():
        best = max(raws, key=lambda name: results[name][key])
        for name, own in trials.items():  # paired by round, since a shared disk drifts
            ratios = [mine[key] / raw[key] for mine, raw in zip(own, trials[best], strict=True)]
            results[name][f"{key}_of_raw"] = statistics.median(ratios)
    return {
        "block_bytes": block_bytes,
        "blocks": pool.blocks,
        "rounds": len(trials[OURS]),
        "results": results,
        "trials": trials,
        "skipped": skipped,
    }


def _print_speed(model: str, speed: dict[str, Any]) -> None:
    click.echo(
        f"\n{model}: {speed['blocks']} blocks of {speed['block_bytes'] >> 10} KiB, "
        f"medians of {speed['rounds']} rounds, in GB/s"
    )
    click.echo(f"{'':30}{'read':>7}{'of raw':>8}{'write':>8}{'of raw':>8}{'CPU s/GB':>10}")
    for name, row in speed["results"].items():
        read, write = (f"{row[key]:.0%}" if key in row else "-" for key in ("read_of_raw", "write_of_raw"))
        click.echo(
            f"{name:30}{row['read']:7.2f}{read:>8}{row['write']:8.2f}{write:>8}"
            f"{row['read_cpu_s_per_gb']:10.2f}"
        )
    for name, reason in speed["skipped"].items():
        click.echo(f"{name:30}did not run: {reason}")


def _print_index(index: dict[str, Any]) -> None:
    click.echo(f"\nindex: {index['blocks']:,} blocks in chains of {index['chain_blocks']}, cold page cache")
    for name, key in (("open", "store"), ("open and rebuild the eviction order", "with_tree")):
        click.echo(
            f"{name:40}{index[key]['seconds']:8.2f} s{index[key]['bytes_per_block']:6.0f} bytes a block"
        )
    for name, cpu_us in index["call_cpu_us"].items():
        click.echo(f"{name:40}{cpu_us:8.0f} us of the caller's CPU")


@click.command("store")
@folder_option
@click.option(
    "--only",
    type=click.Choice([*BLOCK_BYTES, "index"], case_sensitive=False),
    multiple=True,
    help="Run just this part; may be repeated.",
)
@click.option(
    "--size-mib", type=click.IntRange(1, 16384), default=256, show_default=True, help="Data per trial."
)
@click.option("--rounds", type=click.IntRange(1, 100), default=7, show_default=True)
@click.option(
    "--seconds",
    type=click.IntRange(1),
    default=120,
    show_default=True,
    help="Start no new round for a block size after this long.",
)
@click.option("--index-blocks", type=click.IntRange(4096, 10**7), default=10**6, show_default=True)
@click.option(
    "--peers/--no-peers", default=True, help="Also run SGLang's and LMCache's backends, if installed."
)
@click.option("--busy-gil", is_flag=True, help="Read beside a Python thread that never rests.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    folder: Path,
    only: tuple[str, ...],
    size_mib: int,
    rounds: int,
    seconds: int,
    index_blocks: int,
    peers: bool,
    busy_gil: bool,
    as_json: bool,
) -> None:
    """Time the NVMe store beside the raw disk and other caches' disk backends."""
    from radixkv.bench.store.index import measure_index

    report = {}
    for part in only or [*BLOCK_BYTES, "index"]:
        if part == "index":
            with scratch_folder(folder, index_blocks * 64 + (256 << 20)) as scratch:
                report[part] = measure_index(scratch, index_blocks)
        else:
            report[part] = measure_speed(
                folder, BLOCK_BYTES[part], size_mib << 20, rounds, seconds, peers, busy_gil
            )
        if not as_json:
            _print_index(report[part]) if part == "index" else _print_speed(part, report[part])
    if as_json:
        click.echo(json.dumps(report, indent=2))
