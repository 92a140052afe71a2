"""Samples to figures. A figure is None where the server gave nothing to compute it from."""

import statistics
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from radixkv.bench.serve.client import Sample

PREFIXES = ("cold", "local", "restored")
HIT_TIERS = ("gpu", "host-memory", "storage")


class Percentiles(TypedDict):
    count: int
    p50: float | None
    p95: float | None
    p99: float | None


class Spread(TypedDict):
    median: float
    min: float
    max: float


class SampleFigures(TypedDict):
    requests: int
    failed: int
    first_error: str | None
    prompt_tokens: int | None
    recomputed_tokens: int | None
    hit_rate: float | None
    hit_rate_by_tier: dict[str, float] | None
    first_token_ms: Percentiles
    first_token_ms_by_prefix: dict[str, Percentiles]
    end_to_end_ms: Percentiles
    decode_tokens_per_s: float | None
    later_token_ms: float | None  # the mean over all tokens but each answer's first


def _percentiles_ms(times_s: Sequence[float]) -> Percentiles:
    p50, p95, p99 = (np.percentile(times_s, [50, 95, 99]) * 1000).tolist() if times_s else (None, None, None)
    return {"count": len(times_s), "p50": p50, "p95": p95, "p99": p99}


def _prefix(sample: Sample) -> str | None:
    """Cold if most of the prompt was computed, and restored if any hit lay below the GPU."""
    if sample.prompt_tokens is None or sample.tiers is None:
        return None
    if 2 * sum(sample.tiers.values()) < sample.prompt_tokens:
        return "cold"
    return "restored" if sum(sample.tiers.values()) > sample.tiers["gpu"] else "local"


def of_samples(samples: Sequence[Sample]) -> SampleFigures:
    good = [sample for sample in samples if not sample.error]
    prompt_tokens = sum(sample.prompt_tokens or 0 for sample in good)
    by_tier = None
    if prompt_tokens and all(sample.tiers for sample in good):
        tiers = [sample.tiers for sample in good if sample.tiers]
        by_tier = {name: sum(each[name] for each in tiers) / prompt_tokens for name in HIT_TIERS}
    hit_rate = sum(by_tier.values()) if by_tier else None
    if prompt_tokens and any(sample.cached_tokens is not None for sample in good):
        hit_rate = sum(sample.cached_tokens or 0 for sample in good) / prompt_tokens
    speeds = [
        (sample.new_tokens - 1) / (sample.total_s - sample.first_token_s)
        for sample in good
        if sample.new_tokens and sample.new_tokens > 1 and sample.total_s > sample.first_token_s
    ]
    later_tokens = sum(max(0, (sample.new_tokens or 0) - 1) for sample in good)
    later_s = sum(sample.total_s - sample.first_token_s for sample in good)
    return {
        "requests": len(samples),
        "failed": len(samples) - len(good),
        "first_error": next((sample.error for sample in samples if sample.error), None),
        "prompt_tokens": prompt_tokens or None,
        "recomputed_tokens": None if hit_rate is None else round(prompt_tokens * (1 - hit_rate)),
        "hit_rate": hit_rate,
        "hit_rate_by_tier": by_tier,
        "first_token_ms": _percentiles_ms([sample.first_token_s for sample in good]),
        "first_token_ms_by_prefix": {
            prefix: _percentiles_ms([sample.first_token_s for sample in good if _prefix(sample) == prefix])
            for prefix in PREFIXES
        },
        "end_to_end_ms": _percentiles_ms([sample.total_s for sample in good]),
        "decode_tokens_per_s": statistics.median(speeds) if speeds else None,
        "later_token_ms": 1000 * later_s / later_tokens if later_tokens else None,
    }


def spread(values: Sequence[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return {"median": statistics.median(known), "min": min(known), "max": max(known)} if known else None
