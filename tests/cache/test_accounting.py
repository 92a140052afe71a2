"""What a node counts against its tenant's quota."""

from radixkv.cache.base import HOST
from radixkv.core.layout import KvLayout, Part
from tests.cache.fakes import Rank


def test_a_state_stays_exact_so_it_costs_more_compressed_blocks():
    state = Part("state", point_bytes=400)
    rank = Rank(KvLayout(1, (Part("kv", 100), state), packed=(Part("kv", 50), state)))
    last = rank.compute([1], points=[1])
    rank.engine.point_bytes = lambda node: (0, 400)
    rank.manager.index.account(last)
    assert rank.manager.index.levels[HOST].shares.used[last.state.scope.tenant] == 1 + 8
