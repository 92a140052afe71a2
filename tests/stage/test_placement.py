import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.core.keys import point_ids
from radixkv.core.placement import KeyedPrompt, Replica, place
from radixkv.core.view import View
from radixkv.core.wire import Change, Speeds
from radixkv.stage import simulation
from radixkv.traces import workloads
from radixkv.traces.reader import Trace

SPEEDS = Speeds(prefill_s=1e-3, host_s=1e-5, nvme_s=5e-4, remote_s=6e-4)


def blocks(count, first=1):
    return np.arange(first, first + count, dtype=np.uint64)


def replica(speeds=SPEEDS, remote="", queued_tokens=0, **held):
    made = Replica(speeds=speeds, remote=remote, queued_tokens=queued_tokens)
    made.view.apply(Change(**{tier: blocks(count).tobytes() for tier, count in held.items()}))
    return made


def send(stage, ids):
    return place([(each, KeyedPrompt(ids.tolist(), 16 * len(ids) + 1, 16)) for each in stage])


@pytest.mark.parametrize(
    ("loser", "winner"),
    [
        ({}, {"nvme": 100}),
        ({"gpu": 40}, {"nvme": 100}),
        ({"nvme": 100}, {"gpu": 60}),
        ({"nvme": 100}, {"host": 100}),
        ({"host": 100}, {"gpu": 100}),
        ({"nvme": 100, "speeds": Speeds(1e-3, nvme_s=1.0)}, {"gpu": 2}),
        ({"gpu": 100, "queued_tokens": 5000}, {"gpu": 90}),
        ({}, {"gpu": 100, "queued_tokens": 5000}),
    ],
)
def test_time_saved_on_each_tier_is_weighed_against_the_queue(loser, winner):
    stage = [replica(**loser), replica(**winner)]
    assert send(stage, blocks(100)).replica is stage[1]


def test_an_overloaded_replica_is_passed_over_however_much_it_holds():
    stage = [replica(gpu=10_000, queued_tokens=10_001), replica()]
    assert send(stage, blocks(10_000)).replica is stage[1]


def test_what_a_peer_holds_is_within_reach_through_the_remote_tier_only_if_their_kv_is_compatible():
    stage = [replica(gpu=100, remote="kv", queued_tokens=9000), replica(remote="other"), replica(remote="kv")]
    placed = send(stage, blocks(100))
    assert (placed.replica, placed.held_tokens) == (stage[2], 1600)


def test_the_second_request_of_an_idle_stage_finds_the_firsts_short_prefix():
    stage = [replica(), replica()]
    first = send(stage, blocks(8))
    first.end(computed=True)
    assert send(stage, blocks(8)).replica is first.replica


def test_a_request_just_routed_draws_its_prefix_until_it_fails():
    stage = [replica(), replica()]
    first = send(stage, blocks(100))
    second = send(stage, blocks(101))
    assert (second.replica, second.held_tokens) == (first.replica, 1600)
    first.end(computed=False)
    second.end(computed=False)
    assert first.replica.queued_tokens == 0
    assert send(stage, blocks(100)).held_tokens == 0


def test_a_guess_does_not_outlive_the_replicas_word():
    stage = [replica()]
    send(stage, blocks(10)).end(computed=True)
    stage[0].view.apply(Change(gpu=blocks(10).tobytes()))
    stage[0].view.apply(Change(gone=blocks(4, first=7).tobytes()))
    assert send(stage, blocks(10)).held_tokens == 6 * 16


def test_a_prefix_counts_only_as_far_as_its_last_resume_point():
    stage = [replica(gpu=100), replica(gpu=50, nvme=70)]
    for each, point in zip(stage, (20, 60), strict=True):
        each.view.needs_points = True
        each.view.apply(Change(nvme=point_ids(blocks(1, first=point)).tobytes()))
    assert [each.view.reach(blocks(100).tolist()) for each in stage] == [(20, 20, 20, 20), (50, 50, 60, 60)]
    placed = send(stage, blocks(100))
    assert (placed.replica, placed.held_tokens) == (stage[1], 60 * 16)


def test_one_hot_prefix_spreads_over_the_stage():
    stage = [replica(Speeds(prefill_s=5e-5)) for _ in range(4)]
    running, counts = [], dict.fromkeys(stage, 0)
    for number in range(1, 2001):
        running.append(send(stage, np.concatenate([blocks(256), blocks(4, first=1000 * number)])))
        running[-1].still_queued(0)
        counts[running[-1].replica] += 1
        if len(running) > 200:
            running.pop(0).end(computed=True)
    assert max(counts.values()) < 1.25 * 500


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 12)] * 3), max_size=8))
def test_deltas_leave_the_view_that_a_complete_report_would(states):
    ids, view = blocks(12), View()
    old_memory = old_nvme = 0
    for gpu, memory, nvme in states:
        gpu, memory = sorted((gpu, memory))
        parts = ids[memory:old_memory], ids[gpu:memory], ids[:gpu], ids[nvme:old_nvme], ids[old_nvme:nvme]
        view.apply(Change(False, *(part.tobytes() for part in parts)))
        assert view.reach(ids.tolist()) == (gpu, memory, max(memory, nvme), max(memory, nvme))
        old_memory, old_nvme = memory, nvme


@pytest.mark.parametrize("tiers", [{"gpu": 600}, {"gpu": 150, "host-memory": 300, "nvme": 600}])
def test_a_simulated_stage_comes_close_to_one_pooled_cache(tiers):
    trace = Trace(workloads.ending_conversations(800, 0), 16)
    pooled = simulation.simulate(trace, 1, {tier: 4 * size for tier, size in tiers.items()})
    routed, blind = (simulation.simulate(trace, 4, tiers, round_robin=flag) for flag in (False, True))
    assert blind.hit_ratio < 0.9 * pooled.hit_ratio < routed.hit_ratio
    assert routed.tokens_imbalance < 1.25
