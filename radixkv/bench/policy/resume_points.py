"""Our rules for resume points beside a model of HiCache's, for the shapes of published models.

HiCache is modelled as LRU that writes every point at once. That flatters it: it also writes the KV that
follows its last point, and SGLang 0.5 writes a further point for each chunk of a prefill.
"""

from collections.abc import Sequence
from typing import NamedTuple

from radixkv.core.layout import KV, KvLayout, Part
from radixkv.shadow.model import CacheModel
from radixkv.shadow.points import WRITE_WAIT_S, point_pools
from radixkv.shadow.simulator import replay
from radixkv.traces.request import TraceRequest

# On one rank, with 16-bit KV and float32 states. Gemma 4 is left out: HiCache stores the blocks that two
# neighbouring windows share only once, which this model would count twice.
SHAPES = {
    "Qwen3.5-35B-A3B": (Part(KV, 20_480), Part("state", point_bytes=64_389_120)),
    "Nemotron 3 Nano": (Part(KV, 6_144), Part("state", point_bytes=49_082_368)),
    "gpt-oss-120b": (Part(KV, 36_864), Part("window", point_bytes=4_718_592, window_tokens=128)),
}


class HitsAndWrites(NamedTuple):
    hit_ratio: float
    written_bytes: int


def compare(
    requests: Sequence[TraceRequest], layout: KvLayout, capacities: dict[str, int]
) -> tuple[HitsAndWrites, HitsAndWrites]:
    """HiCache's outcome and ours, with the same memory and disk, and no write budget."""

    def run(eviction: str, wait_s: float) -> HitsAndWrites:
        points = point_pools(layout, capacities)
        result = replay(
            requests, CacheModel(capacities, eviction, layout=layout, points=points, point_wait_s=wait_s)
        )
        # Points count at their own size, since a trace's coarse blocks would pad them.
        kv_blocks = max(result.written_blocks["nvme"] - result.written_points * layout.point_blocks, 0)
        return HitsAndWrites(
            result.hit_ratio, kv_blocks * layout.block_bytes + result.written_points * layout.point_bytes
        )

    return run("lru", 0), run("lru-frequency", WRITE_WAIT_S)
