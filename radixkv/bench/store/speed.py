"""Times writes and reads of one pool by our store, by the raw disk and by its peers, taking turns."""

import contextlib
import sys
import time
from pathlib import Path
from typing import TypedDict

import click

from radixkv.bench.store.common import (
    OURS,
    Figures,
    Trials,
    busy_interpreter,
    flush_files,
    scratch_folder,
    summarise,
    sync_file_system,
)
from radixkv.bench.store.contenders import RAW, BenchPool, Contender, ours
from radixkv.bench.store.peers import PEERS

READS = 3  # of each written copy


class SpeedReport(TypedDict):
    block_bytes: int
    blocks: int
    rounds: int
    results: dict[str, Figures]
    trials: Trials
    skipped: dict[str, str]  # why, by contender


def _trial(contender: Contender, pool: BenchPool, parent: Path, busy_gil: bool) -> Figures:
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
) -> SpeedReport:
    pool = BenchPool(max(1, size_bytes // block_bytes), block_bytes)
    contenders = RAW | {OURS: ours} | (PEERS if peers else {})
    trials: Trials = {name: [] for name in contenders}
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

    return {
        "block_bytes": block_bytes,
        "blocks": pool.blocks,
        "rounds": len(trials[OURS]),
        "results": summarise(trials, [name for name in trials if name in RAW], "raw"),
        "trials": trials,
        "skipped": skipped,
    }
