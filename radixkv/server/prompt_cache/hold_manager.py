"""Keeps three things in step: the table of holds, the schedulers' holds, and the file."""

import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from radixkv.config import Settings, Size
from radixkv.config.pins import MOST_HELD_SHARE
from radixkv.config.tenants import LOCAL_TIERS
from radixkv.core import commands, keys, messages
from radixkv.core.request import HoldRequest
from radixkv.server.context import RequestContext
from radixkv.tenancy.breakpoints import LONG_S, SHORT_S
from radixkv.tenancy.holds import Hold, HoldTable, NoRoomError, Owner, Room
from radixkv.tenancy.holds_file import HoldsFile

# The scheduler may begin a request just as its client leaves, and tell us so a little later.
_LATE_EVENT_S = 3.0
_FIRST_BLOCKS = 8


class Claim(NamedTuple):
    holds: list[HoldRequest]
    read_tokens: int = 0
    written_5m_tokens: int = 0
    written_1h_tokens: int = 0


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
    """Paths are hashed apart from the scheduler's keys, which depend on weights that only it has seen."""

    def __init__(self, settings: Settings, file: HoldsFile, tell: Callable[[commands.Command], None]) -> None:
        self._settings, self._file, self._tell = settings, file, tell
        self.block_tokens = settings.kv_cache.block_size
        self.holds = HoldTable({}, self.block_tokens, self._ended)
        self._saved = file.load("hold")
        self._waiting: dict[str, _Waiting] = {}  # by scheduler request id
        self._carried: Counter[Hold] = Counter()

    def start(self, engine: messages.Started) -> None:
        def blocks(sizes: dict[str, dict[str, Size]], tier: str) -> dict[str, int]:
            tokens = {
                name: by[tier].tokens(engine.layout.token_bytes) for name, by in sizes.items() if tier in by
            }
            return {name: count // self.block_tokens for name, count in tokens.items()}

        self.block_tokens = engine.layout.block_tokens
        quotas = {name: space.quota for name, space in self._settings.namespaces.items()}
        reserved = {name: space.reserved for name, space in self._settings.namespaces.items()}
        rooms = {}
        for tier in filter(engine.capacities.get, LOCAL_TIERS):
            capacity = engine.capacities[tier] // self.block_tokens
            pins = int(capacity * self._settings.pins.budget)
            rooms[tier] = Room(capacity, pins, blocks(quotas, tier), blocks(reserved, tier))
        self.holds = HoldTable(rooms, self.block_tokens, self._ended)
        while self._saved:
            name, until_s, data = self._saved.pop()
            if not self._restore(msgspec.msgpack.decode(data, type=_Saved), until_s):
                self._file.delete("hold", name)

    def owner(self, namespace: str, adapter: str | None, memory_only: bool, tier: str | None = None) -> Owner:
        """With no `tier`, the lowest that the request may use."""
        tiers = tuple(name for name in self.holds.rooms if name != "nvme" or not memory_only)
        return Owner(namespace, adapter, tiers[tiers.index(tier) if tier else -1 :])

    def root(self, extra_key: str | None, salt: str | None, adapter: str | None) -> bytes:
        return keys.digest(self._settings.kv_cache.secret, extra_key or "", salt or None, adapter)

    def path(self, root: bytes, tokens: array, blocks: int, further: int = 0) -> list[int]:
        """Of the first `blocks`, and of up to `further` in all while the prompt stays within some hold."""
        size, path, step = self.block_tokens, list[int](), blocks or _FIRST_BLOCKS
        while len(path) < max(blocks, further):
            end = min(len(path) + step, max(blocks, further))
            chain = keys.chain(root, tokens[len(path) * size : end * size], size)
            path += chain[:, 0].tolist()
            if path[-1] not in self.holds:
                break
            root, step = chain[-1].tobytes(), len(path)
        return path

    def claim(
        self, exchange: RequestContext, request: Any, adapter: str | None, marks: Sequence[tuple[int, int]]
    ) -> Claim:
        """`marks` has each breakpoint's tokens and seconds to live."""
        size = self.block_tokens
        most = (len(request.input_ids) - 1) // size  # the last token is always computed
        marks = [(min(tokens // size, most), ttl_s) for tokens, ttl_s in marks]
        root = self.root(request.extra_key, request.cache_salt, adapter)
        path = self.path(root, request.input_ids, max(marks, default=(0, 0))[0], most)
        owner = self.owner(exchange.namespace, adapter, exchange.memory_only)
        holds, read, written = self.holds.claim(owner, path, marks, time.time())
        carried = self.carry(exchange, request.rid, holds, path)
        return Claim(carried, read * size, written.get(SHORT_S, 0) * size, written.get(LONG_S, 0) * size)

    def carry(
        self, exchange: RequestContext, rid: str, holds: list[Hold], path: list[int]
    ) -> list[HoldRequest]:
        """What a request tells the scheduler. A hold that had to yield begins again with it."""
        if holds:
            self._abandon(rid)  # a client may use an id again
            self._waiting[rid] = _Waiting(exchange, holds, path, time.time())
            self._carried.update(holds)
        size = self.block_tokens
        return [HoldRequest(h.name, h.blocks * size, h.until_s, h.owner.tiers[0]) for h in holds]

    def admitted(self, event: messages.Admitted) -> None:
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

    def emptied(self, stores_kept: bool) -> None:
        """Ends the breakpoints whose blocks a flush took. Pins and named caches can compute theirs again."""
        for hold in list(self.holds.by_name.values()):
            if stores_kept and hold.owner.tiers == ("nvme",):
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

    def stats(self) -> dict[str, Any]:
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
        """Nobody pays for a breakpoint whose request never ran."""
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
