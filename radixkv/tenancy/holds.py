"""Which prefixes are promised to stay cached, and whether another promise fits.

A prefix is given as its path: one id for each block, which depends on every token up to the block's end.
Prefixes overlap, above all the turns of one conversation, so limits count each block once.
In a model that needs resume points, each distinct end of a hold also keeps one of those.
"""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from radixkv.config.pins import MOST_HELD_SHARE

MOST_HOLDS = 10_000  # in a namespace

Kind = Literal["breakpoint", "named", "pin"]
Path = Sequence[int]


class NoRoomError(Exception):
    """A hold does not fit. The message names the limit."""


class Owner(NamedTuple):
    namespace: str
    adapter: str | None
    tiers: tuple[str, ...]  # those that its blocks take room on, fastest first


@dataclass(slots=True, eq=False)
class Hold:
    name: str
    kind: Kind
    owner: Owner
    until_s: float
    renew_s: int = 0  # a read keeps it for this long again
    block_id: int | None = None  # the scheduler's id for the last block, once a prefill of it has begun
    end: int = 0
    blocks: int = 0

    @property
    def readable(self) -> bool:
        """Whether it gives a discount. A breakpoint does only once a request has computed it, and paid."""
        return self.kind != "breakpoint" or self.block_id is not None


class Grant(NamedTuple):
    holds: list[Hold]  # read or written
    read_blocks: int
    written_blocks: dict[int, int]  # beyond those read, by seconds to live


class Room(NamedTuple):
    """One tier's limits, in blocks. `quotas` and `reserved` are by namespace."""

    capacity: int
    pins: int
    quotas: Mapping[str, int] = {}
    reserved: Mapping[str, int] = {}
    point_blocks: int = 0  # what a resume point counts for; 0 if the model needs none
    # In memory, resume points have a pool of their own and take none of `capacity`: its size, and pins' part.
    points: int | None = None
    pin_points: int = 0

    @property
    def blocks_per_point(self) -> int:
        """How much of `capacity` a resume point takes."""
        return self.point_blocks if self.points is None else 0


class _Paths:
    """The union of some paths. Adding or removing one costs only the blocks that no other shares."""

    def __init__(self) -> None:
        self.parents: dict[int, int | None] = {}  # a parent always precedes its children
        self._users: dict[int, int] = {}  # a block's children, and the paths that end at it
        self.ends: Counter[int] = Counter()

    def missing(self, path: Path) -> int:
        return len(path) - bisect_left(path, True, key=lambda block: block not in self.parents)

    def add(self, path: Path) -> int:
        """Returns how many blocks are new."""
        self.ends[path[-1]] += 1
        known = len(path) - self.missing(path)
        joint = path[known - 1] if known else None
        if joint is not None:
            self._users[joint] += 1
        self.parents.update(zip(path[known:], [joint, *path[known:]], strict=False))
        self._users.update(dict.fromkeys(path[known:], 1))
        return len(path) - known

    def remove(self, end: int) -> int:
        """Removes a path by its last block, and returns how many blocks have gone."""
        self.ends[end] -= 1
        if not self.ends[end]:
            del self.ends[end]
        before = len(self.parents)
        block: int | None = end
        while block is not None and self._users[block] == 1:
            del self._users[block]
            block = self.parents.pop(block)
        if block is not None:
            self._users[block] -= 1
        return before - len(self.parents)

    def path_to(self, block: int | None) -> list[int]:
        path = []
        while block is not None:
            path.append(block)
            block = self.parents[block]
        return path[::-1]


def _require_point(paths: _Paths, path: Path, most: int, limit: str) -> None:
    if path[-1] not in paths.ends and len(paths.ends) >= most:
        raise NoRoomError(f"it needs a resume point, but {limit} has room for {most:,} and none left")


