"""How SGLang's flags divide one replica into nodes, data-parallel groups and ranks."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from radixkv.config.errors import ConfigError


class Parallelism(NamedTuple):
    ranks: int = 1  # in the whole replica, one to a GPU
    groups: int = 1  # each has its own tree and its own share of the tiers
    nodes: int = 1
    node_rank: int = 0
    model_copies: int = 1  # groups under data-parallel attention share one
    first_gpu: int = 0
    gpu_step: int = 1

    @classmethod
    def of(cls, flags: Mapping[str, object]) -> Self:
        """Reads flags by their canonical names. Raises ConfigError for a count that is not a number."""
        tp, pp, dp, attention_dp, nodes = (
            _count(flags, name, 1) for name in ("tp-size", "pp-size", "dp-size", "attn-dp-size", "nnodes")
        )
        if flags.get("enable-dp-attention") and attention_dp == 1:
            dp, attention_dp = 1, dp  # the groups then divide the tensor-parallel ranks among them
        node_rank = _count(flags, "node-rank", 0)
        if node_rank >= nodes:
            raise ConfigError(f"it must be less than nnodes, which is {nodes}", "sglang.node-rank")
        gpus = _count(flags, "base-gpu-id", 0), _count(flags, "gpu-id-step", 1)
        return cls(tp * pp * dp, dp * attention_dp, nodes, node_rank, dp, *gpus)

    @property
    def local_ranks(self) -> int:
        return max(1, self.ranks // self.nodes)

    @property
    def local_gpus(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.local_ranks * self.gpu_step, self.gpu_step)

    @property
    def is_follower(self) -> bool:
        """Whether this node only runs ranks. Node 0 alone takes requests."""
        return self.node_rank > 0


def _count(flags: Mapping[str, object], name: str, least: int) -> int:
    text = str(flags.get(name, least)).strip()
    if not (text.isdecimal() and len(text) < 7 and int(text) >= least):
        raise ConfigError(f"expected a whole number, at least {least}", f"sglang.{name}")
    return int(text)
