"""What History remembers, for how long, and across a restart."""

import os
import subprocess
import sys

import numpy as np
import pytest

from radixkv.policy import BlockTree, History, Signals, WriteBudget, reuse
from radixkv.shadow.model import CacheModel
from radixkv.shadow.simulator import replay
from radixkv.traces.workloads import scans


def path(*ids):
    return np.array(ids, np.uint64)


@pytest.mark.parametrize("eviction", ["lru", "lru-frequency"])
def test_a_miss_is_explained(eviction):
    history = History(eviction, 10)
    history.begin(path(1, 2, 3), 0)
    assert history.explain(path(9), 0) == "new"
    assert history.explain(path(1, 2, 3, 4), 3) == "new"
    assert history.explain(path(1, 2, 3, 4), 1) == "evicted"
    assert history.explain(path(1, 2, 8), 2) == "diverged"
    history.begin(path(1, 2, 8), 1)
    history.begin(path(1, 2, 7), 2)
    assert history.explain(path(1, 2, 6), 2) == "diverged"
    history.clear()
    assert history.explain(path(1, 2, 3), 0) == "new"


def test_a_long_conversation_with_a_side_branch_at_every_turn_stays_a_few_spans():
    history = History("lru-frequency", 1000)
    for turn in range(1, 300):
        prompt = np.arange(1, 3 * turn, dtype=np.uint64)
        visit = history.begin(prompt, turn)
        history.extend(visit, np.append(prompt, path(10**6 + turn)))
        history.finish(visit, turn + 0.5, Signals("end_turn"))
        assert [end for end, _ in visit.spans] == [len(prompt), len(prompt) + 1]


@pytest.mark.parametrize("blocks", [1, 50])
def test_memory_is_bounded_and_keeps_shared_prefixes_and_a_sample_of_old_visits(blocks):
    class Small(History):
        LIMIT_RUNS, LEAST_BLOCKS, MOST_BLOCKS = 200, 4000, 4000

    history = Small("lru-frequency", 10)
    for question in range(4):
        history.begin(path(1, 2, 3, 10 + question), 0)
    prompts = np.arange(100, 100 + 300 * blocks, dtype=np.uint64).reshape(300, blocks)
    for ids in prompts:
        history.begin(ids, 1)
        history.check()
    known = [history.explain(ids, 0) == "evicted" for ids in prompts]
    assert history.remembered_blocks <= 4000
    assert all(known[-60:])
    assert 5 <= sum(known[:128]) <= 8
    assert history.explain(path(1, 2, 3), 2) == "evicted"


def test_counts_and_what_was_learned_survive_a_restart():
    requests = scans(1800, seed=1)
    before = CacheModel({"gpu": 1000}, "lru-frequency")
    replay(requests[:1490], before)
    after = CacheModel({"gpu": 1000}, "lru-frequency")
    after.history.load(before.history.dump())
    np.testing.assert_allclose(
        after.history.table.waited_s, before.history.table.counts(before.history.now_s)[1]
    )

    # Ten requests for the working set, and then a scan. Only the dump says that they were popular.
    cold = CacheModel({"gpu": 1000}, "lru-frequency")
    for model in (cold, after):
        replay(requests[1490:], model)
    kept = [sum(model.lookup(r.ids).blocks > 0 for r in requests[1490:1500]) for model in (cold, after)]
    assert kept[1] >= kept[0] + 3


@pytest.mark.parametrize("saved_by", ["lru", "lru-frequency"])
@pytest.mark.parametrize("loaded_by", ["lru", "lru-frequency"])
def test_a_disk_is_reopened_in_the_order_of_use(saved_by, loaded_by):
    before = History(saved_by, 4)
    for time_s, first in enumerate([20, 10, 30]):
        before.begin(path(first, first + 1), time_s)
    after = History(loaded_by, 4)
    after.load(before.dump())
    runs = [(0, path(first, first + 1)) for first in (10, 20, 30, 40)]
    assert BlockTree(after, 4).restore(runs).tolist() == [40, 41, 20, 21]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a saved"),
        (lambda data: b"x" + data, "not a saved"),
        (lambda data: data[:8] + b"\x07" + data[9:], "version 7"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + b"\xff", "damaged"),
    ],
)
def test_an_unreadable_dump_is_refused_and_changes_nothing(damage, message):
    history = History("lru-frequency", 10)
    history.begin(path(1, 2), 0)
    with pytest.raises(ValueError, match=message):
        history.load(damage(history.dump()))
    assert history.remembered_blocks == 2


def test_what_only_one_rank_does_leaves_the_others_in_step():
    plain, busy = History("lru-frequency", 500), History("lru-frequency", 500)
    disk, budget = BlockTree(busy, 300), WriteBudget(busy, 300, 1)
    for request in scans(200, seed=1):
        disk.insert(request.ids, None)
        busy.explain(request.ids, 0)
        busy.dump()
        plain.begin(request.ids, request.time_s)
        visit = busy.begin(request.ids, request.time_s)
        budget.served(visit, 0, 0)
        budget.admit(visit, 0, len(request.ids), request.time_s)
    assert busy.dump() == plain.dump()
    assert np.array_equal(busy.table.scores, plain.table.scores)


def test_separate_processes_decide_alike():
    script = """
import hashlib
from radixkv.policy import BlockTree, History
from radixkv.traces.workloads import shifting_popularity
history, evictions = History("lru-frequency", 500), hashlib.sha256()
tree = BlockTree(history, 500)
for request in shifting_popularity(1500, 1):
    visit = history.begin(request.ids, request.time_s)
    evictions.update(tree.insert(request.ids, visit).tobytes())
    history.finish(visit, request.time_s, request.signals._replace(stop="end_turn"))
print(evictions.hexdigest(), hashlib.sha256(history.dump()).hexdigest())
"""
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments)
    assert first == second


def test_an_unknown_policy_is_named():
    with pytest.raises(ValueError, match="'mru'; choose from lru, lru-frequency"):
        History("mru", 10)


def test_learning_reads_a_bounded_part_of_the_ledger_at_each_visit_and_loses_no_count(monkeypatch):
    history, read, versions = History("lru-frequency", 1000), [], []
    table, tally = history.table, reuse.tally
    monkeypatch.setattr(reuse, "_STEP_WAITS", 256)
    monkeypatch.setattr(reuse, "_HALF_LIFE_VISITS", float("inf"))
    monkeypatch.setattr(reuse, "tally", lambda *args: read.append(len(args[1])) or tally(*args))
    reused, close = [], table.close

    def note_reuse(mark, blocks, now_s, **outcome):
        reused.append(blocks * mark.unit * outcome["reused"])
        close(mark, blocks, now_s, **outcome)

    monkeypatch.setattr(table, "close", note_reuse)
    for number in range(3000):
        read.clear()
        history.begin(np.array([1 + number // 2], np.uint64), number)
        assert number < 300 or sum(read) <= 256
        versions.append(table.version)
    assert versions[-1] > versions[-200]
    assert table.counts(3000)[0].sum() == pytest.approx(sum(reused))
