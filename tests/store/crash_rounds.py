"""Kills a writer with SIGKILL, round after round on one folder, and checks what each kill left.

A process of its own, since forking is safe only where no other thread runs.
"""

import json
import os
import random
import signal
import sys
import threading
from collections import Counter

import numpy as np

from radixkv.store import layout, queue
from radixkv.store.calls import Calls
from tests.store.blocks import BLOCK_BYTES, chain, get, heals, open_store, outcome, start_put, until

CAPACITY, CHAINS, LENGTH = 36, 5, 12


def write_until_killed(folder, rng, report):
    store, run, countdown = open_store(folder, CAPACITY), Calls.run, iter(range(rng.randrange(36), -99, -1))

    def run_or_die(calls):
        if next(countdown) == 0:  # the other workers are wherever they happen to be
            rows = rng.randrange(len(calls._rows) // 6 + 1)
            calls._rows, calls._transfers = calls._rows[: 6 * rows], []
            run(calls)
            os.kill(os.getpid(), signal.SIGKILL)
        return run(calls)

    Calls.run = run_or_die
    while True:
        names = rng.sample(range(CHAINS), 3)
        os.write(report, b"\n")
        for name in set(range(CHAINS)) - set(names):
            store.delete(chain(name, LENGTH)[:, 0])
        for name, transfer in [(name, start_put(store, chain(name, LENGTH))) for name in names]:
            if outcome(transfer) == (LENGTH, None):
                os.write(report, b"%d " % name)
        if rng.random() < 0.05:
            os.write(report, b"\n")
            store.clear()


def inspect(folder, promised, totals):
    store = open_store(folder, CAPACITY)
    store.check()
    found = 0
    for name in range(CHAINS):
        keys = chain(name, LENGTH)
        there = keys[[store.match(key[None]) == 1 for key in keys]]
        assert len(there) == LENGTH or name not in promised, "a finished put was lost"
        assert not len(there) or get(store, there) == (len(there), None), "a record outlived its block"
        found += len(there)
        totals["partial_chains"] += 0 < len(there) < LENGTH
    assert found == store.used_blocks
    totals.update(rounds=1, blocks=found)
    return store


def main(folder, rounds):
    queue.BATCH_BYTES, layout.MIN_SEGMENT_BYTES = 4 * BLOCK_BYTES, 16 * BLOCK_BYTES
    queue.LONE_WRITE_BYTES = 6 * BLOCK_BYTES
    queue.WORKERS = queue.WRITE_DEPTH
    os.fsync = os.fdatasync = lambda fd: None  # SIGKILL does not lose the page cache, and flushes are slow
    totals = Counter()
    for seed in range(rounds):
        until(lambda: threading.active_count() == 1)
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                write_until_killed(folder, random.Random(seed), writer)
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader) as report:
            promised = [int(name) for name in report.read().split("\n")[-1].split()]
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        store = inspect(folder, promised, totals)
        if seed == rounds - 1:
            store.delete(np.concatenate([chain(name, LENGTH)[:, 0] for name in range(CHAINS)]))
            assert heals(store, chain(0, CAPACITY)), "a slot leaked"
        store.close()
    print(json.dumps(totals))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
