"""What is asked, and when. Every workload is a function of the scale and a seed."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radixkv.bench.replay import scale_down
from radixkv.bench.serve.text import Piece
from radixkv.traces.reader import Trace

# A trace is thinned until host memory stands for this many of its tokens: 256 GB for an 8B model.
TRACE_HOST_TOKENS = 2_000_000
BURST_REQUESTS = 6
_BACKGROUND_EVERY = 6
_QUESTION_TOKENS = 24


@dataclass(frozen=True)
class Scale:
    requests: int  # in a run, of which the first quarter warms the cache
    prompt_tokens: int
    new_tokens: int
    gpu_tokens: int
    host_tokens: int
    groups: int = 1  # data-parallel groups, each of which has pools of these sizes
    modelled: bool = False  # the servers stand in for a modelled GPU

    @property
    def longest_tokens(self) -> int:
        return self.gpu_tokens * 3 // 4

    def working_set(self, item_tokens: float) -> int:
        """So many items are twice what the larger of the two pools holds."""
        return math.ceil(2 * self.groups * max(self.host_tokens, self.gpu_tokens) / item_tokens)


class Request(NamedTuple):
    pieces: tuple[Piece, ...]
    new_tokens: int
    background: bool = False

    @property
    def prompt_tokens(self) -> int:
        return sum(piece.tokens for piece in self.pieces)


Prompts = Iterator[list[Piece]]
Workload = Callable[[Scale, int], list[Request]]


class _Draws:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._labels = itertools.count()

    def new(self, tokens: int) -> Piece:
        return Piece(next(self._labels), tokens)

    def below(self, count: int) -> int:
        return int(self._random.integers(count))

    def popular(self, count: int) -> int:
        """By Zipf's law."""
        return int((count + 1) ** self._random.random()) - 1


def _system_prompt(scale: Scale, draws: _Draws) -> Prompts:
    """Two applications, each with its own long instructions. These fit the GPU pool."""
    systems = [draws.new(scale.prompt_tokens * 7 // 8) for _ in range(2)]
    while True:
        yield [systems[draws.popular(2)], draws.new(scale.prompt_tokens // 8)]


def _rag(scale: Scale, draws: _Draws) -> Prompts:
    """A topic always retrieves the same best passage, usually the same second, and any third."""
    instructions, size = draws.new(scale.prompt_tokens // 4), scale.prompt_tokens // 4
    passages = [draws.new(size) for _ in range(scale.working_set(size))]
    while True:
        best = 2 * draws.popular(len(passages) // 2)
        second = best + 1 if draws.below(4) else draws.below(len(passages))
        found = (passages[index] for index in (best, second, draws.below(len(passages))))
        yield [instructions, *found, draws.new(_QUESTION_TOKENS)]


def _long_documents(scale: Scale, draws: _Draws) -> Prompts:
    """Questions about documents that are equally popular."""
    size = 2 * scale.prompt_tokens
    documents = [draws.new(size) for _ in range(scale.working_set(size))]
    while True:
        yield [documents[draws.below(len(documents))], draws.new(_QUESTION_TOKENS)]


def _code_repository(scale: Scale, draws: _Draws) -> Prompts:
    """A repository's files lead each prompt. One request in three follows an edit to one of them."""
    files, size = 6, scale.prompt_tokens // 4
    repositories = [[draws.new(size) for _ in range(files)] for _ in range(scale.working_set(files * size))]
    while True:
        repository = repositories[draws.popular(len(repositories))]
        if not draws.below(3):
            repository[draws.below(files)] = draws.new(size)
        yield [*repository, draws.new(_QUESTION_TOKENS)]


def _agents(scale: Scale, draws: _Draws) -> Prompts:
    """Conversations share their tools and grow by a turn at a time. A new one replaces each that ends."""
    turns, size = 12, scale.prompt_tokens // 8
    tools = draws.new(scale.prompt_tokens // 2)
    conversations = [
        [draws.new(size) for _ in range(draws.below(turns))]
        for _ in range(scale.working_set(size * turns / 2))
    ]
    while True:
        history = conversations[draws.below(len(conversations))]
        if len(history) == turns:
            history.clear()
        history.append(draws.new(size))
        yield [tools, *history]


def _requests(prompts: Prompts, scale: Scale) -> list[Request]:
    """A prompt that the engine could not hold loses its end."""
    requests = []
    for pieces in itertools.islice(prompts, scale.requests):
        fitting = np.searchsorted(np.cumsum([p.tokens for p in pieces]), scale.longest_tokens, "right")
        requests.append(Request(tuple(pieces[:fitting]), scale.new_tokens))
    return requests


def _generated(prompts: Callable[[Scale, _Draws], Prompts]) -> Workload:
    return lambda scale, seed: _requests(prompts(scale, _Draws(seed)), scale)


GENERATED = {
    "system-prompt": _generated(_system_prompt),
    "rag": _generated(_rag),
    "long-documents": _generated(_long_documents),
    "code-repository": _generated(_code_repository),
    "agents": _generated(_agents),
}


def replayed(trace: Trace, tokens_each: float | None = None) -> Workload:
    """A seeded stretch of the trace, in its order.

    A token stands for `tokens_each` of the trace's. By default the mean prompt is scaled to `prompt_tokens`.
    """
    mean_blocks = max(1.0, float(np.mean([len(request.ids) for request in trace])))

    def workload(scale: Scale, seed: int) -> list[Request]:
        mean_tokens = (
            math.ceil(mean_blocks * trace.block_tokens / tokens_each) if tokens_each else scale.prompt_tokens
        )
        merge = math.ceil(mean_blocks / mean_tokens)
        tokens = min(round(mean_tokens * merge / mean_blocks), mean_tokens)
        shrink = tokens / (merge * trace.block_tokens)
        one_in = round(TRACE_HOST_TOKENS * shrink / (scale.groups * scale.host_tokens))
        one_in = max(1, min(one_in, len(trace) // scale.requests))
        # Conversations differ in length, so the stretch is generous.
        stretch = 2 * one_in * scale.requests
        start = _Draws(seed).below(max(1, len(trace) - stretch * 2 // 3))
        paths = scale_down(trace.requests[start : start + stretch], one_in, merge)
        return _requests(([Piece(block, tokens) for block in path.tolist()] for path in paths), scale)

    return workload


def with_background(requests: list[Request], scale: Scale) -> list[Request]:
    """Turns every sixth request into a batch job: a long prompt that never returns, and a longer answer."""
    return [
        request
        if (index + 1) % _BACKGROUND_EVERY
        else Request((Piece((1 << 64) + index, 2 * scale.prompt_tokens),), 4 * scale.new_tokens, True)
        for index, request in enumerate(requests)
    ]


def arrival_times(pattern: str, count: int, per_s: float, seed: int) -> list[float]:
    """Steady arrivals are Poisson's, and bursts come evenly. Both span `count / per_s` seconds."""
    if pattern == "burst":
        return [index // BURST_REQUESTS * BURST_REQUESTS / per_s for index in range(count)]
    return sorted(np.random.default_rng(seed).uniform(0, count / per_s, count).tolist())
