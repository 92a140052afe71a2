"""Which replica gets a request. It reads no clock and does no I/O.

The router and the simulator share this, and a replica uses it to choose among its data-parallel groups.

A replica's cost is the time until the request's first token: its queue, then restoring what it holds below
the GPU, then computing the rest. Time alone would pile all conversations with one system prompt onto the
replica that saw it first, and leave the others' caches empty. So new work is also priced by how much a
replica has been given lately.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from radixkv.core.view import Reach, View
from radixkv.core.wire import Speeds

RUNNING_TOKENS = 256  # what a request that is generating weighs, as prefill tokens
# A replica is passed over, whatever it holds, when its load is this many times the mean and the idlest
# replica's is less by this many seconds, or requests.
OVERLOAD_RATIO = 1.25
OVERLOAD_S = 10.0
OVERLOAD_REQUESTS = 16
# Waiting delays one request. Computing also delays those behind it, and fills a second cache with one prefix.
_WORK_WEIGHT = 8
_MOST_PRICE = 4.0
_RECENT_REQUESTS = 200  # for each replica
# A replica starts as if it had done this much. Else its first request alone would earn it the highest price.
_FIRST_RECENT_TOKENS = 8192.0
_ASSUMED_PREFILL_S = 1e-4
_ASSUMED_SHARES = (0.05, 0.2, 0.3)  # of prefill time, to restore from host memory, NVMe and remote


class KeyedPrompt(NamedTuple):
    """A prompt as the ids of its whole blocks."""

    ids: Sequence[int]
    tokens: int
    block_tokens: int


@dataclass(eq=False)
class Replica:
    view: View = field(default_factory=View)
    speeds: Speeds = field(default_factory=Speeds)
    remote: str = ""  # replicas with the same name here can restore each other's blocks
    queued_tokens: int = 0
    running: int = 0  # requests, queued ones included
    recent_tokens: float = _FIRST_RECENT_TOKENS


R = TypeVar("R", bound=Replica)


@dataclass(eq=False)
class Placed(Generic[R]):
    """A request in its replica's load, from `place` until `end`."""

    replica: R
    held_tokens: int
    queued_tokens: int
    guessed: Sequence[int]

    def still_queued(self, tokens: int) -> None:
        self.replica.queued_tokens += tokens - self.queued_tokens
        self.queued_tokens = tokens

    def end(self, *, computed: bool) -> None:
        self.still_queued(0)
        self.replica.running -= 1
        if not computed:
            self.replica.view.forget(self.guessed)


def place(offers: Sequence[tuple[R, KeyedPrompt]]) -> Placed[R]:
    """Chooses a replica and adds the request to its load. Each comes with the prompt as it would key it."""
    replicas = [replica for replica, _ in offers]
    reaches = [replica.view.reach(prompt.ids) for replica, prompt in offers]
    shared: dict[str, int] = {}
    for replica, reach in zip(replicas, reaches, strict=True):
        if replica.remote:
            shared[replica.remote] = max(shared.get(replica.remote, 0), reach.nvme)

    # One speed for all: replicas' measurements differ more by their traffic than by their hardware.
    measured = [replica.speeds.prefill_s for replica in replicas if replica.speeds.prefill_s]
    prefill_s = sum(measured) / len(measured) if measured else _ASSUMED_PREFILL_S
    most_queued = _cap([replica.queued_tokens for replica in replicas], OVERLOAD_S / prefill_s)
    most_running = _cap([replica.running for replica in replicas], OVERLOAD_REQUESTS)
    usual_tokens = sum(replica.recent_tokens for replica in replicas) / len(replicas) or 1.0

    costs = []
    for index, (replica, prompt) in enumerate(offers):
        held, work = _work(replica, prompt, reaches[index], shared.get(replica.remote, 0), prefill_s)
        price = min(max(replica.recent_tokens / usual_tokens, 1) ** 2, _MOST_PRICE)
        waiting = replica.queued_tokens + RUNNING_TOKENS * replica.running
        cost = waiting + _WORK_WEIGHT * price * (work + RUNNING_TOKENS)
        overloaded = replica.queued_tokens > most_queued or replica.running > most_running
        costs.append((overloaded, cost, replica.recent_tokens, index, held, work))
    *_, index, held, work = min(costs)

    for replica in replicas:
        replica.recent_tokens *= 1 - 1 / (_RECENT_REQUESTS * len(replicas))
    (chosen, prompt), reach = offers[index], reaches[index]
    chosen.recent_tokens += work + RUNNING_TOKENS
    chosen.queued_tokens += work
    chosen.running += 1
    chosen.view.guess(prompt.ids[reach.nvme :])
    return Placed(chosen, held, work, prompt.ids[reach.guessed :])


def _cap(loads: list[int], slack: float) -> float:
    return max(OVERLOAD_RATIO * sum(loads) / len(loads), min(loads) + slack)


def _work(
    replica: Replica, prompt: KeyedPrompt, reach: Reach, shared: int, prefill_s: float
) -> tuple[int, int]:
    """The tokens that need no prefill, and the time that the prompt would take, in prefill tokens."""
    held = max(reach.guessed, shared)
    work = float(prompt.tokens - held * prompt.block_tokens)
    if held > reach.gpu:
        speeds = replica.speeds
        blocks = (reach.host - reach.gpu, reach.nvme - reach.host, held - reach.guessed)
        seconds = (speeds.host_s, speeds.nvme_s, speeds.remote_s)
        for count, token_s, assumed in zip(blocks, seconds, _ASSUMED_SHARES, strict=True):
            # A replica recomputes what it would restore more slowly.
            work += count * prompt.block_tokens * min(token_s / prefill_s or assumed, 1.0)
    return held * prompt.block_tokens, max(round(work), 0)
