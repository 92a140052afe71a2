"""Agreement among tensor-parallel ranks.

Each rank has its own copy of the tree, and the copies must never differ. So whatever one rank measures
(a clock, its disk) reaches the tree only through these calls, which all ranks make in the same order.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.count: int = 1 if group is None else dist.get_world_size(group)
        self.index: int = 0 if group is None else dist.get_rank(group)

    def least(self, values: list[int]) -> list[int]:
        """Element by element, the smallest value that any rank has."""
        if self.count == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, op=dist.ReduceOp.MIN, group=self._group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values
