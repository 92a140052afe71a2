"""Explains a server's own traffic, tenant by tenant, from a sample of requests that stays in memory."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import orjson
import xxhash

from radixkv.config.json_types import JsonObject
from radixkv.explain.diff import Difference, turns
from radixkv.explain.log import LogExplainer
from radixkv.traces.request_log import parse_request
from radixkv.traces.request_tokens import Tokenizer, without_billing_line

ROUTE = "/radixkv/explain"

_CPU_SHARE = 0.1
_BURST_S = 5.0  # of CPU, so that a short trial is explained at once
_QUEUE_SHARE = 0.125  # of the memory
_LEAST_FOLLOWED = 1 / 64
_TOP_CHARS = 400
_COUNTS = ("requests", "prompt_tokens", "matched_tokens", "avoidable_tokens")
_PLACED_CAUSES = ("timestamp", "id", "whitespace", "reordered_keys")  # the others' names say where they are
_IN_INSTRUCTIONS = re.compile(r"messages\[\d+\] \((?:system|developer)\)(?:, character (\d+))?")


class Sender(NamedTuple):
    tenant: str | None
    namespace: str
    memory_only: bool


@dataclass(eq=False)
class _Part:
    """One sender's share of the sample."""

    explainer: LogExplainer
    totals: JsonObject = field(default_factory=dict)  # replaced whole, so the event loop may read it


class LiveSample:
    """Call it on the event loop. `run` does the comparing in a thread, one request at a time."""

    def __init__(self, size_bytes: int, tokenizer: Tokenizer, block_tokens: int) -> None:
        self._tokenizer, self._block_tokens = tokenizer, block_tokens
        self._most_queued_bytes = int(size_bytes * _QUEUE_SHARE)
        self._most_held_bytes = max(size_bytes - self._most_queued_bytes, 1)
        self._parts: dict[Sender, _Part] = {}
        self._queue: deque[tuple[_Part, str, bytes]] = deque()
        self._queued_bytes = 0
        self._arrived = asyncio.Event()
        self._is_comparing = self._overflowed = False
        self._followed = 1.0  # the share of conversations

    def offer(self, sender: Sender, route: str, body: bytes) -> None:
        """Queues a request's body without reading it, or leaves it out if the queue is full."""
        if self._queued_bytes + _queued_size(body) > self._most_queued_bytes:
            self._overflowed |= bool(self._queue)
            return
        if sender not in self._parts:
            self._parts[sender] = _Part(
                LogExplainer(self._tokenizer, self._block_tokens, self._most_held_bytes)
            )
        self._queue.append((self._parts[sender], route, body))
        self._queued_bytes += _queued_size(body)
        self._arrived.set()

    def erase(self, namespace: str | None) -> None:
        """Forgets a namespace's requests and findings. None stands for every namespace."""
        self._parts = {
            who: part for who, part in self._parts.items() if namespace not in (None, who.namespace)
        }
        kept = set(self._parts.values())
        self._queue = deque(item for item in self._queue if item[0] in kept)
        self._queued_bytes = sum(_queued_size(body) for _, _, body in self._queue)

    def report(self, *, with_text: bool) -> JsonObject:
        tenants = [
            {"tenant": who.tenant}
            | (part.totals if with_text and not who.memory_only else _textless(part.totals))
            for who, part in self._parts.items()
            if part.totals
        ]
        waiting = len(self._queue) + self._is_comparing
        return {"followed_share": self._followed, "waiting": waiting, "tenants": merged(tenants)}

    async def run(self) -> None:
        rested_at_s = time.monotonic()  # when the CPU time spent so far will have been earned
        while await self._arrived.wait():
            self._arrived.clear()
            while self._queue:
                spent_s = await self._compare_next()
                rested_at_s = max(rested_at_s, time.monotonic()) + spent_s / _CPU_SHARE
                owed_s = rested_at_s - time.monotonic() - _BURST_S / _CPU_SHARE
                self._adapt(is_behind=owed_s > 0)
                await asyncio.sleep(max(owed_s, 0))

    def _adapt(self, *, is_behind: bool) -> None:
        """Follows fewer conversations while requests are being left out, and more once there is time."""
        factor = 0.9 if self._overflowed else 1.0 if is_behind else 1.02
        self._followed, self._overflowed = min(max(self._followed * factor, _LEAST_FOLLOWED), 1.0), False

    async def _compare_next(self) -> float:
        part, route, body = self._queue.popleft()
        self._queued_bytes -= _queued_size(body)
        self._is_comparing = True
        try:
            return await asyncio.to_thread(self._compare, part, route, body, list(self._parts.values()))
        finally:
            self._is_comparing = False

    def _compare(self, part: _Part, route: str, body: bytes, parts: list[_Part]) -> float:
        """Adds a request to its part, and returns the seconds of CPU that this took."""
        started_s = time.thread_time()
        try:
            request = parse_request({"route": route, "body": orjson.loads(body)})
            # Whole conversations are followed or left out, since a miss shows only against the turn before.
            said = (
                turn["content"] for turn in turns(without_billing_line(request)) if turn["role"] == "user"
            )
            if xxhash.xxh3_64_intdigest(next(said, "").encode()) / 2**64 <= self._followed:
                part.explainer.add(0, request, _held_size(body))
                part.totals = _totals(part.explainer)
        except Exception:  # its route refuses it too, and the error might quote it
            pass
        explainers = [other.explainer for other in parts]
        while sum(explainer.weight for explainer in explainers) > self._most_held_bytes:
            max(explainers, key=lambda explainer: explainer.weight).forget_oldest()
        return time.thread_time() - started_s


