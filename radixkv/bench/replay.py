"""A scaled-down trace against live servers and their forecasts: stock SGLang, HiCache and both policies."""

import itertools
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from rich.progress import track

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.core.layout import KvLayout
from radixkv.harness import options, seeded
from radixkv.harness.server import Server, merged
from radixkv.policy import Signals
from radixkv.shadow.hicache import HiCacheModel
from radixkv.shadow.simulator import replay, simulate
from radixkv.traces.lines import TraceError
from radixkv.traces.reader import read_trace
from radixkv.traces.request import TraceRequest

_SERVERS = ("stock", "hicache", "lru", "lru-frequency")


def scale_down(requests: list[TraceRequest], one_in: int, merge: int) -> list[np.ndarray]:
    """The paths of one conversation in `one_in`, with `merge` blocks made into one.

    A request belongs to the conversation that first sent its middle block.
    """
    owners: dict[int, int] = {}
    numbers = itertools.count()
    paths = []
    for request in requests:
        ids = request.ids.tolist()
        if len(ids) < max(merge, 2):
            continue
        owner = owners.get(ids[len(ids) // 2])
        owner = next(numbers) if owner is None else owner
        for block in ids:
            owners.setdefault(block, owner)
        if owner % one_in == 0:
            paths.append(request.ids[merge - 1 :: merge])
    return paths


def _replay(server: Server, paths: list[np.ndarray], label: str) -> tuple[float, list[TraceRequest]]:
    """One request at a time, without pauses. Returns the hit ratio in blocks, and the requests as sent."""
    hit_blocks, sent = 0, []
    for path in track(paths, label, transient=True, disable=not sys.stdout.isatty()):
        tokens = [token for block in path.tolist() for token in seeded.prompt(block, DEFAULT_BLOCK_TOKENS)]
        request = TraceRequest(time.time(), path, len(tokens) + 1, signals=Signals("length"))
        hit_blocks += server.generate([*tokens, 100], 1).cached_tokens // DEFAULT_BLOCK_TOKENS
        sent.append(replace(request, duration_s=time.time() - request.time_s))
    return hit_blocks / sum(map(len, paths)), sent


@click.command("replay")
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--capacity-blocks", type=click.IntRange(16, 1 << 20), required=True, help="Of the scaled trace."
)
@click.option(
    "--host-memory-blocks", type=click.IntRange(16, 1 << 20), help="Adds host memory, and a HiCache server."
)
@click.option("--server", "servers", type=click.Choice(_SERVERS), multiple=True, help="[default: all]")
@click.option("--one-in", type=click.IntRange(1), default=8, show_default=True, help="Conversations kept.")
@click.option("--merge", type=click.IntRange(1), default=1, show_default=True, help="Blocks made into one.")
@click.option("--requests", "most", type=click.IntRange(1), default=1500, show_default=True)
@options.flags_option
@options.scratch_option
def command(
    trace: Path,
    capacity_blocks: int,
    host_memory_blocks: int | None,
    servers: tuple[str, ...],
    one_in: int,
    merge: int,
    most: int,
    flags: JsonObject,
    scratch: Path | None,
) -> None:
    """Hit ratios of live servers on a slice of TRACE, as JSON. Each block becomes 16 tokens."""
    if "hicache" in servers and not host_memory_blocks:
        raise options.Refusal("--server hicache needs --host-memory-blocks")
    try:
        paths = scale_down(read_trace(trace).requests, one_in, merge)
    except TraceError as error:
        raise options.Refusal(str(error)) from None
    paths = [path for path in paths if len(path) < capacity_blocks - 4][:most]
    if not paths:
        raise options.Refusal("no request of the scaled trace fits; raise --capacity-blocks or lower --merge")
    # The running request needs one more block, for its last token.
    pool_tokens = (capacity_blocks + 1) * DEFAULT_BLOCK_TOKENS
    base = merged(options.model_settings("seeded", flags), {"sglang": {"max-total-tokens": pool_tokens}})
    capacities = {"gpu": capacity_blocks} | (
        {"host-memory": host_memory_blocks} if host_memory_blocks else {}
    )
    result: JsonObject = {"requests": len(paths), "blocks": sum(map(len, paths))}
    with options.scratch_folder(scratch, "replay") as folder:
        for name in servers or [name for name in _SERVERS if host_memory_blocks or name != "hicache"]:
            with Server(merged(base, _settings(name, capacities)), folder / name) as server:
                live, sent = _replay(server, paths, name)
            result[name] = {"live": live, "simulated": _forecast(name, sent, capacities)}
    click.echo(json.dumps(result, indent=2))


def _settings(name: str, capacities: dict[str, int]) -> JsonObject:
    host_blocks = capacities.get("host-memory", 0)
    if name in ("stock", "hicache"):
        flags: JsonObject = {"page-size": DEFAULT_BLOCK_TOKENS}
        if name == "hicache":
            # SGLang rounds the ratio's product down to pages, and adds one.
            ratio = (host_blocks - 0.5) / (capacities["gpu"] + 1)
            flags |= {
                "enable-hierarchical-cache": True,
                "hicache-write-policy": "write_back",
                "hicache-ratio": ratio,
            }
        return {"kv-cache": {"mode": "stock"}, "sglang": flags}
    host = {"host-memory": {"size": f"{host_blocks * DEFAULT_BLOCK_TOKENS} tokens"}} if host_blocks else {}
    return {"kv-cache": {"tiers": list(capacities), "eviction": name, **host}}


def _forecast(name: str, sent: list[TraceRequest], capacities: dict[str, int]) -> float:
    if name in ("stock", "hicache"):
        tiers = capacities if name == "hicache" else {"gpu": capacities["gpu"]}
        return replay(sent, HiCacheModel(tiers, KvLayout.plain(DEFAULT_BLOCK_TOKENS, 1))).hit_ratio
    return simulate(sent, capacities, name).hit_ratio
