"""What a router knows of one replica's cache: block ids by tier, and nothing else."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from radixkv.core.wire import Change

_MOST_GUESSES = 65_536  # in each of two generations; about a GPU's pool


class Reach(NamedTuple):
    """How many leading blocks are found by the time each place has been searched."""

    gpu: int
    host: int
    nvme: int
    guessed: int


def _leading(ids: Sequence[int], start: int, lacks: Callable[[int], bool]) -> int:
    """A tier holds a block's ancestors too, so the end of the match can be bisected."""
    if start == len(ids) or lacks(ids[start]):
        return start
    return bisect_left(ids, True, start + 1, key=lacks)


def _ids(data: bytes) -> list[int]:
    return memoryview(data).cast("Q").tolist()


class View:
    """A routed prompt is a guess until the replica reports its blocks.

    That covers the requests just sent. It also keeps conversations in place where no report ever comes: on a
    server that is not radixkv, or when the replica tokenises a prompt differently.
    """

    def __init__(self) -> None:
        self._gpu: set[int] = set()
        self._memory: set[int] = set()
        self._nvme: set[int] = set()
        self._guesses: set[int] = set()
        self._old_guesses: set[int] = set()

    def apply(self, change: Change) -> None:
        if change.complete:
            for known in (self._gpu, self._memory, self._nvme, self._guesses, self._old_guesses):
                known.clear()
        gone, host, gpu, nvme = map(_ids, (change.gone, change.host, change.gpu, change.nvme))
        self._gpu.difference_update(gone, host)
        self._gpu.update(gpu)
        self._memory.difference_update(gone)
        self._memory.update(host, gpu)
        self._nvme.difference_update(_ids(change.nvme_gone))
        self._nvme.update(nvme)
        self.forget(gone + host + gpu + nvme)

    def reach(self, ids: Sequence[int]) -> Reach:
        gpu = _leading(ids, 0, lambda block: block not in self._gpu)
        host = _leading(ids, gpu, lambda block: block not in self._memory)
        nvme = _leading(ids, host, lambda block: block not in self._nvme)
        guessed = _leading(
            ids, nvme, lambda block: block not in self._guesses and block not in self._old_guesses
        )
        return Reach(gpu, host, nvme, guessed)

    def guess(self, ids: Sequence[int]) -> None:
        if len(self._guesses) > _MOST_GUESSES:
            self._guesses, self._old_guesses = set(), self._guesses
        self._guesses.update(ids)

    def forget(self, ids: Sequence[int]) -> None:
        self._guesses.difference_update(ids)
        self._old_guesses.difference_update(ids)

    def blocks(self) -> dict[str, int]:
        return {
            "gpu": len(self._gpu),
            "host-memory": len(self._memory) - len(self._gpu),
            "nvme": len(self._nvme),
            "guessed": len(self._guesses) + len(self._old_guesses),
        }
