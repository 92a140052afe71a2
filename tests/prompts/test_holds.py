"""The table of holds, its file, and a named cache's storage, on a clock of our own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.config import ConfigError, load
from radixkv.tenancy.holds import Hold, HoldTable, NoRoomError, Owner, Room
from radixkv.tenancy.holds_file import HoldsFile, NotSavedError
from radixkv.tenancy.named import NamedCache

ACME, OTHER = Owner("acme", None, ("nvme",)), Owner("other", None, ("nvme",))
DAY_S = 86_400


def table(**room):
    return HoldTable({"host-memory": Room(100, 25), "nvme": Room(100, 25, **room)}, 16, lambda hold: None)


def path(text, owner=ACME):
    """A block for each letter."""
    return [int.from_bytes(f"{owner.namespace}{text[: n + 1]}".encode()) for n in range(len(text))]


def ask(holds, text, now_s, *marks, owner=ACME):
    """A request that runs. Returns the blocks that it read, and those that it wrote by TTL."""
    grant = holds.claim(owner, path(text, owner), marks, now_s)
    for hold in grant.holds:
        hold.block_id = 1
    return grant.read_blocks, grant.written_blocks


def test_each_read_renews_a_hold_for_its_own_time():
    holds = table()
    assert ask(holds, "abcdef", 0, (2, 3600), (5, 300)) == (0, {3600: 2, 300: 3})
    assert ask(holds, "abcdex", 299) == ask(holds, "abcdey", 598) == (5, {})
    assert ask(holds, "abcdex", 898) == (2, {})
    assert ask(holds, "abz", 4497) == (2, {})
    assert ask(holds, "abz", 8097) == (0, {})
    assert holds.held_blocks("nvme") == 0


def test_sharing_the_start_of_a_hold_neither_reads_nor_renews_it():
    holds = table()
    ask(holds, "abcd", 0, (4, 300))
    assert ask(holds, "abcx", 200) == ask(holds, "abcd", 300) == (0, {})


def test_a_growing_conversation_pays_for_each_block_once_and_carries_few_holds():
    holds = table(quotas={"acme": 40})
    for turn in range(1, 21):
        assert ask(holds, "ab" * turn, turn, (2 * turn, 300)) == (2 * turn - 2, {300: 2})
    assert len(holds.claim(ACME, path("ab" * 20), [], 30).holds) == 1
    assert ask(holds, "ab" * 21, 30, (42, 300)) == (40, {})


def test_a_hold_gives_no_discount_until_a_request_has_computed_it():
    holds = table()
    for _ in range(2):
        assert holds.claim(ACME, path("abc"), [(3, 300)], 0)[1:] == (0, {300: 3})


def test_a_memory_only_request_carries_no_hold_on_disk():
    holds = table()
    ask(holds, "abc", 0, (2, 300))
    grant = holds.claim(ACME._replace(tiers=("host-memory",)), path("abc"), [(3, 300)], 1)
    assert [hold.owner.tiers for hold in grant.holds] == [("host-memory",)]


def test_holds_leave_half_the_tier_and_what_others_have_reserved():
    assert ask(table(), "a" * 51, 0, (50, 300), (51, 300)) == (0, {300: 50})
    holds = table(reserved={"other": 70})
    assert ask(holds, "a" * 31, 0, (30, 300), (31, 300)) == (0, {300: 30})
    assert ask(holds, "a" * 20, 0, (20, 300), owner=OTHER) == (0, {300: 20})


def test_a_pin_over_the_budget_leaves_the_one_that_it_would_replace():
    holds = table()
    holds.add(first := Hold("p", "pin", ACME, 1e9), path("a" * 20))
    with pytest.raises(NoRoomError, match="needs 416 tokens, but the budget for pins on nvme has 400 left"):
        holds.add(Hold("p", "pin", ACME, 1e9), path("b" * 26))
    assert (holds.by_name["p"], holds.pinned_blocks("nvme")) == (first, 20)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("pqrs"), st.text("ab", max_size=6)), max_size=25))
def test_the_counts_are_those_of_the_union_of_the_paths(steps):
    holds, model = table(quotas={"acme": 9}), {}
    for name, text in steps:
        wanted = {other: blocks for other, blocks in (model | {name: path(text)}).items() if blocks}
        if len(set().union(*wanted.values())) > 9:
            with pytest.raises(NoRoomError):
                holds.add(Hold(name, "named", ACME, 1), path(text))
        else:
            model = wanted
            holds.add(Hold(name, "named", ACME, 1), path(text)) if text else holds.release(name)
        assert holds.held_blocks("nvme") == len(set().union(*model.values()))
        assert {name: holds.path_of(hold) for name, hold in holds.by_name.items()} == model
        block = path("ab")[-1]
        assert {hold.name for hold in holds.through(block)} == {n for n in model if block in model[n]}


async def test_the_file_is_private_made_on_need_and_forgets_what_is_deleted(tmp_path):
    name = tmp_path / "state/holds.sqlite"
    file = HoldsFile(name)
    file.delete("hold", "none")
    await file.settle()
    assert not name.parent.exists()
    file.put("named", "a", b"a secret" * 2000)
    file.put("hold", "a", b"path", 5)
    await file.settle()
    file.renew("hold", "a", 9)
    file.delete("named", "a")
    await file.settle()
    assert HoldsFile(name).load("hold") == [("a", 9, b"path")]
    for part in name.parent.iterdir():
        assert b"secret" not in part.read_bytes()
        assert part.stat().st_mode & 0o077 == 0


async def test_a_file_that_cannot_be_written_says_why(tmp_path):
    (tmp_path / "state").touch()
    file = HoldsFile(tmp_path / "state/holds.sqlite")
    file.put("pin", "a", b"")
    with pytest.raises(NotSavedError, match="cannot write its state"):
        await file.settle()


def test_storage_is_split_by_day_and_stops_at_the_expiry():
    made_s = 10 * DAY_S - 100
    cache = NamedCache("n", None, "m", "", [], [], 0, False, made_s, made_s, 11 * DAY_S + 5, made_s, tokens=2)
    assert cache.storage(made_s + 10) == [(9 * DAY_S, 20)]
    assert cache.storage(20 * DAY_S) == [(9 * DAY_S, 200), (10 * DAY_S, 2 * DAY_S), (11 * DAY_S, 10)]


def pins(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"model: a/b\n{text}")
    return load(tmp_path / "config.yaml").pins


def test_a_pin_file_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfOne.\r\nTwo.\r\n\r\n")
    found = pins(tmp_path, "pins: {Budget: 10 %, prompts: {a: {file: p.txt, tier: Host_Memory}}}")
    assert (found.budget, found.prompts["a"].tier, found.prompts["a"].text()) == (
        0.1,
        "host-memory",
        "One.\nTwo.",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pins: {budget: 60%}", "pins.budget: '60%' is not a share"),
        ("pins: {prompts: {a: {file: none.txt}}}", "pins.prompts.a: cannot read"),
        ("pins: {prompts: {a: {tier: gpu}}}", "'system' or in a 'file'"),
        ("pins: {prompts: {a: {system: b, tier: nvme}}}", "has no nvme tier"),
        ("pins: {prompts: {a: {system: b, teir: gpu}}}", "did you mean 'tier'"),
        ("pins: {prompts: {a: {system: b, tenant: c}}}", "no tenant 'c'"),
        (
            "pins: {prompts: {a: {system: b}}}\ntenants: {c: {api-keys: [k]}}\nsglang: {admin-api-key: d}",
            "name the 'tenant'",
        ),
    ],
)
def test_a_bad_pin_is_named_with_its_line(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}"):
        pins(tmp_path, text)
