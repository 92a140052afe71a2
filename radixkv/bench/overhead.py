"""The scheduler's CPU time in the cache, per cold request, on live servers."""

import json
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from radixkv.bench.ttft import STOCK_FLAGS
from radixkv.harness import options, seeded
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import tier_settings

_WARM_UP_REQUESTS = 8  # enough to fill the pools, so that every timed request also evicts


@click.command("overhead")
@click.option("--prompt-tokens", type=click.IntRange(64, 16_384), default=2048, show_default=True)
@click.option("--rounds", type=click.IntRange(1, 1000), default=25, show_default=True)
@options.flags_option
@options.scratch_option
def command(prompt_tokens: int, rounds: int, flags: dict[str, Any], scratch: Path | None) -> None:
    """Median CPU microseconds that a cold request costs the scheduler in the cache, as JSON.

    `total` leaves out the copies. In shadow mode, `report` is all that radixkv adds.
    """
    gpu_tokens = prompt_tokens // 16 * 16 + 96
    pool = {"page-size": 16, "max-total-tokens": gpu_tokens}
    setups: dict[str, Any] = {
        "prod": tier_settings(gpu_tokens),
        "shadow": {"kv-cache": {"mode": "shadow"}, "sglang": pool},
        "stock HiCache": {"kv-cache": {"mode": "stock"}, "sglang": STOCK_FLAGS | pool},
    }
    with options.scratch_folder(scratch, "overhead") as folder, ExitStack() as running:
        servers = []
        for name, settings in setups.items():
            env = {
                "RADIXKV_TIMING_FILE": str(folder / f"{name}.jsonl"),
                "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "files"),
            }
            server = Server(merged(options.model_settings("seeded", flags), settings), folder / name, env=env)
            servers.append(running.enter_context(server))
        for seed in range(_WARM_UP_REQUESTS + rounds + 1):
            for server in servers:
                server.generate(seeded.prompt(seed, prompt_tokens), 1)
                time.sleep(0.1)
        result = {}
        for name in setups:
            lines = list(map(json.loads, (folder / f"{name}.jsonl").read_bytes().splitlines()[-rounds:]))
            for line in lines:
                line["total"] = sum(line.values()) - line.get("copy", 0)
            result[name] = {
                part: statistics.median(line.get(part, 0) for line in lines) for part in lines[-1]
            }
    click.echo(json.dumps(result, indent=2))
