"""The prefixes that `top` picks, and how it shows a stage."""

import numpy as np
import orjson
from hypothesis import given
from hypothesis import strategies as st

from radixkv.server.recent import PrefixIndex, Prompt
from radixkv.telemetry import Decision, Stats
from radixkv.traces.request import chain


def prompt(labels):
    return Prompt(chain(np.array([ord(label) for label in labels], np.uint64)), None, 0)


def listed(prefixes):
    return [(prefix.blocks, prefix.requests) for prefix in prefixes]


def test_a_system_prompt_and_a_conversation_are_each_listed_once():
    questions = ["h" + "s" * 30 + chr(200 + number) for number in range(20)]
    turns = ["h" + "c" * 10 * turn + "?" for turn in range(1, 5)]
    index = PrefixIndex(map(prompt, [*questions, *turns, "", "x"]))
    assert listed(index.hottest(5)) == [(31, 20), (21, 3)]
    assert listed(index.largest(5)) == [(42, 1), (32, 1), (1, 1)]
    assert index.path_to(int(prompt("hss").ids[-1]), 3).tolist() == prompt("hss").ids.tolist()
    assert index.path_to(None, 3) is None


@given(st.lists(st.text("ab", max_size=5), max_size=20))
def test_a_listed_prefix_counts_exactly_the_prompts_that_begin_with_it(texts):
    prompts = list(map(prompt, texts))
    index = PrefixIndex(prompts)
    for prefix in index.hottest(50) + index.largest(50):
        assert prefix.requests == sum(index.ids_of(prefix)[-1] in other.ids for other in prompts)


def replica(mode, matched_tokens, tokens):
    stats = Stats(mode, lambda: 0, ["acme"])
    stats.set_tiers({"gpu": {"namespaces": {"shared": {"used_tokens": tokens}}}})
    counts = {"prompt_tokens": 100, "matched_tokens": matched_tokens}
    stats.record(Decision(action="miss", request_id="r", time=0, tenant="acme", **counts))
    place = {"owners": ["acme"], "tokens": tokens, "cached_tokens": tokens, "tiers": {"gpu": tokens}}
    cache = {
        "name": "cachedContents/1",
        "display_name": "[red]x\x1b[2J",
        "kept_on": "gpu",
        "expires_in_s": 61,
    }
    return {
        "stats": stats.snapshot(),
        "last_minute": {"requests": 1, **counts},
        "namespaces": {"acme": "shared"},
        "hottest": [],
        "largest": [{"prefix": "0a", "requests": 1, "idle_s": 0, **place}],
        "holds": [],
        "named_caches": [cache | place],
    }


def test_a_stage_is_summed_and_names_stay_plain_text(cli, http):
    replicas = {"a": replica("prod", 20, 16), "b": replica("prod", 60, 64), "s": replica("shadow", 99, 32)}
    reply = {"replicas": replicas | {"down": {"error": {"message": "no answer"}}}, "failed": ["down"]}
    http.routes["/radixkv/top?rows=2"] = lambda: orjson.dumps(reply)
    top = cli("top", http.url, "--rows", 2, "--json")
    assert (top["hit_rate"], top["last_minute"]["hit_rate"]) == (0.4, 0.4), "modelled hits are left out"
    assert top["tenants"][0]["tiers"] == {"gpu": 80}
    assert [row["replica"] for row in top["largest"]] == ["b", "s"]
    assert [row["replica"] for row in top["named_caches"]] == ["b"]
    output = cli("top", http.url, "--rows", 2)
    assert "down is left out: no answer" in output
    assert r"1 [red]x\x1b[2J acme b gpu 64 64 gpu 0:01:01" in " ".join(output.split())
