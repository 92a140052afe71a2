"""Remote stores on real servers, used as tests.store.blocks uses the disk's."""

import pytest

from radixkv.config.remote import Remote
from radixkv.harness import remote_server
from radixkv.store import Meta
from radixkv.store.health import Timing
from radixkv.store.remote import RemoteStore
from radixkv.store.remote.valkey import Valkey
from radixkv.store.remote.values import Names
from tests.store.blocks import BLOCK_BYTES, WAIT_S, memory_for, outcome

needs_server = pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED)
PASSWORD = "s3cret p@ss/word"


def open_remote(settings, identity=b"model", block_bytes=BLOCK_BYTES, owed_path=None):
    remote = Remote.model_validate({"timeout-s": WAIT_S} | settings)
    server = Valkey(remote.name, *remote.address, remote.cluster, remote.tls_ca, remote.timeout_s)
    timing = Timing(hang_s=remote.timeout_s, retry_s=0.01, max_retry_s=0.05, write_wait_s=0.02)
    return RemoteStore(server, identity=identity, block_bytes=block_bytes, timing=timing, owed_path=owed_path)


def names(keys, namespace=0, identity=b"model"):
    return Names(identity).of(keys, namespace)


def start_put(store, keys, namespace=0, expires_s=0, parent=0, **shape):
    memory = memory_for(store, keys, **shape).fill(keys)
    transfer = store.put(keys, memory.pages, Meta(parent, namespace, expires_s))
    transfer.memory = memory
    return transfer


def start_get(store, keys, namespace=0, **shape):
    memory = memory_for(store, keys, **shape)
    transfer = store.get(keys, memory.pages, namespace)
    transfer.memory, transfer.asked = memory, keys
    return transfer


def put(store, keys, *arguments, **options):
    return outcome(start_put(store, keys, *arguments, **options))


def get(store, keys, *arguments, **options):
    return outcome(start_get(store, keys, *arguments, **options))


def find(store, keys, namespace=0):
    return outcome(store.find(keys, namespace))[0]


def holds(store, keys, namespace=0):
    transfer = store.holds(keys, namespace)
    assert outcome(transfer) == (len(keys), None)
    return transfer.present.tolist()


def heals(store, keys):
    return put(store, keys) == get(store, keys) == (len(keys), None)
