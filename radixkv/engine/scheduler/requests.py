"""What the cache keeps about a scheduler request."""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from radixkv.core import keys as block_keys
from radixkv.core.request import RequestMeta
from radixkv.policy import Visit


@dataclass(slots=True)
class Tracked:
    stamp: RequestMeta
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
