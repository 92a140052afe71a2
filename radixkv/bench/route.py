"""Two real replicas behind our router, round-robin and sglang-router, with a flush between runs."""

import asyncio
import itertools
import os
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
import numpy as np
import psutil

from radixkv.bench.serve.text import Piece, render, write_seeded_tokenizer
from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.harness import options, seeded
from radixkv.harness.route_rig import Service, routed, running
from radixkv.harness.server import Server, free_port, merged

_TIERS = {"gpu": 8192, "host-memory": 12_288, "nvme": 32_768}


class RouteWorkload(NamedTuple):
    conversations: int
    turns: int
    system_tokens: int  # shared by all
    opening_tokens: int
    turn_tokens: int
    clients: int = 4

    def prompts(self, salt: int) -> list[list[str]]:
        talks = []
        for number in range(1, self.conversations + 1):
            pieces = [Piece(0, self.system_tokens), Piece(100 * number, self.opening_tokens)]
            pieces += [Piece(100 * number + turn, self.turn_tokens) for turn in range(1, self.turns)]
            talks.append([render(pieces[: turn + 2], salt) for turn in range(self.turns)])
        return talks


WORKLOADS = {
    "agents": RouteWorkload(8, 6, 512, 256, 128),  # they fit the two GPU pools
    "agents-on-disk": RouteWorkload(48, 4, 512, 512, 128),  # they need both disks
    "hot-prefix": RouteWorkload(200, 1, 2048, 32, 0, clients=32),
}


async def _first_token_s(session: aiohttp.ClientSession, url: str, prompt: JsonObject) -> float:
    body = prompt | {"sampling_params": {"max_new_tokens": 2, "temperature": 0}, "stream": True}
    started_s = time.perf_counter()
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as reply:
        await reply.content.readany()
        seconds = time.perf_counter() - started_s
        await reply.read()
    return seconds


async def _play(urls: list[str], workload: RouteWorkload, salt: int, seed: int) -> list[float]:
    """Each client takes a waiting conversation at random, and sends its next turn."""
    waiting, turn, pick = list(map(deque, workload.prompts(salt))), itertools.cycle(urls), random.Random(seed)
    times_s = []

    async def client(session: aiohttp.ClientSession) -> None:
        while waiting:
            talk = waiting.pop(pick.randrange(len(waiting)))
            times_s.append(await _first_token_s(session, next(turn), {"text": talk.popleft()}))
            if talk:
                waiting.append(talk)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(workload.clients)))
    return times_s


def _run(
    replicas: list[Server], urls: list[str], workload: RouteWorkload, salt: int, seed: int
) -> list[float]:
    for replica in replicas:
        replica.flush()
    time.sleep(wire.HEARTBEAT_S / 2)  # for the router to hear of it
    before = [replica.stats() for replica in replicas]
    times_s = asyncio.run(_play(urls, workload, salt, seed))
    after = [replica.stats() for replica in replicas]
    requests, prompt, matched = (
        [new[key] - old[key] for old, new in zip(before, after, strict=True)]
        for key in ("requests", "prompt_tokens", "matched_tokens")
    )
    p50_ms, p95_ms = 1000 * np.percentile(times_s, [50, 95])
    return [100 * sum(matched) / sum(prompt), p50_ms, p95_ms, 100 * max(requests) / sum(requests)]


async def _overhead(direct: str, routers: dict[str, Service], tokens: int, pairs: int) -> None:
    """One cached prompt, as token ids so that nothing is tokenised, by each way in turn."""
    urls = {"direct": direct} | {name: router.url for name, router in routers.items()}
    times_s: dict[str, list[float]] = {name: [] for name in urls}
    prompt, order = {"input_ids": seeded.prompt(0, tokens)}, random.Random(0)

    def cpu_s() -> np.ndarray:
        return np.array([sum(psutil.Process(r.process.pid).cpu_times()[:2]) for r in routers.values()])

    async with aiohttp.ClientSession() as session:
        for url in urls.values():
            await _first_token_s(session, url, prompt)
        before_s = cpu_s()
        for _ in range(pairs):
            for name in order.sample(list(urls), len(urls)):
                times_s[name].append(await _first_token_s(session, urls[name], prompt))
    click.echo(f"{tokens:,} tokens, {pairs} pairs; direct p50 {1000 * np.median(times_s['direct']):.1f} ms")
    for name, used_s in zip(routers, cpu_s() - before_s, strict=True):
        low, p50, high = 1000 * np.percentile(np.subtract(times_s[name], times_s["direct"]), [25, 50, 75])
        click.echo(
            f"| {name} | adds {p50:.2f} ms at p50 (quartiles {low:.2f}, {high:.2f}) "
            f"| {1000 * used_s / pairs:.2f} ms of CPU a request |"
        )


