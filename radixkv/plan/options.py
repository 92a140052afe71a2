"""One choice of tier sizes: how to simulate it, and what it is worth."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from radixkv.config.geometry import STAGING_RATIO
from radixkv.core.layout import KvLayout
from radixkv.plan.sweep import Run, count_reuse
from radixkv.shadow.comparison import Replica, Work
from radixkv.shadow.model import as_configured, with_staging
from radixkv.shadow.points import memory_bytes_per_token, points_per_token
from radixkv.shadow.simulator import Result
from radixkv.traces.request import Trace

GIB = 1 << 30
DAY_S = 86_400
HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class Assumptions:
    """Everything that a plan rests on besides the trace. Sizes and speeds are a whole replica's."""

    model: str
    bytes_per_token: int  # what each further token costs
    bytes_per_resume_point: int  # 0 if the model can continue from any block
    memory_bytes_per_token: int  # in the GPU and host memory, with the token's share of resume points
    replicas: int
    gpus: int
    gpu_bytes: int
    gpu_size_known: bool  # given, or read from the server
    gpu_size_as_recorded: bool  # the trace's server had this pool, as far as is known
    max_host_memory_bytes: int
    max_nvme_bytes: int
    prefill_tokens_per_s: float
    host_memory_bytes_per_s: int
    nvme_bytes_per_s: int
    drive_writes_per_day: float
    gpu_hour_price: float
    host_memory_gib_month_price: float
    nvme_gib_month_price: float
    compression: str
    groups: int
    attention_s: float
    decode_tokens_per_s: float
    gpu_memory_bytes_per_s: int
    room_is_the_servers: bool  # the most host memory is what the server's machine could give
    server_flags: tuple[str, ...]  # as in `EngineProfile.flags`

    @property
    def gpu_tokens(self) -> int:
        return self.gpu_bytes // self.memory_bytes_per_token

    @property
    def replica(self) -> Replica:
        return Replica(
            bytes_per_token=self.bytes_per_token,
            gpu_tokens=self.gpu_tokens,
            groups=self.groups,
            gpus=self.gpus,
            prefill_tokens_per_s=self.prefill_tokens_per_s,
            attention_s=self.attention_s,
            decode_tokens_per_s=self.decode_tokens_per_s,
            gpu_memory_bytes_per_s=self.gpu_memory_bytes_per_s,
            host_memory_bytes_per_s=self.host_memory_bytes_per_s,
            nvme_bytes_per_s=self.nvme_bytes_per_s,
        )


class Sizes(NamedTuple):
    """Bytes; 0 leaves a tier out."""

    gpu: int
    host_memory: int = 0
    nvme: int = 0
    write_budget: bool = True

    @classmethod
    def of(cls, tiers: dict[str, int]) -> "Sizes":
        return cls(tiers["gpu"], tiers.get("host-memory", 0), tiers.get("nvme", 0))

    @property
    def tiers(self) -> dict[str, int]:
        named = {"gpu": self.gpu, "host-memory": self.host_memory, "nvme": self.nvme}
        return {name: size for name, size in named.items() if size}

    @property
    def host_pool(self) -> int:
        """The RAM to pay for: the host-memory tier, or else the pool through which blocks reach the disk."""
        return self.host_memory or (int(self.gpu * STAGING_RATIO) if self.nvme else 0)


@dataclass(frozen=True)
class Option:
    size_bytes: dict[str, int]
    hit_rate: float
    tier_hit_rates: dict[str, float]
    prefill_hours_saved_per_day: float  # over today, less the time spent restoring
    saved_per_month: float
    cost_per_month: float  # of the lower tiers; this and the savings count all replicas
    net_per_month: float
    nvme_bytes_written_per_day: float  # to one replica's drive
    drive_writes_per_day: float


def span_s(traces: list[Trace]) -> float:
    """The time from the first arrival in any of the traces to the last."""
    return max(t.requests[-1].time_s for t in traces) - min(t.requests[0].time_s for t in traces)


