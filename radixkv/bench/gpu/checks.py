"""The cases that judge right and wrong. They time nothing, so several can share a GPU."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from radixkv.bench.gpu.runner import Finding
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import media, selftest
from radixkv.harness.server import Generation, Server, merged
from radixkv.harness.walk import (
    LONG_TAIL_TOKENS,
    TIERS,
    logprob_gap,
    overwriting,
    plain_prompt,
    reusable_tokens,
    served_by,
    stranger,
    tier_settings,
    walk,
)

_NEW_TOKENS = 16
_PICTURE_TOKENS = 100
_SHOWN_FLAGS = ("device", "dtype", "kv_cache_dtype", "attention_backend", "page_size")


def _engine(server: Server, must_overlap: bool = True) -> Finding:
    """Says what SGLang chose. On a GPU the overlap scheduler should be on, as it is in production."""
    flags = server.get("/server_info")
    overlap = not flags["disable_overlap_schedule"]
    problems = ["the overlap scheduler is off"] if must_overlap and has_gpu() and not overlap else []
    graphs = {phase: config["backend"] for phase, config in flags["cuda_graph_config"].items()}
    shown = {name: flags[name] for name in _SHOWN_FLAGS}
    return Finding("engine", problems, shown | {"overlap": overlap, "graphs": graphs})


def self_test(
    settings: JsonObject, prefix_tokens: int, env: dict[str, str] | None = None
) -> Iterator[Finding]:
    """What `radixkv selftest` checks."""
    engine: list[Finding] = []
    for verdict in selftest.run(
        settings,
        Path(),
        tiers=TIERS,
        prefix_tokens=prefix_tokens,
        env=env,
        on_start=lambda server: engine.append(_engine(server)),
    ):
        if engine:
            yield engine.pop()
        figures = asdict(verdict)
        yield Finding(figures.pop("name"), figures.pop("problems"), figures)


def graphs_ran() -> Finding:
    """Counts the self-test's steps that replayed a CUDA graph. SGLang falls back to eager steps silently."""
    log = Path("prod", "server.log").read_text(encoding="utf-8", errors="replace")
    steps = {kind: len(re.findall(f"{kind} batch.*cuda graph: True", log)) for kind in ("Prefill", "Decode")}
    return Finding("graphs", [] if steps["Decode"] else ["no decode step used a CUDA graph"], steps)


def _differences(answer: Generation, reference: Generation) -> list[str]:
    """A draft's lost KV changes no answer, only how many steps the answer takes."""
    same = {
        "tokens": answer.tokens == reference.tokens,
        "logprobs": logprob_gap(answer, reference) <= selftest.LOGPROB_TOLERANCE,
        "speculative steps": answer.meta.get("spec_verify_ct") == reference.meta.get("spec_verify_ct"),
    }
    return [name for name, is_same in same.items() if not is_same]


def _crowding(tokens: int) -> Callable[[Server, str], None]:
    """Pushes a prefix down with traffic alone, for a GPU pool that holds one prompt and evicts by LRU."""

    def demote(server: Server, tier: str) -> None:
        for _ in range({"gpu": 0, "host-memory": 1, "nvme": 5}[tier]):
            server.generate(stranger(tokens))

    return demote


