"""Measured costs of the two ways to get a prefix back: prefill and restore."""

import math
from collections import deque

import numpy as np

_Fit = tuple[float, float, float]  # seconds for a batch, for a token and for an attended pair
# Noise can give a term a negative weight. Then the best fit without one is taken.
_TERM_CHOICES = ([1], [0, 1], [0, 2], [1, 2], [0, 1, 2])


def _attended(tokens: int, after: int) -> float:
    return tokens * (after + tokens / 2)


class PrefillCost:
    """Fits `seconds = fixed + a·tokens + b·attended pairs` to the prefill batches that the server ran.

    Samples are kept per size class, so a long run of short prompts does not push out what is known about
    long ones. A class is represented by its lower median, which drops batches that compiled a kernel.
    """

    _SAMPLES_PER_CLASS = 5
    _LEAST_TELLING_TOKENS = 64  # below this, a batch shows little but the fixed cost
    _DRIFT = 0.05  # the fit is made again once a class's time for each token has moved by this share

    def __init__(self) -> None:
        self._classes: dict[tuple[int, int], deque[tuple[float, float, float]]] = {}
        self._fitted: dict[tuple[int, int], tuple[float, float, float]] = {}  # the sample of each class
        self._warm = False
        self._fit: _Fit | None = None
        self._stale = False

    def observe(self, extents: list[tuple[int, int]], seconds: float) -> None:
        """One batch: each request's (cached tokens, computed tokens), and the time it took."""
        tokens = sum(new for _, new in extents)
        if not self._warm or not tokens or seconds <= 0:
            self._warm = True  # the first batch pays for every lazy initialisation
            return
        pairs = sum(_attended(new, after) for after, new in extents)
        size_class = tokens.bit_length(), int(pairs / tokens).bit_length()
        samples = self._classes.setdefault(size_class, deque(maxlen=self._SAMPLES_PER_CLASS))
        samples.append((seconds, tokens, pairs))
        median, fitted = sorted(samples)[(len(samples) - 1) // 2], self._fitted.get(size_class)
        if fitted is None or abs(median[0] * fitted[1] / (fitted[0] * median[1]) - 1) > self._DRIFT:
            self._fitted[size_class], self._stale = median, True

    def seconds(self, tokens: int, after: int = 0, chunk_tokens: float = math.inf) -> float | None:
        """The time that `tokens` more would add to a prefill, after `after` others. None until measured.

        Each `chunk_tokens` of them add a batch. Where most batches are whole chunks, the fit can hardly tell
        a batch's cost from that of its tokens, so only their sum is to be trusted.
        """
        if self._stale:
            self._fit, self._stale = self._solve(), False
        if self._fit is None:
            return None
        per_batch, per_token, per_pair = self._fit
        return (per_batch / chunk_tokens + per_token) * tokens + per_pair * _attended(tokens, after)

    def _solve(self) -> _Fit | None:
        rows = np.array(list(self._fitted.values()))
        if rows[:, 1].max() < self._LEAST_TELLING_TOKENS:
            return None
        # Each row is divided by its time: errors count in proportion, and a slow outlier weighs little.
        terms = np.column_stack([np.ones(len(rows)), rows[:, 1], rows[:, 2]]) / rows[:, :1]
        scale, fits = terms.max(axis=0), []
        for chosen in (choice for choice in _TERM_CHOICES if len(choice) <= len(rows)):
            weights, scaled = np.zeros(3), terms[:, chosen] / scale[chosen]
            weights[chosen] = np.linalg.lstsq(scaled, np.ones(len(rows)))[0] / scale[chosen]
            if (weights[chosen] > 0).all():
                fits.append(weights)
        per_batch, per_token, per_pair = min(fits, key=lambda fit: round(np.square(terms @ fit - 1).sum(), 9))
        return float(per_batch), float(per_token), float(per_pair)


class RestoreCost:
    """Latency and bandwidth of a store, from the reads that it served.

    One read bounds both from above, so a recovered disk shows at once; a slower one is believed by half.
    """

    SMALL_READ_BYTES = 2 << 20  # up to here a read mostly shows latency

    def __init__(self) -> None:
        self.latency_s = 0.0
        self.s_per_byte = 0.0

    def observe(self, size_bytes: int, seconds: float) -> None:
        """A read took `seconds`. `size_bytes` includes what was queued ahead of it."""
        if size_bytes <= self.SMALL_READ_BYTES:
            self.latency_s = self._blend(self.latency_s, seconds)
            self.s_per_byte = min(self.s_per_byte, seconds / size_bytes)
        else:
            self.latency_s = min(self.latency_s, seconds / 2)
            self.s_per_byte = self._blend(self.s_per_byte, (seconds - self.latency_s) / size_bytes)

    def seconds(self, size_bytes: int) -> float:
        return self.latency_s + self.s_per_byte * size_bytes

    def bytes_within(self, seconds: float) -> float:
        return (seconds - self.latency_s) / self.s_per_byte if self.s_per_byte else math.inf

    @staticmethod
    def _blend(known: float, seen: float) -> float:
        return (known + seen) / 2 if 0 < known < seen else seen
