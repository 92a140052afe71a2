"""Placing requests among data-parallel groups, and what a router is told of them."""

import itertools
from array import array
from collections import Counter

import pytest

from radixkv.core import commands, keys, messages, placement
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.core.view import View
from radixkv.server.port import TokenizedPrompt

PLAIN = KvLayout.plain(16, 100)
AHEAD = KvLayout(16, (Part(KV, 100),), lookahead_tokens=1)
WINDOW = KvLayout(16, (Part(KV, 100), Part("window", point_bytes=3200)))
_rids = map(str, itertools.count())


def tokens(first, count=161):
    return array("q", range(first, first + count))


def ids_of(prompt, layout=PLAIN):
    return keys.of_prompt(keys.root(b"weights"), prompt, layout, layout.blocks_in(len(prompt)))[:, 0]


def ready(schedulers, *held):
    """Each group reports what it holds, as the fields of a complete `Residency`."""
    for group, fields in enumerate(held):
        places = {name: ids.tobytes() for name, ids in fields.items()}
        schedulers.send(group, messages.Identified(b"weights", {}), messages.Residency(1, True, **places))
    return schedulers


def send(schedulers, prompt, group=None, *, ends=True, **fields):
    request = TokenizedPrompt(next(_rids), prompt, **{"text_tokens": len(prompt)} | fields)
    chosen = schedulers.server.placement.place(request, group)
    if ends:
        schedulers.send(chosen, messages.Released(request.rid, "stop", 1, b""))
    return chosen


@pytest.mark.parametrize("layout", [PLAIN, AHEAD])
@pytest.mark.parametrize("tier", ["gpu", "host", "nvme"])
def test_a_request_goes_to_the_group_that_holds_its_prefix(start, layout, tier):
    schedulers = start(layout=layout, groups=3)
    ready(schedulers, {}, {}, {tier: ids_of(tokens(0), layout)})
    assert send(schedulers, tokens(0, 170)) == 2
    assert send(schedulers, tokens(0), cache_salt="another") != 2
    assert send(schedulers, tokens(0), group=1) == 1


def test_new_conversations_spread_and_each_stays_where_it_began(start):
    schedulers = ready(start(groups=2), {}, {})
    homes = [send(schedulers, tokens(1000 * talk)) for talk in range(10)]
    assert Counter(homes) == {0: 5, 1: 5}
    assert [send(schedulers, tokens(1000 * talk, 200)) for talk in range(10)] == homes


def test_a_crowd_on_one_prefix_spills_over_and_leaves_no_load_behind(start):
    schedulers = ready(start(groups=2), {"gpu": ids_of(tokens(0, 100_000))}, {})
    prompts = [TokenizedPrompt(str(number), tokens(0, 100_000), 100_000) for number in range(20)]
    groups = list(map(schedulers.server.placement.place, prompts))
    assert groups.index(1) == placement.OVERLOAD_REQUESTS + 1
    for prompt, group in zip(prompts, groups, strict=True):
        schedulers.send(group, messages.Released(prompt.rid, "stop", 1, b""))
    idle = {"0": 0, "1": 0}
    assert schedulers.server.placement.stats() == {"running": idle, "queued_tokens": idle}


def test_kv_with_no_resume_point_draws_nothing(start):
    ids = ids_of(tokens(0))
    schedulers = ready(start(layout=WINDOW, groups=2), {"gpu": ids}, {"gpu": ids[:6]})
    schedulers.send(1, messages.Residency(2, False, host=keys.point_ids(ids[4:5]).tobytes()))
    assert [view.reach(ids.tolist()).nvme for view in schedulers.server.placement.views] == [0, 5]
    assert send(schedulers, tokens(0)) == 1


def test_prompts_that_differ_only_in_an_image_are_placed_apart_and_then_stay(start):
    schedulers = ready(start(groups=2), {}, {})
    images = [bytes([number]) for number in range(1, 7)]
    homes = [send(schedulers, tokens(0), text_tokens=4, media=image) for image in images]
    assert Counter(homes) == {0: 3, 1: 3}
    assert [send(schedulers, tokens(0, 200), text_tokens=4, media=image) for image in images] == homes


def test_a_router_sees_a_block_until_the_last_group_has_dropped_it(start):
    ids, view = ids_of(tokens(0)), View()
    schedulers = ready(start(groups=2), {"gpu": ids[:4]}, {"host": ids[:6], "nvme": ids})
    schedulers.server.residency.subscribe(view.apply)
    assert view.reach(ids.tolist())[:3] == (4, 6, 10)
    schedulers.send(0, messages.Residency(2, False, gone=ids[2:4].tobytes(), nvme=ids[:8].tobytes()))
    assert view.reach(ids.tolist())[:3] == (2, 6, 10)
    schedulers.send(1, messages.Residency(2, False, gone=ids[:6].tobytes(), nvme_gone=ids.tobytes()))
    assert view.reach(ids.tolist())[:3] == (2, 2, 8)
    schedulers.send(1, messages.Residency(3, True))
    assert view.reach(ids.tolist())[:3] == (2, 2, 8)


def test_a_gap_in_one_groups_reports_asks_for_everything_once(start):
    ids = ids_of(tokens(0))
    schedulers = ready(start(groups=2), {}, {})
    assert schedulers.told == [commands.Watch(True)]
    for serial in (3, 4):
        schedulers.send(1, messages.Residency(serial, False, gpu=ids.tobytes()))
    assert schedulers.told == [commands.Watch(True)] * 2
    assert not schedulers.server.placement.views[1].gpu


def test_one_group_reports_only_while_a_router_listens(start):
    schedulers, view = start(), View()
    schedulers.server.residency.subscribe(view.apply)
    ready(schedulers, {"gpu": ids_of(tokens(0))})
    schedulers.server.residency.unsubscribe(view.apply)
    assert len(view.gpu) == 10
    assert schedulers.told == [commands.Watch(True), commands.Watch(False)]
    assert schedulers.server.placement is None
