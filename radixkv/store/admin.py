"""Looks into, checks and empties a server's folder from outside: one store for each rank."""

import contextlib
import fcntl
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from radixkv.store import folder as files
from radixkv.store import layout
from radixkv.store.device import Device, IoPlan
from radixkv.store.folder import File
from radixkv.store.layout import Manifest
from radixkv.store.memory import Buffer
from radixkv.store.queue import READ_DEPTH, batch_blocks
from radixkv.store.types import Pages, Slots, StoreError, StoreUnusable

HISTORY = ["history", "history.rkv"]  # the eviction policy's memory and its draft, kept by the server
_RANK = re.compile(r"rank-([0-9]+)")


class Description(TypedDict):
    """The optional fields are there if and only if there is no problem."""

    path: str
    in_use_by: str | None
    disk_bytes: int
    problem: str | None
    version: NotRequired[int]
    identity: NotRequired[str]
    generation: NotRequired[int]
    block_bytes: NotRequired[int]
    capacity_blocks: NotRequired[int]
    used_blocks: NotRequired[int]


class Verification(TypedDict):
    path: str
    good_blocks: int
    damaged_blocks: int
    damaged_records: int
    manifest_ok: bool


def find_stores(path: Path) -> list[Path]:
    """The ranks' folders in order, or `path` itself if it is one of them."""
    ranks = sorted((int(found[1]), found[0]) for found in map(_RANK.fullmatch, os.listdir(path)) if found)
    stores = [
        candidate
        for candidate in [path, *(path / name for _, name in ranks)]
        if any((candidate / name).is_file() for name in (layout.MANIFEST, layout.LOCK))
    ]
    if not stores:
        raise StoreError(f"{path} holds no radixkv store; give the folder that is set as nvme.path")
    return stores


def _manifest(path: Path) -> Manifest | None:
    try:
        return files.read_manifest(path)
    except StoreUnusable as error:
        raise StoreUnusable(f"{path} is left as it is: {error}") from None


def _data_files(path: Path) -> list[str]:
    return [layout.INDEX, *map(layout.segment_name, files.segment_numbers(path))]


def _records(path: Path, manifest: Manifest) -> list[tuple[Slots, NDArray[np.void], Slots]]:
    try:
        return list(files.read_records(File(path / layout.INDEX, os.O_RDONLY), manifest))
    except FileNotFoundError:
        return []


def _holder(path: Path) -> str | None:
    try:
        lock = File(path / layout.LOCK, os.O_RDONLY)
        fcntl.flock(lock.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return files.lock_holder(lock)
    except FileNotFoundError:
        pass
    return None


def describe(path: Path) -> Description:
    """Says what one rank's store holds. It changes nothing, and is safe beside a running server."""
    report = Description(path=str(path), in_use_by=_holder(path), disk_bytes=0, problem=None)
    for name in _data_files(path):
        with contextlib.suppress(FileNotFoundError):
            report["disk_bytes"] += (path / name).lstat().st_blocks * 512
    try:
        manifest = files.read_manifest(path)
    except StoreUnusable as error:
        return report | {"problem": str(error)}
    if manifest is None:
        return report | {"problem": "its manifest is missing or damaged, so the next start empties it"}
    return report | {
        "version": layout.VERSION,
        "identity": manifest.identity,
        "generation": manifest.generation,
        "block_bytes": manifest.block_bytes,
        "capacity_blocks": manifest.capacity_blocks,
        "used_blocks": sum(len(slots) for slots, _, _ in _records(path, manifest)),
    }


def verify(path: Path) -> Verification:
    """Reads every block against its checksum. Changes nothing: a server drops damage when it meets it."""
    _manifest(path)
    lock = files.share_lock(path)
    manifest = _manifest(path)
    report = Verification(
        path=str(path), good_blocks=0, damaged_blocks=0, damaged_records=0, manifest_ok=manifest is not None
    )
    if manifest is None:
        return report
    device, segments, step = Device(), {}, batch_blocks(manifest)
    for number in files.segment_numbers(path):
        with contextlib.suppress(OSError):  # its blocks then count as damaged
            segments[number] = File(path / layout.segment_name(number), os.O_RDONLY)
            segments[number].set_direct(True)

    def count_good(slots: Slots, records: NDArray[np.void]) -> int:
        # Fresh memory each time: a read past the end of a short file leaves it as it was.
        memory = Buffer(len(slots) * manifest.slot_bytes)
        addresses = memory.address + np.arange(len(slots), dtype=np.uint64)[:, None] * manifest.slot_bytes
        keys = np.stack([records["id"], records["key_tail"]], 1)
        plan = IoPlan("read", manifest, slots, keys, Pages(addresses, manifest.block_bytes))
        try:
            device.move(plan, slice(0, len(slots)), segments.get)
        except OSError:
            rows = range(len(slots) if len(slots) > 1 else 0)
            return sum(count_good(slots[row : row + 1], records[row : row + 1]) for row in rows)
        return int(np.count_nonzero(plan.checksums.results == records["checksum"]))

    with ThreadPoolExecutor(READ_DEPTH) as workers:
        for slots, records, unsound in _records(path, manifest):
            cuts = list(range(step, len(slots), step))
            batches = (np.split(slots, cuts), np.split(records, cuts))
            good = sum(workers.map(count_good, *batches)) if len(slots) else 0
            report["good_blocks"] += good
            report["damaged_blocks"] += len(slots) - good
            report["damaged_records"] += len(unsound)
    del lock
    return report


def _empty(path: Path) -> list[str]:
    problems = files.remove_files(path, _data_files(path))
    if manifest := _manifest(path):  # a new generation also voids whatever could not be deleted
        files.write_manifest(path, manifest.next_generation())
        return problems
    return problems + files.remove_files(path, [layout.MANIFEST])


def clear(path: Path) -> list[str]:
    """Empties every rank, or none if one is in use or of an unknown version. Returns what had to stay."""
    stores = find_stores(path)
    for store in stores:
        _manifest(store)
    locks = [files.take_lock(store) for store in stores]
    problems = files.remove_files(path, HISTORY) if stores != [path] else []
    for store in stores:
        problems += _empty(store)
    files.sync_folder(path)
    del locks
    return problems


def empty_spare_ranks(path: Path, ranks: int) -> None:
    """Frees what an earlier run with more ranks left, which lies outside every share of the cap."""
    try:
        stores = find_stores(path)
    except (StoreError, OSError):
        return
    for store in stores:
        if store == path or int(store.name.removeprefix("rank-")) < ranks:
            continue
        try:
            _manifest(store)
            lock = files.take_lock(store)
            problems = _empty(store) if files.segment_numbers(store) else []
            del lock
        except (StoreError, OSError) as error:
            problems = [str(error)]
        for problem in problems:
            files.logger.warning("A spare rank's blocks stay on disk, outside the cap: %s", problem)
