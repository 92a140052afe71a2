"""`radixkv simulate`: one trace, one policy, one set of tiers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from radixkv.cli._terminal import BadInput, console, echo_json, plain, progress_bar, say, table
from radixkv.config.settings import PACKED_BLOCK_TOKENS
from radixkv.config.size import format_bytes
from radixkv.core import packing
from radixkv.core.layout import KvLayout
from radixkv.plan.model_config import engine_for, is_same_model
from radixkv.shadow.model import as_configured, with_staging
from radixkv.shadow.points import memory_bytes_per_token
from radixkv.shadow.simulator import POLICIES, POLICIES_WITH_POINTS, simulate
from radixkv.traces.lines import TraceError
from radixkv.traces.mooncake import TIME_UNITS
from radixkv.traces.reader import read_trace
from radixkv.traces.request import Trace, TraceRequest

_BLOCKS = click.IntRange(1, 1 << 40)

block_tokens_option = click.option(
    "--block-tokens",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="Tokens in a block.  [default: 16 for a request log, else as the trace shows]",
)
time_unit_option = click.option(
    "--time-unit",
    type=click.Choice(list(TIME_UNITS), case_sensitive=False),
    help="What the timestamps count in a trace with hash_ids.  [default: as its format has it]",
)
compression_option = click.option(
    "--compression",
    type=click.Choice(["none", "int8"], case_sensitive=False),
    help="As kv-cache.compression: the lower tiers hold packed KV in the same bytes.",
)


def load_trace(path: Path, block_tokens: int | None, model: str | None, time_unit: str | None) -> Trace:
    try:
        with progress_bar("Reading") as progress:
            return read_trace(
                path, block_tokens=block_tokens, model=model, progress=progress, time_unit=time_unit
            )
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
@compression_option
@block_tokens_option
@time_unit_option
@click.option("--model", help="Hub name or folder. It gives the resume points, and a request log's tokens.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    trace_path: Path,
    capacity_blocks: int,
    host_memory_blocks: int | None,
    nvme_blocks: int | None,
    drive_writes_per_day: float | None,
    policy: str,
    compression: str | None,
    block_tokens: int | None,
    time_unit: str | None,
    model: str | None,
    as_json: bool,
) -> None:
    """Replay a trace against a cache of a given size, and print its hit ratio.

    TRACE is JSONL, or JSONL.gz: Mooncake's format, a log of API requests, or a trace that radixkv recorded.
    """
    if drive_writes_per_day and not nvme_blocks:
        raise BadInput("--drive-writes-per-day needs --nvme-blocks")
    sizes = {"gpu": capacity_blocks, "host-memory": host_memory_blocks, "nvme": nvme_blocks}
    capacities = {name: blocks for name, blocks in sizes.items() if blocks}
    trace = load_trace(trace_path, block_tokens, model, time_unit)
    layout, notes = _layout(trace, model, policy, int8=compression == "int8")
    if compression == "int8":
        capacities = _packed(capacities, layout)
    notes = [*trace.notes, *notes]
    try:
        with progress_bar("Simulating") as progress:
            requests = _reporting(trace.in_prod(), progress)
            result = simulate(
                requests,
                with_staging(capacities),
                policy,
                drive_writes_per_day=drive_writes_per_day,
                layout=layout,
            )
    except ValueError as error:
        raise BadInput(error) from None
    hits = as_configured(result.hit_blocks, capacities)
    tiers = {
        name: {
            "capacity_blocks": blocks,
            "hit_ratio": hits[name] / max(result.requested_blocks, 1),
            "hit_blocks": hits[name],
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
                "bytes_per_token": layout and layout.token_bytes,
                "bytes_per_resume_point": layout and layout.point_bytes,
                "no_resume_point_blocks": result.no_resume_point_blocks,
                "skipped_lines": trace.skipped_lines,
                "notes": notes,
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
    if layout and layout.point_bytes:
        say(
            "",
            f"A token takes {layout.token_bytes:,} bytes and a resume point "
            f"{format_bytes(layout.point_bytes)}. "
            f"{result.no_resume_point_blocks:,} cached blocks were of no use for want of one.",
        )
    for note in notes:
        say("", f"Note: {note}")


def _layout(trace: Trace, model: str | None, policy: str, *, int8: bool) -> tuple[KvLayout | None, list[str]]:
    """The layout of the named model, or else of the recorded one. A note says why there is none."""
    engine, assumed = trace.engine, "Every cached block is taken to be usable"
    if model and not (engine and is_same_model(model, engine.model)):
        try:
            engine = engine_for(model)
        except ValueError as error:  # a folder may hold only a tokenizer
            return None, [f"{assumed}, since {error}."]
    layout = engine.layout(trace.block_tokens, int8=int8) if engine else None
    if layout and layout.point_bytes and policy not in POLICIES_WITH_POINTS:
        return None, [f"{assumed}: the model's resume points are not simulated under {policy}."]
    return layout, []


def _packed(capacities: dict[str, int], layout: KvLayout | None) -> dict[str, int]:
    """What the lower tiers hold under int8, in the room of so many exact blocks. Unknown KV has 16 bits."""
    if layout is None:
        group = packing.group_tokens(PACKED_BLOCK_TOKENS)
        in_memory = on_disk = 2 * group / packing.channel_bytes(2, group)
    elif layout.packed:
        in_memory = memory_bytes_per_token(layout) / memory_bytes_per_token(layout, "host-memory")
        on_disk = layout.token_bytes / layout.stored.token_bytes
    else:
        raise BadInput(
            "--compression int8 needs KV of 16 bits or more, and a trace or --model that gives its shape"
        )
    ratios = {"gpu": 1, "host-memory": in_memory, "nvme": on_disk}
    return {tier: int(blocks * ratios[tier]) for tier, blocks in capacities.items()}


def _reporting(trace: Trace, progress: Callable[[float], None]) -> Iterator[TraceRequest]:
    for number, request in enumerate(trace):
        progress(number / len(trace))
        yield request
