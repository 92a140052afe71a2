"""Questions that look alike and need different answers are kept apart."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from radixkv.bench import semantic as bench
from radixkv.config.semantic import SemanticCache
from radixkv.semantic import EmbedderError
from radixkv.semantic.embedder import Embedder
from radixkv.semantic.guards import objection
from radixkv.server.semantic_cache import wants_fresh_answer

STORY = "Our nightly export job reads customer records from the primary database and writes them to a bucket."


@pytest.mark.parametrize(
    ("guard", "a", "b"),
    [
        ("number", "Where is parcel 7781?", "Where is parcel 7718?"),
        ("number", "Name four rivers", "Name six rivers"),
        ("number", "What is 9 minus 4?", "What is 4 minus 9?"),
        ("number", "Wake me at 6 am", "Wake me at 6 pm"),
        ("number", "Round 2.5", "Round -2.5"),
        ("literal", "What is 8 / 2?", "What is 8 - 2?"),
        ("literal", "What is 5!", "What is 5?"),
        ("literal", "What does ls -l print?", "What does ls -L print?"),
        ("literal", "Spell “colour” backwards", "Spell “color” backwards"),
        ("negation", "Which birds can fly?", "Which birds can\u2019t fly?"),
        ("negation", "why does it compile", "why doesnt it compile"),
        ("name", "Trains to Bern", "trains to berlin"),
        ("opposite", "How do I mount a drive?", "How do I unmount a drive?"),
        ("opposite", "How do I encode a URL?", "How do I decode a URL?"),
        ("opposite", "Which is the cheapest seat?", "Which seat is most expensive?"),
        ("order", "convert celsius to fahrenheit", "convert fahrenheit to celsius"),
        ("order", "Do owls eat snakes?", "Do snakes eat owls?"),
        ("grammar", "Why did Rome fall?", "When did Rome fall?"),
        ("grammar", "Who is the mayor?", "Who was the mayor?"),
        ("substitution", "what is the capital of peru", "what is the capital of chile"),
        ("case", "Express 3 mV in volts", "Express 3 MV in volts"),
        ("case", "Is 100Mb enough for a film?", "Is 100MB enough for a film?"),
        ("case", "How many joules are in a cal?", "How many joules are in a Cal?"),
        ("case", "Is 50 Mbps a fast line?", "Is 50 MBps a fast line?"),
        ("case", "How many mW make up a MW?", "How many MW make up a mW?"),
        ("case", "Is CO a metal?", "Is Co a metal?"),
        ("case", "MW to watts", "mW to watts"),
        ("language", "Welke treinen rijden vandaag?", "Welke treinen rijden vandaag niet?"),
        ("language", "Które grzyby są jadalne?", "Które grzyby nie są jadalne?"),
        ("language", "Πώς ανοίγω την πόρτα;", "Πώς κλείνω την πόρτα;"),
        ("language", "Comment changer mon code ?", "Comment ne pas changer mon code ?"),
        (
            "language",
            "What does this mean in English: ich darf",
            "What does this mean in English: ich darf nicht",
        ),
        ("detail", f"{STORY} Why is it slow?", f"{STORY} Why is it slow under load?"),
    ],
)
def test_a_near_miss_is_refused_either_way_round(embedder, guard, a, b):
    assert objection(a, b, embedder) == objection(b, a, embedder) == guard


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("What is the capital of Peru?", "  WHAT'S THE CAPITAL OF PERU\r\n"),
        ("How do I rename a branch?", "Please tell me how I can rename a branch."),
        ("Name four rivers", "Name 4 rivers"),
        ("Welke treinen rijden vandaag?", " Welke treinen rijden vandaag?\n"),
        ("How do I express 3 mV in volts?", "how can i express 3 mV in volts"),
        ("How do I restart nginx on a server?", "How can I restart nginx on a server?"),
        ("Fares from Oslo to Bergen", "Fares to Bergen from Oslo"),
        ("Which is the biggest lake?", "Which is the largest lake?"),
    ],
)
def test_a_rewording_passes(embedder, a, b):
    assert objection(a, b, embedder) is None


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text())
def test_any_text_passes_against_itself(embedder, text):
    assert objection(text, text, embedder) is None


@pytest.mark.parametrize(
    ("lines", "fresh"),
    [
        ([("cache-control", "No-Cache")], True),
        ([("cache-control", "no-transform"), ("cache-control", "private ,no-store")], True),
        ([("pragma", "no-cache")], True),
        ([("cache-control", "max-age=0")], True),
        ([("cache-control", "max-age=soon")], True),
        ([("cache-control", 'max-age="3600", no-transform')], False),
        ([], False),
    ],
)
def test_cache_directives_can_ask_for_a_fresh_answer(lines, fresh):
    headers = Headers(raw=[(name.encode(), value.encode()) for name, value in lines])
    assert wants_fresh_answer(headers, ttl_s=3600) == fresh


def test_a_question_that_the_model_cannot_read_whole_has_no_vector(embedder):
    assert embedder.embed("go " * 254) is not None
    assert embedder.embed("go " * 255) is None
    assert embedder.embed("What does \U0001f9a9 mean?") is None


def test_a_model_that_does_not_load_is_named(tmp_path):
    with pytest.raises(EmbedderError, match=f"cannot load the embedding model '{tmp_path}'"):
        Embedder(str(tmp_path))


def test_the_guards_cut_false_hits_on_held_out_pairs(embedder):
    pairs = [pair for pair in bench.read_pairs(bench.BUNDLED) if pair.half == "held_out"]
    row = bench.tally(bench.score(pairs[::3], embedder), "held_out", SemanticCache().threshold)
    assert row["hits"] > 0.5 * row["same"]
    assert row["false_hits"] < 0.07 * row["different"] < 0.5 * row["unguarded_false_hits"]


def test_the_benchmark_reads_a_users_pairs_and_names_a_bad_line(tmp_path):
    lines = bench.BUNDLED.read_text().splitlines()[:12]
    file = tmp_path / "pairs.jsonl"
    file.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    result = json.loads(CliRunner().invoke(bench.command, [str(file), "--json"]).stdout)
    rows = [curve[0] for curve in result["sets"][str(file)].values()]
    assert sum(row["same"] + row["different"] for row in rows) == 12
    assert "without guards" in CliRunner().invoke(bench.command, [str(file)]).stdout

    file.write_text(f'{lines[0]}\n{{"a": "Why?", "b": "How?", "same_answer": "no"}}')
    refused = CliRunner().invoke(bench.command, [str(file)])
    assert refused.exit_code == 2
    assert "line 2: expected" in refused.output
