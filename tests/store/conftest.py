import pytest

from radixkv.store import layout, queue
from tests.store.blocks import BLOCK_BYTES, open_store
from tests.store.faults import Faults


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Four blocks a call and sixteen a segment, so that small tests cross both boundaries."""
    monkeypatch.setattr(queue, "BATCH_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(queue, "LONE_WRITE_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(layout, "MIN_SEGMENT_BYTES", 16 * BLOCK_BYTES)


@pytest.fixture
def quick_restarts(monkeypatch):
    monkeypatch.setattr(queue, "WORKERS", 6)
    monkeypatch.setattr("os.fsync", lambda fd: None)
    monkeypatch.setattr("os.fdatasync", lambda fd: None)


@pytest.fixture
def faults():
    with Faults().installed() as installed:
        yield installed


@pytest.fixture
def opened(tmp_path, faults):
    """Opens a store in tmp_path, closing the one before. Each is checked as it closes."""
    stores = []

    def close():
        faults.heal()
        for store in stores:
            store.close()
            store.check()
        stores.clear()

    def reopen(**options):
        close()
        stores.append(open_store(tmp_path, **options))
        return stores[0]

    yield reopen
    close()


@pytest.fixture
def store(opened):
    return opened()
