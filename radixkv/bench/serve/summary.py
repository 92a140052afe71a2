"""Runs to the headline: throughput within the limit, and radixkv's gain over each peer."""

from collections import defaultdict
from collections.abc import Iterable

from radixkv.bench.serve.contenders import HICACHE, OURS
from radixkv.bench.serve.experiments import Run
from radixkv.bench.serve.figures import Spread, spread

Headline = dict[str, dict[str, dict[str, Spread | None]]]  # by workload, contender and figure


def grouped(runs: Iterable[Run], *keys: str) -> dict[tuple[str, ...], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(str(run[key]) for key in keys)].append(run)
    return groups


def best_runs(runs: Iterable[Run]) -> list[Run]:
    """Of each repeat, the fastest run that kept the limit, or else the one with the fewest clients."""
    return [
        max(tried, key=lambda run: run["requests_per_s"] if run["within_limit"] else -run["clients"])
        for tried in grouped(runs, "workload", "contender", "repeat").values()
    ]


def headline(runs: Iterable[Run]) -> Headline:
    """A repeat that kept the limit under no load counts as 0, and gives no gain."""
    rates = {
        key: [run["requests_per_s"] * run["within_limit"] for run in repeats]
        for key, repeats in grouped(best_runs(runs), "workload", "contender").items()
    }
    result: Headline = defaultdict(dict)
    for (workload, contender), theirs in rates.items():
        variants = [each for key, each in rates.items() if key[0] == workload and key[1].startswith(HICACHE)]
        result[workload][contender] = {
            "requests_per_s": spread(theirs),
            "radixkv_gain": _ratios(rates.get((workload, OURS), []) if contender != OURS else [], theirs),
            "ratio_to_hicache": _ratios(theirs, max(variants, key=sum, default=[])),
        }
    return dict(result)


def _ratios(rates: list[float], peers: list[float]) -> Spread | None:
    return spread([rate / peer for rate, peer in zip(rates, peers, strict=False) if peer])
