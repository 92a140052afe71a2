"""Keeps three things in step: the table of holds, the schedulers' holds, and the file."""

import time
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from radixkv.config import Settings, Size
from radixkv.config.json_types import JsonObject
from radixkv.config.pins import MOST_HELD_SHARE
from radixkv.config.tenants import LOCAL_TIERS
from radixkv.core import commands, keys, messages
from radixkv.core.layout import KvLayout
from radixkv.core.request import HoldRequest
from radixkv.server.context import RequestContext
from radixkv.server.port import TokenizedPrompt
from radixkv.tenancy.breakpoints import LONG_S, SHORT_S
from radixkv.tenancy.holds import Hold, HoldTable, NoRoomError, Owner, Room
from radixkv.tenancy.holds_file import HoldsFile

# The scheduler may begin a request just as its client leaves, and tell us so a little later.
_LATE_EVENT_S = 3.0
_FIRST_BLOCKS = 8


class Claim(NamedTuple):
    """The holds that a request carries to the scheduler, and the tokens that they make read or written."""

    holds: list[HoldRequest]
    read_tokens: int = 0
    written_5m_tokens: int = 0
    written_1h_tokens: int = 0


class HeldPrefix(NamedTuple):
    """The part of a prefix that can be held, and the prompt that makes the engine cache it."""

    blocks: int
    prompt: array

    @classmethod
    def of(cls, tokens: array, layout: KvLayout) -> "HeldPrefix":
        """Raises ValueError if the prefix is too short."""
        blocks = layout.resumable_blocks(layout.blocks_in(len(tokens)))
        if not blocks:
            least = max(layout.point_grid_tokens, layout.block_tokens)
            unit = f"one block of {least}" if least == layout.block_tokens else f"{least}, for this model"
            ahead = ", and one token more" if layout.lookahead_tokens else ""
            raise ValueError(f"the prefix has {len(tokens)} tokens; the least is {unit}{ahead}")
        prompt = tokens[: blocks * layout.block_tokens + layout.lookahead_tokens]
        # The engine takes a resume point only where the prompt goes on. Any token will do for that.
        return cls(blocks, prompt + prompt[-1:] if layout.point_bytes else prompt)


@dataclass(slots=True)
class _Waiting:
    """A request that carries holds, and whose prefill has not begun."""

    request: RequestContext
    holds: list[Hold]
    path: list[int]
    open_s: float  # when its response was last seen to be open


class _Saved(msgspec.Struct):
    hold: Hold
    block_tokens: int
    path: bytes