class HoldTable:
    """Every hold, and the room that they take on each tier."""

    def __init__(self, rooms: Mapping[str, Room], block_tokens: int, ended: Callable[[Hold], None]) -> None:
        """`ended` is called for each hold that expires or is released."""
        self.rooms, self._block_tokens, self._ended = rooms, block_tokens, ended
        self.by_name: dict[str, Hold] = {}
        self.counts: Counter[str] = Counter()  # by namespace
        self.refused = 0
        self._by_end: dict[int, list[Hold]] = {}
        self._held = {tier: _Paths() for tier in rooms}
        self._pinned = {tier: _Paths() for tier in rooms}
        self._used: dict[str, Counter[str]] = {tier: Counter() for tier in rooms}
        self._due: list[tuple[float, str]] = []

    def __contains__(self, block: int) -> bool:
        return any(block in paths.parents for paths in self._held.values())

    def held_blocks(self, tier: str) -> int:
        return self._size(self._held[tier], tier)

    def pinned_blocks(self, tier: str) -> int:
        return self._size(self._pinned[tier], tier)

    def path_of(self, hold: Hold) -> list[int]:
        return self._held[hold.owner.tiers[0]].path_to(hold.end)

    def add(self, hold: Hold, path: Path) -> None:
        """Adds a hold, in place of any of that name. Raises NoRoomError, and then changes nothing."""
        old = self.by_name.get(hold.name)
        if old is not None:
            old_path = self.path_of(old)
            self._remove(old)
        try:
            self._check(hold, path)
        except NoRoomError:
            self.refused += 1
            if old is not None:
                self._insert(old, old_path)
            raise
        self._insert(hold, path)

    def try_out(
        self, rooms: Mapping[str, Room], without: Iterable[str], holds: Iterable[tuple[Hold, Path]]
    ) -> tuple[Hold, NoRoomError] | None:
        """The first of `holds` that would not fit in other rooms, `without` some holds. Changes nothing."""
        taken_out = [(old, self.path_of(old)) for name in without if (old := self.by_name.get(name))]
        put_in, before, self.rooms = [], self.rooms, rooms
        for old, _ in taken_out:
            self._remove(old)
        try:
            for hold, path in holds:
                try:
                    self._check(hold, path)
                except NoRoomError as error:
                    return hold, error
                self._insert(hold, path)
                put_in.append(hold)
            return None
        finally:
            for hold in put_in:
                self._remove(hold)
            self.rooms = before
            for old, old_path in taken_out:
                self._insert(old, old_path)

    def release(self, name: str) -> None:
        if (hold := self.by_name.get(name)) is not None:
            self._remove(hold)
            self._ended(hold)

    def extend(self, hold: Hold, until_s: float) -> None:
        if until_s < hold.until_s:
            heapq.heappush(self._due, (until_s, hold.name))
        hold.until_s = until_s

    def expire(self, now_s: float) -> None:
        while self._due and self._due[0][0] <= now_s:
            hold = self.by_name.get(heapq.heappop(self._due)[1])
            if hold is not None and hold.until_s > now_s:
                heapq.heappush(self._due, (hold.until_s, hold.name))
            elif hold is not None:
                self.release(hold.name)

    def claim(self, owner: Owner, path: Path, marks: Sequence[tuple[int, int]], now_s: float) -> Grant:
        """Reads the holds that end on a prompt's path, and writes one at each (blocks, seconds) of `marks`
        that has room.
        """
        self.expire(now_s)
        found = [
            h for end in filter(self._by_end.__contains__, path) for h in self._by_end[end] if h.readable
        ]
        read = reached = found[-1].blocks if found else 0
        # Only the longest hold of each sort is renewed, since it keeps the shorter ones' blocks too. A
        # memory-only request must not carry a hold on disk to the scheduler, nor the other way round.
        longest = {
            (h.kind, h.renew_s, h.owner.tiers): h for h in found if h.owner.tiers[-1] == owner.tiers[-1]
        }
        used = {hold.name: hold for hold in longest.values()}
        written: dict[int, int] = {}
        for blocks, ttl_s in marks:
            if not blocks:
                continue
            name = f"{ttl_s}/{owner.tiers[-1]}/{path[blocks - 1]:x}"
            try:
                if name not in self.by_name:
                    self.add(Hold(name, "breakpoint", owner, now_s + ttl_s, ttl_s), path[:blocks])
            except NoRoomError:
                continue
            used[name] = self.by_name[name]
            if blocks > reached:
                written[ttl_s], reached = written.get(ttl_s, 0) + blocks - reached, blocks
        for hold in used.values():
            hold.until_s = max(hold.until_s, now_s + hold.renew_s)
        return Grant(list(used.values()), read, written)

    def through(self, block: int) -> list[Hold]:
        """The holds whose paths pass through a block."""
        below = {block}
        for paths in self._held.values():
            for child, parent in paths.parents.items() if block in paths.parents else ():
                if parent in below:
                    below.add(child)
        return [hold for end in below for hold in self._by_end.get(end, ())]

    def _check(self, hold: Hold, path: Path) -> None:
        space = hold.owner.namespace
        if hold.kind == "breakpoint" and self.counts[space] >= MOST_HOLDS:
            raise NoRoomError(f"the limit of {MOST_HOLDS:,} holds is reached")
        for tier in hold.owner.tiers:
            room, used, held = self.rooms[tier], self._used[tier], self._held[tier]
            if hold.kind == "pin":
                pinned, budget = self._pinned[tier], f"the budget for pins on {tier}"
                self._require(self._growth(pinned, path, tier), room.pins - self.pinned_blocks(tier), budget)
                if room.points is not None:
                    _require_point(pinned, path, room.pin_points, budget)
            if room.points is not None:
                _require_point(held, path, int(room.points * MOST_HELD_SHARE), f"what can be held of {tier}")
            if space in room.quotas:
                charged = held.missing(path) + room.point_blocks * (path[-1] not in held.ends)
                self._require(charged, room.quotas[space] - used[space], f"the quota on {tier}")
            total = self.held_blocks(tier)
            left = int(room.capacity * MOST_HELD_SHARE) - total
            if room.reserved:  # what others have reserved and not yet held is still theirs
                unused = sum(
                    max(0, size - used[name]) for name, size in room.reserved.items() if name != space
                )
                left = min(left, room.capacity - total - unused)
            self._require(self._growth(held, path, tier), left, f"the part of {tier} that can be held")

    def _size(self, paths: _Paths, tier: str) -> int:
        return len(paths.parents) + len(paths.ends) * self.rooms[tier].blocks_per_point

    def _growth(self, paths: _Paths, path: Path, tier: str) -> int:
        return paths.missing(path) + (path[-1] not in paths.ends) * self.rooms[tier].blocks_per_point

    def _require(self, needed: int, left: int, limit: str) -> None:
        if needed > max(left, 0):
            needed_tokens, left_tokens = needed * self._block_tokens, max(left, 0) * self._block_tokens
            raise NoRoomError(f"it needs {needed_tokens:,} tokens, but {limit} has {left_tokens:,} left")

    def _insert(self, hold: Hold, path: Path) -> None:
        hold.end, hold.blocks = path[-1], len(path)
        self.by_name[hold.name] = hold
        self._by_end.setdefault(hold.end, []).append(hold)
        self.counts[hold.owner.namespace] += 1
        if hold.kind != "pin":
            heapq.heappush(self._due, (hold.until_s, hold.name))
        for tier in hold.owner.tiers:
            held = self._held[tier]
            point_blocks = self.rooms[tier].point_blocks * (hold.end not in held.ends)
            self._used[tier][hold.owner.namespace] += held.add(path) + point_blocks
            if hold.kind == "pin":
                self._pinned[tier].add(path)

    def _remove(self, hold: Hold) -> None:
        del self.by_name[hold.name]
        self._by_end[hold.end].remove(hold)
        if not self._by_end[hold.end]:
            del self._by_end[hold.end]
        self.counts[hold.owner.namespace] -= 1
        for tier in hold.owner.tiers:
            held = self._held[tier]
            blocks = held.remove(hold.end)
            point_blocks = self.rooms[tier].point_blocks * (hold.end not in held.ends)
            self._used[tier][hold.owner.namespace] -= blocks + point_blocks
            if hold.kind == "pin":
                self._pinned[tier].remove(hold.end)
