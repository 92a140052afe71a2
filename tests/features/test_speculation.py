"""Speculative decoding in prod: a prefix from any tier leaves the draft exactly as a cold prefill would."""

import json
import os
import shutil
from typing import NamedTuple

import pytest

from radixkv.engine.cuda import has_gpu
from radixkv.harness import drafts, remote_server
from radixkv.harness.server import Generation, ServerError
from radixkv.harness.walk import TIERS, overwriting, served_by
from tests.features import draft_probe
from tests.live import assert_at_rest, fresh_ids, same_answer
from tests.waiting import eventually

pytestmark = pytest.mark.server

BLOCK, PREFIX, FORK = 16, 512, 256
# With these the draft's KV at a position also depends on the next token, so the tree's keys are bigrams.
LOOK_AHEAD = ("EAGLE", "MTP", "EAGLE3")
demote = overwriting(PREFIX + 64)


class Run(NamedTuple):
    reply: Generation
    proposals: list[list[int]]
    scores: list[float]

    def drafted_as(self, other):
        return self.proposals == other.proposals and self.scores == pytest.approx(other.scores, abs=2e-4)


class Speculating:
    """A server with `draft_probe` in it."""

    def __init__(self, serve, folder, algorithm, target="llama", cache=None):
        self.folder = folder
        shutil.copy(draft_probe.__file__, folder / "sitecustomize.py")
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        flags = drafts.flags(algorithm, target=target)
        self.server = serve(cache, model=target, sglang=flags, env={"PYTHONPATH": paths})

    def run(self, prompt, **fields):
        (self.folder / draft_probe.STEPS).write_text("")
        reply = self.server.generate(prompt, 9, **fields)
        steps = [json.loads(line) for line in (self.folder / draft_probe.STEPS).read_text().splitlines()]
        proposals = [step["proposals"] for step in steps if "proposals" in step]
        assert len(proposals) == reply.meta["spec_verify_ct"] > 0
        return Run(reply, proposals, [score for step in steps for score in step.get("scores", [])])

    def assert_restored(self, prompt, cold, tier, tokens=PREFIX):
        run = self.run(prompt)
        assert served_by(self.server, run.reply) == {tier: tokens}
        assert run.reply.cached_tokens == tokens
        assert same_answer(run.reply, cold.reply), tier
        assert run.drafted_as(cold), tier


def assert_drafts_alike_from_every_tier(rig):
    prompt = fresh_ids(PREFIX + 8)
    cold = rig.run(prompt)
    assert cold.scores
    for tier in TIERS:
        demote(rig.server, tier)
        rig.assert_restored(prompt, cold, tier)
    assert_at_rest(rig.server)
    rig.server.restart()
    rig.assert_restored(prompt, cold, "nvme")
    return prompt, cold


@pytest.mark.parametrize(
    "algorithm", ["STANDALONE", pytest.param("EAGLE", marks=pytest.mark.smoke), "MTP", "EAGLE3", "DFLASH"]
)
def test_the_draft_is_restored_with_the_target(serve, tmp_path, algorithm):
    rig = Speculating(serve, tmp_path, algorithm)
    prompt, cold = assert_drafts_alike_from_every_tier(rig)

    # A prompt that differs from the very first token of a block on.
    fork = prompt[:FORK] + fresh_ids(40)
    alone = rig.run(fork, cache_salt="cold")
    demote(rig.server, "nvme")
    if algorithm == "STANDALONE":
        # SGLang gives this draft the next token too, but keeps plain keys, so one slot is the other prompt's.
        forked = rig.run(fork).reply
        assert forked.cached_tokens == FORK
        assert same_answer(forked, alone.reply)
    else:
        rig.assert_restored(fork, alone, "nvme", FORK - BLOCK * (algorithm in LOOK_AHEAD))

    # A prompt of whole blocks, then continued otherwise than by its answer.
    whole = fresh_ids(FORK)
    longer = whole + fresh_ids(40)
    alone = rig.run(longer, cache_salt="cold")
    rig.server.generate(whole, 1)
    demote(rig.server, "nvme")
    if algorithm != "STANDALONE":
        rig.assert_restored(longer, alone, "nvme", FORK - BLOCK * (algorithm in LOOK_AHEAD))

    # The check can fail: without the draft's KV the answer is still right, and only the draft differs.
    rig.run(prompt)
    demote(rig.server, "nvme")
    (tmp_path / draft_probe.SABOTAGE).touch()
    sabotaged = rig.run(prompt)
    assert sabotaged.reply.cached_tokens == PREFIX
    assert same_answer(sabotaged.reply, cold.reply)
    assert sabotaged.proposals != cold.proposals
    assert_at_rest(rig.server)


@pytest.mark.parametrize(("algorithm", "target"), [("MTP", "state"), ("EAGLE3", "window")])
def test_the_draft_is_restored_with_a_state_or_a_window(serve, tmp_path, algorithm, target):
    assert_drafts_alike_from_every_tier(Speculating(serve, tmp_path, algorithm, target))


@pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED)
def test_the_remote_tier_restores_the_draft_and_only_for_the_same_draft(serve, tmp_path):
    with remote_server.RemoteServer(tmp_path) as remote:
        cache = {"tiers": [*TIERS, "remote"], "remote": remote.settings | {"timeout-s": 4}}
        rig = Speculating(serve, tmp_path, "EAGLE", cache=cache)
        server, prompt = rig.server, fresh_ids(PREFIX + 8)

        def restart(changes):
            eventually(lambda: not server.check()["transfers"])
            server.restart(changes)
            eventually(lambda: server.stats()["tiers"]["remote"]["state"] == "ok")

        eventually(lambda: server.stats()["tiers"]["remote"]["state"] == "ok")
        cold = rig.run(prompt)
        restart({"kv-cache": {"nvme": {"path": str(tmp_path / "another disk")}}})
        rig.assert_restored(prompt, cold, "remote")

        rig.run(local := fresh_ids(PREFIX + 8))
        demote(server, "nvme")
        restart({"sglang": drafts.flags("EAGLE", seed=1)})
        changed = rig.run(prompt)
        assert (changed.reply.cached_tokens, server.generate(local).cached_tokens) == (0, 0)
        assert same_answer(changed.reply, cold.reply)
        assert changed.proposals != cold.proposals
        server.kill()


def test_ngram_drafts_leave_a_state_model_the_resume_points_of_its_answer(serve):
    """NGRAM has no KV of its own. It learns an answer, so the repeats accept several tokens a step."""
    server = serve(model="state", sglang=drafts.flags("NGRAM") | {"mamba-track-interval": 64})
    prompt = fresh_ids(PREFIX + 40)
    cold = server.generate(prompt, 30, cache_salt="cold")
    drafted = server.generate(prompt, 30)
    assert same_answer(drafted, cold)
    assert drafted.meta["spec_verify_ct"] < 15

    next_turn = prompt + drafted.tokens + fresh_ids(20)
    reference = server.generate(next_turn, cache_salt="recomputed")
    for tier in TIERS:
        demote(server, tier)
        reply = server.generate(next_turn)
        assert served_by(server, reply) == {tier: PREFIX + 64}
        assert same_answer(reply, reference)
    assert_at_rest(server)


def test_shadow_mode_predicts_hits_under_bigram_keys(serve):
    server = serve({"mode": "shadow"}, sglang=drafts.flags("EAGLE") | {"page-size": BLOCK})
    prompt = fresh_ids(PREFIX + 8)
    replies = [server.generate(ids) for ids in (prompt, prompt, prompt[:FORK] + fresh_ids(40))]
    predicted = [server.decision(reply)["matched_tokens"] for reply in replies]
    assert predicted == [reply.cached_tokens for reply in replies] == [0, PREFIX, FORK - BLOCK]
    assert server.stats()["engine"]["observer_errors"] == 0


@pytest.mark.skipif(has_gpu(), reason="it tests the stand-ins for a GPU")
def test_a_cpu_drafts_and_samples_as_the_models_would(serve, tmp_path):
    rig = Speculating(serve, tmp_path, "STANDALONE", cache={"mode": "stock"})
    prompt = fresh_ids(100)
    drafted = rig.run(prompt)
    # This draft is the target itself, and SGLang gives it every token but the first.
    certain, *proposed = drafted.proposals[0]
    assert proposed == rig.server.generate([*prompt[1:], certain], len(proposed)).tokens

    scored = rig.server.generate(prompt + drafted.reply.tokens, 1, logprob_start_len=len(prompt) - 1)
    prefilled = [entry[0] for entry in scored.meta["input_token_logprobs"][1:]]
    assert drafted.reply.logprobs == pytest.approx(prefilled, abs=1e-3)

    sampling = {"temperature": 1.0, "top_k": 3, "top_p": 0.99}
    sampled = rig.server.generate(prompt, 40, sampling_params=sampling, top_logprobs_num=3)
    likeliest = [[entry[1] for entry in step] for step in sampled.meta["output_top_logprobs"]]
    assert {tokens.index(token) for tokens, token in zip(likeliest, sampled.tokens, strict=True)} == {0, 1, 2}


@pytest.mark.skipif(has_gpu(), reason="it tests the stand-ins for a GPU")
@pytest.mark.parametrize(
    ("algorithm", "model", "cause"),
    [
        ("DSPARK", "llama", "speculative-algorithm DSPARK needs a GPU; on a CPU, use NGRAM"),
        ("NGRAM", "nemotron-h", "speculation on this model's states needs a GPU"),
    ],
)
def test_what_needs_a_gpu_is_refused_by_name(serve, algorithm, model, cause):
    with pytest.raises(ServerError, match=f"radixkv: error: {cause}"):
        serve(model=model, sglang={"speculative-algorithm": algorithm})
