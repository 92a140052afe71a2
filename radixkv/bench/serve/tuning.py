"""Finds HiCache's best flags: from a strong guess, it changes one factor at a time and keeps what helps."""

import json
import statistics
from collections.abc import Callable, Collection, Sequence
from importlib.metadata import version

from radixkv.bench.serve import summary
from radixkv.bench.serve.experiments import Run
from radixkv.bench.serve.workloads import Scale
from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.harness.options import Refusal
from radixkv.harness.server import ServerError, cause_of

Factor = Sequence[JsonObject]  # flags that exclude each other; the first are the guess

_LEAST_GAIN = 1.02  # a smaller one is noise


def factors(scale: Scale, *, disk: bool, any_store: bool = True, fixed: Collection[str] = ()) -> list[Factor]:
    """What the installed SGLang offers, less the flags that the user has `fixed` for all servers."""
    since_1 = not version("sglang").startswith("0.")
    shortest = {"schedule-policy": "shortest-prefill-first"}
    aged = [shortest | {"shortest-prefill-aging-factor": 0.25}] if since_1 else []
    tail = {"threshold": scale.prompt_tokens, "next_prompt_estimate": scale.prompt_tokens // 8}
    # By default HiCache reads no hit under 256 tokens, which is much of a scaled-down prompt.
    eager = {"hicache-storage-backend-extra-config": {"prefetch_threshold": DEFAULT_BLOCK_TOKENS}}
    stores = ["fast_file", "file"] if since_1 and any_store else ["file"]
    every: list[Factor] = [
        [{"hicache-write-policy": policy} for policy in ("write_back", "write_through")],
        [shortest, *aged, {"schedule-policy": "lpm"}, {"schedule-policy": "fcfs"}],
        [{}, {"radix-eviction-policy": "tlru", "radix-eviction-policy-config": tail}],
        [
            *({"hicache-storage-backend": store} | eager for store in stores if disk),
            {"hicache-storage-backend": None},
        ],
    ]
    return [factor for factor in every if not any(name in fixed for flags in factor for name in flags)]


def guess(choices: Sequence[Factor]) -> JsonObject:
    return _joined([factor[0] for factor in choices])


def _joined(levels: Sequence[JsonObject]) -> JsonObject:
    return {name: value for flags in levels for name, value in flags.items()}


def _trial(flags: JsonObject, measure: Callable[[JsonObject], list[Run]]) -> JsonObject:
    """Flags that SGLang refuses, or that end it, count as a trial that lost."""
    try:
        runs = summary.best_runs(measure(flags))
    except (ServerError, Refusal) as error:
        return {"flags": flags, "requests_per_s": 0.0, "within_limit": 0, "error": cause_of(error)}
    rates = [run["requests_per_s"] for run in runs]
    return {
        "flags": flags,
        "requests_per_s": statistics.geometric_mean(rates) if all(rates) else 0.0,
        "within_limit": sum(run["within_limit"] for run in runs),  # of the workloads
        "error": None,
    }


def search(choices: Sequence[Factor], measure: Callable[[JsonObject], list[Run]]) -> JsonObject:
    """Every trial, and the flags that were chosen. Keeping the limits counts before speed."""
    levels = [factor[0] for factor in choices]
    best = _trial(_joined(levels), measure)
    trials = [best]
    for index, factor in enumerate(choices):
        for level in factor[1:]:
            trials.append(trial := _trial(_joined([*levels[:index], level, *levels[index + 1 :]]), measure))
            to_beat = best["within_limit"], _LEAST_GAIN * best["requests_per_s"]
            if (trial["within_limit"], trial["requests_per_s"]) > to_beat:
                best, levels[index] = trial, level
    return {"trials": trials, "chosen": best["flags"]}


def as_option(flags: JsonObject) -> str:
    return f"--hicache '{json.dumps(flags)}'"
