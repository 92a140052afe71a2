"""Choosing and restoring, with a fake clock and no SGLang."""

import pytest

from radixkv.core.scope import Selector, tenant_id
from tests.cache.fakes import WITH_STATES, Rank, on_two_ranks

PROMPT = list(range(1, 12))  # ten blocks can be reused


def stored(points=(), **options):
    rank = Rank(**options)
    rank.store(PROMPT, points)
    return rank


def teach_prefill(rank, seconds_per_token):
    for _ in range(2):
        rank.manager.prefill_cost.observe([(0, 100)], 100 * seconds_per_token)


def test_requests_for_one_prefix_share_one_read():
    rank = stored()
    requests = [rank.arrive(PROMPT), rank.arrive([*PROMPT[:6], 99, 99])]
    assert not any(map(rank.ready, requests))
    rank.tier.finish_reads()
    assert all(map(rank.ready, requests))
    assert [rank.usable(request) for request in requests] == [10, 6]
    assert (len(rank.tier.reads), rank.tier.restores.shared) == (1, 1)
    for request in requests:
        rank.restorer.end(request.rid)
    rank.assert_nothing_is_lost()


def test_a_late_read_keeps_its_pages_until_it_returns():
    rank = stored()
    request = rank.arrive(PROMPT)
    rank.tier.reads[0].blocks = 3
    assert not rank.ready(request)
    rank.clock.sleep(2.1)
    assert rank.ready(request)
    assert (rank.usable(request), request.radixkv.miss_reason) == (3, "deadline")
    rank.restorer.end(request.rid)
    rank.manager.poll()
    assert rank.engine.free_blocks == 64 - 10
    rank.tier.finish_reads()
    rank.manager.poll()
    assert rank.usable(request) == 3
    rank.assert_nothing_is_lost()


def test_a_long_read_goes_on_while_it_moves_and_so_does_one_behind_it():
    rank = stored()
    rank.store([50, 51, 52])
    requests = [rank.arrive(PROMPT), rank.arrive([50, 51, 52])]
    for blocks in range(1, 10):
        rank.tier.reads[0].blocks = blocks
        rank.clock.sleep(1.9)
        assert not any(map(rank.ready, requests))
    rank.tier.finish_reads()
    assert all(map(rank.ready, requests))
    assert [rank.usable(request) for request in requests] == [10, 2]


def test_a_short_read_gives_its_verified_blocks_and_names_the_cause():
    rank = stored()
    request = rank.arrive(PROMPT)
    rank.tier.reads[0].blocks = 4
    rank.tier.reads[0].finish("corrupt")
    assert rank.ready(request)
    assert (rank.usable(request), rank.restorer.restored(request.rid)) == (4, (0, 4))
    assert request.radixkv.miss_reason == "corrupt"
    rank.restorer.end(request.rid)
    rank.manager.poll()
    rank.assert_nothing_is_lost()


@pytest.mark.parametrize(("tenant", "usable"), [("", 0), ("another", 10)])
def test_a_read_that_an_invalidation_overtakes_never_reaches_the_tree(tenant, usable):
    rank = stored()
    request = rank.arrive(PROMPT)
    rank.manager.invalidate(Selector(tenant_id(tenant)))
    rank.tier.finish_reads()
    assert rank.ready(request)
    assert rank.usable(request) == usable
    rank.restorer.end(request.rid)
    rank.manager.poll()
    rank.assert_nothing_is_lost()


def test_a_remote_lookup_that_an_invalidation_overtakes_starts_no_read():
    rank = stored(tiers=["remote"])
    request = rank.arrive(PROMPT)
    assert not rank.ready(request)
    rank.manager.invalidate(Selector())
    rank.tier.lookups[0].done = True
    assert rank.ready(request)
    assert not rank.tier.reads


def test_a_remote_lookup_is_given_up_at_its_timeout():
    rank = stored(tiers=["remote"])
    request = rank.arrive(PROMPT)
    rank.clock.sleep(2.1)
    assert rank.ready(request)
    assert (request.radixkv.miss_reason, rank.tier.reads) == ("deadline", [])


def test_a_prefix_that_begins_on_disk_goes_on_in_the_remote_tier():
    rank = Rank(tiers=["nvme", "remote"])
    disk, remote = rank.tiers
    rank.store(PROMPT[:4])
    rank.store(PROMPT, tier=remote)
    request = rank.arrive(PROMPT)
    disk.finish_reads()
    assert not rank.ready(request)
    remote.lookups[0].done = True
    assert not rank.ready(request)
    remote.finish_reads()
    assert rank.ready(request)
    assert (rank.restorer.restored(request.rid), request.radixkv.remote_tokens) == ((0, 10), 6)


@pytest.mark.parametrize(
    ("seconds_per_token", "others", "restores"), [(1.0, 0, True), (0.01, 0, False), (0.01, 20, True)]
)
def test_a_slow_disk_is_read_only_if_prefill_would_cost_everyone_more(seconds_per_token, others, restores):
    rank = stored(restore="auto")
    rank.tier.speed.observe(10 << 20, 1.0)
    teach_prefill(rank, seconds_per_token)
    rank.engine.request_count = others
    request = rank.arrive(PROMPT)
    assert bool(rank.tier.reads) == restores
    assert request.radixkv.declined == rank.ready(request) == bool(rank.tier.probes) == (not restores)


