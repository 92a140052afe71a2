"""From a request's events to its line in the log, in shadow mode and in prod."""

import itertools
import time
from array import array

import pytest

from radixkv.core import messages
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.server import summary
from radixkv.server.context import PromptState, RequestContext

STATE = KvLayout(16, (Part(KV, 100), Part("state", point_bytes=20_000)), point_grid_tokens=64)
AHEAD = KvLayout(16, (Part(KV, 100),), lookahead_tokens=1)
_rids = map(str, itertools.count())


def play(schedulers, tokens, dealt_to=0, named=None, sent_tokens=None, prefilled=None, **admitted):
    """One request, from its dispatch to its end. Returns its decision."""
    server, request, rid = schedulers.server, RequestContext(), next(_rids)
    prompt = PromptState(request, rid, sent_tokens or len(tokens), group=named, rids=[rid])
    request.prompts.append(prompt)
    server.observer.expect(prompt, rid)
    admitted = {"cached_tokens": (0, 0, 0), "tokens": array("q", tokens).tobytes()} | admitted
    timing = {"at_s": time.monotonic(), "seconds": 0.1} | (prefilled or {})
    schedulers.send(
        dealt_to,
        messages.Admitted(rid, len(tokens) - 1, **admitted),
        messages.Prefilled(extents=[(0, len(tokens))], first_tokens=[rid], **timing),
        messages.Released(rid, "stop", 1, b""),
    )
    server.responded(request)
    assert request.concluded
    return summary.decision(request, server.observer.shadow is not None, "", 100, server.prefill)


def test_shadow_mode_predicts_prods_placement_wherever_sglang_deals(start):
    schedulers = start("shadow", groups=2)
    assert play(schedulers, range(513), dealt_to=0).matched_tokens == 0
    assert play(schedulers, range(513), dealt_to=1).matched_tokens == 512
    assert play(schedulers, range(513), dealt_to=1, named=1).matched_tokens == 0
    assert schedulers.server.observer.shadow.usage()["gpu"]["used_tokens"] == 1024
    schedulers.send(1, messages.Flushed())
    assert schedulers.server.observer.shadow.usage()["gpu"]["used_tokens"] == 512


def test_shadow_mode_hits_only_at_a_resume_point(start):
    schedulers = start("shadow", STATE, points={"gpu": 8, "host-memory": 8})
    play(schedulers, range(600))
    again = play(schedulers, range(600))
    assert (again.matched_tokens, again.miss_reason) == (576, None)
    fork = play(schedulers, [*range(300), *range(1000, 1300)])
    assert (fork.matched_tokens, fork.miss_reason) == (0, "no_resume_point")
    assert play(schedulers, [*range(300), *range(2000, 2300)]).matched_tokens == 256


@pytest.mark.parametrize(("layout", "matched"), [(None, 256), (AHEAD, 240)])
def test_under_lookahead_a_fork_at_a_blocks_edge_loses_that_block(start, layout, matched):
    schedulers = start("shadow", layout)
    play(schedulers, range(400))
    assert play(schedulers, [*range(256), *range(1000, 1100)]).matched_tokens == matched


def test_a_hit_at_the_last_point_that_a_prompt_can_leave_is_no_miss(start):
    decision = play(start(layout=STATE), range(580), cached_tokens=(512, 0, 0), miss_reason="no_resume_point")
    assert decision.miss_reason is None


def test_prod_logs_the_schedulers_reason(start):
    decision = play(start(layout=STATE), range(600), cached_tokens=(64, 0, 0), miss_reason="no_resume_point")
    assert (decision.matched_tokens, decision.miss_reason) == (64, "no_resume_point")


def test_a_prompt_that_grew_in_the_scheduler_is_logged_at_its_real_length(start):
    assert play(start(), range(600), sent_tokens=20).prompt_tokens == 600


@pytest.mark.parametrize("offset_s", [-1e6, 1e6])
def test_another_nodes_clock_does_not_reach_the_first_tokens_time(start, offset_s):
    schedulers, before_s = start(groups=2), time.monotonic()
    decision = play(schedulers, range(100), dealt_to=1, prefilled={"at_s": before_s + offset_s})
    assert 0 <= decision.ttft_ms <= 1000 * (time.monotonic() - before_s) + 0.01


def test_a_batch_that_waited_for_a_copy_does_not_slow_the_prefill_estimate(start):
    schedulers = start()
    for size in range(1000, 3000, 100):
        play(schedulers, range(size), prefilled={"seconds": size / 1000})
    estimate_s = schedulers.server.prefill.seconds(2000)
    for size in range(1000, 3000, 100):
        play(schedulers, range(size), prefilled={"seconds": 50.0, "waited_for_copy": True})
    assert schedulers.server.prefill.seconds(2000) == estimate_s == pytest.approx(2, rel=0.1)
