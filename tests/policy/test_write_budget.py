"""What reaches the disk when writes are rationed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.bench.policy import FirstCome
from radixkv.policy import History, WriteBudget
from radixkv.shadow.model import CacheModel
from radixkv.shadow.simulator import replay
from radixkv.traces.workloads import scans

DAY_S = 86_400


def blocks(first, count):
    return np.arange(first, first + count, dtype=np.uint64)


def serve(model, ids, now_s):
    model.release(model.begin(ids, now_s), ids)


def small_cache(eviction="lru-frequency", per_day=1, sustained=False):
    return CacheModel({"gpu": 40, "nvme": 1000}, eviction, per_day, sustained=sustained)


@pytest.mark.parametrize("eviction", ["lru", "lru-frequency"])
def test_the_first_fill_is_free_and_then_only_the_rate_is_written(eviction):
    model = small_cache(eviction)
    for number in range(100):
        serve(model, blocks(1 + 20 * number, 20), number / 100)
    assert (model.usage()["nvme"].written_blocks, model.budget.refused_blocks) == (1000, 1000)
    for number in range(100, 200):
        serve(model, blocks(1 + 20 * number, 20), DAY_S / 2 + number / 100)
    assert 490 <= model.usage()["nvme"].written_blocks - 1000 <= 500


def test_no_budget_refuses_nothing():
    model = small_cache(per_day=None, sustained=True)
    for number in range(100):
        serve(model, blocks(1 + 20 * number, 20), 0)
    assert (model.usage()["nvme"].written_blocks, model.budget.refused_blocks) == (2000, 0)


@pytest.mark.parametrize("question_blocks", [0, 1, 10])
def test_a_hot_prefix_reaches_the_disk_with_the_budget_spent(question_blocks):
    model = small_cache(sustained=True)
    system = blocks(1, 25)
    for number in range(1, 5):
        serve(model, np.concatenate([system, blocks(100 * number, question_blocks)]), number)
    assert model.trees["nvme"].match(system) == model.usage()["nvme"].written_blocks == 25


def test_a_refusal_costs_only_when_its_blocks_are_recomputed():
    model = small_cache(sustained=True)
    first, second = blocks(1, 40), blocks(100, 40)
    for now_s, ids in enumerate([first, second, second]):
        serve(model, ids, now_s)
    assert (model.budget.refused_blocks, model.budget.missed_blocks) == (120, 0)
    serve(model, first, 3)
    assert model.budget.missed_blocks == 40


def test_a_binding_budget_buys_more_hits_than_first_come():
    requests = scans(3000, seed=3)
    results = []
    for kind in (FirstCome, WriteBudget):
        model = CacheModel({"gpu": 100, "nvme": 5000}, "lru-frequency")
        model.budget = kind(model.history, 5000, 150, used_blocks=5000)
        results.append(replay(requests, model))
    first_come, ours = results
    assert ours.hit_blocks["nvme"] > 1.2 * first_come.hit_blocks["nvme"]
    assert ours.written_blocks["nvme"] <= first_come.written_blocks["nvme"] + 256


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([0, 1, 50]),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 400), st.integers(0, 400), st.floats(-5, 600))),
)
def test_admissions_never_exceed_fill_and_rate_and_overdraft(per_day, offers):
    history = History("lru-frequency", 1000)
    budget = WriteBudget(history, 1000, per_day, used_blocks=700)
    admitted, now_s, times_s = 0, 0.0, []
    for prompt, start, more, wait_s in offers:
        times_s.append(now_s := now_s + wait_s)
        visit = history.begin(blocks(1 + 1000 * prompt, start + more), now_s)
        budget.served(visit, 0, start)
        stop = budget.admit(visit, start, start + more, now_s)
        admitted += stop - start
        assert start <= stop <= start + more
        assert admitted <= 300 + per_day * 1000 * (max(times_s) - times_s[0]) / DAY_S + 256


@pytest.mark.parametrize("per_day", [-1, float("nan")])
def test_a_senseless_budget_is_refused(per_day):
    with pytest.raises(ValueError, match="drive writes per day"):
        small_cache(per_day=per_day)
