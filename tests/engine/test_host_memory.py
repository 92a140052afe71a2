"""Host memory beside the GPU pool, on SGLang's own tree, pools and copies."""

import random
from types import SimpleNamespace

import pytest

from radixkv.cache.base import HOST
from radixkv.cache.commands import run
from radixkv.cache.tenants import TenantRules
from radixkv.config.geometry import ahead_blocks
from radixkv.core.commands import Invalidate, TokenPrefix
from radixkv.core.request import HoldRequest as Hold
from radixkv.core.scope import tenant_id
from radixkv.engine.cuda import has_gpu
from radixkv.harness.tree_rig import BLOCK_TOKENS
from radixkv.policy import Limits
from tests.engine.host_rig import HostRig, cpu_copies, prompt

pytestmark = pytest.mark.skipif(has_gpu(), reason="it needs the CPU's copies, which always end late")

GPU_BLOCKS = 32
A, B = tenant_id("a"), tenant_id("b")


@pytest.fixture(scope="module", autouse=True)
def _copies():
    with cpu_copies():
        yield


def flood(rig, count, blocks=4, first=100, tenant=""):
    prompts = [[label] * blocks for label in range(first, first + count)]
    for labels in prompts:
        rig.ask(labels, tenant)
    return prompts


def held_blocks(rig, prompts):
    return sum(sum(rig.held(labels)) for labels in prompts)


