"""The router's remembered block ids are those that a replica computes."""

import random
from array import array

import pytest

from radixkv.core import keys
from radixkv.core.layout import KvLayout
from radixkv.stage.block_ids import BlockIds, packed


def test_remembered_ids_equal_fresh_ones_whatever_came_before():
    chance, remembered = random.Random(0), BlockIds()
    for _ in range(500):
        layout = KvLayout(chance.choice([1, 2]), (), lookahead_tokens=chance.choice([0, 1]))
        root, tokens = chance.choice([b"a" * 16, b"b" * 16]), array("q", range(chance.randrange(1, 200)))
        tokens[chance.choice([32, 64, 65, 128, 199]) % len(tokens)] = chance.randrange(2)
        fresh = keys.of_prompt(root, tokens, layout, layout.blocks_in(len(tokens)))
        assert remembered.of(root, tokens, layout) == fresh[:, 0].tolist()


def test_a_conversations_next_turn_hashes_only_its_end(monkeypatch):
    remembered, layout, hashed = BlockIds(), KvLayout(16, ()), []
    remembered.of(b"r" * 16, packed([7] * 4100), layout)
    chain = keys.chain
    monkeypatch.setattr(keys, "chain", lambda *given: hashed.append(len(given[1])) or chain(*given))
    assert len(remembered.of(b"r" * 16, packed([7] * 4160), layout)) == 260
    assert hashed == [64]


def test_an_id_that_is_too_large_is_a_value_error():
    with pytest.raises(ValueError, match=r"int|range"):
        packed([2**63])
