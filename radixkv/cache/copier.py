"""Copies blocks from the GPU to host memory, ahead of their eviction.

This is the one place that decides when a block gets a copy there. Host memory adds to the GPU pool, so a
full one keeps copies only of the GPU's next victims, and of what is on its way to a tier.
"""

import math
from collections.abc import Iterable

from radixkv.cache.base import GPU, HOST, PENDING_DELETE, Engine, Node, is_copying
from radixkv.cache.memory import Claim, MemoryIndex
from radixkv.cache.waiting import Waiting
from radixkv.config.geometry import ahead_blocks

# A request lets others go ahead for at most so many rounds of copies, and so many looks at their loads.
_MOST_AWAITED_ROUNDS, _MOST_AWAITED_LOADS = 3, 6
# The engine evicts a block more for each request of a batch, which is mostly a half-done one and another.
_SPARE_BLOCKS = 2


class Copier:
    def __init__(self, index: MemoryIndex, engine: Engine, waiting: Waiting) -> None:
        self._index, self._engine, self._waiting = index, engine, waiting
        gpu_blocks, host_blocks = engine.capacity_blocks(GPU), engine.capacity_blocks(HOST)
        # A round copies at least `_ahead` blocks, and the next begins when half of them have left.
        self._ahead = ahead_blocks(gpu_blocks, host_blocks)
        self._most_ahead = max(host_blocks // 2, 1)
        self._rounds = 0
        self._copying: list[Node] = []  # the latest round's nodes, until their copies have ended
        self._slight_blocks = host_blocks // 32  # holding so many twice costs few hits
        self._first: tuple[str | None, tuple[int, int]] = (None, (0, 0))  # in the queue, and what it lacks
        self.waits = 0  # how often an eviction has had to wait for a copy

    def poll(self) -> None:
        """Keeps enough victims copied for decoding, a quota's excess, and the next batch of prefill."""
        if self._copying:
            if is_copying(self._copying):
                return
            self._copying = []
            self._engine.retry_admission()  # the copies had locked their paths
        if (rid := self._engine.first_waiting()) != self._first[0]:
            self._first = rid, self._waiting.lacks(rid)
        free, copied = self._engine.free_blocks(GPU), self._index.outgoing_blocks
        to_load, uncached = self._first[1]
        if to_load and (
            self._engine.half_done_blocks > self._engine.chunk_blocks or self._load_frees_room(to_load)
        ):
            to_load = 0  # until its turn, the copies would only take room
        needed = max(to_load + self._batch_blocks(uncached), self._ahead // 2)
        short = max(needed - free, self._index.levels[GPU].shares.excess())
        if copied < min(short, self._most_ahead) and copied < self._engine.evictable_blocks:
            self._copy_ahead(short)

    def may_run(self, rid: str) -> bool:
        """Whether a waiting request can have its room without an eviction that waits.

        If not, it stays in the queue for a few rounds of copies at most, while the running requests go on.
        """
        if (request := self._waiting.get(rid)) is None:
            return True
        to_load, uncached = self._waiting.lacks(rid)
        short = to_load + self._batch_blocks(uncached) - self._engine.free_blocks(GPU)
        if self._are_copied(short):
            return True
        state = request.radixkv
        if state.awaited_loads < _MOST_AWAITED_LOADS and self._load_frees_room(to_load):
            state.awaited_loads += 1
            return False
        if len(state.awaited_rounds - {self._rounds}) >= _MOST_AWAITED_ROUNDS:
            return True
        if not is_copying(self._copying):
            self._copy_ahead(short)
        state.awaited_rounds |= {self._rounds}
        return not is_copying(self._copying)

    def computed(self, nodes: Iterable[Node]) -> None:
        """Copies new nodes if there is room to spare. A window or a state is copied in any case, since the
        GPU may give it up at any time."""
        tree, size = self._index.tree, self._index.layout.block_tokens
        for node in nodes:
            if tree.lacks_point_copy(node) or len(node.key) // size <= self._engine.free_blocks(HOST):
                self.copy(node)

    def copy(self, node: Node, *, urgent: bool = False) -> bool:
        """Starts to copy what host memory lacks of a node. Returns whether its KV has a place there.

        Only an `urgent` copy, or one that a waiting request needs, takes room from what those requests need.
        """
        if not self._lacks_copy(node) or node.write_through_pending_id is not None:
            return node.backuped
        blocks = 0 if node.backuped else len(node.key) // self._index.layout.block_tokens
        if self._make_room(blocks, Claim(node.state.scope.tenant, urgent or node.state.wanted > 0)) == blocks:
            self._engine.back_up(node)
        return node.backuped

    def before_eviction(self, blocks: int) -> None:
        """The engine is about to evict that many blocks. If the copies have fallen behind, it waits."""
        if self._index.trimming or self._are_copied(blocks):
            return
        if is_copying(self._copying):
            self._wait()
        self._copy_ahead(blocks)
        if is_copying(self._copying):
            self._wait()

    def evicting(self, node: Node) -> None:
        """The engine is about to evict this leaf from the GPU. One that still lacks a copy gets it now, as
        far as there is room. What is left without one takes its descendants with it."""
        index, engine = self._index, self._engine
        if self._lacks_copy(node) and not (index.has_points and index.is_stranded(node)):
            blocks = 0 if node.backuped else len(node.key) // index.layout.block_tokens
            room = self._make_room(blocks, Claim(node.state.scope.tenant, node.state.wanted > 0))
            if room < blocks and (node.children or index.held(node, HOST)[0]):
                room = self._make_room(blocks, None)  # the little that is left below it is held or reserved
            if room == blocks:
                engine.back_up(node)
                if not node.backuped:  # its window or state has found no room
                    engine.back_up(node, kv_only=True)
                self._wait()
            elif room:
                index.tree.split(node, room)  # the front part is the next victim
        if not node.backuped:
            index.cut_off_children(node)

    def abandon(self) -> None:
        """A flush is about to drop the tree."""
        self._copying, self._first = [], (None, (0, 0))

    def _lacks_copy(self, node: Node) -> bool:
        if node.evicted or node.state.scope == PENDING_DELETE:
            return False
        return not node.backuped or self._index.tree.lacks_point_copy(node)

    def _batch_blocks(self, uncached: int) -> int:
        """The room that the next prefill takes, for a half-done prompt and for that many more blocks."""
        blocks = min(self._engine.half_done_blocks + uncached, self._engine.chunk_blocks)
        return math.ceil(blocks) + _SPARE_BLOCKS if blocks else 0

    def _load_frees_room(self, blocks: int) -> bool:
        """Whether copies of that many victims had better wait for the loads that are under way.

        A load leaves duplicates, whose room the copies can take. Made sooner, they push out other blocks.
        """
        lacking = blocks - self._engine.free_blocks(HOST)
        return lacking > self._slight_blocks and self._engine.loading_blocks > self._slight_blocks

    def _are_copied(self, blocks: int) -> bool:
        """Whether that many of the next victims could leave at once."""
        in_use = self._index.tree.in_use
        for node, size in self._index.outgoing.items():
            if blocks <= 0:
                break
            if node.backuped and not in_use(node):
                blocks -= size
        return blocks <= 0

    def _copy_ahead(self, blocks: int) -> None:
        self._rounds += 1
        self._waiting.mark()
        blocks = min(max(blocks + self._ahead // 2, self._ahead), self._most_ahead)
        victims = self._index.choose_outgoing(blocks, self._ahead // 4)
        # From the top down, since the copy of a window takes in the nodes above its own.
        for node in reversed(victims):
            if self._lacks_copy(node) and self.copy(node) and node.write_through_pending_id is not None:
                self._copying.append(node)

    def _make_room(self, blocks: int, claim: Claim | None) -> int:
        """Returns for how many of the blocks host memory then has room."""
        if (short := blocks - self._engine.free_blocks(HOST)) > 0:
            self._index.claim = claim
            short -= self._engine.evict(HOST, short)
            self._index.claim = None
        return blocks - max(short, 0)

    def _wait(self) -> None:
        self.waits += 1
        self._engine.finish_back_ups()
