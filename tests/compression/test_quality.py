"""The quality score's queue, with a stand-in for the engine, and the self-test's measures."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from radixkv.core import messages
from radixkv.harness import quality as measures
from radixkv.server import quality
from radixkv.server.context import RequestContext
from radixkv.telemetry import Stats


class Rig:
    """Stands in for both the server and its engine, whose cold prefill makes token 1 the likeliest."""

    def __init__(self, share=1.0):
        tenants = {"brief": SimpleNamespace(ttl_s=1e-9)}
        self.settings = SimpleNamespace(kv_cache=SimpleNamespace(quality_sample=share), tenants=tenants)
        self.stats, self.lines, self.is_idle = Stats("prod", lambda: 0, {}), [], False
        self.observer = SimpleNamespace(log=SimpleNamespace(write=self.lines.append))
        self.on_event, self.on_invalidate, self.on_ready = (
            lambda callback, name=name: setattr(self, name, callback)
            for name in ("send", "invalidate", "run")
        )
        self.during_prefill, self.prefills, self._interrupted = lambda: None, 0, False
        self.scorer = quality.QualityScorer(self, self)

    async def likeliest(self, sample):
        self.prefills, self._interrupted = self.prefills + 1, False
        self.during_prefill()
        return None if self._interrupted else [1] * len(sample.answer)

    def interrupt(self):
        self._interrupted = True

    def serve(self, name, compressed_tokens=64, **fields):
        self.scorer.follow(
            name, RequestContext(id=name, **fields), quality.Sample([7], [5] * 4, [1, 1, 1, 2])
        )
        self.send(messages.Released(name, "stop", 4, b"", compressed_tokens))

    async def turns(self, count=100):
        task = asyncio.create_task(self.run())
        for _ in range(count):
            await asyncio.sleep(0)
        task.cancel()
        return [line.request_id for line in self.lines]

    @property
    def figures(self):
        return self.stats.snapshot()["quality"]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(quality, "_PAUSE_S", 0)
    return Rig()


async def test_only_answers_from_compressed_kv_are_scored_and_only_when_idle(rig):
    rig.serve("lossy")
    rig.serve("exact", compressed_tokens=0)
    assert await rig.turns() == []
    rig.is_idle = True
    assert await rig.turns() == ["lossy"]
    assert rig.lines[0].agreement == 0.75
    assert b"radixkv_quality_agreed_tokens_total 3.0" in rig.stats.prometheus()
    assert not rig.scorer.running


def test_the_share_is_drawn_among_requests_that_may_be_kept():
    scorer = Rig(share=0.25).scorer
    assert 800 < sum(scorer.draws(RequestContext()) for _ in range(4000)) < 1200
    assert not any(
        Rig().scorer.draws(RequestContext(**odd)) for odd in ({"memory_only": True}, {"traffic": False})
    )


async def test_the_queue_is_bounded(rig):
    for number in range(quality.MOST_WAITING + 5):
        rig.serve(str(number))
    assert (rig.figures["waiting"], rig.figures["dropped_total"]) == (quality.MOST_WAITING, 5)
    assert len(rig.scorer.running) == quality.MOST_WAITING


async def test_an_interrupted_prefill_is_tried_again(rig):
    rig.serve("a")
    rig.is_idle, rig.during_prefill = True, lambda: rig.prefills == 1 and rig.interrupt()
    assert (await rig.turns(), rig.prefills) == (["a"], 2)


async def test_an_invalidation_or_a_ttl_forgets_its_own_prompts_even_during_their_prefill(rig):
    rig.serve("erased", namespace="x")
    rig.serve("expired", tenant="brief")
    rig.serve("kept", namespace="y")
    rig.is_idle, rig.during_prefill = True, lambda: rig.invalidate("x")
    assert await rig.turns() == ["kept"]
    assert (rig.figures["dropped_total"], rig.scorer.running) == (2, {})


@pytest.mark.parametrize("event", [messages.Flushed(), messages.Identified(b"other weights", {})])
async def test_a_flush_or_new_weights_forget_every_prompt(rig, event):
    rig.serve("a")
    rig.send(event)
    rig.is_idle = True
    assert (await rig.turns(), rig.prefills) == ([], 0)


def test_the_divergence_counts_unnamed_tokens_as_one():
    def logs(shares):
        return {token: math.log(share) for token, share in shares.items()}

    found = measures.divergence(logs({1: 0.5, 2: 0.3}), logs({1: 0.25, 3: 0.6}))
    assert found == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(0.5 / 0.75))


@pytest.mark.parametrize("prompt_tokens", [256, 4096])
def test_each_fact_that_is_asked_for_lies_in_the_prompt_and_they_span_it(prompt_tokens):
    for passage in measures._passages(lambda text, _: list(text.encode()), prompt_tokens):
        prompt, continuation = bytes(passage.prompt), bytes(passage.continuation)
        places = [prompt.index(continuation[at.start - 10 : at.stop]) for at in passage.answers]
        assert len(prompt) == prompt_tokens + 1
        assert min(places) < prompt_tokens / 3 < prompt_tokens / 2 < max(places)
