"""What placement knows of one cache: block ids by tier, and nothing else."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from radixkv.core.keys import point_ids
from radixkv.core.wire import Change

_MOST_GUESSES = 65_536  # in each of two generations; about a GPU's pool


class Reach(NamedTuple):
    """How many of a prompt's leading blocks can be used from each place and the places above it."""

    gpu: int
    host: int
    nvme: int
    guessed: int


class View:
    """The blocks that a cache has reported, and guesses for the prompts that were sent to it since.

    Guesses also keep conversations in place where no report ever comes: on a server that is not radixkv, or
    when the replica tokenises a prompt differently.
    """

    def __init__(self, *, needs_points: bool = False) -> None:
        """With `needs_points`, a reported prefix is usable only up to its deepest reported resume point."""
        self.needs_points = needs_points
        self.gpu: set[int] = set()
        self.memory: set[int] = set()  # on the GPU or in host memory
        self.nvme: set[int] = set()
        self._guesses: set[int] = set()
        self._old_guesses: set[int] = set()

    def apply(self, change: Change) -> None:
        if change.complete:
            for known in (self.gpu, self.memory, self.nvme, self._guesses, self._old_guesses):
                known.clear()
        gone, host, gpu, nvme = map(_ids, (change.gone, change.host, change.gpu, change.nvme))
        self.gpu.difference_update(gone, host)
        self.gpu.update(gpu)
        self.memory.difference_update(gone)
        self.memory.update(host, gpu)
        self.nvme.difference_update(_ids(change.nvme_gone))
        self.nvme.update(nvme)
        self.forget(gone + host + gpu + nvme)

    def reach(self, ids: Sequence[int]) -> Reach:
        gpu, host, nvme, found = self._reported(ids)
        guessed = _leading(
            ids, found, lambda block: block not in self._guesses and block not in self._old_guesses
        )
        # A prompt that is still being computed will leave a resume point at its end.
        return Reach(gpu, host, nvme, guessed if guessed > found else nvme)

    def guess(self, ids: Sequence[int]) -> None:
        """Takes these blocks to be cached, until a report says where they are."""
        if len(self._guesses) > _MOST_GUESSES:
            self._guesses, self._old_guesses = set(), self._guesses
        self._guesses.update(set(ids) - self.memory - self.nvme)

    def forget(self, ids: Sequence[int]) -> None:
        """Drops any guess about these blocks."""
        self._guesses.difference_update(ids)
        self._old_guesses.difference_update(ids)

    def blocks(self) -> dict[str, int]:
        return {
            "gpu": len(self.gpu),
            "host-memory": len(self.memory) - len(self.gpu),
            "nvme": len(self.nvme),
            "guessed": len(self._guesses) + len(self._old_guesses),
        }

    def _reported(self, ids: Sequence[int]) -> tuple[int, int, int, int]:
        """The usable blocks as far as the GPU, host memory and NVMe, and then all that are found."""
        gpu = _leading(ids, 0, lambda block: block not in self.gpu)
        host = _leading(ids, gpu, lambda block: block not in self.memory)
        usable = found = _leading(ids, host, lambda block: block not in self.nvme)
        if self.needs_points:
            points = point_ids(np.array(ids[:found], np.uint64)).tolist()
            while usable and points[usable - 1] not in self.memory and points[usable - 1] not in self.nvme:
                usable -= 1
        return min(gpu, usable), min(host, usable), usable, found


def merged(views: Sequence[View], change: Change) -> Change:
    """Restates a change that one of several views has taken as a change to their union.

    A block that one cache has dropped is gone only if no other holds it.
    """
    if change.complete:
        in_memory = set[int]().union(*(view.memory for view in views))
        on_disk = set[int]().union(*(view.nvme for view in views))
    else:
        in_memory = set(_ids(change.gone + change.host + change.gpu))
        on_disk = set(_ids(change.nvme_gone + change.nvme))
    gpu = set[int]().union(*(in_memory & view.gpu for view in views))
    memory = set[int]().union(*(in_memory & view.memory for view in views))
    nvme = set[int]().union(*(on_disk & view.nvme for view in views))
    return Change(
        change.complete, *map(_packed, (in_memory - memory, memory - gpu, gpu, on_disk - nvme, nvme))
    )


def _leading(ids: Sequence[int], start: int, lacks: Callable[[int], bool]) -> int:
    """Bisects for the first lacking block from `start` on. A tier holds a block's ancestors too."""
    if start == len(ids) or lacks(ids[start]):
        return start
    return bisect_left(ids, True, start + 1, key=lacks)


def _ids(data: bytes) -> list[int]:
    return memoryview(data).cast("Q").tolist()


def _packed(ids: Collection[int]) -> bytes:
    return np.fromiter(ids, np.uint64, len(ids)).tobytes()