def merged(tenants: Iterable[JsonObject]) -> list[JsonObject]:
    """Adds up the entries of each tenant, as from several replicas. The costliest come first."""
    sums: dict[str | None, JsonObject] = {}
    findings: dict[tuple[str | None, str], JsonObject] = {}
    for entry in tenants:
        total = sums.setdefault(entry["tenant"], {"tenant": entry["tenant"], **dict.fromkeys(_COUNTS, 0)})
        total |= {name: total[name] + entry[name] for name in _COUNTS}
        for found in entry["findings"]:
            other = findings.get((entry["tenant"], found["cause"]), {"requests": 0, "avoidable_tokens": 0})
            lesser, greater = sorted((other, found), key=lambda one: one["avoidable_tokens"])
            counts = {name: other[name] + found[name] for name in ("requests", "avoidable_tokens")}
            findings[entry["tenant"], found["cause"]] = lesser | greater | counts
    for total in sums.values():
        total["findings"] = []
    for (tenant, _), found in sorted(findings.items(), key=lambda item: -item[1]["avoidable_tokens"]):
        sums[tenant]["findings"].append(found)
    return sorted(sums.values(), key=lambda total: -total["avoidable_tokens"])


def _queued_size(body: bytes) -> int:
    return len(body) + 128


def _held_size(body: bytes) -> int:
    """An upper estimate of the memory that a request takes once it is parsed and hashed."""
    return 4096 + 8 * len(body) + 128 * sum(map(body.count, (b"{", b"[", b'":')))


def _totals(explainer: LogExplainer) -> JsonObject:
    result = explainer.result()
    findings = [
        {
            "cause": found.cause,
            "place": _place(found.example),
            "requests": found.requests,
            "avoidable_tokens": found.avoidable_tokens,
            "example": asdict(found.example),
        }
        for found in result.findings
    ]
    return {name: getattr(result, name) for name in _COUNTS} | {"findings": findings}


def _textless(totals: JsonObject) -> JsonObject:
    findings = [{key: found[key] for key in found if key != "example"} for found in totals["findings"]]
    return totals | {"findings": findings}


def _place(change: Difference) -> str:
    """Where a change lies, in words that quote nothing of the request."""
    if change.cause not in _PLACED_CAUSES:
        return ""
    if found := _IN_INSTRUCTIONS.match(change.where):
        return f"{'at the top of' if int(found[1] or 0) < _TOP_CHARS else 'in'} its system prompt"
    return (
        f"in its {next((part for part in ('tools', 'prompt') if change.where.startswith(part)), 'messages')}"
    )
