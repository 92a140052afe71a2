"""Time to first token from each tier, and decode speed, beside stock HiCache with its `file` backend."""

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options, seeded
from radixkv.harness.server import Generation, Server, ServerError, merged, running
from radixkv.harness.walk import COLD, TAIL_TOKENS, TIERS, Step, served_by, tier_settings, walk

_STOCK_TIERS = {"gpu": "device", "host-memory": "host", "nvme": "storage"}
STOCK_FLAGS = {
    "page-size": DEFAULT_BLOCK_TOKENS,
    "enable-metrics": True,  # as in prod
    "enable-hierarchical-cache": True,
    "hicache-ratio": 3,
    "hicache-write-policy": "write_through",
    "hicache-io-backend": "kernel",
    "hicache-mem-layout": "page_first",
    "hicache-storage-backend": "file",
    "hicache-storage-prefetch-policy": "wait_complete",
}
_PAUSE_S = 0.3

Samples = dict[str, dict[str, list[float]]]  # by row, then by server


def servers_for(settings: JsonObject, prefix_tokens: int, folder: Path) -> dict[str, Server]:
    """radixkv and stock HiCache, not yet started, each with a GPU pool that holds one prompt."""
    gpu_tokens = prefix_tokens + 6 * DEFAULT_BLOCK_TOKENS
    stock = {"kv-cache": {"mode": "stock"}, "sglang": STOCK_FLAGS | {"max-total-tokens": gpu_tokens}}
    files = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "stock" / "kv")}
    return {
        "radixkv": Server(merged(settings, tier_settings(gpu_tokens)), folder / "radixkv"),
        "stock": Server(merged(settings, stock), folder / "stock", env=files),
    }


def drop_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _is_stock(server: Server) -> bool:
    return server.settings["kv-cache"]["mode"] == "stock"


def _demoter(rival: list[int]) -> Callable[[Server, str], None]:
    """The GPU pool holds one prompt, so `rival` pushes the walked one out, the same way on both servers."""

    def demote(server: Server, tier: str) -> None:
        if tier == "host-memory":
            server.generate(rival, 1)
        elif tier == "nvme":
            # Stock's flush spares its files.
            server.flush() if _is_stock(server) else server.evict("host-memory")
            drop_page_cache(server.folder / "kv")
        time.sleep(_PAUSE_S)

    return demote


def _confirm_tier(server: Server, step: Step, prefix_tokens: int) -> None:
    """A time counts only if the tier served the prefix, bar the few blocks that the rival left in place."""
    if step.tier is None:
        return
    if _is_stock(server):
        served = (step.reply.meta.get("cached_tokens_details") or {}).get(_STOCK_TIERS[step.tier], 0)
    else:
        served = served_by(server, step.reply).get(step.tier, 0)
    if step.reply.cached_tokens < prefix_tokens or served < 0.9 * prefix_tokens:
        raise ServerError(f"{server.folder.name}: {step.tier} served {served} of {prefix_tokens} tokens")


def _decode_tokens_per_s(reply: Generation) -> float:
    return (len(reply.tokens) - 1) / max(reply.total_s - reply.first_token_s, 1e-9)


def measure(servers: dict[str, Server], prefix_tokens: int, new_tokens: int, rounds: int) -> JsonObject:
    """Each round walks a new prompt through both servers, which take turns to go first."""
    first_token_ms: Samples = defaultdict(lambda: defaultdict(list))
    decode: Samples = defaultdict(lambda: defaultdict(list))
    rival = seeded.prompt(0, prefix_tokens + TAIL_TOKENS)
    for index in range(rounds + 1):
        prompt = seeded.prompt(index + 1, len(rival))
        for name, server in list(servers.items())[:: 1 if index % 2 else -1]:
            time.sleep(_PAUSE_S)
            for step in walk(server, prompt, new_tokens, tiers=TIERS, demote=_demoter(rival)):
                _confirm_tier(server, step, prefix_tokens)
                if index == 0:  # warm-up
                    continue
                first_token_ms[step.name][name].append(step.reply.first_token_s * 1000)
                # A cold prompt replaces the whole pool, and goes down both tiers while it is decoded.
                if row := {COLD: "demoting", "gpu": "quiet"}.get(step.name):
                    decode[row][name].append(_decode_tokens_per_s(step.reply))
        rival = prompt
        click.echo(f"Round {index} of {rounds} done." if index else "Warmed up.", err=True)
    return {"first_token_ms": _summary(first_token_ms), "decode_tokens_per_s": _summary(decode, rates=True)}


