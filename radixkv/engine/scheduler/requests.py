"""What the cache keeps about a scheduler request."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope

from radixkv.core import keys as block_keys
from radixkv.policy import Visit

_HINTS_PROTOCOL = "radixkv/1"
FOREVER_S = 2.0**40


class Hold(NamedTuple):
    """Keeps the prompt's first `tokens` on `tier` and below it; with no tier, on the lowest local one."""

    name: str
    tokens: int
    until_s: float
    tier: str | None = None


class Stamp(NamedTuple):
    """What the HTTP process says about a request.

    With `n` above 1, one prompt becomes several scheduler requests. The first is their lead, and only it is
    counted.
    """

    lead: str
    time_s: float = 0.0
    partition: str = ""
    memory_only: bool = False
    holds: Sequence[Hold] = ()


def hints(
    lead: str, time_s: float, *, partition: str = "", memory_only: bool = False, holds: Sequence[Hold] = ()
) -> KvHintsEnvelope:
    payload = {"stamp": [time_s, partition, memory_only], "holds": [list(hold) for hold in holds]}
    arrival = KvHintAction(action_id="0", action_type="arrive", action_version="1", payload=payload)
    return KvHintsEnvelope(protocol_version=_HINTS_PROTOCOL, message_id=lead, actions=[arrival])


def stamp(req: Any) -> Stamp:
    """SGLang drops hints from session requests. Nothing says that one may reach a disk, so none does."""
    given = req.kv_hints
    if given is None or given.protocol_version != _HINTS_PROTOCOL:
        return Stamp(req.rid, memory_only=True)
    payload = given.actions[0].payload
    time_s, partition, memory_only = payload["stamp"]
    return Stamp(given.message_id, time_s, partition, memory_only, [Hold(*hold) for hold in payload["holds"]])


@dataclass(slots=True)
class Tracked:
    stamp: Stamp
    client_key: str  # the request's own `extra_key`, before the cache added to it
    block_tokens: int
    namespace: bytes = b""
    tag: int = 0  # see `radixkv.cache.tenants`
    keys: np.ndarray = field(default_factory=lambda: block_keys.NO_KEYS)
    visit: Visit | None = None
    miss_reason: str | None = None  # set only where a restore fell short
    declined: bool = False  # a store held more, but prefill was faster
    disk_wait_s: float = 0.0
    remote_tokens: int = 0

    def adopt(self, path: list[Any]) -> None:
        """Takes the keys of a matched path from its nodes, which spares hashing those tokens again."""
        runs = []
        for node in path:
            if node.keys is None:
                break
            runs.append(node.keys)
        if sum(map(len, runs)) > len(self.keys):
            self.keys = np.concatenate(runs)

    def first_keys(self, tokens: array, blocks: int) -> np.ndarray:
        known = len(self.keys)
        if known < blocks:
            parent = self.keys[-1].tobytes() if known else self.namespace
            rest = tokens[known * self.block_tokens : blocks * self.block_tokens]
            self.keys = np.concatenate([self.keys, block_keys.chain(parent, rest, self.block_tokens)])
        return self.keys[:blocks]
