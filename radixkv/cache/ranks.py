"""Agreement among the ranks that keep copies of one tree."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Collective(Protocol):
    """Calls that every rank makes in the same order, and that return once all have made them."""

    def all_reduce_min(self, values: list[int]) -> list[int]: ...

    def all_gather(self, value: T) -> list[T]: ...


class Alone:
    """The collective of a single rank."""

    def all_reduce_min(self, values: list[int]) -> list[int]:
        return values

    def all_gather(self, value: T) -> list[T]:
        return [value]


class RankGroup:
    """This rank's place among the tensor-parallel ranks of one data-parallel group.

    A rank that has measured something casts a `vote`. All votes of a scheduler step are settled in one
    `exchange`. Groups have trees of their own, and never wait for each other.
    """

    def __init__(
        self,
        collective: Collective | None = None,
        index: int = 0,
        count: int = 1,
        group: int = 0,
        groups: int = 1,
    ) -> None:
        self._collective = collective or Alone()
        self.index, self.count = index, count
        self.group, self.groups = group, groups
        self._votes: list[tuple[Sequence[int], Callable[[Sequence[int]], None]]] = []

    @property
    def place(self) -> int:
        """Its number among the ranks of all groups."""
        return self.group * self.count + self.index

    @property
    def has_votes(self) -> bool:
        return bool(self._votes)

    def vote(self, values: Sequence[int], then: Callable[[Sequence[int]], None]) -> None:
        """Calls `then` with the smallest value that any rank gave, element by element.

        A single rank is answered at once. Otherwise the answer comes at the next exchange, so `then` must
        check that what it was asked about still stands.
        """
        if self.count == 1:
            then(values)
        else:
            self._votes.append((values, then))

    def exchange(self) -> None:
        """Settles the votes cast so far. Those that their answers give rise to wait for the next step."""
        votes, self._votes = self._votes, []
        if not votes:
            return
        agreed = self._collective.all_reduce_min([int(value) for values, _ in votes for value in values])
        start = 0
        for values, then in votes:
            then(agreed[start : start + len(values)])
            start += len(values)

    def all_agree(self, opinion: bool) -> bool:
        """Whether every rank says yes. It costs an exchange of its own, so it is not for the hot path."""
        return bool(self._collective.all_reduce_min([int(opinion)])[0])

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank. It costs an exchange of its own."""
        return self._collective.all_gather(value)
