"""Tenants' limits, holds, expiry and invalidation on the live tree, without a model."""

from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.cache.commands import run
from radixkv.cache.residency import ResidencyFeed
from radixkv.cache.tenants import TenantRules
from radixkv.core.commands import Invalidate, ReleaseHold, Tick, TokenPrefix
from radixkv.core.request import HoldRequest as Hold
from radixkv.core.scope import tenant_id
from radixkv.harness.tree_rig import BLOCK_TOKENS, Rig, sglang_context
from radixkv.policy import Limits

POOL_BLOCKS, TTL_S = 24, 100
A, B = tenant_id("a"), tenant_id("b")


@pytest.fixture(scope="module", autouse=True)
def _context():
    with sglang_context():
        yield


def make_rig():
    limits = {"gpu": {A: Limits(reserved=6), B: Limits(quota=20)}}
    return Rig("radixkv", POOL_BLOCKS, rules=TenantRules({A: "a", B: "b"}, {A: TTL_S}, [], limits))


def prompt(labels):
    return array("q", [label for label in labels for _ in range(BLOCK_TOKENS)] + [0])


def held(rig, tenant, labels):
    """Blocks that would hit, found without counting as a use."""
    return sum(len(node.state.keys) for node in rig.manager.matched_path(TokenPrefix(prompt(labels), tenant)))


def invalidate(rig, tenant, labels):
    run(rig.manager, Invalidate(tenant, prefix=TokenPrefix(prompt(labels), tenant)))


def test_a_ttl_counts_from_the_last_use_and_spares_what_is_held():
    rig = make_rig()
    rig.serve(prompt([1, 2, 3]), namespace="a")
    rig.serve(prompt([7, 8, 9]), namespace="a", holds=[Hold("h", 2 * BLOCK_TOKENS, 300)])
    rig.serve(prompt([1, 2, 3]), namespace="b")
    run(rig.manager, Tick(60))
    rig.serve(prompt([1, 2]), namespace="a")
    seen = []
    for now_s in (99, 110, 170, 301):
        run(rig.manager, Tick(now_s))
        seen.append((held(rig, "a", [1, 2, 3]), held(rig, "a", [7, 8, 9]), held(rig, "b", [1, 2, 3])))
    assert seen == [(3, 3, 3), (2, 2, 3), (0, 2, 3), (0, 0, 3)]


def test_a_hold_outlasts_a_flood_but_yields_to_a_request_that_needs_the_room():
    rig = make_rig()
    rig.serve(prompt([1, 2, 3, 4]), holds=[Hold("h", 3 * BLOCK_TOKENS, 1e9, "gpu")])
    for first in range(10, 30):
        rig.serve(prompt([first] * 7))
    assert held(rig, "", [1, 2, 3, 4]) == 3
    rig.serve(prompt([5] * POOL_BLOCKS))
    assert held(rig, "", [5] * POOL_BLOCKS) == POOL_BLOCKS


def test_a_released_hold_protects_nothing():
    rig = Rig("radixkv", POOL_BLOCKS, "lru")
    rig.serve(prompt([1, 2]), holds=[Hold("h", 2 * BLOCK_TOKENS, 1e9)])
    for first in range(10, 20):
        rig.serve(prompt([first] * 7))
    run(rig.manager, ReleaseHold("h"))
    rig.serve(prompt([9] * 7))
    assert held(rig, "", [1, 2]) == 0


def test_a_prefix_goes_with_all_that_follows_it_back_to_where_another_branch_parts():
    rig = make_rig()
    for tenant, labels in [("a", [1, 2, 3, 4]), ("a", [1, 2, 3, 5]), ("a", [1, 6]), ("b", [1, 2, 3])]:
        rig.serve(prompt(labels), namespace=tenant)
    invalidate(rig, "a", [1, 2, 3])
    assert [held(rig, "a", labels) for labels in ([1, 2, 3, 4], [1, 2, 3, 5], [1, 6])] == [1, 1, 2]
    assert held(rig, "b", [1, 2, 3]) == 3


def test_blocks_in_use_stop_hitting_at_once_and_are_freed_when_their_request_ends():
    rig = make_rig()
    rig.serve(prompt([1, 2, 3]), namespace="a")
    running = rig.scheduler.chunked_req = rig.request(prompt([1, 2]), namespace="a")
    rig.match(running)
    run(rig.manager, Invalidate("a"))
    assert running.skip_radix_cache_insert
    assert rig.serve(prompt([1, 2, 3]), namespace="a") == 0
    rig.cache.unlock(running.lock)
    run(rig.manager, Tick(1))
    assert rig.allocator.available_size() == (POOL_BLOCKS - 3) * BLOCK_TOKENS


steps = st.tuples(
    st.sampled_from(["serve", "serve", "serve", "hold", "wait", "prefix", "tenant"]),
    st.sampled_from("ab"),
    st.lists(st.integers(1, 2), min_size=1, max_size=9),
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(steps, max_size=30))
def test_limits_hold_and_a_watcher_stays_in_step_through_any_mix_of_use_and_deletion(steps):
    rig = make_rig()
    cache, tree = rig.cache, rig.cache.tree_core
    used, feed, view = tree.evictable_device_leaves.shares.used, ResidencyFeed(tree.index, []), set()
    feed.everything()
    for action, tenant, labels in steps:
        before = used[A]
        if action in ("serve", "hold"):
            holds = [Hold(tenant, BLOCK_TOKENS * min(len(labels), 4), rig.manager.now_s + 50)] * (
                action == "hold"
            )
            rig.serve(prompt(labels), namespace=tenant, holds=holds)
            assert tenant == "a" or used[A] >= min(before, 6)
        elif action == "wait":
            run(rig.manager, Tick(rig.manager.now_s + 40))
        else:
            invalidate(rig, tenant, labels) if action == "prefix" else run(rig.manager, Invalidate(tenant))
            assert held(rig, tenant, labels) < (len(labels) if action == "prefix" else 1)
        tree.index.check()
        cache.sanity_check()
        assert used[B] <= 20
        assert used.total() * BLOCK_TOKENS + rig.allocator.available_size() == POOL_BLOCKS * BLOCK_TOKENS
        if moved := feed.changes():
            view -= set(np.frombuffer(moved.gone, np.uint64).tolist())
            view |= set(np.frombuffer(moved.gpu, np.uint64).tolist())
        assert view == {block for node in tree.nodes() for block in node.state.keys[:, 0].tolist()}
