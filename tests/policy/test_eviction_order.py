"""What a tier keeps and drops, from a cold start and after learning."""

import itertools

import numpy as np
import pytest

from radixkv.policy import BlockTree, History, Policy, Signals


class Tier:
    def __init__(self, capacity, eviction="lru-frequency", step_s=0.05):
        self.history = History(eviction, capacity)
        self.tree = BlockTree(self.history, capacity)
        self.now_s, self.step_s = 1.8e9, step_s
        self._ids = itertools.count(1)

    def blocks(self, count, after=()):
        return np.array([*after, *itertools.islice(self._ids, count)], np.uint64)

    def serve(self, prompt, output_blocks=0, **signals):
        self.now_s += self.step_s
        visit = self.history.begin(prompt, self.now_s)
        self.tree.insert(prompt, visit)
        answered = self.blocks(output_blocks, after=prompt)
        self.history.extend(visit, answered)
        self.tree.insert(answered, visit)
        self.history.finish(visit, self.now_s + self.step_s / 2, Signals(**signals))
        return answered

    def flood(self, prompts, blocks, **signals):
        return [self.serve(self.blocks(blocks), **signals) for _ in range(prompts)]

    def holds(self, ids):
        return self.tree.match(ids) == len(ids)


@pytest.mark.parametrize("earlier_requests", [0, 400])
@pytest.mark.parametrize("question_blocks", [0, 1, 6])
@pytest.mark.parametrize(("capacity", "step_s"), [(100, 0.05), (500, 0.05), (128, 2), (128, 300)])
def test_a_system_prompt_survives_a_flood_that_lru_loses_it_to(
    capacity, step_s, question_blocks, earlier_requests
):
    kept = {}
    for eviction in ("lru", "lru-frequency"):
        tier = Tier(capacity, eviction, step_s)
        tier.flood(earlier_requests, 10)
        system = tier.blocks(30)
        for _ in range(5):
            tier.serve(tier.blocks(question_blocks, after=system), output_blocks=1, stop="length")
        tier.flood(40, capacity // 4, stop="length")
        kept[eviction] = tier.tree.match(system)
    assert kept == {"lru": 0, "lru-frequency": 30}


def test_among_conversations_a_new_server_does_not_keep_an_abandoned_prefix_on_trust():
    tier = Tier(400)
    abandoned = tier.blocks(100)
    for _ in range(4):
        tier.serve(tier.blocks(2, after=abandoned), stop="length")
    for _ in range(8):
        talks = [tier.blocks(60) for _ in range(4)]
        for _ in range(6):
            talks = [tier.serve(tier.blocks(4, after=talk), stop="length") for talk in talks]
    assert not tier.tree.match(abandoned)
    assert all(map(tier.holds, talks))


@pytest.mark.parametrize("hot_requests", [0, 300])
def test_prompts_that_never_return_go_oldest_first(hot_requests):
    tier = Tier(110)
    system = tier.blocks(10)
    for _ in range(hot_requests):
        tier.serve(tier.blocks(2, after=system))
    prompts = tier.flood(30, 20)
    assert [tier.holds(prompt) for prompt in prompts] == [False] * 25 + [True] * 5


def test_frequency_is_remembered_after_eviction():
    tier = Tier(60)
    system = tier.blocks(20)
    for held_before in (False, False, False, True):
        assert tier.holds(system) == held_before
        tier.serve(tier.blocks(5, after=system))
        tier.flood(10, 20)


def test_an_answer_that_the_next_turn_drops_goes_before_older_blocks():
    tier = Tier(60)
    older = tier.serve(tier.blocks(20))
    prompt = tier.blocks(10)
    reasoning = tier.serve(prompt, output_blocks=15)
    next_turn = tier.serve(tier.blocks(15, after=prompt))
    tier.serve(tier.blocks(15))
    assert (tier.tree.match(reasoning), tier.holds(older), tier.holds(next_turn)) == (10, True, True)


def test_an_ended_conversation_goes_first_and_leaves_its_system_prompt():
    tier = Tier(80)
    system = tier.blocks(10)
    others = [tier.serve(tier.blocks(10, after=system)) for _ in range(3)]
    ended = tier.serve(tier.blocks(30, after=system), output_blocks=10, ended=True)
    tier.serve(tier.blocks(40))
    assert tier.tree.match(ended) == 10
    assert all(map(tier.holds, others))


def test_a_promise_to_return_holds_until_it_is_overdue():
    tier = Tier(100)
    promised = tier.serve(tier.blocks(30), returns_in_s=10)
    tier.flood(40, 25)
    assert tier.holds(promised)
    tier.now_s += 120
    tier.flood(4, 25)
    assert tier.tree.match(promised) == 0


def test_a_distant_return_goes_before_older_blocks():
    tier = Tier(60)
    older = tier.serve(tier.blocks(30))
    distant = tier.serve(tier.blocks(30), returns_in_s=86_400)
    tier.serve(tier.blocks(30))
    assert (tier.holds(older), tier.tree.match(distant)) == (True, 0)


@pytest.mark.parametrize("returns_in_s", [-1, float("nan"), float("inf"), 0, 1e300])
def test_a_senseless_hint_does_no_harm(returns_in_s):
    tier = Tier(50)
    prompt = tier.blocks(10)
    for _ in range(100):
        prompt = tier.serve(tier.blocks(1, after=prompt[:30]), returns_in_s=returns_in_s, stop="odd")
    tier.tree.check()
    assert tier.holds(prompt)
    assert np.isfinite(tier.history.table.scores).all()


def test_a_tool_call_outlasts_a_finished_turn_from_the_start():
    tier = Tier(60)
    waiting = tier.serve(tier.blocks(30), stop="tool_use")
    answered = tier.serve(tier.blocks(30), stop="end_turn")
    tier.serve(tier.blocks(30))
    assert (tier.holds(waiting), tier.tree.match(answered)) == (True, 0)


def test_what_a_stop_reason_means_is_learned_even_against_the_prior():
    tier = Tier(200, step_s=1)
    returning, hits = [], []
    for _ in range(300):
        returning.append(tier.serve(tier.blocks(10), stop="end_turn"))
        tier.flood(2, 10, stop="tool_use")
        if len(returning) > 12:
            hits.append(tier.holds(returning[0]))
            tier.serve(tier.blocks(1, after=returning.pop(0)), stop="length")
    assert not any(hits[:10])
    assert np.mean(hits[-100:]) > 0.9


def test_a_loop_larger_than_the_tier_still_hits():
    hits = {}
    for eviction in ("lru", "lru-frequency"):
        tier = Tier(300, eviction, step_s=1)
        prompts = [tier.blocks(10) for _ in range(40)]
        hits[eviction] = 0
        for prompt in prompts * 25:
            hits[eviction] += tier.holds(prompt)
            tier.serve(prompt)
    assert hits["lru"] == 0
    assert hits["lru-frequency"] > 500


@pytest.fixture(params=["lru", "lru-frequency"])
def queued(request):
    """A policy and the marks of four one-off prompts, oldest first."""
    history = History(request.param, 100)
    marks = [history.begin(np.array([n], np.uint64), 100.0 + n).spans[0][1] for n in range(1, 5)]
    return history, Policy(history), marks


def test_a_leaf_added_again_keeps_its_place(queued):
    _, policy, marks = queued
    for handle, mark in zip("abcd", [marks[1], marks[0], marks[0], None], strict=True):
        policy.add(handle, mark)
    policy.discard("absent")
    assert policy.pop() == "d"
    first = policy.pop()
    policy.add(first, marks[0])
    assert [policy.pop() for _ in range(4)] == [first, *({"b", "c"} - {first}), "a", None]


def test_a_partition_is_evicted_on_its_own(queued):
    _, policy, marks = queued
    for handle, mark in enumerate(marks):
        policy.add(handle, mark, partition=handle % 2)
    assert [policy.pop(1), policy.pop(), policy.pop(1), policy.pop(1), len(policy)] == [1, 0, 3, None, 1]


def test_a_lease_defers_a_leaf_until_it_ends_but_never_starves_a_request(queued):
    history, policy, marks = queued
    for handle, until_s in enumerate([150, 900, 0, 0]):
        policy.add(handle, marks[handle], leased_until_s=until_s)
    assert policy.pop() == 2
    history.begin(np.array([], np.uint64), 151)
    assert [policy.pop() for _ in range(4)] == [0, 3, 1, None]
