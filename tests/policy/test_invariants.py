"""Random use of tiers and history, checked after every step and against plain reference models."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.policy import BlockTree, History, Signals
from radixkv.shadow.model import CacheModel
from radixkv.shadow.simulator import POLICIES, simulate
from radixkv.shadow.trace import TraceRequest

quick = settings(derandomize=True, max_examples=60, deadline=None)


def ids_of(turns):
    """Each id spells out the turns that lead to it, so it stands for its whole prefix."""
    ids = [1]
    for turn in turns:
        ids.append(ids[-1] * 3 + turn)
    return np.array(ids[1:], np.uint64)


turns = st.lists(st.sampled_from([0, 0, 0, 1, 2]), max_size=12)
signals = st.builds(
    Signals,
    st.sampled_from([None, "tool_use", "end_turn"]),
    st.booleans(),
    st.none() | st.floats(0, 100),
    st.none() | st.integers(0, 500),
)


class SmallHistory(History):
    LIMIT_RUNS, LEAST_BLOCKS, MOST_BLOCKS = 12, 40, 40


def resident(tree, paths):
    return {int(block) for ids in paths for block in ids[: tree.match(ids)]}


def reference_hits(paths, capacity, policy):
    """One entry a block, and a scan of all leaves for each eviction."""
    held, hits = {}, 0  # id: (parent, uses, last request)
    paths = [ids.tolist() for ids in paths]
    for number, path in enumerate(paths):
        hits += sum(block in held for block in path)
        for parent, block in zip([0, *path], path, strict=False):
            held[block] = (parent, held.get(block, (0, 0))[1] + 1, number)
        while len(held) > capacity:
            ranks = {}
            for leaf in held.keys() - {parent for parent, _, _ in held.values()}:
                _, uses, last = held[leaf]
                due = next((n for n in range(number + 1, len(paths)) if leaf in paths[n]), len(paths))
                rank = {"lru": 0, "lfu": uses, "slru": min(uses, 2), "belady": -due}[policy]
                ranks[leaf] = (leaf in path, rank, last)
            del held[min(ranks, key=ranks.get)]
    return hits


@quick
@given(st.lists(turns.map(ids_of), min_size=10, max_size=40), st.integers(0, 30))
def test_one_tier_hits_what_a_block_by_block_model_hits(paths, capacity):
    requests = [TraceRequest(0, ids, 16 * len(ids)) for ids in paths]
    hits = {policy: simulate(requests, {"gpu": capacity}, policy).hit_blocks["gpu"] for policy in POLICIES}
    for policy in ("lru", "lfu", "slru", "belady"):
        assert hits[policy] == reference_hits(paths, capacity, policy), policy
    assert max(hits.values()) == hits["belady"]


@quick
@given(
    st.sampled_from(["lru", "lru-frequency"]),
    st.sampled_from([History, SmallHistory]),
    st.lists(
        st.tuples(st.integers(0, 7), turns, turns, signals, st.floats(-1, 60)), min_size=20, max_size=60
    ),
)
def test_a_tier_reports_exactly_what_it_drops(eviction, kind, steps):
    history = kind(eviction, 20)
    tree = BlockTree(history, 20)
    expected, paths, running, now_s = set(), [], [], 1000.0
    for action, prompt, output, ending, wait_s in steps:
        now_s += wait_s
        ids, added, dropped = ids_of(prompt), [], []
        if action <= 2:
            running.append((prompt, history.begin(ids, now_s, partial=action == 0)))
            added, dropped = ids, tree.insert(ids, running[-1][1])
        elif action == 3 and running:
            prompt, visit = running[len(prompt) % len(running)]
            history.extend(visit, ids := ids_of(prompt + output))
            added, dropped = ids, tree.insert(ids, visit)
        elif action == 4 and running:
            history.finish(running[len(prompt) % len(running)][1], now_s, ending)
        elif action == 5:
            dropped = tree.remove(ids)
            assert tree.match(ids) < len(ids) or not len(ids)
        elif action == 6:
            added, dropped = ids, tree.insert(ids, None)
        elif action == 7:
            history.load(history.dump())
        paths.append(ids)
        expected = (expected | set(map(int, added))) - set(map(int, dropped))
        tree.check()
        history.check()
        assert resident(tree, paths) == expected
        assert tree.used_blocks == len(expected)


@quick
@given(
    st.sampled_from(["lru", "lru-frequency"]),
    st.lists(st.tuples(st.booleans(), turns, turns, signals), min_size=20, max_size=50),
)
def test_host_memory_adds_to_the_gpu_and_running_requests_keep_their_blocks(eviction, steps):
    model = CacheModel({"gpu": 14, "host-memory": 20, "nvme": 25}, eviction, 500)
    gpu, host, _ = model.trees.values()
    paths, running = [], []
    for now_s, (ends, prompt, output, ending) in enumerate(steps):
        if ends and running:
            prompt, request, _ = running.pop(0)
            paths.append(ids_of(prompt + output))
            model.release(request, paths[-1])
            model.finish(request, now_s, ending)
        else:
            paths.append(ids_of(prompt))
            running.append((prompt, model.begin(paths[-1], now_s), gpu.match(paths[-1])))
        for name, tree in model.trees.items():
            tree.check()
            usage = model.usage()[name]
            own_blocks = tree.used_blocks - gpu.used_blocks * (tree is host)
            assert usage.written_blocks - usage.evicted_blocks == usage.used_blocks == own_blocks
        assert model.usage()["host-memory"].used_blocks <= 20
        assert resident(gpu, paths) <= resident(host, paths)
        assert all(gpu.match(ids_of(prompt)) >= held for prompt, _, held in running)
        assert model.lookup(paths[0]).blocks == max(tree.match(paths[0]) for tree in model.trees.values())


@quick
@given(st.lists(turns.map(ids_of), max_size=15), st.integers(0, 60), st.randoms(use_true_random=False))
def test_restore_keeps_what_is_reachable_whatever_the_order(paths, capacity, random):
    history = History("lru-frequency", capacity)
    runs, stored = [], set()
    for number, ids in enumerate(paths):
        if number % 2:
            history.begin(ids, number)
        known = sum(int(block) in stored for block in ids)
        runs.append((int(ids[known - 1]) if known else 0, ids[known:]))
        stored |= set(ids.tolist())
    runs.append((10**15, np.array([10**16], np.uint64)))
    random.shuffle(runs)
    tree = BlockTree(history, capacity)
    dropped = tree.restore(runs).tolist()
    tree.check()
    assert tree.used_blocks == min(capacity, len(stored))
    assert sorted([*dropped, *resident(tree, paths)]) == sorted({10**16, *stored})


def test_the_checkers_notice_damage():
    history = History("lru-frequency", 10)
    tree = BlockTree(history, 10)
    ids = ids_of([0, 1, 2])
    visit = history.begin(ids, 0)
    tree.insert(ids, visit)
    tree.used_blocks += 1
    visit.spans[0][1].ids.pop()
    with pytest.raises(AssertionError, match="each block is held once"):
        tree.check()
    with pytest.raises(AssertionError, match="blocks are counted"):
        history.check()
