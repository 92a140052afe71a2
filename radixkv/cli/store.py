"""`radixkv store`: look into, check or empty the NVMe tier's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radixkv.cli._terminal import BadInput, echo_json, say
from radixkv.config.size import format_bytes

if TYPE_CHECKING:
    from radixkv.store.admin import Description

_folder = click.argument("folder", type=click.Path(path_type=Path))
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def _one_line_errors(folder: Path) -> Iterator[None]:
    from radixkv.store import StoreError, StoreLocked

    try:
        yield
    except StoreLocked as error:
        raise BadInput(f"{error}; stop that server first") from None
    except StoreError as error:
        raise BadInput(error) from None
    except OSError as error:
        raise BadInput(f"{error.filename or folder}: {error.strerror}") from None


def _summary(rank: "Description") -> str:
    parts = [f"{format_bytes(rank['disk_bytes'])} on disk"]
    if rank["problem"]:
        parts.append(rank["problem"])
    else:
        block_size = format_bytes(rank["block_bytes"])
        parts = [
            f"{rank['used_blocks']:,} of {rank['capacity_blocks']:,} blocks, {block_size} each",
            *parts,
            f"format {rank['version']}, generation {rank['generation']}",
        ]
    if rank["in_use_by"]:
        parts.append(f"in use by {rank['in_use_by']}")
    return "; ".join(parts)


@click.group("store")
def command() -> None:
    """Look into, check or empty the NVMe tier. FOLDER is the config's nvme.path."""


@command.command()
@_folder
@_json
def info(folder: Path, as_json: bool) -> None:
    """Show what each rank holds. Safe while the server runs."""
    from radixkv.store import admin

    with _one_line_errors(folder):
        ranks = [admin.describe(path) for path in admin.find_stores(folder)]
    if as_json:
        echo_json({"ranks": ranks})
    else:
        say(*(f"{rank['path']}: {_summary(rank)}" for rank in ranks))


@command.command()
@_folder
@_json
def verify(folder: Path, as_json: bool) -> None:
    """Read every block against its checksum. Changes nothing; exits 1 on damage."""
    from radixkv.store import admin

    with _one_line_errors(folder):
        ranks = [admin.verify(path) for path in admin.find_stores(folder)]
    ok = all(rank["manifest_ok"] and not rank["damaged_blocks"] + rank["damaged_records"] for rank in ranks)
    if as_json:
        echo_json({"ok": ok, "ranks": ranks})
    else:
        for rank in ranks:
            counts = (
                "{good_blocks:,} good blocks, {damaged_blocks:,} damaged, {damaged_records:,} damaged records"
            )
            verdict = counts.format(**rank) if rank["manifest_ok"] else "its manifest is missing or damaged"
            say(f"{rank['path']}: {verdict}")
        if not ok:
            say("A server never serves what is damaged: it recomputes it and writes it again.")
    raise SystemExit(0 if ok else 1)


@command.command()
@_folder
def clear(folder: Path) -> None:
    """Delete every block and the eviction history, and no other file. Exits 1 if a file had to stay."""
    from radixkv.store import admin

    with _one_line_errors(folder):
        problems = admin.clear(folder)
    say(*problems, f"{folder} holds no usable block now")
    raise SystemExit(1 if problems else 0)
