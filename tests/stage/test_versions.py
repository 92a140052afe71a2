"""Which version of a pin or a named cache wins, and how long a deletion is remembered."""

import time

import pytest

from radixkv.core.wire import Record
from radixkv.server.prompt_cache import versions as module
from radixkv.server.prompt_cache.versions import Versions
from radixkv.tenancy.holds_file import HoldsFile

DAY_S = 86_400


@pytest.fixture
def file(tmp_path):
    return HoldsFile(tmp_path / "holds.sqlite")


def test_a_change_wins_over_a_copy_from_a_replica_whose_clock_is_fast(file):
    versions, early = Versions("pin", file, {}), Record(time.time() + DAY_S, time.time() + 2 * DAY_S, {})
    versions.copied("p", early)
    versions.deleted("p")
    assert versions.record("p").version_s > early.version_s
    assert not versions.is_newer("p", early)


def test_digests_agree_exactly_when_versions_do(file, tmp_path):
    one, other = Versions("pin", file, {}), Versions("pin", HoldsFile(tmp_path / "other.sqlite"), {})
    for name in "aba":
        one.changed(name)
    for name in "ba":
        assert one.digest() != other.digest()
        other.copied(name, one.record(name))
    assert one.digest() == other.digest()


def test_a_deletion_outlasts_a_restart_and_every_older_copy(file, tmp_path, monkeypatch):
    versions, now_s = Versions("named", file, {}), time.time()
    versions.changed("shortened", now_s + DAY_S)
    versions.changed("shortened", now_s + 1)
    versions.deleted("shortened")
    versions.changed("in memory", now_s + DAY_S, durable=False)
    file.commit().result()
    again = Versions("named", HoldsFile(tmp_path / "holds.sqlite"), {})
    for later_s, names in ((DAY_S - 1, ["shortened"]), (DAY_S + 1, [])):
        monkeypatch.setattr(module.time, "time", lambda later_s=later_s: now_s + later_s)
        again.digest()
        assert list(again.listed()) == names


def test_deletions_are_limited_and_live_records_keep_their_versions(file, monkeypatch):
    monkeypatch.setattr(module, "_MOST_VERSIONS", 3)
    versions = Versions("named", file, {"0"})
    for number in range(6):
        versions.changed(str(number), time.time() + DAY_S + number)
    assert list(versions.listed()) == ["0", "4", "5"]
