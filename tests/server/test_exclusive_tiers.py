"""A live server whose host memory is half the size of its GPU pool."""

import pytest

from radixkv.harness import seeded
from tests.live import same_answer

pytestmark = pytest.mark.server

GPU_TOKENS, HOST_TOKENS, PROMPT_TOKENS = 2048, 1024, 128


@pytest.fixture(scope="module")
def shared(serve_module):
    sizes = {"gpu": {"size": f"{GPU_TOKENS} tokens"}, "host-memory": {"size": f"{HOST_TOKENS} tokens"}}
    return serve_module(sizes | {"eviction": "lru"})


@pytest.fixture
def server(shared):
    shared.flush()
    yield shared
    assert shared.check() == {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}


def test_the_gpu_and_host_memory_together_hold_about_their_sum(server):
    """A cycle through more than the two hold would miss every time."""
    server.post("/radixkv/tiers/nvme", {"enabled": False})
    count = int(0.85 * (GPU_TOKENS + HOST_TOKENS)) // PROMPT_TOKENS
    prompts = [seeded.prompt(seed, PROMPT_TOKENS + 3) for seed in range(count)]
    cold = [server.generate(ids, 2) for ids in prompts]
    warm = [server.generate(ids, 2) for ids in prompts]
    server.post("/radixkv/tiers/nvme", {"enabled": True})
    assert [reply.cached_tokens for reply in warm] == [PROMPT_TOKENS] * count
    assert all(map(same_answer, warm, cold))
    assert server.stats()["tiers"]["gpu"]["eviction_waits_total"] == 0


def test_a_prompt_longer_than_host_memory_reaches_the_disk_whole(server):
    prefix = seeded.prompt(100, 1795)
    cold = server.generate(prefix)
    server.evict("host-memory")
    assert server.stats()["tiers"]["nvme"]["used_tokens"] == 1792
    reply = server.generate(prefix)
    assert server.decision(reply)["tiers"] == {"nvme": HOST_TOKENS}, "a restore ends when host memory is full"
    assert same_answer(reply, cold)
