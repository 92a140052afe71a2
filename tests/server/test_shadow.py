"""Shadow mode predicts prod, and leaves the engine as stock has it."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from radixkv.harness import seeded

pytestmark = pytest.mark.server

SIZES = {"host-memory": {"size": "2048 tokens"}, "nvme": {"size": "8192 tokens"}}


def converse(server, seed, clients):
    """Twelve conversations that outgrow host memory. Each wave is one turn of `clients` of them at once."""
    chance = random.Random(seed)
    history = {talk: seeded.prompt(seed + talk % 2, 128) for talk in range(12)}
    order = [talk for _ in range(4) for talk in chance.sample(range(12), 12)]

    def take_turn(step):
        tokens = history[order[step]]
        tokens += seeded.prompt(seed + 10 + step, 100)
        tokens += server.generate(tokens, 4).tokens

    # In so short a run one request is worth two points. So no block is left to a race: the shared
    # prefixes are computed first, and the disk starts empty and holds everything.
    server.flush()
    for talk in (0, 1):
        server.generate([*history[talk], 100], 1)
    before = server.stats()
    with ThreadPoolExecutor(clients) as pool:
        for first in range(0, len(order), clients):
            list(pool.map(take_turn, range(first, first + clients)))
    after = server.stats()
    assert after["requests"] - before["requests"] == len(order)
    assert after["engine"]["observer_errors"] == 0
    prompt_tokens = after["prompt_tokens"] - before["prompt_tokens"]
    return {
        key: (after[key] - before[key]) / prompt_tokens for key in ("matched_tokens", "engine_cached_tokens")
    }


def test_shadow_predicts_prods_hit_rate_serially_and_under_concurrency(serve):
    rates = {}
    for mode in ("shadow", "prod"):
        server = serve({"mode": mode, **SIZES})
        rates[mode] = [converse(server, 1000, clients=1), converse(server, 2000, clients=4)]
        hits = [line for line in server.decisions() if line["matched_tokens"]]
        assert {tier for line in hits for tier in line["tiers"]} == {"gpu", "host-memory", "nvme"}
        if mode == "shadow":
            assert {line["action"] for line in hits} == {"would_reuse_prefix"}
            assert "source=default" in server.log(), "SGLang built its own cache"
            assert not (server.folder / "kv").exists()
            assert server.http.get("/radixkv/trace").text.count("\n") == 100
            server.flush()
            assert not any(tier["used_tokens"] for tier in server.stats()["tiers"].values())
        server.kill()
    for shadow, prod in zip(rates["shadow"], rates["prod"], strict=True):
        assert shadow["matched_tokens"] == pytest.approx(prod["matched_tokens"], abs=0.02)
        assert shadow["matched_tokens"] > shadow["engine_cached_tokens"] + 0.1
        assert prod["matched_tokens"] == prod["engine_cached_tokens"]


BROKEN_OBSERVER = """
from radixkv.shadow.model import CacheModel
import zmq

def fail(*args, **kwargs):
    raise RuntimeError("injected")

def send(socket, data, *args, original=zmq.Socket.send, **kwargs):
    return (fail if b"Released" in bytes(data) else original)(socket, data, *args, **kwargs)

CacheModel.begin, zmq.Socket.send = fail, send
"""


def test_errors_in_the_observer_fail_no_request(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_OBSERVER)
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    server = serve({"mode": "shadow"}, env={"PYTHONPATH": paths})
    prompt = seeded.prompt(0, 100)
    assert server.generate(prompt).tokens == server.generate(prompt).tokens
    assert server.stats()["engine"]["observer_errors"] >= 4  # twice in each process
    assert server.log().count("further errors are only counted") == 2