def _summary(samples: Samples, rates: bool = False) -> JsonObject:
    """`gain` is the median of the rounds' ratios, and above 1 where radixkv is faster."""
    rows = {}
    for row, by_server in samples.items():
        pairs = zip(by_server["radixkv"], by_server["stock"], strict=True)
        gains = sorted(ours / stock if rates else stock / ours for ours, stock in pairs)
        rows[row] = {name: statistics.median(values) for name, values in by_server.items()} | {
            "gain": statistics.median(gains),
            "gain_range": [gains[0], gains[-1]],
            "samples": by_server,
        }
    return rows


def _table(title: str, rows: JsonObject) -> Table:
    table = Table(title, box=None)
    for heading in ("radixkv", "stock", "Gain", "Range"):
        table.add_column(heading, justify="right")
    for name, row in rows.items():
        low, high = row["gain_range"]
        table.add_row(
            name,
            f"{row['radixkv']:,.1f}",
            f"{row['stock']:,.1f}",
            f"{row['gain']:.2f}x",
            f"{low:.2f}-{high:.2f}",
        )
    return table


@click.command("ttft")
@options.model_option("seeded")
@click.option(
    "--prefix-tokens",
    type=click.IntRange(1024, 262_144),
    default=2048,
    show_default=True,
    help="Rounded up to whole blocks.",
)
@click.option(
    "--new-tokens", type=click.IntRange(2, 32), default=32, show_default=True, help="For decode speed."
)
@click.option(
    "--rounds", type=click.IntRange(1, 25), default=9, show_default=True, help="After one to warm up."
)
@options.flags_option
@options.scratch_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every sample.")
def command(
    model: str,
    prefix_tokens: int,
    new_tokens: int,
    rounds: int,
    flags: JsonObject,
    scratch: Path | None,
    as_json: bool,
) -> None:
    """Time to first token from each tier, beside stock HiCache with its file backend.

    Both servers run at once, on the disk of --scratch, and the page cache is dropped before each read.
    """
    prefix_tokens += -prefix_tokens % DEFAULT_BLOCK_TOKENS
    with options.scratch_folder(scratch, "ttft") as folder:
        servers = servers_for(options.model_settings(model, flags), prefix_tokens, folder)
        click.echo("Starting both servers...", err=True)
        with running(servers.values(), at_once=not has_gpu()):
            result = measure(servers, prefix_tokens, new_tokens, rounds)
    times = result["first_token_ms"]
    result["times_below_recomputing"] = {
        tier: times[COLD]["radixkv"] / times[tier]["radixkv"] for tier in TIERS
    }
    if as_json:
        setup = {
            "model": model,
            "device": "gpu" if has_gpu() else "cpu",
            "prefix_tokens": prefix_tokens,
            "rounds": rounds,
        }
        click.echo(json.dumps(setup | result, indent=2))
        return
    console = Console(markup=False, highlight=False)
    console.print(_table("First token, ms", times), "")
    console.print(_table("Decode, tokens/s", result["decode_tokens_per_s"]), "")
    below = ", ".join(f"{tier} {gain:.1f}x" for tier, gain in result["times_below_recomputing"].items())
    click.echo(f"Medians of {rounds} paired rounds. radixkv against recomputing: {below}.")
