"""Explains a whole request log: each request against the earlier one that it most resembles."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import xxhash

from radixkv.explain.diff import Difference, align, turns
from radixkv.explain.pair import Explanation, as_compared, diagnose
from radixkv.traces.request_log import LoggedRequest
from radixkv.traces.request_tokens import Tokenizer, namespace_hash, request_ids

WINDOW_TOKENS = 20_000_000  # how far back a request looks; this bounds memory
_PHRASE = re.compile(r"[^.!?。\n\d]{16,200}")


@dataclass
class CauseTotal:
    """One cause over the whole log, with its costliest example."""

    cause: str
    requests: int
    avoidable_tokens: int
    line: int
    earlier_line: int
    example_tokens: int
    example: Difference


@dataclass
class LogExplanation:
    requests: int = 0
    prompt_tokens: int = 0
    matched_tokens: int = 0
    avoidable_tokens: int = 0
    findings: list[CauseTotal] = field(default_factory=list)  # costliest first


@dataclass(eq=False)
class _Seen:
    line: int
    request: LoggedRequest
    prompt_tokens: int
    weight: int
    blocks: int
    keys: list[int]  # its block ids and phrase hashes


class LogExplainer:
    """Keeps earlier requests in a window, whose `weight` is their tokens unless the caller weighs them."""

    def __init__(self, tokenizer: Tokenizer, block_tokens: int, most_weight: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._most_weight = most_weight or WINDOW_TOKENS
        self._block_tokens = block_tokens
        self._latest: dict[int, _Seen] = {}  # the last request that had a block or a phrase
        self._window: dict[_Seen, None] = {}  # oldest first
        self.weight = 0
        self._totals = LogExplanation()
        self._findings: dict[str, CauseTotal] = {}

    def add(self, line: int, request: LoggedRequest, weight: int | None = None) -> None:
        """Raises ValueError if the request cannot be rendered."""
        request = as_compared(request, self._tokenizer)
        prompt, reply = self._tokenizer.tokens(request)
        ids = request_ids(request, prompt + reply, self._block_tokens).tolist()
        prompt_ids = ids[: len(prompt) // self._block_tokens]
        blocks = next((n for n, block in enumerate(prompt_ids) if block not in self._latest), len(prompt_ids))
        matched = blocks * self._block_tokens
        phrases = list(_phrases(request))
        self._totals.requests += 1
        self._totals.prompt_tokens += len(prompt)
        self._totals.matched_tokens += matched
        if blocks < len(prompt_ids) and (candidates := self._candidates(prompt_ids[:blocks], phrases)):
            aligned = [(seen, align(seen.request, request)) for seen in candidates]
            seen, alignment = max(aligned, key=lambda pair: pair[1].old_chars)
            # A request that only appends, and hits to the end of the last one, needs no more rendering.
            if alignment.changes or matched + 2 * self._block_tokens < seen.prompt_tokens:
                found = diagnose(
                    seen.request, request, alignment, prompt, matched, self._tokenizer, self._block_tokens
                )
                # Trimmed history leaves little that was sent before, and is still worth naming.
                if found.avoidable_tokens >= self._block_tokens or found.cause == "dropped_turns":
                    self._count(found, line, seen.line)
        if blocks and (extended := self._latest[ids[blocks - 1]]).blocks == blocks:
            self._forget(extended)  # this request holds all that it held
        weight = weight or max(len(prompt) + len(reply), 100)  # a short request still takes room
        self._remember(_Seen(line, request, len(prompt), weight, len(ids), ids + phrases))
        while self.weight > self._most_weight:
            self.forget_oldest()

    def forget_oldest(self) -> None:
        self._forget(next(iter(self._window)))

    def result(self) -> LogExplanation:
        self._totals.findings = sorted(self._findings.values(), key=lambda found: -found.avoidable_tokens)
        return self._totals

    def _candidates(self, matched_ids: list[int], phrases: list[int]) -> list[_Seen]:
        """The earlier requests that share the longest prefix, or the last or most phrases."""
        owners = [self._latest[phrase] for phrase in phrases if phrase in self._latest]
        prefix = [self._latest[block] for block in matched_ids[-1:]]
        return list(
            dict.fromkeys(prefix + owners[-1:] + [seen for seen, _ in Counter(owners).most_common(2)])
        )

    def _count(self, found: Explanation, line: int, earlier_line: int) -> None:
        change, tokens = found.changes[0].shortened(), found.avoidable_tokens
        total = self._findings.setdefault(change.cause, CauseTotal(change.cause, 0, 0, 0, 0, 0, change))
        total.requests += 1
        total.avoidable_tokens += tokens
        self._totals.avoidable_tokens += tokens
        if tokens > total.example_tokens or total.requests == 1:
            total.line, total.earlier_line, total.example_tokens, total.example = (
                line,
                earlier_line,
                tokens,
                change,
            )

    def _remember(self, seen: _Seen) -> None:
        self._latest.update(dict.fromkeys(seen.keys, seen))
        self._window[seen] = None
        self.weight += seen.weight

    def _forget(self, seen: _Seen) -> None:
        del self._window[seen]
        self.weight -= seen.weight
        for key in seen.keys:
            if self._latest.get(key) is seen:
                del self._latest[key]


def _phrases(request: LoggedRequest) -> Iterator[int]:
    """Hashes of each message and phrase. Unlike block ids, they survive a change earlier in the prompt."""
    seed = namespace_hash(request)
    texts: Iterable[str] = [*map(repr, request.tools), *(turn["content"] for turn in turns(request))]
    for text in texts:
        if text:
            yield xxhash.xxh3_64_intdigest(text.encode(), seed)
        for phrase in _PHRASE.findall(text):
            yield xxhash.xxh3_64_intdigest(phrase.encode(), seed)
