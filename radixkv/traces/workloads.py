"""Generated traffic that traps policies which trust frequency. Blocks are 16 tokens."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.policy import Ids, Signals
from radixkv.traces.reader import TraceRequest


class Workload(NamedTuple):
    generate: Callable[[int, int], list[TraceRequest]]  # from a number of requests and a seed
    requests: int
    capacities: tuple[int, ...]  # in blocks; from thrashing to nearly every possible hit


class _Source:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._next_id = 1

    def blocks(self, fewest: int, most: int, after: Ids | None = None) -> Ids:
        """Blocks never seen before."""
        first = self._next_id
        self._next_id += int(self.random.integers(fewest, most + 1))
        fresh = np.arange(first, self._next_id, dtype=np.uint64)
        return fresh if after is None else np.concatenate([after, fresh])

    def zipf(self, items: int, draws: int) -> list[int]:
        weights = 1 / np.arange(1, items + 1)
        return self.random.choice(items, draws, p=weights / weights.sum()).tolist()

    def arrive(self, prompts: list[Ids], per_s: float = 10) -> list[TraceRequest]:
        times_s = self.random.exponential(1 / per_s, len(prompts)).cumsum().tolist()
        return [_request(time_s, ids) for time_s, ids in zip(times_s, prompts, strict=True)]


def _request(time_s: float, ids: Ids, stop: str | None = None) -> TraceRequest:
    return TraceRequest(time_s, ids, len(ids) * DEFAULT_BLOCK_TOKENS, signals=Signals(stop))


def recency(requests: int, seed: int) -> list[TraceRequest]:
    """Only a prompt's depth in the LRU stack decides its reuse, so that no policy can beat LRU."""
    source = _Source(seed)
    stack: list[Ids] = []
    prompts = []
    for depth in source.random.geometric(1 / 100, requests).tolist():
        is_new = depth > len(stack) or source.random.random() < 0.3
        stack.append(source.blocks(8, 32) if is_new else stack.pop(-depth))
        prompts.append(stack[-1])
    return source.arrive(prompts)


def shifting_popularity(requests: int, seed: int) -> list[TraceRequest]:
    """Questions about popular documents. Every 1,000 requests, other documents are the popular ones."""
    source = _Source(seed)
    documents = [source.blocks(8, 32) for _ in range(1000)]
    prompts = []
    for number, rank in enumerate(source.zipf(300, requests)):
        if number % 1000 == 0:
            documents = [documents[index] for index in source.random.permutation(len(documents))]
        prompts.append(source.blocks(1, 3, after=documents[rank]))
    return source.arrive(prompts)


def scans(requests: int, seed: int) -> list[TraceRequest]:
    """A steady working set. A third of the time, a batch job sends prompts that never come back."""
    source = _Source(seed)
    documents = [source.blocks(8, 32) for _ in range(200)]
    ranks = enumerate(source.zipf(len(documents), requests))
    return source.arrive([source.blocks(16, 48) if n % 900 >= 600 else documents[rank] for n, rank in ranks])


def ending_conversations(requests: int, seed: int) -> list[TraceRequest]:
    """Forty conversations at a time. Each ends after eight turns, when its count is at its highest."""
    source = _Source(seed)
    system = source.blocks(8, 8)
    slots = [(system, 0)] * 40
    prompts = []
    for slot in source.random.integers(len(slots), size=requests).tolist():
        ids, turns = slots[slot]
        prompts.append(source.blocks(4, 12, after=ids))
        slots[slot] = (prompts[-1], turns + 1) if turns < 7 else (system, 0)
    return source.arrive(prompts)


def pausing_agents(requests: int, seed: int) -> list[TraceRequest]:
    """Agents that pause for 1 to 10 minutes, amid short chats at 100 requests a second."""
    source = _Source(seed)
    end_s = requests / 100

    def conversation(time_s: float, ids: Ids, turns: int, pause_s: tuple[int, int]) -> Iterator[TraceRequest]:
        for _ in range(turns):
            yield _request(time_s, ids)
            time_s += source.random.uniform(*pause_s)
            ids = source.blocks(2, 8, after=ids)

    agents = [
        conversation(time_s, source.blocks(100, 300), 8, (60, 600))
        for time_s in source.random.uniform(0, end_s, requests // 100).tolist()
    ]
    chats = [
        conversation(time_s, source.blocks(4, 16), int(source.random.geometric(0.8)), (2, 20))
        for time_s in source.random.uniform(0, end_s, requests * 78 // 100).tolist()
    ]
    arrivals = (request for request in itertools.chain(*agents, *chats) if request.time_s < end_s)
    return sorted(arrivals, key=lambda request: request.time_s)


WORKLOADS = {
    "recency": Workload(recency, 10_000, (1000, 2000, 4000, 8000)),
    "shifting-popularity": Workload(shifting_popularity, 10_000, (500, 1500, 4000, 8000)),
    "scans": Workload(scans, 10_000, (500, 1500, 4000, 8000)),
    "ending-conversations": Workload(ending_conversations, 10_000, (750, 1500, 3000, 6000)),
    "pausing-agents": Workload(pausing_agents, 120_000, (30_000, 100_000, 300_000, 800_000)),
}
