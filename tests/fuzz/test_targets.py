"""The fuzz targets on a few seeded inputs, so that they keep working between runs of the fuzzer."""

import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize(("name", "runs"), [("body", 300), ("router", 300), ("trace", 300), ("store", 12)])
def test_a_parser_raises_only_its_own_errors(name, runs):
    draw = random.Random(0)
    for _ in range(runs):
        getattr(targets, name)(draw.randbytes(draw.choice([1, 3, 3, 7, 40])))


def test_the_stores_target_notices_wrong_bytes(monkeypatch):
    monkeypatch.setattr(targets.blocks.Memory, "holds", lambda *_: False)
    with pytest.raises(AssertionError):
        targets.store(b"\2")