class HoldManager:
    """Makes, renews, saves and ends holds.

    It hashes paths from a root of its own, since the scheduler's keys depend on the weights.
    """

    def __init__(self, settings: Settings, file: HoldsFile, tell: Callable[[commands.Command], None]) -> None:
        self._settings, self._file, self._tell = settings, file, tell
        self.layout = KvLayout.plain(settings.kv_cache.block_size, 0)  # until `start`
        self.holds = HoldTable({}, self.block_tokens, self._ended)
        self._engine: messages.Started | None = None
        self._saved = file.load("hold")
        self._waiting: dict[str, _Waiting] = {}  # by scheduler request id
        self._carried: Counter[Hold] = Counter()

    @property
    def block_tokens(self) -> int:
        return self.layout.block_tokens

    def start(self, engine: messages.Started) -> None:
        """Takes the tiers' sizes from the engine, and brings back the saved holds."""
        self._engine, self.layout = engine, engine.layout
        self.holds = HoldTable(self.rooms(self._settings), self.block_tokens, self._ended)
        while self._saved:
            name, until_s, data = self._saved.pop()
            if not self._restore(msgspec.msgpack.decode(data, type=_Saved), until_s):
                self._file.delete("hold", name)

    def rooms(self, settings: Settings) -> dict[str, Room]:
        """Each local tier's limits under these settings."""
        if (engine := self._engine) is None:
            return {}
        return {tier: _room(engine, tier, settings) for tier in filter(engine.capacities.get, LOCAL_TIERS)}

    def reconfigure(self, settings: Settings) -> None:
        """Holds that exist stay, even above a lowered quota, and end at their own time."""
        self._settings, self.holds.rooms = settings, self.rooms(settings)

    def owner(self, namespace: str, adapter: str | None, memory_only: bool, tier: str | None = None) -> Owner:
        """A hold's owner, on `tier` and those below it. With no `tier`, on the lowest that it may use."""
        tiers = tuple(name for name in self.holds.rooms if name != "nvme" or not memory_only)
        return Owner(namespace, adapter, tiers[tiers.index(tier) if tier else -1 :])

    def root(self, extra_key: str | None, salt: str | None, adapter: str | None) -> bytes:
        return keys.digest(self._settings.kv_cache.secret, extra_key or "", salt or None, adapter)

    def path(self, root: bytes, tokens: array, blocks: int, further: int = 0) -> list[int]:
        """The ids of the first `blocks`, and of up to `further` in all while they lie within a hold."""
        chain, most, step = keys.NO_KEYS, max(blocks, further), blocks or _FIRST_BLOCKS
        while len(chain) < most:
            chain = keys.of_prompt(root, tokens, self.layout, min(len(chain) + step, most), chain)
            if int(chain[-1, 0]) not in self.holds:
                break
            step = len(chain)
        return chain[:, 0].tolist()

    def claim(
        self,
        request: RequestContext,
        prompt: TokenizedPrompt,
        adapter: str | None,
        marks: Sequence[tuple[int, int]],
    ) -> Claim:
        """Reads the holds on a prompt's path, and writes one at each (tokens, seconds) of `marks`."""
        layout, size = self.layout, self.block_tokens
        # The last token is always computed.
        most = layout.blocks_in(min(len(prompt.input_ids) - 1, prompt.text_tokens))
        marks = [(layout.resumable_blocks(min(layout.blocks_in(end), most)), ttl_s) for end, ttl_s in marks]
        root = self.root(prompt.extra_key, prompt.cache_salt, adapter)
        path = self.path(root, prompt.input_ids, max(marks, default=(0, 0))[0], most)
        owner = self.owner(request.namespace, adapter, request.memory_only)
        holds, read, written = self.holds.claim(owner, path, marks, time.time())
        return Claim(
            self.carry(request, prompt.rid, holds, path),
            read * size,
            written.get(SHORT_S, 0) * size,
            written.get(LONG_S, 0) * size,
        )

    def carry(
        self, request: RequestContext, rid: str, holds: list[Hold], path: list[int]
    ) -> list[HoldRequest]:
        """Returns holds in the form in which a request carries them, and awaits that request's admission.

        The scheduler may have dropped a hold under pressure, so each request that reads one sends it again.
        """
        if holds:
            self._abandon(rid)  # a client may use an id again
            self._waiting[rid] = _Waiting(request, holds, path, time.time())
            self._carried.update(holds)
        size = self.block_tokens
        return [HoldRequest(h.name, h.blocks * size, h.until_s, h.owner.tiers[0]) for h in holds]

    def admitted(self, event: messages.Admitted) -> None:
        """Learns the scheduler's block id for each hold that the request carried, and saves those on NVMe."""
        if (waiting := self._waiting.get(event.rid)) is None:
            return
        ids = memoryview(event.ids).cast("Q")
        for hold in waiting.holds:
            if self.holds.by_name.get(hold.name) is not hold or hold.blocks > len(ids):
                continue
            if hold.block_id == ids[hold.blocks - 1]:
                if hold.renew_s:
                    self._file.renew("hold", hold.name, hold.until_s)
                continue
            hold.block_id = ids[hold.blocks - 1]
            if hold.owner.tiers == ("nvme",) and hold.kind != "pin":
                saved = _Saved(hold, self.block_tokens, array("Q", waiting.path[: hold.blocks]).tobytes())
                self._file.put("hold", hold.name, msgspec.msgpack.encode(saved), hold.until_s)
        self._abandon(event.rid)

    def extend(self, hold: Hold, until_s: float) -> None:
        self.holds.extend(hold, until_s)
        self._file.renew("hold", hold.name, until_s)
        self._resume(hold)

    def emptied(self, stores_kept: bool, namespaces: Collection[str] | None = None) -> None:
        """Ends the breakpoints whose blocks a flush took. Pins and named caches can compute theirs again."""
        for hold in list(self.holds.by_name.values()):
            if stores_kept and hold.owner.tiers == ("nvme",):
                continue
            if namespaces is not None and hold.owner.namespace not in namespaces:
                continue
            if hold.kind != "breakpoint":
                hold.block_id = None
                self._file.delete("hold", hold.name)
            elif hold.readable:
                self.holds.release(hold.name)

    def sweep(self, now_s: float) -> None:
        self.holds.expire(now_s)
        for rid, waiting in list(self._waiting.items()):
            if not waiting.request.closed:
                waiting.open_s = now_s
            elif now_s - waiting.open_s > _LATE_EVENT_S:
                self._abandon(rid)

    def stats(self) -> JsonObject:
        holds, size = self.holds, self.block_tokens
        return {
            "holds": len(holds.by_name),
            "refused_holds_total": holds.refused,
            "held_tokens": {tier: holds.held_blocks(tier) * size for tier in holds.rooms},
            "holdable_tokens": {
                t: int(room.capacity * MOST_HELD_SHARE) * size for t, room in holds.rooms.items()
            },
        }

    def _restore(self, saved: _Saved, until_s: float) -> bool:
        if (
            until_s <= time.time()
            or saved.block_tokens != self.block_tokens
            or "nvme" not in self.holds.rooms
        ):
            return False
        saved.hold.until_s = until_s
        try:
            self.holds.add(saved.hold, array("Q", saved.path).tolist())
        except NoRoomError:
            return False
        self._resume(saved.hold)
        return True

    def _abandon(self, rid: str) -> None:
        """Stops waiting for a request, and ends each breakpoint that no request has run or still carries."""
        waiting = self._waiting.pop(rid, None)
        for hold in waiting.holds if waiting else ():
            self._carried[hold] -= 1
            if not self._carried[hold]:
                del self._carried[hold]
                if not hold.readable and self.holds.by_name.get(hold.name) is hold:
                    self.holds.release(hold.name)

    def _resume(self, hold: Hold) -> None:
        if hold.block_id is not None:
            self._tell(commands.PutHold(hold.name, hold.block_id, hold.until_s, hold.owner.tiers[0]))

    def _ended(self, hold: Hold) -> None:
        self._file.delete("hold", hold.name)
        self._tell(commands.ReleaseHold(hold.name))


def _room(engine: messages.Started, tier: str, settings: Settings) -> Room:
    """One group's room. A hold follows the requests that read it, so all must fit in each group."""
    layout, spaces, budget = engine.layout.on(tier), settings.namespaces, settings.pins.budget

    def blocks(size: Size) -> int:
        return size.tokens(layout.token_bytes) // engine.groups // layout.block_tokens

    capacity, points = engine.capacities[tier] // layout.block_tokens, engine.points.get(tier)
    return Room(
        capacity,
        int(capacity * budget),
        {name: blocks(space.quota[tier]) for name, space in spaces.items() if tier in space.quota},
        {name: blocks(space.reserved[tier]) for name, space in spaces.items() if tier in space.reserved},
        layout.point_blocks,
        points if layout.point_bytes else None,
        int((points or 0) * budget),
    )
