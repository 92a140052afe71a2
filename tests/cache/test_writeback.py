"""Writing down, with a fake clock and no SGLang."""

import subprocess
import sys

from radixkv.cache.base import HOST
from radixkv.cache.writeback import POINT_DELAY_S
from radixkv.core.request import HoldRequest
from radixkv.core.scope import Selector
from tests.cache.fakes import WITH_STATES, Rank, on_two_ranks

TURN = list(range(1, 21))


def finish_writes(rank):
    for tier in rank.tiers:
        for write in tier.writes:
            if not write.done:
                write.finish()
    rank.manager.poll()


def after(rank, seconds):
    rank.manager.poll()
    rank.manager.advance(rank.manager.now_s + seconds)
    finish_writes(rank)
    finish_writes(rank)
    return rank.tier.written_points


def test_the_manager_needs_neither_torch_nor_sglang():
    code = "import sys, radixkv.cache.commands; print({'torch', 'sglang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_write_locks_its_path_until_it_ends():
    rank = Rank()
    last = rank.compute([1, 2, 3])
    rank.manager.poll()
    assert (len(rank.tier.ids), last.locks) == (3, 1)
    finish_writes(rank)
    rank.assert_nothing_is_lost()


def test_nothing_is_written_before_its_copy_from_the_gpu_has_ended():
    rank = Rank()
    last = rank.compute([1, 2, 3])
    last.parent.write_through_pending_id = 7
    rank.manager.poll()
    assert not rank.tier.ids
    last.parent.write_through_pending_id = None
    rank.manager.poll()
    assert len(rank.tier.ids) == 3


def test_a_hung_disk_locks_at_most_half_of_host_memory():
    rank = Rank(host_blocks=64)
    for first in range(7):
        rank.compute([100 + first, *range(7)])
    rank.manager.poll()
    assert len(rank.tier.writes) == 4
    rank.clock.sleep(1)
    rank.manager.poll()
    assert not rank.writeback.frees_room_soon
    finish_writes(rank)
    assert len(rank.tier.writes) == 7


def test_memory_only_and_invalidated_blocks_are_never_written():
    rank = Rank()
    rank.compute([1, 2, 3], memory_only=True)
    rank.manager.poll()
    rank.compute([4, 5, 6])
    rank.manager.invalidate(Selector())
    rank.manager.poll()
    assert not rank.tier.ids


def test_a_rank_with_nothing_to_write_holds_the_same_lock_as_one_that_writes():
    def script(rank, index):
        if index:
            rank.store([1, 2, 3])
        last, locks = rank.compute([1, 2, 3]), []
        for step in (rank.manager.poll, rank.manager.poll, lambda: finish_writes(rank)):
            step()
            locks.append(last.locks)
        return locks

    assert on_two_ranks(script)[0] == [[1, 1, 0]] * 2


def test_the_point_at_a_requests_end_waits_and_a_chunks_is_never_written():
    rank = Rank(WITH_STATES)
    rank.compute(TURN, points=[4, 20])
    assert after(rank, POINT_DELAY_S - 1) == []
    assert after(rank, 2) == [20]
    rank.assert_nothing_is_lost()


def test_the_next_turn_makes_a_waiting_point_needless():
    rank = Rank(WITH_STATES, host_blocks=128)
    rank.compute(TURN, points=[20])
    after(rank, 30)
    rank.compute([*TURN, *range(100, 120)], points=[40])
    assert after(rank, 2 * POINT_DELAY_S) == [40]


def test_a_fork_or_a_hold_has_the_point_at_or_above_it_written_at_once():
    rank = Rank(WITH_STATES, host_blocks=128)
    rank.compute(TURN, points=[4, 20])
    rank.compute([*TURN[:6], *range(100, 120)], points=[26])
    assert after(rank, 1) == [4]
    rank.compute(list(range(200, 220)), points=[3, 20], holds=(HoldRequest("h", 3, 1e9),))
    assert after(rank, 1) == [4, 3]


def test_a_shared_tier_gets_every_point_at_once_and_no_kv_beyond_the_last():
    rank = Rank(WITH_STATES, tiers=["nvme", "remote"])
    rank.compute(TURN, points=[16])
    after(rank, 1)
    assert [(tier.written_points, len(tier.ids)) for tier in rank.tiers] == [([], 16), ([16], 17)]


def test_points_wait_no_longer_when_they_crowd_host_memory_or_the_cache_settles():
    rank = Rank(WITH_STATES)
    for length in range(1, 6):
        rank.compute([100 * length] * length, points=[length])
    assert after(rank, 1) == [1]
    rank.manager.settle(0.01)
    assert rank.tier.written_points == [1, 2, 3, 4, 5]


def test_an_eviction_passes_over_a_waiting_point_and_makes_it_due():
    rank = Rank(WITH_STATES)
    index = rank.manager.index
    waiting = rank.compute(TURN, points=[20])
    after(rank, 1)
    other = rank.compute([100], points=[1], memory_only=True)
    for node in (waiting, other):
        index.update(node, node.parent, False, True, False, False)
    assert index.victim(HOST, 1) is other
    assert after(rank, 1) == [20]
    assert index.victim(HOST, 1) is waiting
