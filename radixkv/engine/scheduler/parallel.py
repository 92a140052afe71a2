"""This process's place among SGLang's ranks, and the collectives that join them."""

from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel

from radixkv.cache.ranks import RankGroup

T = TypeVar("T")


class _Gloo:
    """A `cache.ranks.Collective` over one of torch's CPU process groups."""

    def __init__(self, group: object) -> None:
        self._group = group

    def all_reduce_min(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, op=dist.ReduceOp.MIN, group=self._group)
        return tensor.tolist()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, group=self._group)
        return values


class Placement(NamedTuple):
    ranks: RankGroup  # those that step together: one pipeline stage of one data-parallel group
    world: RankGroup  # all that hold a shard of one copy of the weights. They meet only at start-up.
    reports: bool  # whether it speaks for its group
    first_on_node: bool
    # The kind of parallelism under which the group's ranks cannot agree on reads, if there is one.
    out_of_step: str | None

    def group_sum(self, value: int) -> int:
        """Adds up a figure over all ranks of this data-parallel group, in every stage."""
        values = self.world.all_gather((self.ranks.group, value))
        return sum(value for group, value in values if group == self.ranks.group)


def _ranks_of(group: object, number: int = 0, groups: int = 1) -> RankGroup:
    count = dist.get_world_size(group)
    return RankGroup(_Gloo(group) if count > 1 else None, dist.get_rank(group), count, number, groups)


def placement(tree_group: object) -> Placement:
    """`tree_group` is the process group within which SGLang keeps its trees alike."""
    parallel = get_parallel()
    number = (parallel.attn_dp_rank if parallel.attn_dp_enabled else parallel.dp_rank) or 0
    ranks, world = (
        _ranks_of(tree_group, number, parallel.num_dp_ranks),
        _ranks_of(parallel.world_group.cpu_group),
    )
    kinds = {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_enabled,
    }
    return Placement(
        ranks,
        world,
        reports=not (ranks.index or parallel.pp_rank or parallel.attn_cp_rank),
        first_on_node=world.index % max(world.count // parallel.nnodes, 1) == 0
        and (parallel.attn_dp_enabled or not number),
        out_of_step=next((kind for kind, applies in kinds.items() if applies), None),
    )
