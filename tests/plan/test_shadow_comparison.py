"""Shadow mode's models of the rival caches, fed with a scheduler's events."""

from array import array

import pytest

from radixkv.config.settings import KvCache
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.core.messages import Admitted, Started
from radixkv.server import summary
from radixkv.server.context import PromptState, RequestContext
from radixkv.server.shadow import Shadow
from radixkv.traces.engine import EngineProfile

EXACT, PACKED = (Part(KV, 1000),), (Part(KV, 500),)


@pytest.fixture
def start(tmp_path):
    def start(capacities, packed=()):
        cache = KvCache.model_validate({"eviction": "lru", "nvme": {"path": tmp_path, "size": "1GiB"}})
        layout = KvLayout(16, EXACT, packed=packed)
        return Shadow(cache, Started(layout, capacities["gpu"], capacities, int8_parts=PACKED))

    return start


def serve(shadow, tokens, repaired=None):
    prompt = PromptState(RequestContext(), "r", len(tokens))
    prompt.request.prompts.append(prompt)
    prompt.request.repaired_tokens = repaired and array("q", repaired)
    shadow.look_up(prompt, Admitted("r", len(tokens) - 1, (0, 0, 0), tokens=array("q", tokens).tobytes()))
    shadow.released(prompt, b"")
    traced = shadow.traced(prompt, summary.traced(prompt, 0))
    shadow.answered(prompt, 0)
    return prompt.tiers, traced


def compared(shadow):
    result = shadow.comparison(EngineProfile("m", 1000, gpu_tokens=1024, prefill_tokens_per_s=100))
    return {name: round(found["hit_rate"], 2) for name, found in result["estimates"].items()}, result


@pytest.mark.parametrize(("host_tokens", "packed"), [(1024, ()), (2048, PACKED)])
def test_the_rivals_get_the_same_bytes_whether_or_not_int8_is_on(start, host_tokens, packed):
    shadow = start({"gpu": 1024, "host-memory": host_tokens}, packed)
    assert compared(shadow)[1]["verdict"] is None
    for number in range(3 * 20):  # 2,560 tokens go round
        tiers, _ = serve(shadow, [number % 20] * 129)
    rates, result = compared(shadow)
    assert rates == {"stock": 0, "hicache": 0, "radixkv": 0, "radixkv-int8": 0.66}
    assert (result["choice"], "lossy" in result["verdict"]) == ("radixkv-int8", not packed)
    assert tiers["host-memory"] == (128 if packed else 0)


def test_only_radixkv_gains_from_repairs_and_the_trace_has_both_forms(start):
    shadow = start({"gpu": 1024})
    for nonce in range(10):
        tiers, traced = serve(shadow, [100 + nonce] + [7] * 128, repaired=[7] * 161)
    rates, result = compared(shadow)
    assert (rates, result["repairs_gain_tokens"]) == ({"stock": 0, "radixkv": 0.89}, 9 * 160)
    assert "repairs of prompts add 89 points" in result["verdict"]
    assert tiers == {"gpu": 128}, "no more is reused than was sent"
    assert (len(traced.ids), len(traced.repaired.ids), traced.repaired.input_tokens) == (8, 10, 161)


def test_the_pool_that_stages_the_disk_counts_for_the_disk(start):
    shadow = start({"gpu": 256, "nvme": 16})
    for label in (1, 2, 3, 1):
        tiers, _ = serve(shadow, [label] * 129)
    assert tiers == {"gpu": 0, "nvme": 128}
    assert list(shadow.usage()) == ["gpu", "nvme"]
