"""When a half-done prompt leaves part of its batch to a waiting request."""

from types import SimpleNamespace

import pytest

from radixkv.engine.scheduler.queue import QueueOrder

BLOCK, CHUNK = 16, 256


def request(rid, tokens):
    return SimpleNamespace(
        rid=rid, origin_input_ids=[0] * tokens, output_ids=[], prefix_len=0, host_hit_length=0, last_node=1
    )


@pytest.mark.parametrize("steps_of_copying", [0, 3])
def test_a_short_request_gets_one_try_once_its_room_is_copied_out(steps_of_copying):
    long, short = request("long", 4000), request("short", 30)
    answers = iter([False] * steps_of_copying + [True])
    manager = SimpleNamespace(
        transfers=None, index=SimpleNamespace(has_points=False), may_run=lambda _: next(answers)
    )
    scheduler = SimpleNamespace(
        tree_cache=SimpleNamespace(page_size=BLOCK, manager=manager),
        chunked_prefill_size=CHUNK,
        truncation_align_size=None,
        running_batch=SimpleNamespace(),
        chunked_req=long,
        processed_tokens_counter=0,
        forward_ct=0,
    )
    order = QueueOrder(scheduler)
    order.arrived(short)

    def step():
        assert order.ordered([short]) == [short]
        return order.half_done_tokens(long, CHUNK)

    assert [step() for _ in range(steps_of_copying + 2)] == [None] * steps_of_copying + [CHUNK - 32, None]
