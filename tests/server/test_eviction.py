"""The policy on a live server, and the configurations with fewer than three tiers."""

import pytest

from radixkv.harness import seeded

pytestmark = pytest.mark.server

SYSTEM = seeded.prompt(0, 512)


def system_prompt_hit_after_a_flood(server):
    for question in range(5):
        server.generate(SYSTEM + seeded.prompt(10 + question, 40), 1)
    for one_off in range(24):  # three times the largest tier
        server.generate(seeded.prompt(100 + one_off, 512), 1)
    decision = server.decision(server.generate(SYSTEM + seeded.prompt(20, 40), 1))
    assert server.check()["ok"]
    return decision


def test_a_hot_system_prompt_survives_a_flood_of_one_off_prompts(serve):
    server = serve({"tiers": ["gpu"]})
    assert system_prompt_hit_after_a_flood(server)["tiers"] == {"gpu": 512}
    assert list(server.stats()["tiers"]) == ["gpu"]


def test_under_lru_the_same_flood_evicts_it(serve):
    server = serve({"tiers": ["gpu", "host-memory"], "eviction": "lru"})
    decision = system_prompt_hit_after_a_flood(server)
    assert (decision["matched_tokens"], decision["miss_reason"]) == (0, "evicted")
    evicted = {name: tier["evicted_tokens_total"] for name, tier in server.stats()["tiers"].items()}
    assert evicted["gpu"] > evicted["host-memory"] > 0


def test_without_host_memory_a_prefix_as_long_as_the_pool_allows_comes_back_from_disk(serve):
    server = serve({"tiers": ["gpu", "nvme"], "eviction": "lru"})
    prefix = seeded.prompt(0, 1795)
    cold = server.generate(prefix)
    for other in (1, 2):
        server.generate(seeded.prompt(other, 1795))
    reply = server.generate(prefix)
    assert server.decision(reply)["tiers"] == {"nvme": 1792}
    assert reply.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
    assert "through a host pool" in server.log()

    server.evict("gpu")
    server.restart(crash=True)
    assert server.decision(server.generate(prefix))["tiers"] == {"nvme": 1792}, (
        "a crash loses nothing written"
    )
