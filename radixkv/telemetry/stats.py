"""Totals since start-up. The JSON snapshot is the one source of every view of them."""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate

from radixkv.config.json_types import JsonObject
from radixkv.telemetry.breakdown import Breakdown
from radixkv.telemetry.decision import ACTIONS, MISS_REASONS, Decision
from radixkv.telemetry.prometheus import render

TIERS = ("gpu", "host-memory", "nvme", "remote")
_BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000)
_RECENT_REQUESTS = 1024


class _Latency:
    """A histogram since start-up, and exact percentiles of the latest requests."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_MS) + 1)
        self._sum_ms = 0.0
        self._recent_ms: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, value_ms: float) -> None:
        self._counts[bisect_left(_BOUNDS_MS, value_ms)] += 1
        self._sum_ms += value_ms
        self._recent_ms.append(value_ms)

    def snapshot(self) -> JsonObject:
        recent = sorted(self._recent_ms)
        return {
            "count": sum(self._counts),
            "sum": self._sum_ms,
            **{f"p{p}": recent[(len(recent) * p - 1) // 100] if recent else None for p in (50, 90, 99)},
            "at_most": dict(zip(map(str, _BOUNDS_MS), accumulate(self._counts), strict=False)),
        }


def _known(label: str, labels: tuple[str, ...]) -> str:
    return label if label in labels else "other"


class Stats:
    """Safe to use from several threads. Its size is bounded."""

    def __init__(
        self,
        mode: str,
        log_dropped: Callable[[], int],
        tenants: Iterable[str] = (),
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._mode = mode
        self._log_dropped = log_dropped
        self._clock = clock
        self._started_s = clock()
        self._lock = threading.Lock()
        self._engine: JsonObject = {}
        self._tiers: dict[str, JsonObject] = {}
        self._prompt_tokens = self._matched_tokens = self._engine_cached_tokens = self._bytes_restored = 0
        self._restore_ms = self._prefill_ms_saved = 0.0
        self._tier_tokens: Counter[str] = Counter()
        self._actions = Counter(dict.fromkeys(ACTIONS, 0))
        self._misses = Counter(dict.fromkeys(MISS_REASONS, 0))
        self._missed_tokens = self._misses.copy()
        self._ttft = {kind: _Latency() for kind in ("cold", "local", "restored")}
        self._breakdown = Breakdown(tenants)
        self._tenant_ttft: defaultdict[str, _Latency] = defaultdict(_Latency)
        self._sections: dict[str, Callable[[], JsonObject]] = {}
        self._section_labels: dict[str, str] = {}

    def add_section(self, name: str, figures: Callable[[], JsonObject], label: str = "kind") -> None:
        """Its numbers become metrics too, and so do its mappings of numbers, by `label`."""
        self._sections[name], self._section_labels[name] = figures, label

    def set_tenants(self, tenants: Iterable[str]) -> None:
        with self._lock:
            self._breakdown.set_tenants(tenants)
            for gone in [name for name in self._tenant_ttft if name not in self._breakdown]:
                del self._tenant_ttft[gone]

    def record_usage(self, tenant: str | None, tokens: Mapping[str, int]) -> None:
        with self._lock:
            self._breakdown.record_usage(tenant, tokens)

    def record(self, decision: Decision, family: str | None = None) -> None:
        with self._lock:
            self._actions[_known(decision.action, ACTIONS)] += 1
            if decision.action == "reuse_answer":  # no prefix was looked up
                return
            self._breakdown.record(decision, family, self._clock())
            self._prompt_tokens += int(decision.prompt_tokens)
            self._matched_tokens += int(decision.matched_tokens)
            self._engine_cached_tokens += int(decision.engine_cached_tokens)
            self._bytes_restored += int(decision.bytes_restored)
            self._restore_ms += float(decision.restore_ms or 0)
            self._prefill_ms_saved += float(decision.prefill_ms_saved or 0)
            for tier, tokens in decision.tiers.items():
                self._tier_tokens[_known(tier, TIERS)] += int(tokens)
            if decision.miss_reason:
                reason = _known(decision.miss_reason, MISS_REASONS)
                self._misses[reason] += 1
                self._missed_tokens[reason] += int(decision.prompt_tokens - decision.matched_tokens)
            if decision.ttft_ms is not None:
                self._ttft[self._kind(decision)].add(float(decision.ttft_ms))
                if decision.tenant and decision.tenant in self._breakdown:
                    self._tenant_ttft[decision.tenant].add(float(decision.ttft_ms))

    def _kind(self, decision: Decision) -> str:
        if self._mode == "shadow":  # the time is real, so it is classed by what really happened
            return "local" if decision.engine_cached_tokens else "cold"
        if not decision.matched_tokens:
            return "cold"
        return "restored" if decision.tiers.get("gpu", 0) < decision.matched_tokens else "local"

    def set_engine(self, info: JsonObject) -> None:
        """Adds or replaces facts about the engine; earlier ones stay."""
        with self._lock:
            self._engine.update(info)

    def set_tiers(self, tiers: dict[str, JsonObject]) -> None:
        """Each tier's latest figures. Names that end in `_total` are counters."""
        with self._lock:
            self._tiers = {name: dict(figures) for name, figures in tiers.items()}

    def snapshot(self) -> JsonObject:
        with self._lock:
            gain_tokens = self._matched_tokens - self._engine_cached_tokens
            gain = {"gain_tokens": gain_tokens, "gain": self._rate(gain_tokens)}
            return {
                "mode": self._mode,
                "uptime_s": self._clock() - self._started_s,
                "requests": self._actions.total(),
                "prompt_tokens": self._prompt_tokens,
                "matched_tokens": self._matched_tokens,
                "engine_cached_tokens": self._engine_cached_tokens,
                "hit_rate": self._rate(self._matched_tokens),
                "engine_hit_rate": self._rate(self._engine_cached_tokens),
                **(gain if self._mode == "shadow" else {}),
                "tiers": {
                    name: {
                        **self._tiers.get(name, {}),
                        "matched_tokens": self._tier_tokens[name],
                        "hit_rate": self._rate(self._tier_tokens[name]),
                    }
                    for name in [*self._tiers, *self._tier_tokens]
                },
                "actions": dict(self._actions),
                "misses": dict(self._misses),
                "missed_tokens": dict(self._missed_tokens),
                "ttft_ms": {kind: latency.snapshot() for kind, latency in self._ttft.items()},
                "tenant_ttft_ms": {name: latency.snapshot() for name, latency in self._tenant_ttft.items()},
                "bytes_restored": self._bytes_restored,
                "restore_ms": self._restore_ms,
                "prefill_ms_saved": self._prefill_ms_saved,
                "log_dropped": self._log_dropped(),
                "engine": dict(self._engine),
                **self._breakdown.snapshot(),
                **{name: figures() for name, figures in self._sections.items()},
            }

    def prometheus(self) -> bytes:
        return render(self.snapshot(), self._section_labels)

    def _rate(self, tokens: int) -> float:
        return tokens / self._prompt_tokens if self._prompt_tokens else 0.0
