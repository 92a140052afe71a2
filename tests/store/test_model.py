"""Random use, with transfers left in flight, against a plain set of what should be stored."""

import errno
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.store.blocks import (
    BLOCK_BYTES,
    chain,
    flip,
    on_disk,
    open_store,
    outcome,
    start_get,
    start_put,
    until,
)
from tests.store.faults import Faults

pytestmark = pytest.mark.usefixtures("quick_restarts")

CAPACITY, LENGTH = 24, 12
CHAINS = [chain(name, LENGTH) for name in range(4)]
CHAINS[3][:, 0] = np.arange(1, LENGTH + 1) * 4 * (CAPACITY + 1) + 1  # all in one cell of the index
chains = st.builds(lambda keys, n: keys[:n], st.sampled_from(CHAINS), st.integers(1, LENGTH))
TENANT = 0xFFFFFFFF << 32
namespaces, times = st.sampled_from([0, 5, 2**63, 2**63 + 5]), st.integers(0, 4)
shapes = st.fixed_dictionaries({"skew": st.sampled_from([0, 3])}) | st.fixed_dictionaries(
    {"stream": st.integers(0, 99), "grain": st.sampled_from([1, 512, 4096])}
)


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.store = open_store(self.scratch.name, CAPACITY)
        self.expected = set()
        self.flying = []
        self.namespaces, self.expiries = {}, {}

    def teardown(self):
        self.store.close()
        self.scratch.cleanup()

    def stored(self):
        return {int(id_) for _, ids in self.store.runs() for id_ in ids}

    @rule(keys=chains, shape=shapes, namespace=namespaces, expires_s=times)
    def put(self, keys, shape, namespace, expires_s):
        new = [id_ for id_ in keys[:, 0].tolist() if id_ not in self.expected]
        self.expected.update(new[: CAPACITY - len(self.expected)])
        self.namespaces |= dict.fromkeys(new, namespace)
        self.expiries |= dict.fromkeys(new, expires_s or math.inf)
        self.flying.append((start_put(self.store, keys, 0, namespace, expires_s, **shape), 0))

    @rule(keys=chains, expires_s=times)
    def renew(self, keys, expires_s):
        self.store.renew(keys[:, 0], expires_s)
        for id_ in self.expected.intersection(keys[:, 0].tolist()):
            self.expiries[id_] = max(self.expiries[id_], expires_s or math.inf)

    @rule(namespace=namespaces, latest_s=st.integers(1, 4))
    def cap_expiry(self, namespace, latest_s):
        self.store.cap_expiry(namespace, TENANT, latest_s)
        for id_ in self.of_tenant(namespace):
            self.expiries[id_] = min(self.expiries[id_], latest_s)

    def of_tenant(self, namespace):
        return {id_ for id_ in self.expected if self.namespaces[id_] >> 32 == namespace >> 32}

    @rule()
    def scrub(self):
        assert outcome(self.store.scrub()) == (0, None)
        assert on_disk(Path(self.scratch.name), np.concatenate(CHAINS)) <= self.expected

    @rule(keys=chains, shape=shapes)
    def get(self, keys, shape):
        promised = self.store.match(keys)
        assert set(keys[:promised, 0].tolist()) <= self.expected
        self.flying.append((start_get(self.store, keys, **shape), promised))

    @rule(keys=chains, start=st.integers(0, LENGTH))
    def delete(self, keys, start):
        self.store.delete(np.tile(keys[start:, 0], 2))
        self.expected -= set(keys[start:, 0].tolist())

    @rule()
    def settle(self):
        for transfer, promised in self.flying:
            assert outcome(transfer)[0] >= promised
        self.flying = []
        assert self.stored() == self.expected
        keys = np.concatenate(CHAINS)
        assert set(keys[self.store.holds(keys), 0].tolist()) == self.expected

    @rule()
    def restart(self):
        self.settle()
        self.store.close()
        self.store = open_store(self.scratch.name, CAPACITY)
        assert self.stored() == self.expected

    # No precondition may look at `expected`: after a fault it depends on timing, and Hypothesis replays.
    @precondition(lambda self: self.flying)
    @rule()
    def clear(self):
        self.store.clear()
        self.expected = set()
        self.flying = [(transfer, 0) for transfer, _ in self.flying]

    @rule(keys=chains, fault=st.sampled_from(["read", "write", "flip", "cancel"]), slot=st.integers(0, 7))
    def suffer(self, keys, fault, slot):
        """After a fault the store may hold less, but never a block that it was not given."""
        self.settle()
        with Faults().installed() as faults:
            faults.set(fault, errno=errno.EIO, calls=1)
            for path in (
                Path(self.scratch.name).glob("segment-*") if fault == "flip" and self.expected else []
            ):
                flip(path, slot * BLOCK_BYTES)
            transfers = [start_get(self.store, keys), start_put(self.store, keys)]
            for transfer in transfers if fault == "cancel" else []:
                transfer.cancel()
            for transfer in transfers:
                outcome(transfer)
        outcome(self.store.scrub())  # the housekeeper may have met the fault, and has then dealt with it
        until(lambda: self.store.writable)
        for key in np.concatenate(CHAINS) if fault == "flip" else []:
            outcome(start_get(self.store, key[None]))
        assert self.stored() <= self.expected | set(keys[:, 0].tolist())
        self.expected = self.stored()
        for id_ in self.expected.intersection(keys[:, 0].tolist()):  # lost and put again, or kept
            self.namespaces[id_], self.expiries[id_] = self.store.namespace_of(id_), math.inf
        self.store.renew(keys[:, 0], 0)

    @invariant()
    def is_consistent(self):
        self.store.check()
        assert self.store.used_blocks == len(self.expected)
        assert all(self.store.namespace_of(id_) == self.namespaces[id_] for id_ in self.expected)
        assert set(self.store.ids_in(2**63, TENANT).tolist()) == self.of_tenant(2**63)
        for now_s in (1, 3):
            due = {id_ for id_ in self.expected if self.expiries[id_] <= now_s}
            assert set(self.store.expired(now_s).tolist()) == due


TestStore = Store.TestCase
TestStore.settings = settings(
    max_examples=30, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
