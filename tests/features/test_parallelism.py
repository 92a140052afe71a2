"""Data-parallel groups, pipeline stages and several nodes."""

import pytest

from radixkv.harness.server import free_port
from radixkv.harness.walk import TIERS, leave_only, overwriting, served_by, walk
from tests.live import assert_at_rest, fresh_ids, same_answer

pytestmark = pytest.mark.server

PREFIX = 512
GROUPS = (0, 1)
# The lower tiers' sizes are the whole replica's, so each group has half.
TWO_GROUPS = {"host-memory": {"size": "8192 tokens"}, "nvme": {"size": "32768 tokens"}}
# SGLang's Llama has no data-parallel attention.
DATA_PARALLEL = {
    "dp-size": {"model": "llama", "sglang": {"dp-size": 2}},
    "dp-attention": {"model": "mla", "sglang": {"tp-size": 2, "attn-dp-size": 2}},
}


def assert_hits_from_every_tier(server, demote=None, **options):
    steps = walk(server, fresh_ids(PREFIX + 8), demote=demote or overwriting(PREFIX), **options)
    cold = next(steps).reply
    assert cold.cached_tokens == 0
    for step in steps:
        assert served_by(server, step.reply) == {step.tier: PREFIX}
        assert step.reply.cached_tokens == PREFIX
        assert same_answer(step.reply, cold)
    assert_at_rest(server)


def overwrite_in_both_groups(server, tier):
    if tier != "gpu":
        leave_only(server, tier)
        for group in GROUPS:
            server.generate(fresh_ids(PREFIX), 1, routed_dp_rank=group)
        leave_only(server, tier)


def cross_the_groups(server):
    """What the log says of one prompt, sent to each group in turn and then left to the server to place."""
    prompt = fresh_ids(PREFIX + 8)
    replies = [server.generate(prompt, routed_dp_rank=group) for group in (1, 0, 1)]
    assert [reply.meta["dp_rank"] for reply in replies] == [1, 0, 1]
    assert same_answer(replies[1], replies[0])
    prompt = fresh_ids(PREFIX + 8)
    replies += [server.generate(prompt) for _ in range(3)]
    return [server.decision(reply)["matched_tokens"] for reply in replies]


@pytest.mark.parametrize("kind", DATA_PARALLEL)
class TestGroups:
    HITS = (0, 0, PREFIX, 0, PREFIX, PREFIX)

    def test_prod_keeps_a_cache_for_each_and_sends_a_prompt_to_its_own(self, serve, kind):
        server = serve(TWO_GROUPS, **DATA_PARALLEL[kind])
        assert tuple(cross_the_groups(server)) == self.HITS
        assert server.stats()["matched_tokens"] == server.stats()["engine_cached_tokens"] == sum(self.HITS)

        server.flush()
        prompt = fresh_ids(PREFIX + 8)
        for group in GROUPS:
            server.generate(prompt, routed_dp_rank=group)
        server.evict("host-memory")
        assert server.stats()["tiers"]["nvme"]["used_tokens"] == len(GROUPS) * PREFIX
        server.post("/radixkv/invalidate", {"input_ids": prompt[:PREFIX]})
        assert server.stats()["tiers"]["nvme"]["used_tokens"] == 0
        assert [server.generate(prompt, routed_dp_rank=group).cached_tokens for group in GROUPS] == [0, 0]

        assert_hits_from_every_tier(server, overwrite_in_both_groups, routed_dp_rank=0)
        # Placement follows a prefix down the tiers, and finds it on its group's disk after a restart.
        prompt = fresh_ids(PREFIX + 8)
        cold = server.generate(prompt, routed_dp_rank=1)
        for tier in (*TIERS, "restart"):
            server.restart() if tier == "restart" else overwrite_in_both_groups(server, tier)
            reply = server.generate(prompt)
            assert reply.meta["dp_rank"] == 1, tier
            assert served_by(server, reply) == {"nvme" if tier == "restart" else tier: PREFIX}
            assert same_answer(reply, cold)
        assert_at_rest(server)

    def test_shadow_mode_predicts_what_prod_would_hit(self, serve, kind):
        server = serve(TWO_GROUPS | {"mode": "shadow"}, **DATA_PARALLEL[kind])
        assert tuple(cross_the_groups(server)) == self.HITS
        assert server.stats()["engine"]["observer_errors"] == 0


def test_a_replica_on_two_nodes_restores_from_each_nodes_tiers(serve):
    flags = {"tp-size": 2, "nnodes": 2, "dist-init-addr": f"127.0.0.1:{free_port()}"}
    leader, follower = (serve(sglang=flags | {"node-rank": rank}, wait=False) for rank in (0, 1))
    leader.wait_until_ready()
    assert_hits_from_every_tier(leader)

    prompt = fresh_ids(PREFIX + 8)
    cold = leader.generate(prompt)
    assert leader.stop() == 0
    follower.process.wait(60)
    follower.spawn()
    reply = leader.start().generate(prompt)
    assert served_by(leader, reply) == {"nvme": PREFIX}
    assert same_answer(reply, cold)
    assert all(any((node.folder / "kv").glob("*/segment-*")) for node in (leader, follower))


def test_pipeline_stages_restore_from_host_memory_and_say_that_the_disk_is_off(serve):
    server = serve(sglang={"pp-size": 2})
    assert_hits_from_every_tier(server, tiers=["gpu", "host-memory"])
    assert any("nvme" in line and "pipeline" in line.lower() for line in server.log().splitlines())


def test_shadow_mode_counts_a_request_once_however_many_stages_it_passes(serve):
    server = serve({"mode": "shadow"}, sglang={"pp-size": 2})
    prompt = fresh_ids(PREFIX + 8)
    assert [server.decision(server.generate(prompt))["matched_tokens"] for _ in range(2)] == [0, PREFIX]
    stats = server.stats()
    assert (stats["requests"], stats["engine"]["observer_errors"]) == (2, 0)
