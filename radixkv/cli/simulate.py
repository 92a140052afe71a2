"""`radixkv simulate`: one trace, one policy, one set of tiers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from radixkv.cli._terminal import BadInput, console, echo_json, plain, progress_bar, table
from radixkv.shadow.simulator import POLICIES, simulate
from radixkv.traces.reader import Trace, TraceError, TraceRequest, read_trace

_BLOCKS = click.IntRange(1, 1 << 40)

block_tokens_option = click.option(
    "--block-tokens",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="Tokens in a block.  [default: 512 for Mooncake's format, 16 for a request log, else as recorded]",
)


def load_trace(path: Path, block_tokens: int | None, model: str | None) -> Trace:
    try:
        with progress_bar("Reading") as progress:
            return read_trace(path, block_tokens=block_tokens, model=model, progress=progress)
    except TraceError as error:
        raise BadInput(error) from None


@click.command("simulate")
@click.argument("trace_path", metavar="TRACE", type=click.Path(path_type=Path))
@click.option("--capacity-blocks", type=_BLOCKS, metavar="N", required=True, help="Size of the top tier.")
@click.option("--host-memory-blocks", type=_BLOCKS, metavar="N", help="Add a host-memory tier.")
@click.option("--nvme-blocks", type=_BLOCKS, metavar="N", help="Add an NVMe tier.")
@click.option(
    "--drive-writes-per-day",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="X",
    help="The NVMe tier's write budget.  [default: unlimited]",
)
@click.option(
    "--policy", type=click.Choice(POLICIES, case_sensitive=False), default="lru-frequency", show_default=True
)
@block_tokens_option
@click.option("--model", help="Hub name or folder whose tokenizer and template read a request log.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    trace_path: Path,
    capacity_blocks: int,
    host_memory_blocks: int | None,
    nvme_blocks: int | None,
    drive_writes_per_day: float | None,
    policy: str,
    block_tokens: int | None,
    model: str | None,
    as_json: bool,
) -> None:
    """Replay a trace against a cache of a given size, and print its hit ratio.

    TRACE is JSONL, or JSONL.gz: Mooncake's format, a log of API requests, or a trace that radixkv recorded.
    """
    if host_memory_blocks and host_memory_blocks <= capacity_blocks:
        raise BadInput("--host-memory-blocks must exceed --capacity-blocks: that tier repeats the one above")
    if drive_writes_per_day and not nvme_blocks:
        raise BadInput("--drive-writes-per-day needs --nvme-blocks")
    sizes = {"gpu": capacity_blocks, "host-memory": host_memory_blocks, "nvme": nvme_blocks}
    capacities = {name: blocks for name, blocks in sizes.items() if blocks}
    trace = load_trace(trace_path, block_tokens, model)
    try:
        with progress_bar("Simulating") as progress:
            requests = _reporting(trace, progress)
            result = simulate(requests, capacities, policy, drive_writes_per_day=drive_writes_per_day)
    except ValueError as error:
        raise BadInput(error) from None
    tiers = {
        name: {
            "capacity_blocks": blocks,
            "hit_ratio": result.hit_blocks[name] / max(result.requested_blocks, 1),
            "hit_blocks": result.hit_blocks[name],
            "written_blocks": result.written_blocks[name],
        }
        for name, blocks in capacities.items()
    }
    if as_json:
        echo_json(
            {
                "hit_ratio": result.hit_ratio,
                "policy": policy,
                "requests": len(trace),
                "block_tokens": trace.block_tokens,
                "requested_blocks": result.requested_blocks,
                "hit_blocks": sum(result.hit_blocks.values()),
                "duration_s": result.duration_s,
                "tiers": tiers,
            }
        )
        return
    rows = [
        (name, *(f"{value:.4f}" if key == "hit_ratio" else f"{value:,}" for key, value in tier.items()))
        for name, tier in tiers.items()
    ]
    console().print(
        plain(f"{len(trace):,} requests, {result.requested_blocks:,} blocks of {trace.block_tokens} tokens"),
        plain(f"Simulated hit ratio under {policy}: {result.hit_ratio:.4f}", "bold"),
        "",
        table(("Tier", "Capacity", "Hit ratio", "Hit blocks", "Written blocks"), rows),
        sep="\n",
    )


def _reporting(trace: Trace, progress: Callable[[float], None]) -> Iterator[TraceRequest]:
    for number, request in enumerate(trace):
        progress(number / len(trace))
        yield request
