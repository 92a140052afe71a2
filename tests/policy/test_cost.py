import random

import pytest

from radixkv.policy.cost import PrefillCost, RestoreCost

MIB = 1 << 20


def prefill_s(after, tokens):
    return 0.02 + 1e-4 * tokens + 1e-8 * tokens * (after + tokens / 2)


def test_prefill_cost_follows_length_and_depth_despite_a_batch_that_compiled():
    cost = PrefillCost()
    cost.observe([(0, 2048)], 30)
    assert cost.seconds(1000) is None
    for after, tokens in [(0, 8), (0, 256), (0, 2048), (8000, 512), (30_000, 2048), (2000, 16)]:
        cost.observe([(after, tokens)], prefill_s(after, tokens))
    cost.observe([(0, 256)], 12)
    for _ in range(1000):
        cost.observe([(0, 8)], prefill_s(0, 8))
    for after in (0, 20_000):
        assert cost.seconds(4096, after) == pytest.approx(prefill_s(after, 4096) - 0.02)


@pytest.mark.parametrize("seed", range(20))
def test_a_long_prompt_costs_what_its_chunks_took_though_they_show_no_cost_for_each_token(seed):
    def batch_s(after, tokens):  # a batch too small to fill the device takes as long as one that does
        return max(0.01, 1e-5 * tokens + 1e-8 * tokens * (after + tokens / 2))

    cost, noise = PrefillCost(), random.Random(seed)
    chunks = [(after, 320) for after in range(0, 6400, 320)]
    for after, tokens in [*chunks * 3, (6400, 24), (2000, 64)]:
        cost.observe([(after, tokens)], batch_s(after, tokens) * noise.uniform(0.8, 1.2))
    assert cost.seconds(6400, 0, 320) == pytest.approx(sum(batch_s(*chunk) for chunk in chunks), rel=0.25)


def test_restore_cost_rises_with_a_slow_disk_and_falls_at_its_first_fast_read():
    cost = RestoreCost()
    cost.observe(MIB, 0.002)
    cost.observe(100 * MIB, 0.102)
    assert cost.seconds(200 * MIB) == pytest.approx(0.202)
    cost.observe(100 * MIB, 10)
    assert cost.seconds(100 * MIB) > 5
    cost.observe(MIB, 0.002)
    assert cost.seconds(100 * MIB) < 0.21
