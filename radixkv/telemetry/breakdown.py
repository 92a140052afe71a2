"""Hits by tenant, by prefix family and by prompt length. No request can add to the labels without bound."""

from collections import Counter
from collections.abc import Iterable, Mapping

from radixkv.config.json_types import JsonObject
from radixkv.telemetry.decision import Decision

MOST_FAMILIES = 32
# A family keeps its label for as long as it is in use, so that series seldom come and go.
FAMILY_IDLE_S = 3600.0
_LENGTHS = (256, 1024, 4096, 16_384, 65_536)
_LONGER = "more"
_NOTHING_BILLED = dict.fromkeys(("uncached", "read", "written_5m", "written_1h", "output"), 0)


def _counts() -> Counter[str]:
    return Counter(requests=0, prompt_tokens=0, matched_tokens=0)


class Breakdown:
    def __init__(self, tenants: Iterable[str]) -> None:
        self._tenants: dict[str, Counter[str]] = {}
        self._billed: dict[str, Counter[str]] = {}
        self.set_tenants(tenants)
        self._lengths = {label: _counts() for label in (*map(str, _LENGTHS), _LONGER)}
        self._families = {"other": _counts()}
        self._used_s: dict[str, float] = {}  # by family, least recently used first

    def __contains__(self, tenant: object) -> bool:
        return tenant in self._tenants

    def set_tenants(self, tenants: Iterable[str]) -> None:
        """Those that stay keep their counts."""
        self._tenants = {name: self._tenants.get(name) or _counts() for name in tenants}
        self._billed = {name: self._billed.get(name) or Counter(_NOTHING_BILLED) for name in self._tenants}

    def record(self, decision: Decision, family: str | None, now_s: float) -> None:
        length = next((str(bound) for bound in _LENGTHS if decision.prompt_tokens <= bound), _LONGER)
        label = self._label(family, decision.matched_tokens > 0, now_s)
        for counts in (
            self._lengths[length],
            self._families[label],
            self._tenants.get(decision.tenant or ""),
        ):
            if counts is not None:
                counts["requests"] += 1
                counts["prompt_tokens"] += int(decision.prompt_tokens)
                counts["matched_tokens"] += int(decision.matched_tokens)

    def record_usage(self, tenant: str | None, tokens: Mapping[str, int]) -> None:
        if tenant in self._billed:
            self._billed[tenant].update(tokens)

    def snapshot(self) -> JsonObject:
        tenants = {
            name: _shown(c) | {"billed_tokens": dict(self._billed[name])} for name, c in self._tenants.items()
        }
        return {
            "tenants": tenants,
            "prefix_families": {label: _shown(counts) for label, counts in self._families.items()},
            "prompt_lengths": {label: _shown(counts) for label, counts in self._lengths.items()},
        }

    def _label(self, family: str | None, reused: bool, now_s: float) -> str:
        """A family earns a label by being reused, so prompts that come once take none."""
        if family is None or (family not in self._used_s and not reused):
            return "other"
        if self._used_s.pop(family, None) is None:
            if len(self._used_s) >= MOST_FAMILIES:
                oldest = next(iter(self._used_s))
                if now_s - self._used_s[oldest] < FAMILY_IDLE_S:
                    return "other"
                del self._used_s[oldest], self._families[oldest]
            self._families[family] = _counts()
        self._used_s[family] = now_s
        return family


def _shown(counts: Counter[str]) -> JsonObject:
    return {**counts, "hit_rate": counts["matched_tokens"] / (counts["prompt_tokens"] or 1)}