def _two_requests(tokens: int, picture: bool) -> list[tuple[list[int], JsonObject]]:
    """The ids and further fields of two requests that differ only in their first half or picture."""
    if picture:
        ids = media.prompt(0, tokens // 2, tokens // 2 - _PICTURE_TOKENS)
        return [(ids, {"image_data": media.noise(seed)}) for seed in (0, 1)]
    return [(plain_prompt(seed, tokens // 2) + plain_prompt(2, tokens - tokens // 2), {}) for seed in (0, 1)]


def tier_walk(
    settings: JsonObject, prefix_tokens: int, *, by_traffic: bool = False, picture: bool = False
) -> Iterator[Finding]:
    """Asks for one prompt from each tier. With `by_traffic`, also after a restart.

    Each hit puts the same bytes through the same kernels, so in any dtype it must equal the first hit.
    Last comes a prompt with another first half or picture, which must get another answer.
    """
    tokens = prefix_tokens + LONG_TAIL_TOKENS
    (ids, fields), (other_ids, other_fields) = _two_requests(tokens, picture)
    demote, sizes = overwriting(tokens), tier_settings(5 * prefix_tokens // 2)
    if by_traffic:
        demote = _crowding(prefix_tokens + 64)
        sizes = merged(tier_settings(prefix_tokens + 96), {"kv-cache": {"eviction": "lru"}})
    disk = {"kv-cache": {"nvme": {"size": f"{12 * prefix_tokens} tokens"}}}  # 3 GiB for an 8B model
    with Server(merged(settings, sizes, disk), Path("prod")) as server:
        # SGLang may turn overlap off for a kind of model, and then that is what production runs.
        yield _engine(server, must_overlap=by_traffic)
        steps = walk(server, ids, _NEW_TOKENS, demote=demote, restart=by_traffic, **fields)
        cold, first_hit = next(steps).reply, None
        expected = reusable_tokens(server, cold.meta["prompt_tokens"])
        for step in steps:
            first_hit, served = first_hit or step.reply, served_by(server, step.reply)
            problems = [f"{what} differ from the GPU hit's" for what in _differences(step.reply, first_hit)]
            # Traffic leaves a few blocks behind in the tier above.
            least = 0.8 * expected if by_traffic else expected
            if step.reply.cached_tokens < expected or served.get(step.tier or "", 0) < least:
                problems.append(f"expected {expected} tokens from {step.tier}, and got {served}")
            if not (state := server.check())["ok"]:
                problems.append(f"an invariant is broken: {state.get('problem')}")
            gap = logprob_gap(step.reply, cold)
            yield Finding(step.name, problems, {"served": served, "gap_to_cold": gap})

        other = server.generate(other_ids, _NEW_TOKENS, **other_fields)
        problems = [] if _differences(other, cold) else ["the answer does not depend on the prefix"]
        if other.cached_tokens > (tokens // 2 + 1 if picture else 0):
            problems.append(f"it reused {other.cached_tokens} tokens of a different prompt")
        yield Finding("another prefix", problems, {"gap_to_cold": logprob_gap(other, cold)})


def exclusive_tiers(settings: JsonObject, prefix_tokens: int) -> Iterator[Finding]:
    """Checks that a host pool which is smaller than the GPU's adds to it, and gives back the same bytes.

    Six prompts go to pools of five and four, and are then asked for again, the latest first.
    """
    gpu_tokens, prompts = 5 * prefix_tokens, [stranger(prefix_tokens + LONG_TAIL_TOKENS) for _ in range(6)]
    small = {"kv-cache": {"host-memory": {"size": f"{4 * prefix_tokens} tokens"}}}
    with Server(merged(settings, tier_settings(gpu_tokens, TIERS[:2]), small), Path("prod")) as server:
        yield _engine(server)
        gpu_hits = []
        for ids in prompts:
            server.generate(ids, 1)
            gpu_hits.append(server.generate(ids, _NEW_TOKENS))
        problems, served = [], Counter[str]()
        for ids, gpu_hit in zip(prompts[::-1], gpu_hits[::-1], strict=True):
            reply = server.generate(ids, _NEW_TOKENS)
            served.update(served_by(server, reply))
            if reply.cached_tokens == gpu_hit.cached_tokens:
                problems += [f"{what} differ from the GPU hit's" for what in _differences(reply, gpu_hit)]
        if served.total() <= gpu_tokens:
            problems.append(f"both tiers served no more than the GPU's {gpu_tokens} tokens: {dict(served)}")
        if not (state := server.check())["ok"]:
            problems.append(f"an invariant is broken: {state.get('problem')}")
        yield Finding("both tiers", problems, {"served": dict(served)})
