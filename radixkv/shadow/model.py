"""A model of the prod cache without tensors: which blocks each tier would hold."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from radixkv.config.geometry import STAGING_RATIO, ahead_blocks
from radixkv.core.layout import KvLayout
from radixkv.policy import BlockTree, History, Ids, Signals, Visit, WriteBudget
from radixkv.shadow.points import WRITE_WAIT_S, PointWrite, ResumePoints, Turn

GPU, HOST, DISK = "gpu", "host-memory", "nvme"


def with_staging(capacities: dict[str, int]) -> dict[str, int]:
    """Adds the host pool through which blocks reach the disk when there is no host-memory tier."""
    if HOST in capacities or not capacities.get(DISK):
        return capacities
    return {GPU: capacities[GPU], HOST: int(capacities[GPU] * STAGING_RATIO), DISK: capacities[DISK]}


def as_configured(hits: dict[str, int], tiers: Collection[str]) -> dict[str, int]:
    """Hits by configured tier. Those of the pool that `with_staging` adds count for the disk."""
    staged = 0 if HOST in tiers else hits.get(HOST, 0)
    return {tier: hits[tier] + staged * (tier == DISK) for tier in tiers}


class Hit(NamedTuple):
    tiers: dict[str, int]  # usable blocks, each credited to the highest tier that holds it
    no_resume_point: int = 0  # further blocks that are cached, and lie beyond the last resume point

    @property
    def blocks(self) -> int:
        return sum(self.tiers.values())


@dataclass
class TierUsage:
    used_blocks: int = 0
    evicted_blocks: int = 0
    written_blocks: int = 0  # a disk's blocks include the pieces of its resume points
    used_points: int = 0
    written_points: int = 0  # counted for the disk alone


@dataclass(slots=True)
class Running:
    visit: Visit
    held: int | None = None  # the last block that it keeps in the top tier
    turn: Turn | None = None  # its resume points, if the model needs them


class CacheModel:
    """The tiers, as the server has them.

    Host memory takes what the GPU evicts. Its tree here has the blocks of both pools, and so the room of
    both, less what the server copies out ahead of need.
    A running request keeps its prompt in the top tier. The disk is offered a request's blocks when it ends,
    and evicts on its own.

    `sustained` leaves out the disk's first fill, as after days of the same load.

    If `layout` has resume points, a prefix is usable only up to the last of them. A memory tier keeps as
    many as `points` says, or else all whose KV it has. The disk keeps a point as further blocks, and
    takes only the KV that leads to one. A request's own points wait `point_wait_s` before they are written,
    and are skipped if the next turn has come by then.
    """

    def __init__(
        self,
        capacities: dict[str, int],
        eviction: str,
        drive_writes_per_day: float | None = None,
        *,
        sustained: bool = False,
        new_tree: Callable[..., BlockTree] = BlockTree,
        layout: KvLayout | None = None,
        points: dict[str, int] | None = None,
        point_wait_s: float = WRITE_WAIT_S,
    ) -> None:
        if not capacities or min([*capacities.values(), *(points or {}).values()]) < 0:
            raise ValueError("a cache needs at least one tier, and no capacity may be negative")
        self._host_blocks, self._ahead_blocks = capacities.get(HOST, 0), 0
        self._most_points, points = points or {}, dict(points or {})
        if HOST in capacities:
            gpu_blocks = capacities.get(GPU, 0)
            self._ahead_blocks = ahead_blocks(gpu_blocks, self._host_blocks)
            capacities = capacities | {HOST: gpu_blocks + self._host_blocks - self._ahead_blocks}
        if HOST in points:  # copies of the GPU's points take up to half of its pool
            points[HOST] = max(points[HOST], points.get(GPU, 0) + points[HOST] // 2)
        self.history = History(eviction, max(capacities.values()))
        disk_blocks = capacities.get(DISK, 0)
        self.budget = WriteBudget(self.history, disk_blocks, drive_writes_per_day, disk_blocks * sustained)
        self.trees: dict[str, BlockTree] = {}
        above = None
        for name, blocks in capacities.items():
            self.trees[name] = above = new_tree(self.history, blocks, above=None if name == DISK else above)
        self._top = next(iter(self.trees.values()))
        self._at_once = [name for name, tree in self.trees.items() if name != DISK or tree is self._top]
        self._at_end = [name for name in self.trees if name not in self._at_once]
        self._usage = {name: TierUsage() for name in capacities}
        self.layout = layout
        self._points: ResumePoints | None = None
        if layout and layout.point_bytes:
            self._at_once, self._at_end = [name for name in self.trees if name != DISK], []
            memory = {name: self.trees[name] for name in self._at_once}
            self._points = ResumePoints(layout, self.history, memory, points, point_wait_s)

    def lookup(self, ids: Ids) -> Hit:
        """What a prompt could reuse now. Changes nothing."""
        hit = self._match(ids)
        if self._points is None:
            return hit
        usable = self._match(ids[: self._points.deepest(ids[: hit.blocks])])
        return Hit(usable.tiers, hit.blocks - usable.blocks)

    def begin(
        self,
        ids: Ids,
        now_s: float,
        *,
        partial: bool = False,
        hold: bool = True,
        reusable_blocks: int | None = None,
        prompt_tokens: int | None = None,
    ) -> Running:
        """Notes that a prompt has been computed, and puts it in every memory tier.

        `partial` says that its last block is not full. `reusable_blocks` is how many of the blocks were
        looked up, if not all: an engine always computes a prompt's last token. Given `prompt_tokens`, a
        resume point is left before the last few, which the next turn's template may not repeat.
        """
        running = Running(self.history.begin(ids, now_s, partial=partial))
        hit = self.lookup(ids[:reusable_blocks] if self._points else ids)
        if DISK in self.trees:
            self.budget.served(running.visit, hit.blocks - hit.tiers[DISK], hit.blocks)
        if HOST in self.trees:
            self._load(ids[: hit.blocks], hit.blocks - hit.tiers.get(GPU, 0), running.visit)
        self._write(self._at_once, ids, running.visit)
        if hold and (resident := self._top.match(ids)):
            running.held = int(ids[resident - 1])
            self._top.hold(running.held)
        if self._points:
            whole = ids[: len(ids) - partial]
            matched = min(hit.blocks + hit.no_resume_point, len(whole))
            running.turn = self._points.prefilled(whole, matched, hit.blocks, running.visit, prompt_tokens)
            self.write_points(self.history.now_s)
        return running

    def release(self, running: Running, ids: Ids | None) -> None:
        """Notes that generation has ended. `ids` is the prompt and the output; None writes nothing.

        Call it once for each sample.
        """
        if running.held is not None:
            self._top.release(running.held)
            running.held = None
        if ids is None:
            return
        self.history.extend(running.visit, ids)
        grew = len(ids) > running.visit.prompt_blocks
        self._write([*self._at_once, *self._at_end] if grew else self._at_end, ids, running.visit)
        if self._points and running.turn:
            if grew:
                self._points.leave(ids, running.visit, running.turn)
            if disk := self.trees.get(DISK):
                disk.insert(ids[: disk.match(ids)], running.visit)  # renews what it has, and adds nothing
            self.write_points(self.history.now_s)

    def write_points(self, now_s: float) -> None:
        """Writes to disk the resume points that are due by this time. Infinity writes all that wait."""
        if self._points:
            for write in self._points.due(now_s):
                if DISK in self.trees:
                    self._write_point(self._points, write)

    def finish(self, running: Running, now_s: float, signals: Signals) -> None:
        self.history.finish(running.visit, now_s, signals)

    def clear(self) -> None:
        """Empties every tier, as a flush does. What was learned stays."""
        self.history.clear()
        if self._points:
            self._points.clear()
        for name, tree in self.trees.items():
            tree.clear()
            self._usage[name].used_blocks = 0

    def usage(self) -> dict[str, TierUsage]:
        """Host memory's blocks are those that are not on the GPU."""
        usages = {name: replace(usage) for name, usage in self._usage.items()}
        for name, usage in usages.items():
            points = self._points.count(name) if self._points else 0
            usage.used_points = min(points, self._most_points.get(name, points))
        if GPU in usages and HOST in usages:
            repeated = min(usages[GPU].used_blocks, usages[HOST].used_blocks)
            usages[HOST].used_blocks -= repeated
            usages[HOST].written_blocks -= repeated
        return usages

    def _match(self, ids: Ids) -> Hit:
        tiers, reached = {}, 0
        for name, tree in self.trees.items():
            tiers[name] = max(tree.match(ids) - reached, 0)
            reached += tiers[name]
        if DISK in tiers and HOST in tiers:  # a read ends where host memory is full
            tiers[DISK] = min(tiers[DISK], max(self._host_blocks - tiers[HOST], 0))
        return Hit(tiers)

    def _load(self, ids: Ids, blocks: int, visit: Visit) -> None:
        """Brings the last `blocks` of a prefix to the GPU.

        They keep their room in host memory until they have arrived, while the GPU's victims need room too.
        """
        if (doubled := min(blocks, self._host_blocks) - self._ahead_blocks) > 0:
            host = self.trees[HOST]
            host.capacity_blocks -= doubled
            self._write(self._at_once, ids, visit)
            host.capacity_blocks += doubled

    def _write(self, tiers: list[str], ids: Ids, visit: Visit) -> None:
        for name in tiers:
            stop = len(ids)
            if name == DISK:
                stop = self.budget.admit(visit, self.trees[name].match(ids), stop, self.history.now_s)
            self._account(name, self.trees[name].insert(ids[:stop], visit))

    def _write_point(self, points: ResumePoints, write: PointWrite) -> None:
        """Writes a point and the KV that leads to it, if the budget admits any of that KV.

        A part of it would be of no use, so the rest is written too, and later offers repay it.
        """
        disk, path, pieces = self.trees[DISK], write.path, points.pieces(write.path)
        if len(path) + len(pieces) > disk.capacity_blocks:
            return
        visit = Visit(write.visit.number, write.visit.prompt_blocks)
        visit.spans, visit.fell_through = points.marks(path), write.visit.fell_through
        stored = disk.match(path)
        admitted = self.budget.admit(visit, stored, len(path), self.history.now_s) - stored
        if stored < len(path) and not admitted:
            return
        usage = self._usage[DISK]
        before = usage.written_blocks
        self._account(DISK, disk.insert(path, visit))
        points.written(write)
        self._account(DISK, disk.attach(int(path[-1]), pieces, visit.spans[-1][1]))
        self.budget.charge(usage.written_blocks - before - admitted)
        usage.written_points += usage.written_blocks > before

    def _account(self, name: str, evicted: Ids) -> None:
        """Counts what a tier has just gained and lost."""
        tree, usage = self.trees[name], self._usage[name]
        usage.written_blocks += tree.used_blocks - usage.used_blocks + len(evicted)
        usage.evicted_blocks += len(evicted)
        usage.used_blocks = tree.used_blocks
        if self._points and len(evicted):
            self._points.evicted(name, evicted)
