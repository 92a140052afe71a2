import errno
import gc
import os
import threading
from dataclasses import replace

import numpy as np
import pytest

from radixkv.store import Meta, Pages, native, queue
from radixkv.store.calls import Calls
from tests.store.blocks import (
    BLOCK_BYTES,
    QUICK,
    Memory,
    chain,
    get,
    heals,
    open_store,
    outcome,
    put,
    start_get,
    start_put,
    until,
)


@pytest.mark.parametrize(
    ("block_bytes", "spans", "skew"),
    [
        (8192, 2, 0),
        (8192, 1, 0),
        (9216, 2, 512),
        (8192, 2, 64),
        (1002, 2, 1),
        (1, 1, 0),
        (2048 * 512, 2048, 0),
    ],
)
def test_bytes_come_back_whatever_their_alignment(opened, block_bytes, spans, skew):
    keys, shape = chain(1, 21), {"spans": spans, "skew": skew}
    assert put(opened(block_bytes=block_bytes), keys, **shape) == (21, None)
    store = opened(block_bytes=block_bytes)
    assert get(store, keys, order=np.random.default_rng(0).permutation(21), **shape) == (21, None)
    assert get(store, keys, spans=1) == (21, None)


def test_aligned_pages_are_not_copied(store):
    assert heals(store, chain(1, 40))
    assert store.stats()["copied_blocks_total"] == 0


def test_neighbours_share_one_system_call_and_one_release_of_the_gil(opened, monkeypatch):
    monkeypatch.setattr(queue, "BATCH_BYTES", 16 * BLOCK_BYTES)
    store, seen, run = opened(), [], Calls.run
    put(store, chain(1, 16))
    monkeypatch.setattr(Calls, "run", lambda calls: seen.append(len(calls._transfers)) or run(calls))
    assert get(store, chain(1, 16)) == (16, None)
    assert seen == [1]


@pytest.mark.parametrize(("refusals", "direct"), [(1, 1), (2, 0)])
def test_a_disk_that_refuses_direct_io_still_works(store, faults, refusals, direct):
    put(store, chain(0, 1))
    direct &= store.stats()["direct_io"]
    faults.set("write", errno=errno.EINVAL, calls=refusals)
    assert put(store, chain(1, 4), skew=512) == get(store, chain(1, 4), skew=512) == (4, None)
    assert (store.stats()["direct_io"], store.stats()["write_errors_total"]) == (direct, 0)


def test_a_get_returns_the_leading_blocks_that_are_there(store):
    keys = chain(1, 10)
    put(store, keys[:8])
    store.delete(keys[5:6, 0])
    assert store.match(keys) == 5
    assert get(store, keys) == (5, "missing")
    assert heals(store, keys)
    assert store.stats()["written_blocks_total"] == 8 + 3


def test_a_miss_never_waits_for_the_disk(store, faults):
    faults.set("read", "write", hang=True)
    transfer = start_get(store, chain(1, 4))
    assert (store.match(chain(1, 4)), transfer.done, transfer.error) == (0, True, "missing")


def test_the_whole_key_must_match(store):
    keys = chain(1, 3)
    twins = keys ^ np.array([0, 1], np.uint64)
    put(store, keys)
    assert store.match(twins) == 0
    assert heals(store, twins)
    assert (store.match(keys), store.used_blocks) == (0, 3)


def test_a_block_is_not_written_while_a_copy_exists_or_is_on_its_way(store, faults):
    faults.set("write", hang=True)
    first, again = start_put(store, chain(1, 6)), start_put(store, chain(1, 6))
    assert (first.done, again.done, store.match(chain(1, 6))) == (False, True, 0)
    faults.heal()
    outcome(first)
    assert start_put(store, chain(1, 6)).done
    assert store.stats()["written_blocks_total"] == 6


def test_a_full_store_keeps_the_head_of_a_chain(opened):
    store = opened(blocks=5)
    assert put(store, chain(1, 8)) == (5, "full")
    assert (store.match(chain(1, 8)), store.stats()["refused_blocks_total"]) == (5, 3)


def test_a_slot_is_reused_only_after_its_reader(opened, faults):
    store = opened(blocks=8)
    put(store, chain(1, 8))
    faults.set("read", hang=True)
    reading = start_get(store, chain(1, 8))
    store.delete(chain(1, 8)[:, 0])
    writing = start_put(store, chain(2, 8))
    assert not writing.wait(0.25)
    faults.heal()
    assert outcome(reading) == outcome(writing) == get(store, chain(2, 8)) == (8, None)


