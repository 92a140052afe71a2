"""Fair turns: a quiet tenant's first token alone and beside another tenant's flood."""

import secrets
import statistics
from collections.abc import Iterator

from radixkv.bench.serve import figures
from radixkv.bench.serve.client import Ask
from radixkv.bench.serve.contenders import OURS, LocalContender
from radixkv.bench.serve.experiments import Bench, Run, asks_of, strangers
from radixkv.bench.serve.workloads import GENERATED, Scale
from radixkv.config.json_types import JsonObject
from radixkv.harness.server import merged

FCFS = "radixkv-fcfs"
_FLOOD_CLIENTS = 16
_QUIET_EVERY = 6
_CHUNK_SAMPLES = 3
_CHUNK_GRID = 64  # a chunk is whole blocks, of any default size


def settings_of(ours: JsonObject, scale: Scale) -> dict[str, JsonObject]:
    """radixkv with two tenants, in its own order and first come, first served."""
    chunk_tokens = max(1, scale.prompt_tokens // 2 // _CHUNK_GRID) * _CHUNK_GRID
    shared = {
        "tenants": {name: {"api-keys": [secrets.token_hex(16)]} for name in ("quiet", "flood")},
        "sglang": {"admin-api-key": secrets.token_hex(16), "chunked-prefill-size": chunk_tokens},
    }
    return {OURS: merged(ours, shared), FCFS: merged(ours, shared, {"sglang": {"schedule-policy": "fcfs"}})}


def _chunk_ms(contender: LocalContender, scale: Scale, repeat: int) -> float:
    """The mean time of one prefill chunk of a typical cold prompt."""
    asks = asks_of(strangers(_CHUNK_SAMPLES, scale.prompt_tokens, 1), contender, "chunk", repeat)
    prompt_s = statistics.median(sample.first_token_s for sample in contender.endpoint.send(asks))
    chunk_tokens = int(contender.settings["sglang"]["chunked-prefill-size"])
    return 1000 * prompt_s * (min(1, chunk_tokens / scale.prompt_tokens) if chunk_tokens > 0 else 1)


def _run(bench: Bench, contender: LocalContender, repeat: int, clients: int) -> Run:
    """The quiet tenant's prompts are cold, and longer than most of the flood's uncached turns.

    An order that only puts short work first would therefore leave them waiting.
    """
    scale, tenants = bench.scale, contender.settings["tenants"]
    quiet_key, flood_key = (tenants[name]["api-keys"][0] for name in ("quiet", "flood"))
    small = strangers(scale.requests, scale.prompt_tokens // 4, scale.new_tokens)
    quiet = (ask._replace(key=quiet_key) for ask in asks_of(small, contender, "quiet", bench.seed, repeat))
    flood = asks_of(GENERATED["agents"](scale, bench.seed + repeat), contender, "flood", bench.seed, repeat)
    # The quiet requests begin once the warm-up is over and the queue has filled again.
    first = len(flood) // 4 + clients
    asks: list[Ask] = []
    for index, ask in enumerate(flood):
        asks.append(ask._replace(key=flood_key, background=True))
        if index >= first and not (len(flood) - 1 - index) % _QUIET_EVERY:
            asks.append(next(quiet))
    samples, run = bench.measure(contender, asks, clients=clients)
    beside = figures.of_samples([sample for sample in samples if not sample.background])
    alone = figures.of_samples(contender.endpoint.send([next(quiet) for _ in range(beside["requests"])]))
    chunk_ms, alone_ms = _chunk_ms(contender, scale, repeat), alone["first_token_ms"]["p95"]
    limit_ms, beside_ms = alone_ms and 2 * alone_ms + chunk_ms, beside["first_token_ms"]["p95"]
    return {
        "clients": clients,
        **run,
        "alone": alone,
        "quiet": beside,
        "flood": figures.of_samples([sample for sample in samples if sample.background]),
        "chunk_ms": chunk_ms,
        "limit_ms": limit_ms,
        "within_limit": bool(limit_ms and beside_ms and beside_ms <= limit_ms),
    }


def runs(bench: Bench, clients: int | None) -> Iterator[Run]:
    """`bench` has the servers of `settings_of`. Both get the same requests."""
    clients = min(clients or _FLOOD_CLIENTS, bench.scale.requests // 4)
    for repeat in range(bench.repeats):
        pair = {}
        for contender in bench.in_turn(repeat, "Turns"):
            assert isinstance(contender, LocalContender)
            pair[contender.name] = _run(bench, contender, repeat, clients)
        for name in (OURS, FCFS):
            theirs = pair[FCFS]["requests_per_s"]
            ratio = pair[name]["requests_per_s"] / theirs if theirs else None
            yield {"contender": name, "repeat": repeat, "ratio_to_fcfs": ratio} | pair[name]
