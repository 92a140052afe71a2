"""Blocks whose spans are unequal, and streams that are cut into blocks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.store import Meta, Pages
from radixkv.store.memory import Buffer
from radixkv.store.types import PADDING
from tests.store.blocks import (
    BLOCK_BYTES,
    chain,
    content,
    flip,
    get,
    open_store,
    outcome,
    put,
    segment,
    start_get,
)

KEYS = chain(1, 9)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 2**62), st.integers(0, 40)), max_size=12), st.integers(1, 17))
def test_a_cut_stream_has_the_same_bytes_in_order_and_then_padding(spans, block_bytes):
    addresses, sizes = np.array(spans, np.uint64).reshape(-1, 2).T
    pages = Pages.cut(addresses, sizes, block_bytes)
    expected = [address + at for address, size in spans for at in range(size)]
    expected += [None] * (-len(expected) % block_bytes)
    cells = zip(pages.addresses.ravel().tolist(), pages.span_bytes.ravel().tolist(), strict=True)
    assert [None if a == PADDING else a + at for a, size in cells for at in range(size)] == expected
    pages.require(chain(1, len(expected) // block_bytes), block_bytes)


@pytest.mark.parametrize("block_bytes", [BLOCK_BYTES, 4608, 1001])
def test_a_block_reads_back_however_either_side_cuts_it(tmp_path, block_bytes):
    store = open_store(tmp_path, block_bytes=block_bytes)
    shapes = st.fixed_dictionaries(
        {
            "stream": st.integers(0, 999),
            "spans": st.sampled_from([1, 2, 30, 4000, 20000]),
            "grain": st.sampled_from([1, 512]),
        }
    )

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(shapes, shapes, st.sampled_from([0, 1, 512, block_bytes - 1]))
    def play(written, read, short_bytes):
        store.delete(KEYS[:, 0])
        assert put(store, KEYS, short_bytes=short_bytes, **written) == (9, None)
        assert get(store, KEYS, short_bytes=short_bytes, **read) == (9, None)
        assert get(store, KEYS[:8], spans=1) == (8, None)

    play()
    store.close()


@pytest.mark.parametrize(("sizes", "copied"), [([4096, 0, 4096], 0), ([4000, 192, 4000], 9)])
def test_each_column_may_have_its_own_size(store, sizes, copied):
    memory, sizes = Buffer(9 * BLOCK_BYTES), np.array(sizes)
    memory.array[:] = content(KEYS).ravel()
    addresses = memory.address + np.arange(9)[:, None] * BLOCK_BYTES + sizes.cumsum() - sizes
    addresses[:, sizes == 0] = 1  # never looked at
    assert outcome(store.put(KEYS, Pages(addresses.astype(np.uint64), sizes), Meta(0))) == (9, None)
    assert get(store, KEYS) == (9, None)
    stats = store.stats()
    assert stats["copied_blocks_total"] == copied * stats["direct_io"]


def test_only_the_missing_rows_of_a_stream_are_written(store):
    put(store, KEYS[2:5])
    assert put(store, KEYS, stream=3, spans=40) == get(store, KEYS) == (9, None)


def test_padding_is_stored_as_zeros_and_verified_by_each_reader(store, tmp_path):
    put(store, other := chain(2, 9))
    # What its readers discard is not zeros, so it would show if transfers shared the memory for padding.
    assert get(store, other, stream=2, short_bytes=8000) == (9, None)
    put(store, KEYS, stream=1, short_bytes=100)
    stored = segment(tmp_path, 1).read_bytes()[BLOCK_BYTES : 2 * BLOCK_BYTES]
    assert stored == content(KEYS)[8, :-100].tobytes() + bytes(100)
    reads = [start_get(store, keys, stream=2, short_bytes=8000) for keys in [KEYS, other] * 20]
    assert {outcome(read) for read in reads} == {(9, None)}
    flip(segment(tmp_path, 1), 2 * BLOCK_BYTES - 1)
    assert get(store, KEYS, stream=1, short_bytes=100) == (8, "corrupt")


@pytest.mark.parametrize(
    "sizes", [[4096, 4095], [8193, -1], [4096.0, 4096.0], [4096, 2048, 2048], [[4096, 4096], [4096, 0]]]
)
def test_sizes_that_are_not_whole_blocks_are_refused(store, sizes):
    with pytest.raises(ValueError, match="not 2 blocks of 8192 bytes"):
        store.get(KEYS[:2], Pages(np.zeros((2, 2), np.uint64), np.array(sizes)))


@pytest.mark.parametrize("sizes", [[1], [1, -1], [1.0, 1.0]])
def test_a_stream_with_bad_sizes_is_refused(sizes):
    with pytest.raises(ValueError, match="cannot cut"):
        Pages.cut(np.ones(2, np.uint64), np.array(sizes), 8)


def test_holds_answers_for_unrelated_keys(store):
    put(store, KEYS[:5])
    asked = np.concatenate([KEYS[[7, 2, 5, 0]], KEYS[1:2] ^ np.array([0, 1], np.uint64)])
    assert store.holds(asked).tolist() == [False, True, False, True, False]
    store.set_enabled(False)
    assert (store.holds(asked).tolist(), store.holds(KEYS[:0]).tolist()) == ([False] * 5, [])
