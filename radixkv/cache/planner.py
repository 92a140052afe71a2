"""Restore or recompute: which store to read a prefix from, how much of it, and how long to wait."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from radixkv.cache.tiers.base import Source
from radixkv.cache.tiers.disk import Disk
from radixkv.cache.tiers.remote import Remote
from radixkv.engine.scheduler.requests import Tracked
from radixkv.policy.cost import PrefillCost
from radixkv.store import Transfer

# Under `restore: auto` a read may always take this long, so that a scheduling hiccup does not waste it.
_LEAST_PATIENCE_S = 0.1


class Choice(NamedTuple):
    source: Source
    blocks: int
    patience_s: float


@dataclass(slots=True)
class _Lookup:
    transfer: Transfer
    tracked: Tracked
    start: int
    gives_up_s: float

    def state(self, now_s: float) -> tuple[int, int, int]:
        """Whether it is done, the blocks found, and whether it has neither failed nor run out of time."""
        done = self.transfer.done
        hopeful = self.transfer.error in (None, "missing") if done else now_s < self.gives_up_s
        return done, self.transfer.blocks, hopeful


def _patience_s(source: Source, recompute_s: float) -> float:
    """Waiting out twice the price of a prefill proves a store slower, which spares the next request."""
    return min(source.timeout_s, max(2 * recompute_s, _LEAST_PATIENCE_S))


class Chooser:
    """The disk's index is in memory. The remote tier must be asked, once for each stay in the queue."""

    def __init__(self, cache: Any, restore: str, queued_bytes: Callable[[Source], int]) -> None:
        self._ranks, self._block_tokens, self._queued_bytes = cache.ranks, cache.page_size, queued_bytes
        self._disk: Disk | None = cache.disk
        self._remote: Remote | None = cache.remote
        self._prefill: PrefillCost | None = cache.prefill_cost if restore == "auto" else None
        self._remote_stops: dict[str, int] = {}  # by request id: the block at which the remote match ends
        self.lookups: dict[str, _Lookup] = {}  # by the id of the request that waits for each
        self.others_delayed = 0  # requests that a prefill would hold up; the cache keeps this current

    def choose(self, req: Any, start: int, stop: int) -> Choice | None:
        """For the blocks from `start` to `stop`. With None, the request may be in `lookups`."""
        tracked: Tracked = req.radixkv
        tokens = req.full_untruncated_fill_ids
        tracked.declined = False
        if (disk := self._disk) is not None:
            held, head = 0, tracked.first_keys(tokens, start + 1)
            if disk.store.match(head[start:]):  # most lookups end here, having hashed one block
                held = disk.store.match(tracked.first_keys(tokens, stop)[start:])
            hidden = not held and disk.wanted.match(head[:, 0]) > start and disk.in_trouble()
            if choice := self._weigh(disk, tracked, start, held, hidden):
                return choice
        if self._remote is None:
            return None
        if req.rid not in self._remote_stops:
            self._look_up(self._remote, req, start, stop)
        held = min(self._remote_stops[req.rid], stop) - start
        return self._weigh(self._remote, tracked, start, held) if held > 0 else None

    def poll(self, idle: bool) -> list[str]:
        """Ends the lookups that every rank has an answer to. Returns the requests that found blocks."""
        lookups, found = list(self.lookups.items()), []
        if idle:
            lookups[0][1].transfer.wait(0.001)
        now_s = time.monotonic()
        agreed = self._ranks.least([number for _, lookup in lookups for number in lookup.state(now_s)])
        for position, (rid, lookup) in enumerate(lookups):
            done, blocks, hopeful = agreed[3 * position : 3 * position + 3]
            if done or not hopeful:
                del self.lookups[rid]
                if not hopeful:
                    lookup.tracked.miss_reason = "deadline"
                elif blocks:
                    self._remote_stops[rid] = lookup.start + blocks
                    found.append(rid)
        return found

    def forget(self, rid: str) -> None:
        self._remote_stops.pop(rid, None)
        self.lookups.pop(rid, None)

    def _recompute_s(self, start: int, blocks: int) -> float:
        """A read delays only its own request. A prefill also holds up every other one."""
        size = self._block_tokens
        prefill_s = None if self._prefill is None else self._prefill.seconds(blocks * size, start * size)
        return math.inf if prefill_s is None else prefill_s * (1 + self.others_delayed)

    def _weigh(
        self, source: Source, tracked: Tracked, start: int, held: int, hidden: bool = False
    ) -> Choice | None:
        """`hidden` says that a store in trouble may hold more than it shows."""
        blocks, recompute_s = held, math.inf
        if held and self._prefill is not None:
            # Of a prefix too long to read within the timeout, the head is still worth having.
            speed, size_bytes, queued_bytes = source.speed, source.block_bytes, self._queued_bytes(source)
            blocks = int(min(held, (speed.bytes_within(source.timeout_s) - queued_bytes) / size_bytes))
            recompute_s = self._recompute_s(start, blocks)
            if blocks < 1 or speed.seconds(queued_bytes + blocks * size_bytes) > recompute_s:
                source.probe(tracked.keys[start : start + held], tracked.tag)
                blocks = 0
        blocks, accepted = self._ranks.least([blocks, blocks == held and not hidden])
        if blocks or not accepted:
            tracked.declined = not accepted
        source.declined += not accepted
        return Choice(source, blocks, _patience_s(source, recompute_s)) if blocks else None

    def _look_up(self, remote: Remote, req: Any, start: int, stop: int) -> None:
        """A lookup that is not worth waiting for is made all the same, to keep its cost known."""
        tracked: Tracked = req.radixkv
        self._remote_stops[req.rid] = 0
        transfer = remote.look_up(
            tracked.first_keys(req.full_untruncated_fill_ids, stop)[start:], tracked.tag
        )
        recompute_s = self._recompute_s(start, stop - start)
        worth_it = transfer is not None and 2 * remote.lookup_s < recompute_s  # a hit takes two round trips
        if self._ranks.least([worth_it])[0] and transfer is not None:
            gives_up_s = time.monotonic() + _patience_s(remote, recompute_s / 4)
            self.lookups[req.rid] = _Lookup(transfer, tracked, start, gives_up_s)
