"""What is kept, for whom and for how long."""

import asyncio
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.config import load
from radixkv.config.semantic import SemanticCache
from radixkv.semantic import wire
from radixkv.semantic.cache import MOST_WAITING, AnswerCache
from radixkv.semantic.question import Question, read_question
from radixkv.semantic.shelf import Entry, Shelf

ANSWER = wire.Answer("m", "Lima.\ndata: [DONE]\u2028", "Peru, so", "stop", None, 12, 3)
ASKED = Question("What is the capital of Peru?", b"scope")
BODY = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
MESSAGE = BODY["messages"][0]


def cache_of(embedder, clock=lambda: 0, **ttls_s):
    return AnswerCache(SemanticCache(mode="prod", ttl=100), embedder, ttls_s, clock)


async def ask(cache, namespace="", question=ASKED):
    found = await cache.look_up(namespace, question)
    cache.store(namespace, question, found, ANSWER, "id")
    return found.outcome


async def test_an_answer_expires_despite_hits_and_sooner_for_a_tenant_with_a_ttl(embedder):
    now_s = 0
    cache = cache_of(embedder, lambda: now_s, brief=10)
    outcomes = []
    for now_s in (0, 9, 10, 100):  # noqa: B007
        outcomes.append((await ask(cache), await ask(cache, "brief")))
    assert outcomes == [("miss", "miss"), ("hit", "hit"), ("hit", "miss"), ("miss", "miss")]


async def test_clearing_a_namespace_spares_the_others(embedder):
    cache = cache_of(embedder)
    assert [await ask(cache, "a"), await ask(cache, "b")] == ["miss", "miss"]
    cache.clear("a")
    assert [await ask(cache, "a"), await ask(cache, "b")] == ["miss", "hit"]


async def test_an_answer_begun_before_a_clear_is_not_kept(embedder):
    cache = cache_of(embedder)
    found = await cache.look_up("", ASKED)
    cache.clear()
    cache.store("", ASKED, found, ANSWER, "id")
    assert await ask(cache) == "miss"


async def test_a_stuck_embedder_holds_a_bounded_queue_and_a_clear_overtakes_it(embedder, monkeypatch):
    cache, release, embed = cache_of(embedder), threading.Event(), embedder.embed
    await ask(cache)
    monkeypatch.setattr(embedder, "embed", lambda text: release.wait() and embed(text))

    waiting = [asyncio.create_task(cache.look_up("", ASKED)) for _ in range(MOST_WAITING)]
    await asyncio.sleep(0)
    extra = await cache.look_up("", ASKED)
    cache.clear()
    release.set()
    assert (extra.reason, {found.outcome for found in await asyncio.gather(*waiting)}) == ("busy", {"miss"})


async def test_a_failing_embedder_is_bypassed_and_the_question_stays_out_of_the_log(
    embedder, monkeypatch, caplog
):
    monkeypatch.setattr(embedder, "embed", lambda text: {}[text])
    cache = cache_of(embedder)
    assert await ask(cache) == "bypassed"
    assert cache.stats()["bypassed_total"]["error"] == 1
    assert "KeyError" in caplog.text
    assert "Peru" not in caplog.text


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("ppppppec"), st.sampled_from("ab"), st.integers(0, 1)), min_size=60)
)
def test_the_shelf_stays_within_its_size_and_finds_exactly_what_it_holds(steps):
    shelf, vectors = Shelf(len(steps), 40_000), np.eye(len(steps), dtype=np.float32)
    allowed = {}
    for now_s, (step, namespace, scope) in enumerate(steps):
        if step == "p":
            shelf.put(namespace, Entry(bytes(scope), "q", ANSWER, str(now_s), now_s + 30), vectors[now_s])
            allowed[now_s] = namespace, bytes(scope)
        elif step == "e":
            shelf.expire(now_s)
            allowed = {at_s: place for at_s, place in allowed.items() if at_s + 30 > now_s}
        else:
            shelf.clear(namespace)
            allowed = {at_s: place for at_s, place in allowed.items() if place[0] != namespace}
        held = {
            at_s
            for at_s, place in allowed.items()
            for cosine, _, entry in shelf.near(*place, vectors[at_s])
            if cosine == 1 and entry.request_id == str(at_s)
        }
        assert len(held) == shelf.entries
        assert step != "p" or now_s in held
        assert 0 <= shelf.used_bytes <= 40_000


def test_a_busy_namespace_evicts_its_own_least_used_answers():
    shelf, vectors = Shelf(64, 20_000), np.eye(64, dtype=np.float32)
    for index, vector in enumerate(vectors):
        shelf.put("busy" if index else "quiet", Entry(b"", "q", ANSWER, str(index), 1), vector)
        if index:
            shelf.touch("busy", shelf.near("busy", b"", vectors[1])[0][1])
    assert shelf.near("quiet", b"", vectors[0])[0][0] == shelf.near("busy", b"", vectors[1])[0][0] == 1
    assert shelf.near("busy", b"", vectors[2])[0][0] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"model": "m:adapter"},
        {"temperature": 0.5},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"cache_salt": "s"},
        {"a_field_of_a_later_release": 1},
        {"messages": [{"role": "system", "content": "Be brief."}, MESSAGE]},
        {"messages": [MESSAGE | {"name": "kim"}]},
        {"messages": [MESSAGE | {"content": [{"type": "text", "text": t} for t in ("A page", "Why?")]}]},
    ],
)
def test_all_but_the_question_is_in_the_scope(change):
    assert read_question(BODY | change).text == "Why?"
    assert read_question(BODY | change).scope != read_question(BODY).scope


def test_delivery_and_spelling_of_the_json_are_not_in_the_scope():
    parts = MESSAGE | {"content": [{"type": "text", "text": "Why?"}]}
    assert read_question({"stream": True, "messages": [parts], "model": "m"}) == read_question(BODY)


@pytest.mark.parametrize(
    "change",
    [
        {"n": 2},
        {"logprobs": True},
        {"return_hidden_states": True},
        {"bootstrap_room": 0},
        {"stream": "yes"},
        {"stream_options": []},
        {"messages": "Why?"},
        {"messages": [MESSAGE, {"role": "assistant", "content": "Because"}]},
        {"messages": [MESSAGE | {"content": [{"type": "tool_result", "content": "4"}]}]},
        {"messages": [MESSAGE | {"content": " "}]},
    ],
)
def test_other_requests_have_no_question(change):
    assert read_question(BODY | change) is None


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_only_a_whole_answer_without_tool_calls_is_read(api):
    events, body = list(wire.stream(api, ANSWER, True)), wire.whole(api, ANSWER)
    assert wire.read(api, b"".join(events), True, 12, 3) == wire.read(api, body, False, 12, 3) == ANSWER
    for count in range(len(events)):
        assert wire.read(api, b"".join(events[:count]), True, 12, 3) is None
    failed = [*events[:2], b'data: {"type": "error", "error": {}}\n\n', *events[2:]]
    assert wire.read(api, b"".join(failed), True, 12, 3) is None
    assert wire.read(api, body.replace(b'"stop"', b'"abort"'), False, 12, 3) is None
    calling = body.replace(b'"role"', b'"tool_calls":[{}],"role"').replace(b':"thinking"', b':"tool_use"')
    assert wire.read(api, calling, False, 12, 3) is None


def test_the_manuals_example_loads_and_shows_the_defaults(tmp_path):
    page = (Path(__file__).parents[2] / "docs/semantic-cache.md").read_text(encoding="utf-8")
    (tmp_path / "example.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    assert load(tmp_path / "example.yaml").semantic_cache == SemanticCache(mode="shadow")
