"""32 clients, aborts, preemption and tiny tiers. RADIXKV_SOAK_S=600 makes it a full soak."""

import itertools
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from radixkv.harness import seeded

pytestmark = pytest.mark.server

SECONDS = float(os.environ.get("RADIXKV_SOAK_S", "0"))
CLIENTS = 32
LEAST_TURNS = 3  # for each client, in each half
TINY = {
    "gpu": {"size": "1024 tokens"},
    "host-memory": {"size": "1536 tokens"},
    "nvme": {"size": "4096 tokens"},
}


def prompt(family, blocks):
    return seeded.prompt(family % 3, 40) + seeded.prompt(100 + family, 16 * blocks)


def test_a_soak_ends_with_right_answers_nothing_held_and_flat_memory(serve):
    preempt = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "20"}
    server = serve(TINY, sglang={"chunked-prefill-size": 128}, env=preempt)
    expected = {}
    for case in [(family, blocks) for family in range(20) for blocks in (4, 14)]:
        expected[case] = server.generate(prompt(*case), 1, cache_salt=str(case)).logprobs[0]

    def client(seed, until_s):
        chance = random.Random(seed)
        for turn in itertools.count():
            if turn >= LEAST_TURNS and time.monotonic() > until_s:
                return
            case = chance.choice(list(expected))
            tokens = prompt(*case)
            if chance.random() < 0.2:
                rid = f"{seed}-{chance.random()}"
                body = {"input_ids": tokens + seeded.prompt(chance.getrandbits(32), 50), "stream": True}
                body |= {"rid": rid, "sampling_params": {"max_new_tokens": 60, "ignore_eos": True}}
                with server.http.stream("POST", "/generate", json=body) as response:
                    time.sleep(chance.random() / 4)
                    server.post("/abort_request", {"rid": rid})
                    response.read()
            else:
                reply = server.generate(tokens, chance.choice([1, 4, 30]))
                assert reply.logprobs[0] == pytest.approx(expected[case], abs=1e-3)
                assert reply.cached_tokens < len(tokens)

    resident_mib = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for half in (0, CLIENTS):
            until_s = time.monotonic() + SECONDS / 2
            list(pool.map(client, range(half, half + CLIENTS), [until_s] * CLIENTS))
            assert server.check() == {"ok": True, "transfers": 0, "locked_tokens": 0, "leaked_tokens": 0}
            resident_mib.append(sum(p.memory_info().rss for p in server.processes()) >> 20)

    stats, decisions = server.stats(), server.decisions()
    print(Counter(line["miss_reason"] for line in decisions), resident_mib, stats["requests"])
    assert "#retracted_reqs" in server.log()
    assert all(tier["matched_tokens"] and tier["evicted_tokens_total"] for tier in stats["tiers"].values())
    assert all(sum(line["tiers"].values()) == line["matched_tokens"] for line in decisions)
    assert stats["engine"]["observer_errors"] == stats["misses"]["corrupt"] == 0
    assert "Traceback" not in server.log()
    assert resident_mib[1] - resident_mib[0] < 100
