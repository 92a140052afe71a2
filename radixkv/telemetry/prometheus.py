"""A stats snapshot in Prometheus's text format.

SGLang runs prometheus_client in multiprocess mode, where every Counter and Gauge lands in files that
SGLang's own endpoint also reports. A collector in a private registry stays out of those files.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, TypeVar

from radixkv.config.json_types import JsonObject

if TYPE_CHECKING:
    from prometheus_client import Metric

_Labels = TypeVar("_Labels", bound=str | tuple[str, ...])

_COUNTERS = {
    "prompt_tokens": "Prompt tokens received.",
    "matched_tokens": "Prompt tokens reused; in shadow mode, those that prod would have reused.",
    "engine_cached_tokens": "Prompt tokens that the engine really reused.",
    "log_dropped": "Decision log lines that could not be written.",
}
_GAUGES = {
    "hit_rate": "Matched tokens over prompt tokens, since start-up.",
    "gain": "Shadow mode's hit rate less the engine's, since start-up.",
}
_BREAKDOWNS = {
    "tenants": ("tenant", "tenant"),
    "prefix_families": ("family", "family"),
    "prompt_lengths": ("length", "up_to"),
}
_BY_NAMESPACE = ("used_tokens", "quota_tokens", "reserved_tokens")
# Kubernetes and Helm give a target the labels `namespace` and `release`, and Prometheus then renames ours.
# So each has a twin that cannot collide.
_NAMESPACE = ("namespace", "cache_namespace")
_RELEASE = ("release", "cache_release")


def render(snapshot: JsonObject, sections: Mapping[str, str]) -> bytes:
    """`sections` names the added parts of the snapshot, each with its label."""
    # Not at import: prometheus_client settles on its mode when first imported, and SGLang must come first.
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.registry import Collector

    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _request_families(snapshot)
            yield from _tier_families(snapshot["tiers"])
            yield _ttft_family("ttft_seconds", snapshot["ttft_ms"], "prefix")
            yield _ttft_family("tenant_ttft_seconds", snapshot.get("tenant_ttft_ms", {}), "tenant")
            yield from _breakdown_families(snapshot)
            for section, label in sections.items():
                yield from _section_families(section, snapshot[section], label)

    registry = CollectorRegistry()
    registry.register(Snapshot())
    return generate_latest(registry)


def _family(name: str, text: str, values: float | Mapping[_Labels, float], *labels: str) -> Metric:
    """With several labels, the keys of `values` are tuples."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(values, Mapping):
        return kind(f"radixkv_{name}", text, value=values)
    family = kind(f"radixkv_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


def _request_families(snapshot: JsonObject) -> Iterator[Metric]:
    yield _family("mode", "1 for the mode that the server runs in.", {snapshot["mode"]: 1}, "mode")
    if release := snapshot["engine"].get("release"):
        yield _family(
            "release", "1 for the release that the server runs.", {(release, release): 1}, *_RELEASE
        )
    yield _family("requests_total", "Requests, by what the cache did.", snapshot["actions"], "action")
    yield _family("misses_total", "Requests, by why the match ended early.", snapshot["misses"], "reason")
    yield _family("missed_tokens_total", "Tokens past the match.", snapshot["missed_tokens"], "reason")
    for name, text in _COUNTERS.items():
        yield _family(f"{name}_total", text, snapshot[name])
    for name, text in _GAUGES.items():
        if name in snapshot:
            yield _family(name, text, snapshot[name])
    yield _family("restored_bytes_total", "Bytes brought up from lower tiers.", snapshot["bytes_restored"])
    yield _family("restore_seconds_total", "Time spent restoring.", snapshot["restore_ms"] / 1000)
    yield _family(
        "prefill_saved_seconds_total", "Estimated prefill time saved.", snapshot["prefill_ms_saved"] / 1000
    )


def _tier_families(tiers: dict[str, JsonObject]) -> Iterator[Metric]:
    from prometheus_client.core import GaugeMetricFamily

    by_name: dict[str, dict[str, float]] = {}
    states = GaugeMetricFamily("radixkv_tier_state", "1 for each tier's state.", labels=["tier", "state"])
    for tier, figures in tiers.items():
        for key, value in figures.items():
            if key == "state":
                states.add_metric([tier, str(value)], 1)
            elif isinstance(value, Real):
                name = "matched_tokens_total" if key == "matched_tokens" else re.sub(r"\W", "_", key)
                by_name.setdefault(name, {})[tier] = float(value)
    yield states
    for name, values in by_name.items():
        yield _family(f"tier_{name}", f"{_words(name)}, by tier.", values, "tier")
    spaces = {(name, tier): use for tier in tiers for name, use in tiers[tier].get("namespaces", {}).items()}
    for key in _BY_NAMESPACE:
        shares = {(name, name, tier): use[key] for (name, tier), use in spaces.items() if key in use}
        yield _family(
            f"namespace_{key}", f"{_words(key)}, by namespace and tier.", shares, *_NAMESPACE, "tier"
        )


def _breakdown_families(snapshot: JsonObject) -> Iterator[Metric]:
    for part, (noun, label) in _BREAKDOWNS.items():
        for key in ("requests", "prompt_tokens", "matched_tokens"):
            values = {name: counts[key] for name, counts in snapshot[part].items()}
            yield _family(f"{noun}_{key}_total", f"{_words(key)}, by {noun}.", values, label)
    billed = {
        (name, kind): tokens
        for name, counts in snapshot["tenants"].items()
        for kind, tokens in counts["billed_tokens"].items()
    }
    yield _family("tenant_billed_tokens_total", "Tokens, by their price.", billed, "tenant", "kind")


def _section_families(section: str, figures: JsonObject, label: str) -> Iterator[Metric]:
    for key, value in figures.items():
        numbers = value.values() if isinstance(value, Mapping) else [value]
        if all(isinstance(number, Real) for number in numbers):
            yield _family(f"{section}_{key}", f"{_words(section)}: {_words(key).lower()}.", value, label)


def _words(name: str) -> str:
    return name.removesuffix("_total").replace("_", " ").capitalize()


def _ttft_family(name: str, kinds: dict[str, JsonObject], label: str) -> Metric:
    from prometheus_client.core import HistogramMetricFamily

    family = HistogramMetricFamily(f"radixkv_{name}", "Time to first token.", labels=[label])
    for kind, latency in kinds.items():
        buckets = [(str(int(bound_ms) / 1000), count) for bound_ms, count in latency["at_most"].items()]
        family.add_metric([kind], [*buckets, ("+Inf", latency["count"])], latency["sum"] / 1000)
    return family
