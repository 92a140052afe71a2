"""The latest prompts as block ids, and the prefixes that stand out among them.

A request only adds a reference here. The sorting waits until someone asks for `top`.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from radixkv.policy import Ids
from radixkv.server.context import RequestContext

MOST_PROMPTS = 8192
_MOST_BLOCKS = 4 << 20
_LEAST_TIMED_TOKENS = 16
_SAME_PREFIX_SHARE = 0.9  # a prompt that shares this much with a larger one is not listed beside it


class Prompt(NamedTuple):
    ids: Ids
    tenant: str | None
    time_s: float
    tokens: int = 0  # 0 for the server's own work, such as a pin
    matched_tokens: int = 0


class SharedPrefix(NamedTuple):
    """A prefix, and the run of sorted prompts that begin with it."""

    blocks: int
    start: int
    stop: int

    @property
    def requests(self) -> int:
        return self.stop - self.start


class RecentPrompts:
    def __init__(self) -> None:
        self.prompts: deque[Prompt] = deque()
        self._blocks = 0
        self._decode_speeds: deque[float] = deque(maxlen=64)

    def note(self, ended: RequestContext) -> None:
        for prompt in ended.prompts:
            counts = (prompt.tokens, prompt.matched_tokens) if ended.traffic else ()
            self.prompts.append(Prompt(prompt.ids, ended.tenant, ended.time_s, *counts))
            self._blocks += len(prompt.ids)
            if prompt.first_token_s is not None and prompt.output_tokens >= _LEAST_TIMED_TOKENS:
                seconds = max(time.monotonic() - prompt.first_token_s, 1e-3)
                self._decode_speeds.append((prompt.output_tokens - 1) / seconds)
        while len(self.prompts) > MOST_PROMPTS or self._blocks > _MOST_BLOCKS:
            self._blocks -= len(self.prompts.popleft().ids)

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The speed of the faster recent answers, which waited least for other requests."""
        speeds = sorted(self._decode_speeds)
        return speeds[len(speeds) * 9 // 10] if speeds else None


class PrefixIndex:
    """Prompts in the order of their ids, so that those with a common prefix are neighbours."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._prompts = sorted((p for p in prompts if len(p.ids)), key=lambda prompt: prompt.ids.tobytes())
        paths = [prompt.ids for prompt in self._prompts]
        # How many blocks each prompt shares with the one before it. The last entry follows the last prompt.
        self._shared = np.array([0, *map(_shared_blocks, paths, paths[1:]), 0])

    def prompts_of(self, prefix: SharedPrefix) -> Sequence[Prompt]:
        return self._prompts[prefix.start : prefix.stop]

    def ids_of(self, prefix: SharedPrefix) -> Ids:
        return self._prompts[prefix.start].ids[: prefix.blocks]

    def path_to(self, block_id: int | None, blocks: int) -> Ids | None:
        """The path that ends in this block, if a recent prompt had it."""
        paths = (prompt.ids for prompt in self._prompts if len(prompt.ids) >= blocks)
        return next((ids[:blocks] for ids in paths if ids.item(blocks - 1) == block_id), None)

    def hottest(self, most: int) -> list[SharedPrefix]:
        """The prefixes whose repeats add up to the most blocks.

        The turns of a conversation make a chain of prefixes. Two on one path are both listed only if the
        shorter has over twice the requests.
        """
        chosen: list[SharedPrefix] = []
        for prefix in sorted(self._forks(), key=lambda fork: (1 - fork.requests) * fork.blocks):
            on_its_path = (p for p in chosen if p.start < prefix.stop and prefix.start < p.stop)
            if not any(0.5 <= other.requests / prefix.requests <= 2 for other in on_its_path):
                chosen.append(prefix)
                if len(chosen) == most:
                    break
        return chosen

    def largest(self, most: int) -> list[SharedPrefix]:
        """The longest prompts, leaving out earlier turns and near copies."""
        chosen: list[SharedPrefix] = []
        lengths = np.array([len(prompt.ids) for prompt in self._prompts], np.int64)
        covered = np.zeros(len(lengths), np.bool_)
        while len(chosen) < most and not covered.all():
            at = int(np.where(covered, 0, lengths).argmax())
            before = np.minimum.accumulate(self._shared[at:0:-1])[::-1]
            after = np.minimum.accumulate(self._shared[at + 1 : len(lengths)])
            shared = np.concatenate([before, lengths[at : at + 1], after])
            covered |= shared >= _SAME_PREFIX_SHARE * lengths
            same = np.flatnonzero(shared == lengths[at])
            chosen.append(SharedPrefix(int(lengths[at]), int(same[0]), int(same[-1]) + 1))
        return chosen

    def _forks(self) -> Iterator[SharedPrefix]:
        """Each prefix after which two prompts part, or one of them ends."""
        stack = [(0, 0)]  # the length and the first prompt of each prefix that the last prompt has
        for at, blocks in enumerate(self._shared.tolist()):
            start = at - 1
            while stack[-1][0] > blocks:
                length, start = stack.pop()
                yield SharedPrefix(length, start, at)
            if stack[-1][0] < blocks:
                stack.append((blocks, start))


def _shared_blocks(first: Ids, second: Ids) -> int:
    """An id stands for its block and all before it, so the equal ones are the leading ones."""
    return int(np.count_nonzero(first[: len(second)] == second[: len(first)]))
