"""Finds where prefixes lie, for `top` and `lookup`. It splits no node, and marks nothing as used.

A search does a bounded amount of work for each command. The HTTP process repeats the command until the
search has ended, so neither a wide tree nor a slow tier holds up the scheduler.
"""

from collections import OrderedDict
from collections.abc import Generator
from typing import TypeVar

import numpy as np

from radixkv.cache.base import PENDING_DELETE, Clock, Node, Tier
from radixkv.cache.manager import CacheManager
from radixkv.core import commands
from radixkv.core import keys as block_keys
from radixkv.core.commands import Result
from radixkv.core.keys import Keys
from radixkv.core.scope import Scope, short_id, tenant_id

NODES_PER_STEP = 2000
_MOST_SEARCHES = 32

_Found = TypeVar("_Found")
_Steps = Generator[None, None, _Found]  # pauses at each `yield`


class Locator:
    def __init__(self, manager: CacheManager, clock: Clock) -> None:
        self._manager, self._clock = manager, clock
        # Ended searches stay too, since another rank's may need more steps.
        self._searches: OrderedDict[int, _Search] = OrderedDict()

    def step(self, command: commands.Locate) -> Result:
        """Begins or continues a search. Raises ValueError if newer ones have displaced it."""
        if command.paths:
            scope = None
            if command.namespace is not None:
                adapter = self._manager.engine.adapter_digest(command.lora_id)
                scope = Scope(tenant_id(command.namespace), short_id(adapter))
            paths = [np.frombuffer(path, np.uint64).reshape(-1, 2) for path in command.paths]
            self._searches[command.ticket] = _Search(self._manager, self._clock, paths, scope)
            if len(self._searches) > _MOST_SEARCHES:
                self._searches.popitem(last=False)
        if (search := self._searches.get(command.ticket)) is None:
            raise ValueError(f"more than {_MOST_SEARCHES} lookups are under way; try again")
        next(search.steps, None)
        return {"places": search.places} if search.has_ended else {}


class _Search:
    def __init__(self, manager: CacheManager, clock: Clock, paths: list[Keys], scope: Scope | None) -> None:
        self._tree, self._has_points = manager.index.tree, manager.index.has_points
        self._clock, self._scope = clock, scope or Scope()
        self._tiers = [tier for tier in manager.tiers if tier.is_local or scope is not None]
        # The pool that only stages a store's pages is part of that tier.
        self._host_name = next((name for name in manager.capacities if name != "gpu"), "host-memory")
        self._children: dict[int, dict[int, Node]] = {}  # by the parent's id, then by their first block's
        self._work = 0
        self.places: list[commands.Place] = []
        self.has_ended = False
        self.steps = self._run(paths)

    def _run(self, paths: list[Keys]) -> _Steps[None]:
        for keys in paths:
            self.places.append((yield from self._locate(keys)))
        self._children.clear()
        self.has_ended = True

    def _locate(self, keys: Keys) -> _Steps[commands.Place]:
        gpu, reached, point = yield from self._in_memory(keys)
        ends, silent = [("gpu", gpu), (self._host_name, reached)], []
        for tier in self._tiers:
            asked = [keys[reached:], *([block_keys.points(keys)] if self._has_points else [])]
            present = yield from self._peek(tier, np.concatenate(asked))
            if present is None:
                silent.append(tier.name)
                continue
            blocks, points = np.split(present, [len(keys) - reached])
            reached += _leading(blocks)
            point = max(point, int(np.flatnonzero(points[:reached]).max(initial=-1)) + 1)
            ends.append((tier.name, reached))
        usable, start, tiers = point if self._has_points else reached, 0, dict[str, int]()
        for name, end in ends:
            if (end := min(end, usable)) > start:
                tiers[name], start = tiers.get(name, 0) + end - start, end
        return commands.Place(tiers, reached - usable, silent)

    def _in_memory(self, keys: Keys) -> _Steps[tuple[int, int, int]]:
        """How many blocks lead up to the last on the GPU, the last in memory, and the last resume point."""
        node, gpu, depth, point = self._tree.root, 0, 0, 0
        while depth < len(keys) and (child := (yield from self._child(node, keys.item(depth, 0)))):
            own, wanted = child.state.keys[:, 0], keys[depth:, 0]
            if child.state.scope == PENDING_DELETE or self._tree.find(child.id) is None:
                break
            shared = _leading(own[: len(wanted)] == wanted[: len(own)])
            node, depth = child, depth + shared
            gpu = gpu if child.evicted else depth
            if shared < len(own):
                break
            if self._has_points and self._tree.point_level(child) is not None:
                point = depth
            yield from self._spend(10)
        return gpu, depth, point

    def _child(self, node: Node, block_id: int) -> _Steps[Node | None]:
        """The engine finds a child by its tokens, which a search does not have."""
        if (by_id := self._children.get(node.id)) is None:
            by_id = self._children[node.id] = {}
            for child in list(node.children.values()):
                if len(child.state.keys) and child.state.scope != PENDING_DELETE:
                    by_id[child.state.keys.item(0)] = child
                yield from self._spend(1)
        return by_id.get(block_id)

    def _peek(self, tier: Tier, keys: Keys) -> _Steps[np.ndarray | None]:
        """Which of the blocks the tier has; None if it does not say in time."""
        if not len(keys):
            return np.zeros(0, np.bool_)
        answer, until_s = tier.peek(keys, self._scope), self._clock.monotonic() + tier.timeout_s
        while not answer.done and self._clock.monotonic() < until_s:
            yield
        return answer.present if answer.done and answer.error is None else None

    def _spend(self, nodes: int) -> _Steps[None]:
        self._work += nodes
        if self._work >= NODES_PER_STEP:
            self._work = 0
            yield


def _leading(found: np.ndarray) -> int:
    return len(found) if found.all() else int(found.argmin())
