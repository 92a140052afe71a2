"""A full, read-only, failing or hung disk costs hits, and nothing else, and only while it lasts."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from radixkv.store import StoreError, health, queue
from radixkv.store.device import Device
from radixkv.store.transfer import Job
from tests.store.blocks import (
    chain,
    get,
    heals,
    impatient,
    outcome,
    put,
    segment,
    start_get,
    start_put,
    until,
)
from tests.store.faults import ServerDisk

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_failing_writes_are_switched_off_while_reads_go_on(store, faults, caplog, code):
    put(store, chain(0, 8))
    faults.set("write", errno=code)
    errors = [put(store, chain(1, 20))[1] for _ in range(4)]
    assert errors[0] == "io"
    assert errors[-1] == "unavailable"
    assert (store.stats()["state"], store.stats()["breaker_trips_total"], store.used_blocks) == (
        "read-only",
        1,
        8,
    )
    assert get(store, chain(0, 8)) == (8, None)
    until(lambda: f"switched off until the disk recovers: {os.strerror(code)}" in caplog.text)
    faults.heal()
    until(lambda: store.writable)
    assert heals(store, chain(1, 20))
    assert caplog.text.count("switched off") == 1


def test_failing_reads_switch_the_store_off_until_a_retry_succeeds(store, faults):
    for name in range(4):
        put(store, chain(name, 8))
    faults.set("read", errno=errno.EIO)
    assert [get(store, chain(name, 8)) for name in range(3)] == [(0, "io")] * 3
    assert (store.available, store.match(chain(3, 8)), store.stats()["state"]) == (False, 0, "failed")
    assert put(store, chain(5, 4)) == (0, "unavailable")
    faults.heal()
    until(lambda: store.available)
    assert get(store, chain(3, 8)) == (8, None)
    assert heals(store, chain(0, 8))


def test_workers_survive_any_exception(store, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Device, "move", lambda *_: 1 / 0)
        for _ in range(queue.WORKERS + 1):
            until(lambda: store.writable)
            assert put(store, chain(1, 4)) == (0, "io")
    assert (store.used_blocks, store.stats()["write_errors_total"]) == (0, queue.WORKERS + 1)
    until(lambda: store.writable and "ZeroDivisionError" in caplog.text)
    assert heals(store, chain(1, 40))


def test_the_failure_that_trips_the_breaker_is_reported_before_done(store, faults, monkeypatch):
    seen, finish = [], Job.finish
    monkeypatch.setattr(Job, "finish", lambda job, error: seen.append(error) or finish(job, error))
    monkeypatch.setattr(health, "FAILURES_TO_TRIP", 1)
    faults.set("write", errno=errno.EIO)
    put(store, chain(1, 4))
    assert seen == ["io"]


def test_one_hung_get_blocks_nothing_else(opened, faults):
    store = opened(blocks=200)
    put(store, chain(1, 64))
    put(store, chain(2, 64))
    faults.set("read", hang=True, calls=queue.READ_DEPTH)
    hung = start_get(store, chain(1, 64))
    until(lambda: faults.hanging == queue.READ_DEPTH)
    assert get(store, chain(2, 64)) == (64, None)
    with impatient(store):
        until(lambda: store.stats()["hung_now"] == queue.READ_DEPTH)
    assert (hung.done, store.match(chain(1, 64)), store.stats()["state"]) == (False, 0, "ok")
    assert heals(store, chain(1, 64))  # in other slots, while the first read still hangs
    store.check()
    faults.heal()
    assert outcome(hung) == (32, "io")
    assert heals(store, chain(3, 200 - 128))  # no slot was lost


@pytest.mark.parametrize("upkeep_hangs_first", [False, True])
def test_a_hung_disk_is_switched_off_and_comes_back_with_its_blocks(store, faults, upkeep_hangs_first):
    put(store, chain(1, 9))
    faults.set("read", "write", hang=True)
    if upkeep_hangs_first:
        store.delete(chain(1, 9)[8:, 0])
        until(lambda: faults.hanging == 1)
    reading = start_get(store, chain(1, 8))
    until(lambda: faults.hanging == 2 + upkeep_hangs_first)
    writing = start_put(store, chain(2, 40))
    with impatient(store):
        until(lambda: not store.available)
    assert (reading.done, store.match(chain(1, 8))) == (False, 0)
    faults.heal()
    assert (outcome(reading), outcome(writing)[0]) == ((8, None), 0)
    until(lambda: store.writable)
    assert get(store, chain(1, 8)) == (8, None)
    assert heals(store, chain(2, 55))


def test_clear_survives_a_hung_disk_and_lands_when_it_recovers(opened, faults):
    store = opened()
    put(store, chain(1, 8))
    faults.set("read", "write", hang=True)
    reading = start_get(store, chain(1, 8))
    with impatient(store), pytest.raises(StoreError, match="answer"):
        store.clear()
    assert store.used_blocks == 0
    faults.heal()
    outcome(reading)
    until(lambda: store.writable)
    assert heals(store, chain(2, 4))
    assert opened().used_blocks == 4


def test_clear_says_so_when_it_is_not_durable(store, faults):
    put(store, chain(1, 8))
    faults.set("write", errno=errno.EROFS)
    with pytest.raises(StoreError, match="Read-only"):
        store.clear()
    assert store.match(chain(1, 8)) == 0


def test_close_survives_a_hung_disk_and_leaves_the_next_owner_alone(opened, faults):
    store = opened()
    faults.set("write", hang=True, calls=queue.WRITE_DEPTH)
    writing = start_put(store, chain(1, 64))
    until(lambda: faults.hanging == queue.WRITE_DEPTH)
    store.close(0.05)
    assert not writing.done
    store = opened(identity=b"next")
    outcome(writing)
    assert heals(store, chain(2, 64))


def test_a_file_that_cannot_be_deleted_stops_nothing(opened, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    put(store := opened(), chain(1, 8))
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse)
        store.clear()
        assert heals(store, chain(2, 4))
    assert store.stats()["undeletable_files_total"] == caplog.text.count("cannot delete") == 2
    assert opened().used_blocks == 4


def test_a_segment_that_cannot_be_written_is_stepped_around(opened, tmp_path, caplog):
    segment(tmp_path).mkdir()
    store = opened()
    assert put(store, chain(1, 64)) == (48, "full")
    assert "segment-00000.rkv cannot be written" in caplog.text
    segment(tmp_path).rmdir()
    until(lambda: heals(store, chain(1, 64)))


def run_python(script, *prefix, env=None):
    script = f"from tests.store.blocks import *\n{script}"
    command = [*prefix, sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def on_own_file_system(folder, options, script):
    """Runs the script with a file system mounted on `folder`, which no other process sees."""
    mount = ["unshare", "-rm", "sh", "-c", f'mount {options} none "$0" && exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a private file system")
    return run_python(f"import pathlib\nfolder = pathlib.Path({str(folder)!r})\n{script}", *mount)


def test_a_really_full_disk(tmp_path):
    script = """