class Traffic:
    """The totals of each replica's trace, under given assumptions. Every replica gets the same sizes."""

    def __init__(self, traces: list[Trace], layout: KvLayout, assumed: Assumptions) -> None:
        self.assumed, self.layout = assumed, layout
        self.requests = [request for trace in traces for request in trace]
        self.prompt_tokens = sum(request.input_tokens for request in self.requests)
        self.duration_s = span_s(traces)
        # Mooncake's format rounds a prompt up to whole blocks, and the others round it down. With the larger
        # count as the whole, a rate is `simulate`'s for the first, and the server's for the others.
        blocks = sum(len(request.ids) for request in self.requests)
        self._whole_blocks = max(blocks, self.prompt_tokens / layout.block_tokens)
        reuses = [count_reuse(trace) for trace in traces]
        self.distinct_bytes = sum(reuse.distinct_blocks for reuse in reuses) * layout.block_bytes
        self.best_hit_rate = sum(reuse.repeated_blocks for reuse in reuses) / self._whole_blocks
        # The most that one replica's tier could fill. A request leaves up to three resume points.
        kv_blocks = max(reuse.distinct_blocks for reuse in reuses)
        points = 3 * max(map(len, traces)) if layout.point_bytes else 0
        self._kv_blocks, self._points = kv_blocks, points
        self._most_memory_blocks = max(
            kv_blocks, points and math.ceil(points / points_per_token(layout) / layout.block_tokens)
        )

    def with_layout(self, layout: KvLayout) -> "Traffic":
        """The same traffic, with or without compression."""
        other = copy.copy(self)
        other.layout = layout
        return other

    def block_bytes(self, tier: str) -> int:
        """In memory, a block has its share of the pool of resume points."""
        if tier == "nvme":
            return self.layout.stored.block_bytes
        return memory_bytes_per_token(self.layout, tier) * self.layout.block_tokens

    def useful_bytes(self, tier: str) -> int:
        """The most that one replica's trace could fill of a tier."""
        on_disk = self._kv_blocks + self._points * self.layout.point_blocks
        return (on_disk if tier == "nvme" else self._most_memory_blocks) * self.block_bytes(tier)

    def run(self, sizes: Sizes, *, is_sglangs: bool = False) -> Run:
        """The simulation for these sizes. Room that no trace can fill is left out, to merge equal runs."""
        blocks = {
            name: min(size, self.useful_bytes(name)) // self.block_bytes(name)
            for name, size in sizes.tiers.items()
        }
        if len(blocks) == 1:
            blocks["nvme"] = 0  # given a single tier, the simulator would let running requests take no room
        budget = None
        if sizes.nvme and sizes.write_budget:
            budget = self.assumed.drive_writes_per_day * sizes.nvme / self.block_bytes("nvme")
        return Run(tuple(with_staging(blocks).items()), self.layout, is_sglangs, budget)

    def written_per_day(self, result: Result) -> float:
        """Bytes, to one replica's drive."""
        written_bytes = result.written_blocks.get("nvme", 0) * self.block_bytes("nvme")
        return written_bytes / self.assumed.replicas / self.duration_s * DAY_S

    def work(self, result: Result) -> Work:
        size = self.prompt_tokens / self._whole_blocks
        hits = Counter({tier: round(blocks * size) for tier, blocks in result.hit_blocks.items()})
        work = Work(
            self.layout.stored.token_bytes, hit_tokens=hits, hit_pairs=result.squared_hit_blocks * size**2 / 2
        )
        for request in self.requests:
            work.add_request(request.input_tokens, request.output_tokens)
        return work

    def hit_rate(self, result: Result) -> float:
        return sum(result.hit_blocks.values()) / self._whole_blocks

    def hours_per_day(self, rate: float, tokens_per_s: float) -> float:
        """Replica time that this share of all prompt tokens takes."""
        return rate * self.prompt_tokens / tokens_per_s / self.duration_s * 24

    def option(self, sizes: Sizes, result: Result, today_hit_rate: float) -> Option:
        hits = as_configured(result.hit_blocks, sizes.tiers)
        rates = {name: blocks / self._whole_blocks for name, blocks in hits.items()}
        return self.priced(sizes, rates, today_hit_rate, self.written_per_day(result))

    def priced(
        self, sizes: Sizes, rates: dict[str, float], today_hit_rate: float, written_per_day: float
    ) -> Option:
        assumed = self.assumed
        hit_rate = sum(rates.values())
        hours = self.hours_per_day(hit_rate - today_hit_rate, assumed.prefill_tokens_per_s)
        for name, bytes_per_s in (
            ("host-memory", assumed.host_memory_bytes_per_s),
            ("nvme", assumed.nvme_bytes_per_s),
        ):
            # A tier that is slower than prefill saves nothing: `restore: auto` then computes instead.
            tokens_per_s = max(bytes_per_s / self.layout.stored.token_bytes, assumed.prefill_tokens_per_s)
            hours -= self.hours_per_day(rates.get(name, 0), tokens_per_s)
        saved = hours / 24 * HOURS_PER_MONTH * assumed.gpus * assumed.gpu_hour_price
        cost = (
            (
                sizes.host_pool * assumed.host_memory_gib_month_price
                + sizes.nvme * assumed.nvme_gib_month_price
            )
            * assumed.replicas
            / GIB
        )
        return Option(
            size_bytes=sizes.tiers,
            hit_rate=hit_rate,
            tier_hit_rates=rates,
            prefill_hours_saved_per_day=hours,
            saved_per_month=saved,
            cost_per_month=cost,
            net_per_month=saved - cost,
            nvme_bytes_written_per_day=written_per_day,
            drive_writes_per_day=written_per_day / sizes.nvme if sizes.nvme else 0.0,
        )
