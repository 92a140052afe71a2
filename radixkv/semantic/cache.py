"""The cache as the event loop sees it. One thread owns the embedder and the shelf, and works in order."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from radixkv.config.json_types import JsonObject
from radixkv.config.semantic import SemanticCache
from radixkv.semantic import guards
from radixkv.semantic.embedder import LONGEST_QUESTION_CHARS, Embedder
from radixkv.semantic.question import Question
from radixkv.semantic.shelf import Entry, Shelf
from radixkv.semantic.wire import Answer

MOST_WAITING = 16

_OUTCOMES = ("hit", "would_hit", "miss", "refused", "bypassed")
_BYPASS_REASONS = ("opted_out", "unsupported", "unreadable", "busy", "error")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Lookup:
    outcome: str
    reason: str | None = None  # the guard that refused, or why the cache was bypassed
    similarity: float | None = None
    entry: Entry | None = None
    vector: np.ndarray | None = None  # set when this request's answer may be stored
    epoch: int = 0

    def logged(self) -> JsonObject:
        return {
            "outcome": self.outcome,
            "reason": self.reason,
            "similarity": self.similarity,
            "source_request_id": self.entry and self.entry.request_id,
        }


class AnswerCache:
    def __init__(
        self,
        settings: SemanticCache,
        embedder: Embedder,
        ttls_s: Mapping[str, float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`ttls_s` shortens the lifetime in some namespaces."""
        self.settings, self._embedder, self._ttls_s, self._clock = settings, embedder, ttls_s, clock
        self._shelf = Shelf(embedder.dimensions, settings.size.amount)
        self._thread = ThreadPoolExecutor(1, "radixkv-semantic", torch.set_num_threads, (1,))
        self._epoch = 0  # rises with each `clear`: what was looked up before one is neither served nor stored
        self._waiting = 0
        self._busy_s = 0.0
        self._outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._reasons: dict[str, Counter[str]] = {
            "refused": Counter(dict.fromkeys(guards.NAMES, 0)),
            "bypassed": Counter(dict.fromkeys(_BYPASS_REASONS, 0)),
        }

    async def look_up(self, namespace: str, question: Question) -> Lookup:
        if len(question.text) > LONGEST_QUESTION_CHARS:
            return self.bypass("unreadable")
        if self._waiting >= MOST_WAITING:
            return self.bypass("busy")
        self._waiting += 1
        try:
            found = await asyncio.wrap_future(
                self._thread.submit(self._find, namespace, question, self._epoch)
            )
        except Exception as error:  # the request goes on without us; the message could quote its question
            _log.error("the semantic cache failed with %s", type(error).__name__)
            return self.bypass("error")
        finally:
            self._waiting -= 1
        return self._counted(found if found.epoch == self._epoch else Lookup("miss"))

    def bypass(self, reason: str) -> Lookup:
        return self._counted(Lookup("bypassed", reason))

    def store(
        self, namespace: str, question: Question, lookup: Lookup, answer: Answer, request_id: str
    ) -> None:
        if lookup.vector is not None and lookup.epoch == self._epoch:
            ttl_s = min(self.settings.ttl, self._ttls_s.get(namespace, self.settings.ttl))
            entry = Entry(question.scope, question.text, answer, request_id, self._clock() + ttl_s)
            self._thread.submit(self._put, namespace, entry, lookup.vector)

    def set_ttls(self, ttls_s: Mapping[str, float]) -> None:
        """Replaces the namespaces' lifetimes, for the answers that are stored from now on."""
        self._ttls_s = ttls_s

    def expire(self) -> None:
        """Drops the answers that have expired. Lookups do so too, so only an idle server needs this."""
        self._thread.submit(lambda: self._shelf.expire(self._clock()))

    def clear(self, namespace: str | None = None) -> None:
        self._epoch += 1
        self._thread.submit(self._shelf.clear, namespace)

    def stats(self) -> JsonObject:
        return {
            "mode": self.settings.mode,
            "requests_total": dict(self._outcomes),
            **{f"{outcome}_total": dict(reasons) for outcome, reasons in self._reasons.items()},
            "lookup_seconds_total": self._busy_s,
            "entries": self._shelf.entries,
            "used_bytes": self._shelf.used_bytes,
            "capacity_bytes": self.settings.size.amount,
        }

    def _counted(self, lookup: Lookup) -> Lookup:
        self._outcomes[lookup.outcome] += 1
        if lookup.reason:
            self._reasons[lookup.outcome][lookup.reason] += 1
        return lookup

    # On the thread.

    def _find(self, namespace: str, question: Question, epoch: int) -> Lookup:
        started_s = time.perf_counter()
        try:
            vector = self._embedder.embed(question.text)
            if vector is None:
                return Lookup("bypassed", "unreadable", epoch=epoch)
            self._shelf.expire(self._clock())
            near = self._shelf.near(namespace, question.scope, vector)
            refusal = None
            for similarity, id_, entry in near:
                if similarity < self.settings.threshold:
                    break
                if (guard := guards.objection(entry.question, question.text, self._embedder)) is None:
                    self._shelf.touch(namespace, id_)
                    outcome = "hit" if self.settings.mode == "prod" else "would_hit"
                    return Lookup(outcome, None, similarity, entry, epoch=epoch)
                refusal = refusal or Lookup("refused", guard, similarity, entry, vector, epoch)
            return refusal or Lookup("miss", None, near[0][0] if near else None, None, vector, epoch)
        finally:
            self._busy_s += time.perf_counter() - started_s

    def _put(self, namespace: str, entry: Entry, vector: np.ndarray) -> None:
        # Requests that arrive together all miss. Their copies would crowd other candidates out of a search.
        near = self._shelf.near(namespace, entry.scope, vector)
        if all(other.question != entry.question for _, _, other in near):
            self._shelf.put(namespace, entry, vector)
