"""The order in which waiting requests are prefilled.

Within a tenant the least uncached work goes first, and waiting makes a request count as shorter. Between
tenants it is weighted fair queueing: each is charged for the tokens that were computed for it, and a request
goes ahead of those that would leave their tenant with a higher charge.

All amounts are tokens, and no clock is read, so every rank arrives at the same order.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# A request is overtaken for at most ten times as long as its own prefill takes.
_AGEING = 0.1
# What a generated token is charged, in prompt tokens.
OUTPUT_CHARGE = 4
# A batch is never cut to less than this part of a chunk, since a GPU computes small batches slowly.
_LEAST_BATCH = 1 / 8


@dataclass(slots=True)
class Job(Generic[T]):
    """A request that has prefill left to do."""

    request: T
    tenant: str
    weight: float
    work: int  # the tokens that no tier holds
    waited: int  # the work that the server has done since the request arrived


class Turns:
    def __init__(self) -> None:
        self._charges: dict[str, float] = {}  # tokens over weight
        self._waiting: set[str] = set()  # the tenants that were in the last order
        self._floor = 0.0  # nobody's charge stays below this, so a tenant cannot save up turns while idle

    def charge(self, tenant: str, weight: float, tokens: int) -> None:
        self._charges[tenant] = self._charges.get(tenant, self._floor) + tokens / weight

    def order(self, jobs: Sequence[Job[T]]) -> list[Job[T]]:
        """The jobs in the order in which they should run. Equal ones keep their order."""
        charges = self._charges
        self._floor = min((charges[tenant] for tenant in self._waiting), default=self._floor)
        self._waiting = {job.tenant for job in jobs}
        for tenant in self._waiting:
            charges[tenant] = max(charges.get(tenant, 0.0), self._floor)
        ordered = sorted(jobs, key=lambda job: job.work - _AGEING * job.waited)
        if len(self._waiting) < 2:
            return ordered
        totals, finishes = {tenant: charges[tenant] for tenant in self._waiting}, []
        for job in ordered:
            totals[job.tenant] += job.work / job.weight
            finishes.append(totals[job.tenant])
        return [ordered[at] for at in sorted(range(len(ordered)), key=finishes.__getitem__)]


def short_batch(ordered: Sequence[Job[T]], chunk: int, block: int) -> int | None:
    """The tokens at which the next batch should end, if that is short of a whole chunk.

    No request gets its first token before its batch is over. So when one tenant has more than a chunk
    waiting, a batch is not filled up with that tenant's work behind a request of a tenant that has less.
    """
    backlogs: Counter[str] = Counter()
    for job in ordered:
        backlogs[job.tenant] += job.work
    if len(backlogs) < 2 or max(backlogs.values()) <= chunk:
        return None
    tokens = needed = 0
    for job in ordered:
        tokens += _whole_blocks(job.work, block)
        if tokens > chunk:
            break
        if backlogs[job.tenant] <= chunk:
            needed = tokens
    # A prompt whose prefill has begun takes a block of every batch.
    end = max(needed + block, _whole_blocks(int(chunk * _LEAST_BATCH), block))
    return end if needed and end < chunk else None


def room_ahead(ahead: Sequence[Job[T]], batch: int, block: int) -> int:
    """How much of a batch a half-done prompt leaves to the jobs ahead of it. Each of those must fit whole."""
    room = 0
    for job in ahead:
        if room + _whole_blocks(job.work, block) > batch - block:
            break
        room += _whole_blocks(job.work, block)
    return room


def _whole_blocks(tokens: int, block: int) -> int:
    return -(-tokens // block) * block
