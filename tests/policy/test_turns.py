"""The queue's order, on a model of a scheduler that prefills one request at a time."""

import random
from collections import Counter

import pytest

from radixkv.policy.turns import Job, Turns, room_ahead, short_batch


def job(name, work, waited=0, weight=1.0):
    return Job(name, name[0], weight, work, waited)


def serve(turns, waiting):
    """Prefills the first in the order, and returns it."""
    first = turns.order(waiting)[0]
    waiting[:] = [other for other in waiting if other is not first]
    turns.charge(first.tenant, first.weight, first.work)
    for other in waiting:
        other.waited += first.work
    return first


def test_the_least_work_goes_first_and_equal_work_in_order_of_arrival():
    jobs = [job("a1", 900), job("a2", 20), job("a3", 300), job("a4", 20)]
    assert [each.request for each in Turns().order(jobs)] == ["a2", "a4", "a3", "a1"]


def test_a_long_prompt_is_overtaken_for_ten_times_its_length_at_most():
    turns, waiting, overtaking = Turns(), [job("a-long", 5000)], 0
    while overtaking < 100_000:
        waiting.append(job("a-short", 100))
        if serve(turns, waiting).request == "a-long":
            break
        overtaking += 100
    assert overtaking == 49_000


@pytest.mark.parametrize("seed", range(5))
def test_busy_tenants_share_the_work_by_weight_whatever_their_prompts(seed):
    draw, turns, done = random.Random(seed), Turns(), Counter()
    weights, longest = {"a": 1.0, "b": 3.0, "c": 0.5}, {"a": 2000, "b": 50, "c": 500}
    waiting = []
    for _ in range(3000):
        for tenant, weight in weights.items():
            while sum(each.tenant == tenant for each in waiting) < 3:
                waiting.append(job(tenant, draw.randint(1, longest[tenant]), weight=weight))
        first = serve(turns, waiting)
        done[first.tenant] += first.work / first.weight
    assert max(done.values()) - min(done.values()) <= 2000


def test_a_quiet_tenant_waits_for_no_more_of_a_flood_than_its_own_work():
    turns, waiting = Turns(), [job("f", 100) for _ in range(200)]
    for _ in range(100):
        serve(turns, waiting)
    waiting.append(job("q", 250))
    assert [serve(turns, waiting).tenant for _ in range(4)] == ["f", "f", "q", "f"]


def test_an_idle_tenant_saves_up_no_turns_and_a_lone_one_runs_up_no_debt():
    turns = Turns()
    serve(turns, [job("idle", 100)])
    for _ in range(50):
        serve(turns, [job("lone", 100)])
    waiting = [job(name, 100) for name in ("idle", "lone") for _ in range(10)]
    assert Counter(serve(turns, waiting).tenant for _ in range(10)) == {"i": 5, "l": 5}


@pytest.mark.parametrize(
    ("jobs", "tokens"),
    [
        ([job("q", 300), job("f", 5000)], 320),
        ([job("q", 10), job("f", 5000)], 128),
        ([job("f", 100), job("q", 100), job("r", 100), job("f", 5000)], 352),
        ([job("f", 5000), job("q", 300)], None),  # it is not the quiet tenant's turn
        ([job("q", 300), job("f", 700)], None),  # nobody floods
        ([job("f", 300), job("f", 5000)], None),
        ([job("q", 1020), job("f", 5000)], None),
    ],
)
def test_a_batch_is_not_filled_with_a_flood_behind_a_quiet_tenant(jobs, tokens):
    assert short_batch(jobs, 1024, 16) == tokens


def test_a_half_done_prompt_makes_room_for_whole_requests_and_keeps_a_block():
    assert room_ahead([job("a", 20), job("a", 200)], 256, 16) == 240
    assert room_ahead([job("a", 20), job("a", 220), job("a", 20)], 256, 16) == 32
    assert room_ahead([], 256, 16) == 0
