"""Resume points in the modelled cache: which tiers have them, and when they go to disk.

A model with windows or states can continue only from a resume point. A request leaves one at its prompt's
end, one at its output's end, and one at the fork where its prompt parted from cached KV.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from radixkv.core import keys
from radixkv.core.layout import KvLayout
from radixkv.policy import BlockTree, History, Ids, Mark, Policy, Visit
from radixkv.policy.paths import to_path

WRITE_WAIT_S = 60.0
# How SGLang splits a memory tier by default: bytes of states for each byte of KV, and tokens in the
# window pool for each token in the KV pool.
_STATE_BYTES_RATIO = 0.9
_WINDOW_TOKENS_RATIO = 0.8
_LONG_AGO_S = 1e12


def points_per_token(layout: KvLayout) -> float:
    """The resume points for which SGLang makes room beside each token of a KV pool."""
    ratios = [
        _WINDOW_TOKENS_RATIO / part.window_tokens
        if part.window_tokens
        else _STATE_BYTES_RATIO * layout.token_bytes / part.point_bytes
        for part in layout.parts
        if part.point_bytes
    ]
    return min(ratios, default=0.0)


def memory_bytes_per_token(layout: KvLayout, tier: str = "gpu") -> int:
    """What a token of a memory tier takes, with its share of the pool of resume points."""
    there = layout.on(tier)
    return there.token_bytes + round(points_per_token(layout) * there.point_bytes)


def point_pools(layout: KvLayout, capacities: dict[str, int]) -> dict[str, int]:
    """The resume points that each memory tier holds beside this many blocks of KV."""
    per_block = points_per_token(layout) * layout.block_tokens
    return {tier: int(blocks * per_block) for tier, blocks in capacities.items() if tier != "nvme"}


@dataclass(slots=True)
class Turn:
    """The resume points that one request left, and how many later requests went on from them.

    One follower is the conversation's next turn, which supersedes them. More make them a fork.
    """

    followers: int = 0
    block_ids: list[int] = field(default_factory=list)

    @property
    def is_superseded(self) -> bool:
        return self.followers == 1

    @property
    def is_fork(self) -> bool:
        return self.followers > 1


class PointWrite(NamedTuple):
    path: Ids  # the blocks that the point follows
    visit: Visit
    turn: Turn
    due_s: float


class _Pool:
    """One memory tier's points, by the id of the block that each follows."""

    def __init__(self, history: History, tree: BlockTree, capacity: float) -> None:
        self.tree, self.capacity = tree, capacity
        self.turns: dict[int, Turn] = {}
        self.order = Policy(history)