@contextmanager
def _routers(urls: list[str], peer: Path | None) -> Iterator[dict[str, Service]]:
    with ExitStack() as stack:
        routers = {"radixkv": stack.enter_context(routed(urls))}
        if peer:
            flags = ["--policy", "cache_aware", "--log-level", "warn", "--worker-startup-check-interval", "1"]
            flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
            start = [str(peer), "launch", *flags, "--worker-urls", *urls]
            routers["cache_aware"] = stack.enter_context(running(start, ready="/readiness"))
            time.sleep(2)  # it is ready with its first worker
        yield routers


@click.command("route")
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1, type=click.Choice([*WORKLOADS, "overhead"]))
@click.option(
    "--sglang-router",
    "peer",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Its executable, best installed in an environment of its own.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=3, show_default=True)
@options.flags_option
@options.scratch_option
def command(
    names: tuple[str, ...], peer: Path | None, rounds: int, flags: JsonObject, scratch: Path | None
) -> None:
    """Hit rate and time to first token with two replicas of the seeded model, and the added latency."""
    with options.scratch_folder(scratch, "route") as folder, ExitStack() as stack:
        tokenizer = {
            "skip-tokenizer-init": False,
            "tokenizer-path": str(write_seeded_tokenizer(folder / "t")),
        }
        cache: JsonObject = {tier: {"size": f"{tokens} tokens"} for tier, tokens in _TIERS.items()}
        cache = merged(cache, {"tiers": list(_TIERS), "nvme": {"drive-writes-per-day": "unlimited"}})
        settings = merged(options.model_settings("seeded", tokenizer | flags), {"kv-cache": cache})
        # In a stage each replica has a device of its own. With all the cores each, two would slow each other.
        threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
        replicas = [stack.push(Server(settings, folder / name, env=threads)) for name in "ab"]
        for replica in replicas:
            replica.spawn()
        urls = [replica.wait_until_ready().url for replica in replicas]
        asyncio.run(_play(urls, RouteWorkload(4, 2, 512, 256, 128), 10**6, 0))  # lazy initialisation
        if workloads := [name for name in names or WORKLOADS if name in WORKLOADS]:
            with _routers(urls, peer) as routers:
                ways = {name: [router.url] for name, router in routers.items()} | {"round-robin": urls}
                _compare(replicas, ways, workloads, rounds)
        if not names or "overhead" in names:
            with _routers(urls[:1], peer) as routers:
                for tokens in (512, 4096):
                    asyncio.run(_overhead(urls[0], routers, tokens, 100 * rounds))


def _compare(replicas: list[Server], ways: dict[str, list[str]], workloads: list[str], rounds: int) -> None:
    """Every run has new text: a flush does not empty sglang-router's own tree."""
    salts = itertools.count()
    click.echo("| Workload | Router | Hit rate, % | p50, ms | p95, ms | Busier replica, % of requests |")
    for workload in workloads:
        results: dict[str, list[list[float]]] = {way: [] for way in ways}
        for number in range(rounds):
            for way in random.Random(number).sample(list(ways), len(ways)):
                results[way].append(_run(replicas, ways[way], WORKLOADS[workload], next(salts), number))
        for way, runs in results.items():
            cells = [f"{np.median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in zip(*runs, strict=True)]
            click.echo(f"| {workload} | {way} | {' | '.join(cells)} |")