def test_a_block_deleted_while_it_is_written_stays_deleted(opened, faults):
    store = opened(blocks=32)
    faults.set("write", hang=True)
    old = start_put(store, chain(1, 32))
    until(lambda: faults.hanging == queue.WRITE_DEPTH)
    store.delete(chain(1, 32)[:, 0])
    new = start_put(store, chain(2, 24))
    faults.heal()
    assert (outcome(old), outcome(new)) == ((0, "cancelled"), (24, None))
    store = opened(blocks=32)
    assert (store.used_blocks, get(store, chain(2, 24))) == (24, (24, None))


def test_reads_run_in_parallel_and_writes_wait_but_do_not_starve(opened, faults):
    for write_wait_s, passes in ((1e9, False), (0.01, True)):
        store = opened(blocks=99, timing=replace(QUICK, write_wait_s=write_wait_s))
        put(store, chain(1, 64))
        faults.set("read", hang=True)
        reading = start_get(store, chain(1, 64))
        until(lambda: faults.hanging == queue.READ_DEPTH)
        writing = start_put(store, chain(2 + passes, 8))
        assert writing.wait(30 if passes else 0.2) == passes
        faults.heal()
        assert (outcome(reading), outcome(writing)) == ((64, None), (8, None))


def test_a_cancelled_transfer_holds_its_pages_until_its_calls_return_and_then_nothing(opened, faults):
    store = opened(blocks=128)
    put(store, chain(1, 64))
    for kind, start, name, depth in (("read", start_get, 1, 8), ("write", start_put, 2, 2)):
        faults.set(kind, hang=True)
        transfer = start(store, chain(name, 64))
        until(lambda depth=depth: faults.hanging == depth)
        transfer.cancel()
        assert not transfer.done
        faults.heal()
        assert outcome(transfer) == (4 * depth, "cancelled")
    assert (store.used_blocks, store.stats()["pending_reads"], store.stats()["pending_writes"]) == (72, 0, 0)
    assert heals(store, chain(2, 64))


def test_the_admin_switch_keeps_the_blocks(store):
    put(store, chain(1, 4))
    store.set_enabled(False)
    assert (store.match(chain(1, 4)), store.stats()["state"]) == (0, "disabled")
    assert get(store, chain(1, 4)) == put(store, chain(2, 4)) == (0, "unavailable")
    store.set_enabled(True)
    assert get(store, chain(1, 4)) == (4, None)


@pytest.mark.parametrize("cause", ["switch", "breaker"])
def test_a_read_that_is_cut_short_blames_neither_its_blocks_nor_the_disk(opened, faults, cause):
    store = opened(timing=replace(QUICK, retry_s=1e9))
    put(store, chain(1, 64))
    faults.set("read", hang=True)
    reading = start_get(store, chain(1, 64))
    until(lambda: faults.hanging == queue.READ_DEPTH)
    if cause == "switch":
        store.set_enabled(False)
    else:
        with store._queue.lock:
            store._health.trip("read", "other reads failed")
            store._queue.enforce_breakers()
    faults.heal()
    assert outcome(reading) == (4 * queue.READ_DEPTH, "unavailable")
    assert (store.used_blocks, store.stats()["corrupt_blocks_total"]) == (64, 0)


def test_an_xxhash_without_the_c_functions_is_named():
    with pytest.raises(ImportError, match=r"xxhash \S+ does not export XXH3_renamed"):
        native.xxhash_function("XXH3_renamed")


def test_empty_chains_are_fine(store):
    keys, pages = chain(1, 0), Pages(np.empty((0, 2), np.uint64), BLOCK_BYTES // 2)
    store.delete(keys[:, 0])
    assert store.match(keys) == 0
    assert outcome(store.get(keys, pages)) == outcome(store.put(keys, pages, Meta(0))) == (0, None)


def test_pages_of_the_wrong_shape_are_refused(store):
    with pytest.raises(ValueError, match="not 4 blocks of 8192 bytes"):
        store.get(chain(1, 4), Memory(3).pages)
    with pytest.raises(ValueError, match="not 4 blocks of 8192 bytes"):
        store.put(chain(1, 4), Memory(4, 4096).pages, Meta(0))


def test_closing_gives_back_every_thread_and_file(tmp_path):
    def open_files():
        gc.collect()
        return [fd for fd in os.scandir("/proc/self/fd") if str(tmp_path) in os.path.realpath(fd)]

    before = set(threading.enumerate())
    store = open_store(tmp_path)
    assert heals(store, chain(1, 40))
    store.close()
    until(lambda: set(threading.enumerate()) <= before)
    assert get(store, chain(1, 4)) == (0, "unavailable")
    del store
    assert open_files() == []
