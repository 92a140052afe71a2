"""The tiers under FP8 KV, latent attention, LoRA adapters and tensor parallelism."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from radixkv.engine.cuda import has_gpu
from radixkv.harness import seeded
from radixkv.harness.walk import TIERS, logprob_gap, overwriting, served_by, walk

pytestmark = [pytest.mark.server, pytest.mark.skipif(has_gpu(), reason="set CUDA_VISIBLE_DEVICES='' to run")]

PREFIX_TOKENS = 512


def prompt(seed):
    return seeded.prompt(seed, PREFIX_TOKENS + 3)


def assert_same_answer(reply, reference):
    assert reply.tokens == reference.tokens
    assert logprob_gap(reply, reference) < 1e-3


def assert_round_trip(server, ids):
    """Every tier serves the whole prefix with the bytes first computed. Returns the replies by step."""
    replies, stored = {}, None
    for step in walk(server, ids, demote=overwriting(len(ids))):
        replies[step.name] = step.reply
        stored = stored or server.digest(ids)
        assert served_by(server, step.reply) == ({step.tier: PREFIX_TOKENS} if step.tier else {})
        assert server.digest(ids) == stored
    assert len(set(stored["gpu"])) == len(set(stored["host-memory"])) == PREFIX_TOKENS // 16
    assert_at_rest(server)
    return replies


def assert_at_rest(server):
    assert server.check() == {"ok": True, "transfers": 0, "leaked_tokens": 0, "locked_tokens": 0}


def test_fp8_blocks_are_a_quarter_of_the_size_and_come_back_unchanged(serve):
    server = serve(sglang={"kv-cache-dtype": "fp8_e4m3"})
    replies = assert_round_trip(server, prompt(0))
    assert server.stats()["engine"]["bytes_per_token"] == 16384 // 4
    for tier in TIERS:
        assert_same_answer(replies[tier], replies["gpu"])


def test_latent_attention_answers_the_same_from_every_tier(serve):
    server = serve(model="mla")
    cold, *hits = assert_round_trip(server, prompt(0)).values()
    assert server.stats()["engine"]["bytes_per_token"] == 4 * (512 + 64) * 4
    for reply in hits:
        assert_same_answer(reply, cold)
    other_start = server.generate(seeded.prompt(1, 256) + prompt(0)[256:])
    assert logprob_gap(other_start, cold) > 1e-3, "the answer must depend on the cached pages"


class TestAdapters:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve_module):
        paths = [f"{name}={seeded.adapter(seed)}" for seed, name in enumerate(("red", "blue"))]
        lora = {"enable-lora": True, "lora-paths": paths, "max-loras-per-batch": 4}
        return serve_module(sglang=lora | {"admin-api-key": "loads-adapters"})

    def test_two_adapters_and_the_base_model_never_share_blocks(self, server):
        answers = {}
        for adapter in (None, "red", "blue"):
            cold, *hits = walk(server, prompt(0), lora_path=adapter)
            assert cold.reply.cached_tokens == 0
            for step in hits:
                assert served_by(server, step.reply) == {step.tier: PREFIX_TOKENS}
                assert_same_answer(step.reply, cold.reply)
            answers[adapter] = cold.reply
        assert len({round(reply.logprobs[0], 3) for reply in answers.values()}) == 3

        server.evict("host-memory")
        with ThreadPoolExecutor() as clients:
            replies = list(clients.map(lambda name: server.generate(prompt(0), lora_path=name), answers))
        for reply, cold in zip(replies, answers.values(), strict=True):
            assert served_by(server, reply) == {"nvme": PREFIX_TOKENS}
            assert_same_answer(reply, cold)
        assert_at_rest(server)

    def test_an_adapter_is_known_by_its_weights_and_not_by_its_name(self, server):
        def ask_with(name, seed):
            server.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(seeded.adapter(seed))})
            reply = server.generate(prompt(1), lora_path=name)
            server.post("/unload_lora_adapter", {"lora_name": name})
            return reply

        first = ask_with("green", seed=2)
        assert ask_with("green", seed=3).cached_tokens == 0
        server.evict("host-memory")
        renamed = ask_with("olive", seed=2)
        assert served_by(server, renamed) == {"nvme": PREFIX_TOKENS}
        assert_same_answer(renamed, first)


class TestThreeRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve_module):
        # SGLang's test switch preempts a request every few steps, whenever several are running.
        preempt = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
        return serve_module(
            model="llama-tp3", sglang={"tp-size": 3, "chunked-prefill-size": 192}, env=preempt
        )

    def test_a_chunked_prefix_answers_the_same_from_every_tier(self, server):
        cold, *hits = assert_round_trip(server, prompt(0)).values()
        for reply in hits:
            assert_same_answer(reply, cold)

    def test_nothing_listens_beyond_loopback(self, server):
        sockets = [socket for process in server.processes() for socket in process.net_connections("tcp")]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    def test_one_ranks_damaged_block_ends_the_match_on_all_and_is_written_again(self, server):
        server.flush()
        cold = server.generate(prompt(1))
        server.evict("host-memory")
        block_bytes = 16 * server.stats()["engine"]["bytes_per_token"] // 3
        with min((server.folder / "kv" / "rank-1").glob("segment-*")).open("r+b") as segment:
            segment.seek(20 * block_bytes + 100)
            segment.write(b"not these bytes")

        partial = server.generate(prompt(1))
        assert server.decision(partial)["miss_reason"] == "corrupt"
        assert 0 < partial.cached_tokens <= 20 * 16
        assert_same_answer(partial, cold)

        server.evict("host-memory")
        healed = server.generate(prompt(1))
        assert served_by(server, healed) == {"nvme": PREFIX_TOKENS}
        assert_same_answer(healed, cold)
        assert_at_rest(server)

    def test_preempted_requests_answer_the_same_and_count_once(self, server):
        prompts = [prompt(seed) for seed in (2, 3, 4)]
        alone = [server.generate(ids, 24) for ids in prompts]
        server.evict("host-memory")
        requests = server.stats()["requests"]
        with ThreadPoolExecutor() as clients:
            together = list(clients.map(lambda ids: server.generate(ids, 24), prompts))
        assert sum(reply.meta["num_retractions"] for reply in together) > 0
        for reply, reference in zip(together, alone, strict=True):
            assert_same_answer(reply, reference)
            assert served_by(server, reply) == {"nvme": PREFIX_TOKENS}
        assert server.stats()["requests"] == requests + 3
        assert_at_rest(server)

    def test_the_ranks_share_one_cap_and_find_their_blocks_after_a_restart(self, server):
        cold = server.generate(prompt(5))
        server.restart()
        restored = server.generate(prompt(5))
        assert served_by(server, restored) == {"nvme": PREFIX_TOKENS}
        assert_same_answer(restored, cold)
        on_disk_bytes = sum(file.stat().st_size for file in (server.folder / "kv").glob("rank-*/*"))
        assert on_disk_bytes <= 1.01 * 16384 * server.stats()["engine"]["bytes_per_token"]
