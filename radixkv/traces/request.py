"""A request as the cache sees it: block ids and timings."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec
import numpy as np

from radixkv.policy import Signals
from radixkv.traces.engine import EngineProfile

# The ranges that a trace file's numbers must lie in.
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e14)]
_STOPS = ("tool_use", "end_turn", "length", "abort")


@dataclass(frozen=True, slots=True, eq=False)
class TraceRequest:
    time_s: float
    ids: np.ndarray  # the prompt's blocks; an id stands for its block and all before it, and is never 0
    input_tokens: int
    output_tokens: int = 0
    partial: bool = False  # the last id is a partial block
    output_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    duration_s: float = 0.0
    signals: Signals = field(default_factory=Signals)
    engine_cached_tokens: int | None = None
    repaired: "TraceRequest | None" = None  # from shadow mode: the request as prod would have changed it


@dataclass(frozen=True)
class Trace:
    requests: list[TraceRequest]  # in order of arrival
    block_tokens: int
    timed: bool = True  # False when the file gave no times, and requests were put a second apart
    engine: EngineProfile | None = None  # of the server that recorded it
    notes: tuple[str, ...] = ()  # what was skipped or assumed in reading it, as sentences for the user
    skipped_lines: int = 0
    ambiguous_times: bool = False  # seconds are as likely as the milliseconds that were assumed

    def __iter__(self) -> Iterator[TraceRequest]:
        return iter(self.requests)

    def __len__(self) -> int:
        return len(self.requests)

    def in_prod(self) -> "Trace":
        """The requests after the repairs that prod makes to prompts."""
        return replace(self, requests=[request.repaired or request for request in self])


def known_stop(stop: str | None) -> str | None:
    return stop if stop in _STOPS else None


def chain(labels: np.ndarray) -> np.ndarray:
    """Ids for a path of 64-bit block labels, whether or not a label already covers its prefix."""
    mixed = labels + np.arange(1, len(labels) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return np.maximum(np.cumsum(mixed ^ (mixed >> np.uint64(31))), np.uint64(1))
