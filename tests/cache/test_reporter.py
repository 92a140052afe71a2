"""What the scheduler tells the HTTP process and routers."""

from types import SimpleNamespace

import pytest

from radixkv.cache.reporter import Admission, Reporter
from radixkv.cache.residency import ResidencyFeed
from radixkv.core import keys
from tests.cache.fakes import WITH_STATES, Rank


def test_a_batch_that_waited_for_a_copy_does_not_count_as_prefill_time():
    rank = Rank()
    reporter = Reporter(None, rank.manager, rank.clock)
    batch = [Admission(SimpleNamespace(rid="r", origin_input_ids=range(100)), 0, 100, 99, None)]
    for seconds, copy_s in [(1, None), (1, None), *[(9, lambda: 8.0)] * 5]:
        reporter.prefill_launched(batch, rank.clock.monotonic(), copy_s)
        rank.clock.sleep(seconds)
        reporter.prefill_ended()
    assert rank.manager.prefill_cost.seconds(100) == pytest.approx(1)


def test_a_resume_point_is_reported_as_one_more_block_until_it_goes():
    rank = Rank(WITH_STATES)
    feed = ResidencyFeed(rank.manager.index, [])
    feed.everything()
    last = rank.compute([1, 2, 3], points=[3])
    point = keys.point_ids(last.state.keys[:, 0]).tobytes()
    reported = feed.changes().host
    assert (len(reported), reported[-8:]) == (4 * 8, point)
    last.point = None
    rank.manager.index.point_changed(last, 0)
    assert feed.changes().gone == point
