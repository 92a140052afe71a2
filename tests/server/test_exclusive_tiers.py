"""A live server whose host memory is half the size of its GPU pool."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from radixkv.harness import seeded
from tests.live import AT_REST, fresh_ids, same_answer
from tests.waiting import eventually

pytestmark = pytest.mark.server

GPU_TOKENS, HOST_TOKENS, PROMPT_TOKENS = 2048, 1024, 128
SIZES = {"gpu": {"size": f"{GPU_TOKENS} tokens"}, "host-memory": {"size": f"{HOST_TOKENS} tokens"}}


@pytest.fixture(scope="module")
def shared(serve_module):
    return serve_module(SIZES | {"eviction": "lru"})


@pytest.fixture
def server(shared):
    shared.flush()
    yield shared
    assert shared.check() == AT_REST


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


def test_two_ranks_keep_the_answers_of_conversations_that_overflow_both_pools(serve):
    server = serve(SIZES | {"nvme": {"size": "256MiB"}}, model="window", sglang={"tp-size": 2})
    system = fresh_ids(140)

    def converse(_):
        ids = system
        for _ in range(3):
            ids = ids + fresh_ids(200)
            reply = server.generate(ids, 2)
        return ids, reply

    def answer_and_write(ids):
        """No eviction waits for the disk, so requests that never pause could outrun it."""
        reply = server.generate(ids, 2)
        eventually(lambda: server.check() == AT_REST, within_s=20)
        return reply

    with ThreadPoolExecutor(8) as pool:
        last_turns = list(pool.map(converse, range(8)))
    assert any(reply.cached_tokens >= 320 for _, reply in last_turns)
    for ids, reply in last_turns[:4]:
        assert same_answer(reply, server.generate(ids, 2, cache_salt=uuid.uuid4().hex))
    eventually(lambda: server.check() == AT_REST, within_s=20)

    prompts = [fresh_ids(740) for _ in range(6)]  # half as much again as the two pools hold
    first, *_ = [answer_and_write(ids) for ids in prompts]
    server.evict("host-memory")
    again = [server.generate(ids, 2) for ids in prompts]
    assert all(server.decision(reply)["tiers"].get("nvme", 0) >= 704 for reply in again)
    assert same_answer(again[0], first)
