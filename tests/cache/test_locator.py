"""Finding where a prefix lies, in small steps and without touching anything."""

import numpy as np
import pytest

from radixkv.cache import locator
from radixkv.cache.base import keys_of
from radixkv.core.commands import Locate, Place
from radixkv.core.layout import KV, KvLayout, Part
from radixkv.core.scope import Selector
from radixkv.store.transfer import Promise
from tests.cache.fakes import PLAIN, Rank

STATES = KvLayout(1, (Part(KV, 1 << 20), Part("state", point_bytes=1 << 20)))


class Searched(Rank):
    def __init__(self, layout=PLAIN, **options):
        super().__init__(layout, ("nvme", "remote"), **options)
        self.manager.capacities["host-memory"] = 0
        self.locator, self.hung = locator.Locator(self.manager, self.clock), False
        for tier in self.tiers:
            tier.peek = lambda keys, scope, tier=tier: self._peek(tier, keys)

    def _peek(self, tier, keys):
        answer = Promise()
        answer.present = np.array([block in tier.ids for block in keys[:, 0]])
        if tier.is_local or not self.hung:
            answer.finish()
        return answer

    def find(self, tokens, namespace=""):
        """The place, and the steps that the search took."""
        request = self.request(tokens)
        self.manager.arrive(request, restore=False)
        result = self.locator.step(Locate(1, [keys_of(request, len(tokens)).tobytes()], namespace))
        steps = 1
        while not result:
            self.clock.sleep(0.5)
            result, steps = self.locator.step(Locate(1)), steps + 1
        return result["places"][0], steps


def test_each_block_is_credited_to_the_highest_tier_that_has_it():
    rank, tokens = Searched(), list(range(12))
    rank.compute(tokens[:4])
    rank.engine.root.children[0].evicted = False
    rank.store(tokens[:7])
    rank.store(tokens[:9], tier=rank.tiers[1])
    assert rank.find(tokens) == (Place({"gpu": 1, "host-memory": 3, "nvme": 3, "remote": 2}), 1)
    assert rank.find([0, 1, 99])[0] == Place({"gpu": 1, "host-memory": 1})
    assert "remote" not in rank.find(tokens, namespace=None)[0].tiers


def test_a_prefix_is_usable_only_up_to_a_resume_point():
    rank, tokens = Searched(STATES), list(range(12))
    rank.compute(tokens[:5], points=[3])
    assert rank.find(tokens)[0] == Place({"host-memory": 3}, no_resume_point=2)
    rank.store(tokens[:9], points=[7])
    assert rank.find(tokens)[0] == Place({"host-memory": 5, "nvme": 2}, no_resume_point=2)


def test_what_was_invalidated_is_not_found():
    rank = Searched()
    rank.compute([1, 2, 3])
    rank.tier.ids.clear()
    rank.manager.invalidate(Selector())
    assert "host-memory" not in rank.find([1, 2, 3])[0].tiers


def test_a_wide_tree_and_a_hung_tier_take_many_short_steps(monkeypatch):
    monkeypatch.setattr(locator, "NODES_PER_STEP", 20)
    rank = Searched(host_blocks=200)
    for first in range(200):
        rank.compute([first])
    assert rank.find([199]) == (Place({"host-memory": 1}), 11)
    rank.hung = True
    assert rank.find([199, 5])[0] == Place({"host-memory": 1}, silent_tiers=["remote"])
    with pytest.raises(ValueError, match="under way"):
        rank.locator.step(Locate(2))