class ResumePoints:
    """Keeps the pools in memory, and the list of the disk's points. The caller writes to the disk."""

    def __init__(
        self,
        layout: KvLayout,
        history: History,
        memory: dict[str, BlockTree],
        capacities: dict[str, int],
        wait_s: float,
    ) -> None:
        self._layout, self._history, self._wait_s = layout, history, wait_s
        self._has_state = any(part.point_bytes and not part.window_tokens for part in layout.parts)
        self._pools = {
            tier: _Pool(history, tree, capacities.get(tier, math.inf)) for tier, tree in memory.items()
        }
        self._on_disk: dict[int, Turn] = {}
        self._tiers = [*(pool.turns for pool in self._pools.values()), self._on_disk]
        self._waiting: OrderedDict[int, PointWrite] = OrderedDict()
        self._urgent: list[PointWrite] = []

    def count(self, tier: str) -> int:
        return len(self._pools[tier].turns if tier in self._pools else self._on_disk)

    def deepest(self, ids: Ids) -> int:
        """How many of these blocks lead up to the last point among them."""
        blocks = ids.tolist()
        found = set().union(*(turns.keys() & blocks for turns in self._tiers))
        return next((n for n in range(len(blocks), 0, -1) if blocks[n - 1] in found), 0) if found else 0

    def prefilled(self, prompt: Ids, matched: int, resumed: int, visit: Visit, tokens: int | None) -> Turn:
        """Leaves a prompt's points. It had `matched` blocks of KV, and went on after `resumed` of them."""
        fork, end = (self._layout.resumable_blocks(blocks) for blocks in (matched, len(prompt)))
        if 0 < resumed < end and (earlier := self._turn_at(int(prompt[resumed - 1]))):
            earlier.followers += 1
            if earlier.is_fork or not self._wait_s:
                self.leave(prompt[:resumed], visit, earlier)
            elif self._history.learns:
                self._demote(earlier)
        if fork > resumed:
            self.leave(prompt[:fork], visit, Turn(followers=2))
        turn = Turn()
        repeated = end if tokens is None else min(self._layout.prompt_end_blocks(tokens), end)
        if self._has_state and fork < repeated < end:
            self.leave(prompt[:repeated], visit, turn)
        # The engine takes a second state at the very end. Two windows so close together would be one.
        self.leave(prompt if self._has_state else prompt[:repeated], visit, turn)
        return turn

    def leave(self, ids: Ids, visit: Visit, turn: Turn) -> None:
        """Puts a point, or renews the one that is there, as near the end of these blocks as it can lie."""
        path = ids[: self._layout.resumable_blocks(len(ids))]
        if not len(path):
            return
        block = int(path[-1])
        if (earlier := self._turn_at(block)) and earlier.is_fork:
            turn = earlier
        elif block not in turn.block_ids:
            turn.block_ids.append(block)
        write = PointWrite(path, visit, turn, self._history.now_s + self._wait_s)
        if turn.is_fork or block in self._on_disk or not self._wait_s:
            self._waiting.pop(block, None)
            self._urgent.append(write)
        else:
            self._waiting[block] = write._replace(due_s=self._waiting.get(block, write).due_s)
        mark = self.marks(path)[-1][1]
        for pool in self._pools.values():
            if pool.tree.match(path) == len(path):
                pool.turns[block] = turn
                pool.order.add(block, mark)
                while len(pool.turns) > pool.capacity:
                    self._drop(pool, pool.order.pop())
        self._write_if_homeless(block)

    def marks(self, path: Ids) -> list[tuple[int, Mark]]:
        """What the policy knows of a path now, which may be later than the request that left a point."""
        return self._history.recall(to_path(path), self._history.fresh_mark())

    def pieces(self, path: Ids) -> Ids:
        """The ids under which a disk keeps the point that follows a path."""
        return keys.point_pieces(np.array([path[-1], 0], np.uint64), self._layout.point_blocks)[:, 0]

    def due(self, now_s: float) -> Iterator[PointWrite]:
        """Takes out the points that should go to disk by now."""
        while self._waiting and next(iter(self._waiting.values())).due_s <= now_s:
            self._stop_waiting(next(iter(self._waiting)))
        urgent, self._urgent = self._urgent, []
        return iter(urgent)

    def written(self, write: PointWrite) -> None:
        self._on_disk[int(write.path[-1])] = write.turn

    def evicted(self, tier: str, ids: Ids) -> None:
        """In memory a point leaves with its block. On disk it is lost with its last piece."""
        if pool := self._pools.get(tier):
            for block in sorted(pool.turns.keys() & ids.tolist()):
                self._drop(pool, block)
        else:
            for block in self._on_disk.keys() & keys.point_ids(ids).tolist():
                del self._on_disk[block]

    def clear(self) -> None:
        self._waiting.clear()
        self._urgent.clear()
        for turns in self._tiers:
            turns.clear()
        for pool in self._pools.values():
            pool.order = Policy(self._history)

    def _turn_at(self, block: int) -> Turn | None:
        return next((turns[block] for turns in self._tiers if block in turns), None)

    def _demote(self, turn: Turn) -> None:
        """Superseded points are evicted before all others."""
        mark = Mark(self._history.stray_row, self._history.now_s - _LONG_AGO_S)
        for pool in self._pools.values():
            for block in turn.block_ids:
                if pool.turns.get(block) is turn:
                    pool.order.add(block, mark)

    def _drop(self, pool: _Pool, block: int) -> None:
        del pool.turns[block]
        pool.order.discard(block)
        self._write_if_homeless(block)

    def _write_if_homeless(self, block: int) -> None:
        """A point cannot wait once no memory tier has it."""
        if block in self._waiting and not any(block in pool.turns for pool in self._pools.values()):
            self._stop_waiting(block)

    def _stop_waiting(self, block: int) -> None:
        write = self._waiting.pop(block)
        if not write.turn.is_superseded:
            self._urgent.append(write)