def test_a_store_that_is_declined_for_its_queue_is_not_probed():
    rank, other = stored(restore="auto"), list(range(20, 31))
    rank.store(other)
    rank.arrive(other)
    rank.tier.speed.observe(10 << 20, 1.0)
    teach_prefill(rank, 0.001)
    assert rank.arrive(PROMPT).radixkv.declined
    assert (len(rank.tier.reads), bool(rank.tier.probes)) == (1, False)


def test_a_restore_waits_until_an_earlier_one_gives_up_its_room():
    rank = stored(host_blocks=16)
    other = list(range(20, 31))
    rank.store(other)
    first, second = rank.arrive(PROMPT), rank.arrive(other)
    rank.tier.finish_reads()
    assert (rank.ready(first), rank.ready(second), len(rank.tier.reads)) == (True, False, 1)
    rank.restorer.end(first.rid)
    assert not rank.ready(second)
    rank.tier.finish_reads()
    assert rank.ready(second)
    assert (rank.usable(second), second.radixkv.miss_reason) == (6, "no_room")


def test_a_flush_keeps_the_pages_of_a_running_read_out_of_the_pool():
    rank = stored()
    rank.arrive(PROMPT)
    rank.manager.before_reset()
    rank.engine.pools["kv"] = set(range(64))
    rank.manager.after_reset(keep_tiers=False)
    assert rank.engine.free_blocks == 54
    rank.tier.finish_reads()
    rank.manager.poll()
    assert rank.engine.free_blocks == 64


def test_a_restore_ends_at_the_deepest_resume_point_and_notes_the_fork():
    rank = stored([3, 7], layout=WITH_STATES)
    request = rank.arrive(PROMPT)
    assert [read.wanted for read in rank.tier.reads] == [7, 1]
    rank.tier.finish_reads()
    assert rank.ready(request)
    assert (rank.usable(request), request.radixkv.fork_blocks) == (7, 10)


def test_a_damaged_point_falls_back_to_a_shallower_one_without_reading_its_kv_again():
    rank = stored([3, 7], layout=WITH_STATES)
    request = rank.arrive(PROMPT)
    rank.tier.reads[1].finish("corrupt")
    rank.tier.finish_reads()
    assert not rank.ready(request)
    rank.tier.finish_reads()
    assert rank.ready(request)
    assert [read.wanted for read in rank.tier.reads] == [7, 1, 1]
    assert (rank.usable(request), request.radixkv.miss_reason) == (3, "corrupt")
    rank.restorer.end(request.rid)
    rank.manager.poll()
    rank.assert_nothing_is_lost()


def test_a_point_that_the_remote_tier_has_lost_since_its_lookup_is_not_tried_again():
    rank = stored([3, 7], layout=WITH_STATES, tiers=["remote"])
    request = rank.arrive(PROMPT)
    rank.tier.lookups[0].done = True
    assert not rank.ready(request)
    rank.tier.reads[1].finish("missing")
    assert restore_all(rank, request) == 3
    assert len(rank.tier.lookups) == 1


def restore_all(rank, request, damage=lambda: None):
    for _ in range(6):
        rank.ready(request)
        damage()
        rank.tier.finish_reads()
    assert rank.ready(request)
    rank.restorer.end(request.rid)
    rank.manager.poll()
    rank.assert_nothing_is_lost()
    return rank.usable(request)


def test_ranks_restore_only_what_all_of_them_hold():
    def script(rank, index):
        rank.store(PROMPT[: 10 - 4 * index])
        return restore_all(rank, rank.arrive(PROMPT))

    assert on_two_ranks(script)[0] == [6, 6]


def test_ranks_keep_only_what_all_of_them_have_verified():
    def script(rank, index):
        def damage():
            if index and not rank.tier.reads[0].done:
                rank.tier.reads[0].blocks = 2
                rank.tier.reads[0].finish("corrupt")

        rank.store(PROMPT)
        return restore_all(rank, rank.arrive(PROMPT), damage)

    assert on_two_ranks(script)[0] == [2, 2]


def test_ranks_intersect_their_resume_points():
    def script(rank, index):
        rank.store(PROMPT, [[2, 5, 9], [2, 7]][index])
        return restore_all(rank, rank.arrive(PROMPT))

    assert on_two_ranks(script, layout=WITH_STATES)[0] == [2, 2]


def test_one_ranks_clock_times_a_read_out_on_all():
    def script(rank, index):
        rank.store(PROMPT)
        request = rank.arrive(PROMPT)
        rank.ready(request)
        rank.clock.sleep(3 * index)
        return rank.ready(request), request.radixkv.miss_reason

    assert on_two_ranks(script)[0] == [(True, "deadline")] * 2


def test_a_step_makes_one_exchange_however_much_is_under_way():
    def script(rank, index):
        for first in (100, 200, 300):
            rank.store([first, 1, 2])
            rank.arrive([first, 1, 2])
            rank.compute([first + 50, 1, 2])
        for _ in range(5):
            rank.manager.poll()
        return len(rank.tier.reads), len(rank.tier.writes)

    assert on_two_ranks(script) == ([(3, 3), (3, 3)], 5)