(folder / "ballast").write_bytes(bytes(800 << 10))
store = open_store(folder / "kv", blocks=100)
print(heals(store, chain(1, 8)), put(store, chain(2, 80))[1], get(store, chain(1, 8))[0])
store.clear()
(folder / "ballast").unlink()
until(lambda: heals(store, chain(2, 80)))
store.check()
"""
    assert on_own_file_system(tmp_path, "-t tmpfs -o size=1m", script) == ["True", "io", "8"]


def test_a_really_read_only_disk(tmp_path):
    script = "try: open_store(folder)\nexcept Exception as error: print(type(error).__name__, error)"
    words = on_own_file_system(tmp_path, "-t tmpfs -o ro", script)
    assert (words[0], words[-3:]) == ("StoreUnusable", ["Read-only", "file", "system"])


def test_a_disk_that_turns_read_only_between_runs_fails_only_with_store_unusable(tmp_path):
    script = """
import subprocess, sys
from radixkv.store.admin import empty_spare_ranks
fill = "from tests.store.blocks import *; heals(open_store(sys.argv[1]), chain(1, 4))"
for rank in ("rank-0", "rank-1"):
    subprocess.run([sys.executable, "-c", f"import sys; {fill}", folder / "kv" / rank], check=True)
print(oct((folder / "kv").stat().st_mode & 0o777))
subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
for path in (folder / "kv", folder / "new" / "kv"):
    empty_spare_ranks(path, 1)
    try: open_store(path / "rank-0")
    except Exception as error: print(type(error).__name__)
"""
    assert on_own_file_system(tmp_path, "-t tmpfs", script) == ["0o700", "StoreUnusable", "StoreUnusable"]


def test_a_file_system_without_direct_io_or_preallocation(tmp_path):
    script = "store = open_store(folder)\nprint(heals(store, chain(1, 40)), store.stats()['direct_io'])"
    assert on_own_file_system(tmp_path, "-t ramfs", script) == ["True", "0"]


def test_faults_reach_a_store_in_another_process(tmp_path):
    disk = ServerDisk(tmp_path / "faults")
    disk.set("read", errno=errno.EIO, calls=1)
    script = f"""
store = open_store({str(tmp_path / "kv")!r})
put(store, chain(1, 4))
print(get(store, chain(1, 4))[1], heals(store, chain(1, 4)))
"""
    assert run_python(script, env=os.environ | disk.env) == ["io", "True"]