@pytest.mark.parametrize("host_blocks", [16, 32, 64])
def test_the_two_pools_hold_their_sum_less_the_next_victims_and_no_eviction_waits(host_blocks):
    rig = HostRig(GPU_BLOCKS, host_blocks)
    prompts = flood(rig, 40)
    held = held_blocks(rig, prompts)
    assert held >= GPU_BLOCKS + host_blocks - 2 * ahead_blocks(GPU_BLOCKS, host_blocks)
    fitting = prompts[-(held // 4 - 2) :]
    assert [rig.ask(labels) for labels in fitting * 2] == [4] * 2 * len(fitting)
    assert rig.manager.copier.waits == 0


def test_a_request_larger_than_the_standing_copies_waits_in_the_queue_and_not_in_the_eviction():
    rig = HostRig(GPU_BLOCKS, 32)
    prompts = flood(rig, 20)
    large = rig.arrive([1] * 16)
    assert rig.admit(large) is None
    rig.run(large)
    assert rig.manager.copier.waits == 0
    assert [rig.held(labels) for labels in prompts[-8:]] == [(0, 4)] * 4 + [(4, 0)] * 4


@pytest.mark.parametrize(("chunk_blocks", "most_lost"), [(2, 4), (None, 20)])
def test_a_long_cold_prompt_has_room_copied_for_its_first_chunk_alone(chunk_blocks, most_lost):
    rig = HostRig(GPU_BLOCKS, 64)
    rig.scheduler.chunked_prefill_size = chunk_blocks and chunk_blocks * BLOCK_TOKENS
    prompts = flood(rig, 30)
    before = held_blocks(rig, prompts)
    large = rig.arrive([1] * 20)
    rig.step(4)
    assert rig.cache.check_prefetch_progress(large)
    assert most_lost - 4 <= before - held_blocks(rig, prompts) <= most_lost


def test_a_request_takes_the_room_that_the_load_before_it_leaves_in_host_memory():
    rig = HostRig(GPU_BLOCKS, 64)
    prompts = flood(rig, 10, blocks=12)
    first, second = [rig.arrive([*labels, 7]) for labels in prompts if rig.held(labels) == (0, 12)][-2:]
    while rig.admit(first) is None:
        rig.step()
    before = held_blocks(rig, prompts)
    rig.cache.copy_ahead()
    assert rig.admit(second) is None
    rig.end(first)
    assert rig.run(second) == 12
    assert before - held_blocks(rig, prompts) < 6  # copies made beside the load would cost all 12
    assert rig.manager.copier.waits == 0


def test_victims_that_have_their_copies_stay_first_when_a_cheaper_one_turns_up():
    rig = HostRig(GPU_BLOCKS, 32)
    rig.ask([1] * 8)
    oldest = rig.arrive([1] * 8)
    rig.admit(oldest)
    flood(rig, 20)
    rig.scheduler.running_batch.reqs.remove(oldest)
    rig.cache.unlock(oldest.lock)
    index = rig.manager.index
    copied = [node for node in index.outgoing if node.backuped]
    assert copied
    chosen = index.choose_outgoing(index.outgoing_blocks + 8, 0)
    assert chosen[: len(copied)] == copied
    assert chosen[len(copied)].id == oldest.last_node


def test_an_eviction_that_outruns_the_copies_waits_and_loses_nothing_that_fits():
    rig = HostRig(GPU_BLOCKS, 32)
    prompts = flood(rig, 20)
    rig.engine.evict(0, GPU_BLOCKS)
    assert rig.manager.copier.waits > 0
    assert [rig.ask(labels) for labels in prompts[:-6:-1]] == [4] * 5


@pytest.mark.parametrize("store", ["nvme", "remote"])
def test_a_prompt_three_times_as_long_as_host_memory_reaches_a_store_whole(store):
    rig = HostRig(GPU_BLOCKS, 8, store)
    rig.ask(list(range(1, 25)))
    assert len(rig.store.ids) == 24


@pytest.mark.parametrize("store", ["nvme", "remote"])
def test_a_turn_copies_only_its_new_blocks_for_a_store(store, monkeypatch):
    rig, copied = HostRig(GPU_BLOCKS, 8, store), []
    rig.ask([1] * 20)
    back_up = rig.engine.back_up
    monkeypatch.setattr(rig.engine, "back_up", lambda node: (copied.append(len(node.key)), back_up(node)))
    rig.ask([1] * 20 + [2] * 2)
    assert (sum(copied), len(rig.store.ids)) == (2 * BLOCK_TOKENS, 22)


def test_a_hung_write_below_a_victim_without_room_stops_no_eviction():
    rig = HostRig(GPU_BLOCKS, 4, "nvme")
    rig.ask([1] * 20)
    turn = rig.arrive([1] * 20 + [2] * 4)
    rig.admit(turn)
    rig.end(turn)
    rig.step(8)
    assert rig.engine.evict(0, GPU_BLOCKS) == 24
    rig.check()
    rig.settle()
    rig.manager.advance(1)
    assert rig.engine.check() == {"locked_tokens": 0, "leaked_tokens": 0}


def test_a_copy_takes_no_room_from_a_hold_or_from_another_tenants_reserve():
    rules = TenantRules({A: "a", B: "b"}, {}, [], {"host-memory": {A: Limits(reserved=4)}})
    rig = HostRig(GPU_BLOCKS, 12, rules=rules)
    rig.ask([1] * 4, "b", [Hold("h", 4 * BLOCK_TOKENS, 1e9, "host-memory")])
    rig.ask([2] * 4, "a")
    rig.engine.evict(0, GPU_BLOCKS)
    flood(rig, 6, 24, tenant="b")
    assert (rig.held([1] * 4, "b"), rig.held([2] * 4, "a")) == ((0, 4), (0, 4))


@pytest.mark.parametrize("is_aborted", [False, True])
def test_what_a_waiting_request_needs_is_evicted_last_on_both_levels(is_aborted):
    rig = HostRig(GPU_BLOCKS, 32)
    prompts = flood(rig, 12)
    in_host, on_gpu = prompts[0], prompts[5]
    waiting = [rig.arrive([*labels[:3], 7]) for labels in (in_host, on_gpu)]
    flood(rig, 20, first=200)
    assert (rig.held(in_host), rig.held(on_gpu)) == ((0, 3), (3, 0))
    if is_aborted:
        for req in waiting:
            rig.abort(req)
        flood(rig, 20, first=300)
        assert rig.held(in_host) == rig.held(on_gpu) == (0, 0)
    else:
        rig.ask([9] * GPU_BLOCKS)  # a running request comes first
        assert [rig.run(req) for req in waiting] == [3, 3]


def test_finished_copies_are_agreed_on_in_the_managers_exchange_and_only_when_there_are_any(monkeypatch):
    rig, exchanges = HostRig(GPU_BLOCKS, 32, "nvme"), []
    two_alike = SimpleNamespace(all_reduce_min=lambda values: exchanges.append(values) or values)
    rig.manager.ranks.__init__(two_alike, count=2)
    monkeypatch.setattr(rig.cache, "_all_reduce", lambda *_: pytest.fail("SGLang made an exchange too"))
    step, counts = rig.step, []

    def counted_step():
        exchanges.clear()
        step()
        counts.append(len(exchanges))

    monkeypatch.setattr(rig, "step", counted_step)
    prompts = flood(rig, 20)
    assert rig.ask(prompts[0]) == 4
    rig.step()
    rig.step()
    assert (max(counts), counts[-1]) == (1, 0)


@pytest.mark.parametrize("seed", range(12))
def test_no_block_is_wrong_or_lost_through_any_mix_of_requests_copies_and_deletions(seed):
    dice = random.Random(seed)
    limits = {"gpu": {A: Limits(reserved=6), B: Limits(quota=20)}, "host-memory": {A: Limits(reserved=2)}}
    rig = HostRig(
        GPU_BLOCKS,
        [3, 10, 24, 64][seed % 4],
        [None, "nvme", "remote"][seed % 3],
        dice.choice(["lru", "lru-frequency"]),
        TenantRules({A: "a", B: "b"}, {B: 100}, [], limits),
    )
    waiting, running, earlier, hits = rig.scheduler.waiting_queue, rig.scheduler.running_batch.reqs, [[]], 0
    for _ in range(300):
        action = dice.choices(
            ["arrive", "admit", "end", "step", "store", "abort", "evict", "delete", "wait"],
            [20, 30, 20, 20, 4, 1, 2, 1, 1],
        )[0]
        tenant = dice.choice("ab")
        if action == "arrive" and len(waiting) < 5:
            start = dice.choice(earlier)[: dice.randint(0, 24)]
            earlier.append((start + dice.choices(range(1, 4), k=dice.randint(1, 10)))[:18])
            holds = [Hold(tenant, BLOCK_TOKENS, rig.manager.now_s + 50)] * (dice.random() < 0.1)
            rig.arrive(earlier[-1], tenant, holds)
        elif action == "admit" and waiting:
            hits += rig.admit(dice.choice(waiting)) or 0
        elif action == "end" and running:
            rig.end(dice.choice(running))
        elif action == "step":
            rig.step()
        elif action == "store" and rig.store:
            rig.store.finish()
        elif action == "abort" and waiting:
            rig.abort(dice.choice(waiting))
        elif action == "evict":
            level, blocks = dice.randrange(2), dice.randint(1, GPU_BLOCKS)
            evictable = rig.engine.evictable_blocks
            assert rig.engine.evict(level, blocks) >= min(blocks, evictable) or level == HOST
        elif action == "delete" and earlier[-1]:
            run(rig.manager, Invalidate(tenant, prefix=TokenPrefix(prompt(earlier[-1]), tenant)))
        elif action == "wait":
            rig.manager.advance(rig.manager.now_s + 60)
        rig.check()
    for req in list(running):
        rig.end(req)
    for _ in range(20):
        for req in list(waiting):
            if rig.admit(req) is not None:
                rig.end(req)
        rig.settle()
    assert not waiting
    rig.settle()
    rig.check()
    assert hits
    assert rig.engine.check() == {"locked_tokens": 0, "leaked_tokens": 0}
    assert not rig.tree.index.resumed
    assert not any(node.state.wanted for node in rig.tree.nodes())
