"""What moved between tiers, from the /metrics of SGLang or radixkv."""

import math
from collections import Counter
from contextlib import suppress
from typing import TypedDict

from prometheus_client.parser import text_string_to_metric_families

from radixkv.engine.cpu import modelled

Counts = Counter[tuple[str, str]]  # by series and, for radixkv's, by tier or mode


class Movement(TypedDict):
    preemptions: int | None
    tiers: dict[str, dict[str, int | None]]


def parse(text: str) -> Counts:
    """Every rank repeats a count of tokens, so only the first is read. Their bytes add up."""
    counts: Counts = Counter()
    # Histograms are most of the text, and slow to parse.
    wanted = "\n".join(line for line in text.splitlines() if "_bucket{" not in line and line[:1] != "#")
    with suppress(ValueError):
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                counted = "bytes" in sample.name or sample.labels.get("tp_rank", "0") == "0"
                if counted and math.isfinite(sample.value):
                    label = sample.labels.get("tier") or sample.labels.get("mode", "")
                    counts[sample.name, label] += int(sample.value)
    return counts


def movement(before: Counts, after: Counts) -> Movement:
    """None stands for what the server does not count. SGLang starts a series when it first moves."""
    if not any(name.startswith("sglang:") for name, _ in after):
        return {"preemptions": None, "tiers": {}}

    def moved(name: str, tier: str = "") -> int:
        return after[name, tier] - before[name, tier]

    backed_up_tokens = after["sglang:hicache_backup_tokens_total", ""]
    token_bytes = after["sglang:hicache_backup_bytes_total", ""] // max(1, backed_up_tokens)
    tiers = {"gpu": _tier(None, None, moved("sglang:evicted_tokens_total"))}
    if backed_up_tokens:
        tiers["host-memory"] = _tier(
            moved("sglang:hicache_backup_bytes_total"), moved("sglang:load_back_bytes_total")
        )
    if ("sglang:backuped_tokens_total", "") in after:
        tiers["storage"] = _tier(
            moved("sglang:backuped_tokens_total") * token_bytes,
            moved("sglang:prefetched_tokens_total") * token_bytes,
        )
    for name, tier in after:
        if name == "radixkv_tier_capacity_tokens" and after["radixkv_mode", "prod"]:
            figures = tiers.setdefault(tier, _tier(None, None))
            for key in figures:
                if (f"radixkv_tier_{key}_total", tier) in after:
                    figures[key] = moved(f"radixkv_tier_{key}_total", tier)
    return {"preemptions": moved("sglang:num_retracted_requests_total"), "tiers": tiers}


def modelled_shares(before: Counts, after: Counts, elapsed_s: float) -> dict[str, float]:
    """The shares of a run that a modelled GPU spent on each thing. For the rest it was idle."""
    return {
        cause: (after[modelled.METRIC, cause] - before[modelled.METRIC, cause]) / 1000 / elapsed_s
        for cause in ("prefill", "decode", "copies", "cpu")
    }


def _tier(written: int | None, read: int | None, evicted: int | None = None) -> dict[str, int | None]:
    return {"written_bytes": written, "read_bytes": read, "evicted_tokens": evicted}
