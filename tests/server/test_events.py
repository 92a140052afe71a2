"""SGLang's standard KV events, as an existing router would follow them."""

import time
from collections import defaultdict

import msgspec
import pytest
import zmq

from radixkv.harness import seeded
from radixkv.harness.server import free_port

pytestmark = pytest.mark.server


def test_a_follower_of_the_events_knows_what_each_tier_holds(serve):
    port = free_port()
    cache = {"events": True, "nvme": {"size": "512 tokens"}, "eviction": "lru"}
    server = serve(cache, sglang={"kv-events-config": {"endpoint": f"tcp://*:{port}"}})
    held = defaultdict(dict)  # by medium and hash: the block's tokens

    def follow(socket, done, nudge=lambda: None):
        deadline_s = time.monotonic() + 60
        while not done():
            assert time.monotonic() < deadline_s, {medium: len(blocks) for medium, blocks in held.items()}
            if not socket.poll(200):
                nudge()
                continue
            for event in msgspec.msgpack.decode(socket.recv_multipart()[-1])[1]:
                if event["type"] == "AllBlocksCleared":
                    held.clear()
                    held["cleared"] = {}
                for at, block in enumerate(event.get("block_hashes", ())):
                    if event["type"] == "BlockStored":
                        held[event["medium"]][block] = tuple(event["token_ids"][16 * at : 16 * at + 16])
                    else:
                        held[event["medium"]].pop(block, None)

    def blocks(*prompts):
        return {tuple(ids[at : at + 16]) for ids in prompts for at in range(0, 256, 16)}

    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(f"tcp://127.0.0.1:{port}")
        follow(socket, lambda: "cleared" in held, nudge=server.flush)  # a subscription starts late
        prompts = [seeded.prompt(seed, 259) for seed in range(3)]
        for ids in prompts:
            server.generate(ids, 1)
        server.evict("gpu")
        expected = {"GPU": set(), "CPU_PINNED": blocks(*prompts), "DISK": blocks(*prompts[1:])}
        follow(socket, lambda: {medium: set(held[medium].values()) for medium in expected} == expected)
        assert held["DISK"].items() <= held["CPU_PINNED"].items()
