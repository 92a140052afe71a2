"""The modelled cache for a model with states: a prefix is usable only at a resume point."""

import math
import random

import numpy as np
import pytest

from radixkv.bench.policy.resume_points import compare
from radixkv.core import keys
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.policy import Signals
from radixkv.shadow.model import CacheModel
from radixkv.shadow.points import memory_bytes_per_token, point_pools
from radixkv.shadow.simulator import simulate
from radixkv.traces.request import TraceRequest, chain

# A point can lie after every fourth block, and takes the room of 5 blocks.
STATES = KvLayout(16, (Part(KV, 100), Part("state", point_bytes=7000)), point_grid_tokens=64)
TIERS = {"gpu": 1000, "nvme": 1000}


def path(*stretches):
    """Ids for stretches of (label, blocks)."""
    return chain(np.array([ord(label) for label, blocks in stretches for _ in range(blocks)], np.uint64))


def serve(model, now_s, *prompt, output=(), **options):
    hit = model.lookup(path(*prompt)[: options.get("reusable_blocks")])
    running = model.begin(path(*prompt), now_s, **options)
    model.release(running, path(*prompt, *output))
    model.finish(running, now_s, Signals())
    return hit.blocks, hit.no_resume_point


def on_disk(model):
    usage = model.usage()["nvme"]
    return usage.used_points, usage.used_blocks


@pytest.fixture(params=["lru", "lru-frequency"])
def new_model(request):
    return lambda tiers=TIERS, *more, **options: CacheModel(
        tiers, request.param, *more, layout=STATES, **options
    )


def test_the_next_turn_resumes_at_the_outputs_end_or_else_at_the_prompts(new_model):
    model = new_model()
    assert serve(model, 0, ("p", 10), output=[("o", 7)]) == (0, 0)
    assert serve(model, 1, ("p", 10), ("o", 7), ("q", 4)) == (16, 1)
    assert serve(model, 2, ("p", 10), ("x", 9)) == (8, 2)


def test_a_point_is_left_before_a_templates_last_tokens(new_model):
    model = new_model()
    serve(model, 0, ("p", 11), ("t", 1), prompt_tokens=12 * 16 + 2)
    assert [model.lookup(path(("p", 11), (label, 1), ("q", 4))).blocks for label in "tx"] == [12, 8]


def test_the_second_request_to_fork_hits(new_model):
    model = new_model()
    hits = [serve(model, 0, ("s", 14), (label, 9)) for label in "abc"]
    assert hits == [(0, 0), (0, 14), (12, 2)]
    assert on_disk(model) == (1, 12 + 5), "a fork is written at once, with only the KV that leads to it"


def test_a_prompt_that_ends_on_its_point_hits_once_it_has_forked_before_it(new_model):
    model = new_model()
    assert [serve(model, 0, ("p", 12), reusable_blocks=11)[0] for _ in range(3)] == [0, 0, 8]


def test_only_the_last_turn_of_a_fast_conversation_is_written(new_model):
    waiting, eager = new_model(), new_model(point_wait_s=0)
    for model in (waiting, eager):
        for turn in range(1, 7):
            assert serve(model, 20 * turn, ("c", 8 * turn - 4), output=[("c", 4)])[0] == 8 * (turn - 1)
    assert on_disk(waiting) == (0, 0)
    serve(waiting, 181, ("z", 1))
    assert on_disk(waiting) == (2, 48 + 2 * 5)
    assert on_disk(eager) == (12, 48 + 12 * 5)


def test_a_point_that_two_requests_go_on_from_is_written_at_once(new_model):
    model = new_model()
    serve(model, 0, ("d", 8))
    serve(model, 1, ("d", 8), ("a", 8))
    assert on_disk(model) == (0, 0)
    serve(model, 2, ("d", 8), ("b", 8))
    assert on_disk(model) == (1, 8 + 5)


