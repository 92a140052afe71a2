"""The command `radixkv bench store`. It imports the store only when it runs, to keep `--help` quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radixkv.bench.store.common import BLOCK_BYTES, folder_option, scratch_folder

if TYPE_CHECKING:
    from radixkv.bench.store.index import IndexReport
    from radixkv.bench.store.speed import SpeedReport


def _print_speed(model: str, speed: "SpeedReport") -> None:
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


def _print_index(index: "IndexReport") -> None:
    click.echo(f"\nindex: {index['blocks']:,} blocks in chains of {index['chain_blocks']}, cold page cache")
    for name, cost in (("open", index["store"]), ("open and rebuild the eviction order", index["with_tree"])):
        click.echo(f"{name:40}{cost['seconds']:8.2f} s{cost['bytes_per_block']:6.0f} bytes a block")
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
    from radixkv.bench.store.speed import measure_speed

    report: dict[str, IndexReport | SpeedReport] = {}
    for part in only or [*BLOCK_BYTES, "index"]:
        if part == "index":
            with scratch_folder(folder, index_blocks * 64 + (256 << 20)) as scratch:
                report[part] = index = measure_index(scratch, index_blocks)
            if not as_json:
                _print_index(index)
        else:
            report[part] = speed = measure_speed(
                folder, BLOCK_BYTES[part], size_mib << 20, rounds, seconds, peers, busy_gil
            )
            if not as_json:
                _print_speed(part, speed)
    if as_json:
        click.echo(json.dumps(report, indent=2))
