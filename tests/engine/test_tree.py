"""The live tree, without a model."""

from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from radixkv.cache.base import path_to
from radixkv.core import keys
from radixkv.engine.scheduler.tree import FULL
from radixkv.harness.tree_rig import BLOCK_TOKENS, Rig, sglang_context

POOL_BLOCKS = 24


@pytest.fixture(scope="module", autouse=True)
def _context():
    with sglang_context():
        yield


def prompt(labels):
    return array("q", [label for label in labels for _ in range(BLOCK_TOKENS)] + [0])


def check(rig):
    tree = rig.cache.tree_core
    tree.index.check()
    rig.cache.sanity_check()
    on_gpu = sum(len(node.key) for node in tree.nodes() if not node.evicted)
    assert on_gpu + rig.allocator.available_size() == POOL_BLOCKS * BLOCK_TOKENS


paths = st.lists(st.integers(1, 3), min_size=1, max_size=10)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(paths | st.integers(1, 8), max_size=30), st.sampled_from(["lru", "lru-frequency"]))
def test_keys_follow_tokens_and_no_slot_is_lost_through_any_splits_and_evictions(steps, eviction):
    rig = Rig("radixkv", POOL_BLOCKS, eviction)
    tree, namespace = rig.cache.tree_core, keys.digest(b"", "", None, None)
    for step in steps:
        if isinstance(step, int):
            wanted = min(step * BLOCK_TOKENS, rig.cache.evictable_size())
            assert rig.cache.evict(EvictParams(num_tokens=wanted)).num_tokens_evicted == wanted
        else:
            rig.serve(prompt(step))
            assert rig.serve(prompt(step)) == len(step) * BLOCK_TOKENS
        check(rig)
        for node in tree.nodes():
            tokens = sum((above.key.token_ids for above in path_to(node)), array("q"))
            assert (
                node.state.keys == keys.chain(namespace, tokens, BLOCK_TOKENS)[-len(node.state.keys) :]
            ).all()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(paths, min_size=1, max_size=8), st.lists(st.integers(1, 6), max_size=12))
def test_host_eviction_frees_exactly_what_is_asked_from_the_leaves(stored, evictions):
    rig = Rig("radixkv", POOL_BLOCKS)
    tree = rig.cache.tree_core
    tree.set_hicache_enabled()
    for path in stored:
        key = RadixKey(prompt(path)[:-1])
        tree.insert_host(tree.root_node.id, key, torch.arange(len(key)), [])
    for blocks in evictions:
        held = sum(len(node.key) for node in tree.nodes())
        result = tree.drive_host_eviction(FULL, blocks * BLOCK_TOKENS)
        assert sum(map(len, result.host_frees.pop(FULL, []))) == min(held, blocks * BLOCK_TOKENS)
        check(rig)


def test_a_locked_prefix_is_never_evicted():
    rig = Rig("radixkv", POOL_BLOCKS)
    rig.serve(prompt([1, 2, 3]))
    running = rig.request(prompt([1, 2]))
    rig.match(running)
    assert rig.cache.evict(EvictParams(num_tokens=1000)).num_tokens_evicted == BLOCK_TOKENS
    assert rig.serve(prompt([1, 2, 3])) == 2 * BLOCK_TOKENS


def test_key_parts_do_not_run_together():
    parts = [("ab", "c"), ("a", "bc"), ("abc", ""), ("abc", None), (None, "abc"), ("abc",)]
    assert len({keys.digest(*part) for part in parts}) == len(parts)


def test_keys_are_the_same_in_every_release():
    """Stored blocks are found by these."""
    assert (
        keys.chain(keys.digest("a"), array("q", range(32)), 16)[-1].tobytes().hex()
        == "3bbfe0e2bf7f4dde9be3acec7f38dbaf"
    )