def test_a_full_pool_of_points_strands_kv(new_model):
    model = new_model({"gpu": 1000}, points={"gpu": 2})
    for now_s, label in enumerate("abc"):
        serve(model, now_s, (label, 8))
    assert [model.lookup(path((label, 8))) for label in "ac"] == [({"gpu": 0}, 8), ({"gpu": 8}, 0)]


def test_superseded_points_leave_memory_first():
    model = CacheModel({"gpu": 1000}, "lru-frequency", layout=STATES, points={"gpu": 2})
    serve(model, 0, ("a", 8))
    for turn in range(1, 6):
        serve(model, turn, ("c", 8 * turn))
    assert model.lookup(path(("a", 8))).blocks == 8


def test_a_point_that_leaves_memory_with_its_kv_is_written_early(new_model):
    model = new_model({"gpu": 10, "nvme": 100})
    serve(model, 0, ("a", 8))
    serve(model, 1, ("b", 8))
    assert model.usage()["gpu"].used_points == 1
    assert model.lookup(path(("a", 8))).tiers == {"gpu": 2, "nvme": 6}
    model.clear()
    assert model.lookup(path(("a", 8))) == ({"gpu": 0, "nvme": 0}, 0)


def test_a_tight_budget_pays_for_points_too(new_model):
    model = new_model({"gpu": 10, "nvme": 8640}, 1, sustained=True)  # a block every 10 s
    for number in range(100):
        serve(model, 30 * number, (chr(100 + number), 8))
    points, blocks = on_disk(model)
    assert blocks == 13 * points
    assert 250 < blocks <= 300 + 13


@pytest.mark.parametrize("seed", range(4))
def test_a_hit_always_ends_at_a_point_whose_pieces_are_all_there(new_model, seed):
    pick, points = random.Random(seed), {"gpu": 2, "host-memory": 4}
    model = new_model({"gpu": 40, "host-memory": 70, "nvme": 150}, points=points)
    for number in range(300):
        prompt = [(pick.choice("abc"), pick.choice([3, 6])) for _ in range(pick.randint(1, 4))]
        hit, _ = serve(model, 15 * number, *prompt, output=[("a", 3)])
        assert hit % 4 == 0
        usage, disk = model.usage(), model.trees["nvme"]
        assert all(usage[tier].used_points <= most for tier, most in points.items())
        stored = disk.all_ids()
        assert usage["nvme"].used_points == np.isin(keys.point_ids(stored), stored).sum() // 2
        disk.check()
    model.write_points(math.inf)
    assert model.usage()["nvme"].evicted_blocks


def test_memory_is_split_as_sglang_splits_it():
    assert point_pools(STATES, {"gpu": 875, "nvme": 875}) == {"gpu": 180}
    assert memory_bytes_per_token(STATES) == 190
    windows = KvLayout(16, (Part(KV, 100), Part("window", point_bytes=128 * 50, window_tokens=128)))
    assert point_pools(windows, {"gpu": 80}) == {"gpu": 8}
    assert memory_bytes_per_token(windows) == 140


def test_with_lookahead_a_block_needs_the_token_after_it():
    layout = KvLayout(16, (Part(KV, 100),), lookahead_tokens=1)
    for tokens, blocks in ((64, 3), (65, 4)):
        requests = [TraceRequest(time_s, path(("p", 4)), tokens) for time_s in (0, 1)]
        assert simulate(requests, {"gpu": 100}, "lru", layout=layout).hit_blocks == {"gpu": blocks}


def test_the_benchmark_charges_hicache_for_every_turns_point():
    requests = [TraceRequest(10 * turn, path(("c", 4 * turn)), 64 * turn + 10) for turn in range(1, 6)]
    stock, ours = compare(requests, STATES, {"gpu": 100, "host-memory": 200, "nvme": 400})
    assert stock == (40 / 60, 20 * 1600 + 5 * 7000)
    assert ours == (40 / 60, 20 * 1600 + 7000)
