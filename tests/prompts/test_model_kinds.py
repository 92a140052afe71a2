"""Holds on models with resume points, a lookahead or media, and on several data-parallel groups."""

from array import array

import pytest

from radixkv.config import Settings
from radixkv.core import messages
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.server.context import RequestContext
from radixkv.server.port import TokenizedPrompt
from radixkv.server.prompt_cache.hold_manager import Claim, HeldPrefix, HoldManager
from radixkv.tenancy.holds import Hold, NoRoomError
from radixkv.tenancy.holds_file import HoldsFile
from radixkv.tenancy.usage import Usage, divide

PLAIN = KvLayout.plain(16, 100)
AHEAD = KvLayout(16, (Part(KV, 100),), lookahead_tokens=1)
# A resume point is as large as 160 tokens.
STATE = KvLayout(16, (Part(KV, 100), Part("state", point_bytes=16_000)), point_grid_tokens=64)


@pytest.fixture
def start(tmp_path):
    def start(layout, quota=None, **engine):
        tenants = {"acme": {"api-keys": ["a"], "namespace": "acme", "quota": quota or {}}}
        cache = {"nvme": {"path": tmp_path, "size": "1GiB"}}
        settings = Settings.model_validate(
            {"model": "a/b", "state": tmp_path, "kv-cache": cache, "tenants": tenants}
        )
        manager = HoldManager(settings, HoldsFile(tmp_path / "holds.sqlite"), lambda command: None)
        manager.start(messages.Started(layout, 4096, {"gpu": 4096, "nvme": 65_536}, **engine))
        return manager

    return start


def ask(manager, tokens, *marks, text_tokens=None):
    """A request that runs. Returns the tokens that its holds end at, those read and those written."""
    prompt = TokenizedPrompt("", array("q", tokens), text_tokens or len(tokens))
    claim = manager.claim(RequestContext(namespace="acme"), prompt, None, [(mark, 300) for mark in marks])
    manager.admitted(messages.Admitted("", 0, (0, 0, 0), ids=array("Q", range(1, len(tokens))).tobytes()))
    return [hold.tokens for hold in claim.holds], claim.read_tokens, claim.written_5m_tokens


@pytest.mark.parametrize(
    ("layout", "mark", "held"),
    [(PLAIN, 160, 160), (AHEAD, 160, 144), (AHEAD, 161, 160), (STATE, 160, 128), (STATE, 63, 0)],
)
def test_a_breakpoint_is_rounded_down_to_where_a_request_can_resume(start, layout, mark, held):
    manager, holds = start(layout), [held] * bool(held)
    assert ask(manager, range(300), mark) == (holds, 0, held)
    assert ask(manager, [*range(mark), *range(1000, 1100)]) == (holds, held, 0)


def test_under_lookahead_a_hold_is_read_only_if_the_next_token_agrees(start):
    manager = start(AHEAD)
    ask(manager, range(300), 161)
    assert ask(manager, [*range(160), *range(1000, 1100)]) == ([], 0, 0)


def test_holds_end_at_the_first_image(start):
    manager = start(PLAIN)
    assert ask(manager, range(300), 200, text_tokens=70) == ([64], 0, 64)
    ask(manager, range(300), 200)
    assert ask(manager, range(300), text_tokens=70) == ([64], 64, 0)


@pytest.mark.parametrize(("layout", "blocks", "sent"), [(PLAIN, 10, 160), (AHEAD, 10, 161), (STATE, 8, 129)])
def test_a_pin_is_computed_with_the_tokens_that_the_engine_needs_beyond_it(layout, blocks, sent):
    held = HeldPrefix.of(array("q", range(170)), layout)
    assert (held.blocks, len(held.prompt)) == (blocks, sent)
    assert held.prompt[: sent - 1].tolist() == list(range(sent - 1))


@pytest.mark.parametrize(("layout", "tokens", "least"), [(AHEAD, 16, "one token more"), (STATE, 63, "is 64")])
def test_a_prefix_that_is_too_short_is_refused_with_the_least_length(layout, tokens, least):
    with pytest.raises(ValueError, match=least):
        HeldPrefix.of(array("q", range(tokens)), layout)


def test_each_resume_point_counts_against_the_quota_until_its_hold_ends(start):
    manager = start(STATE, {"nvme": "512 tokens"})
    assert ask(manager, range(300), 64, 128, 192)[0] == [64, 128]  # 128 tokens, and two points of 160
    assert manager.stats()["held_tokens"]["nvme"] == 448
    manager.holds.release(next(iter(manager.holds.by_name)))
    assert ask(manager, range(300), 192)[0] == [128, 192]


def test_pins_get_only_their_share_of_the_gpus_resume_points(start):
    manager = start(STATE, points={"gpu": 8})
    owner = manager.owner("", None, False, "gpu")
    for end in (4, 8, 8):
        manager.holds.add(Hold(str(len(manager.holds.by_name)), "pin", owner, 0), list(range(1, end + 1)))
    assert manager.holds.pinned_blocks("gpu") == 8
    with pytest.raises(NoRoomError, match="a resume point, but the budget for pins on gpu has room for 2"):
        manager.holds.add(Hold("more", "pin", owner, 0), list(range(1, 13)))


def test_a_hold_must_fit_each_groups_share_of_the_quota(start):
    manager = start(PLAIN, {"nvme": "512 tokens"}, groups=2)
    assert ask(manager, range(400), 256, 272)[0] == [256]


@pytest.mark.parametrize(("stores_kept", "read"), [(True, 160), (False, 0)])
def test_a_flush_that_keeps_the_stores_keeps_their_holds(start, stores_kept, read):
    manager = start(PLAIN)
    ask(manager, range(300), 160)
    manager.emptied(stores_kept)
    assert ask(manager, range(300))[1] == read


def test_without_a_promise_only_what_was_reused_is_billed_as_read():
    claim = Claim([], read_tokens=128, written_5m_tokens=64)
    assert divide(200, 64, claim, 1, promised=True) == Usage(8, 128, 64, 0, 1)
    assert divide(200, 64, claim, 1, promised=False) == Usage(72, 64, 64, 0, 1)
    assert divide(200, 128, claim, 1, promised=False) == Usage(8, 128, 64, 0, 1)
