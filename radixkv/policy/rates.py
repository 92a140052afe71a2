"""Estimates each class's reuse rate at each age from sparse counts.

There are hundreds of classes and few reuses in most. So the rate is a product: a prior, times one
correction for each way of grouping the classes, from coarse to fine. A correction is reuses seen over
reuses expected, drawn toward 1. Where groups differ by no more than chance it is 1, and the policy is LRU.
"""

import math
from collections.abc import Callable, Generator, Hashable
from typing import NamedTuple

import numpy as np

from radixkv.policy.ages import BINS, MIDDLES_S
from radixkv.policy.marks import LEFT, OUTPUT, PARTIAL, PROMISED, PROMPT, SHARED, TOOL_USE, Traits

_SIGMAS = 1.5  # how far beyond chance groups must differ to be told apart


class _Grouping(NamedTuple):
    key: Callable[[Traits], Hashable]
    level_prior: float  # in reuses: how firmly the correction for all ages is held at 1
    shape_prior: float = 0  # the same for the corrections by age; 0 for none
    blurs: tuple[int, ...] = (2,)  # a correction by age is made at each of these widths
    doubted: bool = True  # held more firmly still if the groups look alike


def _kind(traits: Traits) -> int:
    return max(traits.role, OUTPUT)


def _family(traits: Traits) -> int:
    return traits.role if traits.role in (SHARED, PROMISED) else 0


_GROUPINGS = (
    _Grouping(_family, 0.5, 0.5, (4, 0), doubted=False),
    _Grouping(lambda t: (_family(t), t.stop > 0), 1, 2, (2, 0), doubted=False),
    _Grouping(lambda t: (t.role, t.stop), 1, 5, (2, 0), doubted=False),
    _Grouping(lambda t: (_kind(t), t.uses), 5),
    _Grouping(lambda t: (_kind(t), t.growth), 5, 5),
    _Grouping(lambda t: (_kind(t), t.gap), 5, 10),
    _Grouping(lambda t: (_kind(t), t.answer), 5, 10),
    _Grouping(lambda t: (_kind(t), t.uses, t.growth), 5),
)


def prior(traits: Traits) -> np.ndarray:
    """Reuses per second at each age, before any has been seen."""
    # Level at first: the youngest bins are too short to gather the evidence that would lower a peak.
    rates = 0.1 / (MIDDLES_S + 300)
    if traits.role == PROMISED:
        due_s = MIDDLES_S[traits.gap]
        return np.where((0.7 * due_s < MIDDLES_S) & (3 * due_s > MIDDLES_S), 2.5 / due_s, rates / 4)
    if traits.role in (PARTIAL, LEFT):
        return rates / 20
    return rates * 3 if traits.stop == TOOL_USE else rates


class Rates:
    def __init__(self) -> None:
        self._priors = np.zeros((0, BINS))
        self._is_conversation: list[bool] = []
        self._numbers: list[dict[Hashable, int]] = [{} for _ in _GROUPINGS]
        self._groups = np.zeros((len(_GROUPINGS), 0), np.int64)

    def add(self, traits: Traits) -> None:
        self._priors = np.vstack([self._priors, prior(traits)])
        self._is_conversation.append(traits.role == PROMPT and not traits.is_hot)
        pairs = zip(self._numbers, _GROUPINGS, strict=True)
        groups = [[numbers.setdefault(grouping.key(traits), len(numbers))] for numbers, grouping in pairs]
        self._groups = np.hstack([self._groups, groups])

    def estimate(self, reuses: np.ndarray, waited_s: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Returns the rates of the classes that were counted. It pauses after each grouping."""
        rates = self._priors[: len(reuses)].copy()
        for grouping, groups in zip(_GROUPINGS, self._groups[:, : len(reuses)], strict=True):
            if grouping.shape_prior:
                cells = (groups[:, None] * BINS + np.arange(BINS)).ravel()
                seen, due = (
                    np.bincount(cells, a.ravel()).reshape(-1, BINS) for a in (reuses, waited_s * rates)
                )
            else:
                seen, due = (np.bincount(groups, a.sum(1))[:, None] for a in (reuses, waited_s * rates))
            rates *= _correction(grouping, seen, due)[groups]
            yield
        self._level_the_unknown(rates, reuses, waited_s)
        return rates

    def _level_the_unknown(self, rates: np.ndarray, reuses: np.ndarray, waited_s: np.ndarray) -> None:
        """Where the counts cannot rank conversations, makes them tie, so that the oldest goes.

        That is at ages which none has reached yet, and at rates too low to have been noticed.
        """
        rows = np.array(self._is_conversation[: len(rates)])
        waited_by_age_s = waited_s[rows].sum(0)
        if len(ages := np.flatnonzero(waited_by_age_s)) > 1:
            last = ages[-2]
            rates[rows, last:] = rates[rows, last][:, None] * (MIDDLES_S[last] / MIDDLES_S[last:])
            least = min(30, reuses[rows].sum() / 25) / waited_by_age_s.sum()
            rates[rows] = np.maximum(rates[rows], least)


def _correction(grouping: _Grouping, seen: np.ndarray, due: np.ndarray) -> np.ndarray:
    all_seen, all_due = seen.sum(1, keepdims=True), due.sum(1, keepdims=True)
    firmness = max(grouping.level_prior, _doubt(all_seen, all_due) if grouping.doubted else 0)
    factor = (all_seen + firmness) / (all_due + firmness)
    for blur in grouping.blurs if grouping.shape_prior else ():
        both = np.stack([seen, due * factor])
        firmness = max(grouping.shape_prior, _doubt(*both) if grouping.doubted or not blur else 0)
        for _ in range(blur):
            halves = both / 2
            both[..., 1:] += halves[..., :-1]
            both[..., :-1] += halves[..., 1:]
            both *= 0.7
        factor = factor * (both[0] + firmness) / (both[1] + firmness)
    return factor


def _doubt(seen: np.ndarray, due: np.ndarray) -> float:
    """The prior, in reuses, that fits how far the counts scatter beyond chance (empirical Bayes)."""
    scale = (due + 10) * (due + 10)
    excess = float((((seen - due) * (seen - due) - due) / scale).sum())
    excess -= _SIGMAS * math.sqrt(2 * ((due / scale) * (due / scale)).sum())
    return min(float((due * due / scale).sum()) / excess, 1e4) if excess > 0 else 1e4
