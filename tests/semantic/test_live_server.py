"""The semantic cache on a real server, through the vendors' clients, and the metrics of monitoring/."""

import json
import re
from collections import defaultdict

import anthropic
import httpx
import openai
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from radixkv.cli import usage
from radixkv.harness.options import SMOLLM2
from radixkv.harness.route_rig import routed
from tests.semantic.queries import queries

pytestmark = pytest.mark.server

HEADER = "x-radixkv-semantic-cache"
KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("acme", "beta", "admin")}


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module(
        {"compression": "int8", "quality-sample": 0.001, "block-size": 16},  # so that every metric exists
        model=SMOLLM2,
        sglang={"admin-api-key": KEYS["admin"], "dtype": "float32"},
        tenants={
            "acme": {"api-keys": [KEYS["acme"]], "quota": {"nvme": "8192 tokens"}},
            "beta": {"api-keys": [KEYS["beta"]], "namespace": "acme"},
        },
        prices={"input": 1, "cached-input": 0.1, "output": 2},
        semantic_cache={"mode": "prod"},
    )


def request(text, **fields):
    return {"model": SMOLLM2, "messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields


def chat(server, text, *, tenant="acme", headers=None, **fields):
    headers = {"authorization": f"Bearer {KEYS[tenant]}"} | (headers or {})
    return server.http.post("/v1/chat/completions", json=request(text, **fields), headers=headers)


def logged(server, response):
    return server.decision(response.headers["x-radixkv-request-id"])


def outcome(server, text, **options):
    response = chat(server, text, **options).raise_for_status()
    found = logged(server, response)["semantic"]
    assert response.headers.get(HEADER) == ("hit" if found["outcome"] == "hit" else None)
    return found["reason"] or found["outcome"]


def test_a_rewording_gets_the_earlier_answer_and_is_logged_counted_and_billed(server):
    first = chat(server, "How do I reset my password?")
    second = chat(server, "How can I reset my password?")
    assert (first.headers.get(HEADER), second.headers[HEADER]) == (None, "hit")
    before, after = first.json(), second.json()
    assert after["choices"][0]["message"]["content"] == before["choices"][0]["message"]["content"]
    assert after["id"] != before["id"]
    assert after["usage"]["semantic_cache_hit"] is True
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == before["usage"]["prompt_tokens"]

    line = logged(server, second)
    assert (line["stage"], line["action"], line["tenant"]) == ("semantic_cache", "reuse_answer", "acme")
    assert line["semantic"]["source_request_id"] == first.headers["x-radixkv-request-id"]
    assert "password" not in json.dumps(server.decisions())
    assert server.stats()["semantic"]["requests_total"]["hit"] == 1
    bill = json.loads(CliRunner().invoke(usage.command, [server.settings["state"], "--json"]).stdout)["total"]
    assert (bill["requests"], bill["semantic_hits"]) == (2, 1)
    assert bill["output_tokens"] == 2 * before["usage"]["completion_tokens"]


def openai_answer(server, text, stream):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEYS["acme"]) as client:
        raw = client.chat.completions.with_raw_response.create(**request(text), stream=stream)
        if stream:
            choices = [chunk.choices[0] for chunk in raw.parse()]
            content = "".join(choice.delta.content or "" for choice in choices)
        else:
            choices = raw.parse().choices
            content = choices[0].message.content
    return raw.headers.get(HEADER), (content, choices[-1].finish_reason)


def anthropic_answer(server, text, stream):
    with anthropic.Anthropic(base_url=server.url, api_key=KEYS["acme"]) as client:
        if stream:
            with client.messages.stream(**request(text)) as events:
                headers, message = events.response.headers, events.get_final_message()
        else:
            raw = client.messages.with_raw_response.create(**request(text))
            headers, message = raw.headers, raw.parse()
    prompt_tokens = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
    answer = message.content[0].text, message.stop_reason, prompt_tokens, message.usage.output_tokens
    return headers.get(HEADER), answer


@pytest.mark.parametrize("answer", [openai_answer, anthropic_answer])
@pytest.mark.parametrize(("streamed", "topic"), [(False, "bread"), (True, "a kite")])
def test_one_answer_serves_plain_and_streamed_requests(server, answer, streamed, topic):
    header, first = answer(server, f"How do I make {topic}?", streamed)
    assert header is None
    for stream in (False, True):
        assert answer(server, f"How can I make {topic}?", stream) == ("hit", first)


def test_what_must_not_hit(server):
    text = "Where is parcel 7781?"
    assert outcome(server, text, headers={HEADER: "Off"}) == "opted_out"
    assert outcome(server, text, headers={"cache-control": "no-cache"}) == "opted_out"
    assert [outcome(server, text), outcome(server, text)] == ["miss", "hit"]
    assert outcome(server, text, headers={HEADER: "off"}) == "opted_out"
    assert outcome(server, "Where is parcel 7718?") == "number"
    assert outcome(server, text, tenant="beta") == "miss"
    assert outcome(server, text, temperature=0.5) == "miss"
    assert outcome(server, text, logprobs=True) == "unsupported"
    assert outcome(server, "go " * 300, max_tokens=1) == "unreadable"
    refused = chat(server, text, headers={HEADER: "never"})
    assert (refused.status_code, HEADER in refused.json()["error"]["message"]) == (400, True)
    assert [chat(server, text, top_p=7).status_code for _ in range(2)] == [400, 400]


def test_an_aborted_answer_is_not_kept_though_it_looks_complete(server):
    body = request("Write a very long story about a dragon.", max_tokens=1500, temperature=0, stream=True)
    for _ in range(2):
        with server.http.stream("POST", "/v1/messages", json=body) as response:
            lines = response.iter_lines()
            next(line for line in lines if "text_delta" in line)
            server.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
            assert "message_stop" in "".join(lines)
        assert HEADER not in response.headers


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/flush_cache?timeout=60", None),
        ("/radixkv/invalidate", {"tenant": "acme"}),
        ("/update_weights_from_disk", {"model_path": SMOLLM2}),
    ],
)
def test_only_the_operator_empties_it(server, path, body):
    text = "Why is the sea salty?"
    outcome(server, text)
    as_tenant = server.http.post(path, json=body, headers={"authorization": f"Bearer {KEYS['acme']}"})
    assert (as_tenant.status_code, outcome(server, text)) == (403, "hit")
    server.post(path, body)
    assert outcome(server, text) == "miss"


def test_each_query_names_metrics_and_labels_that_are_exported(server):
    chat(server, "Hello").raise_for_status()
    with routed([server.url], KEYS["admin"]) as router:
        text = httpx.get(f"{router.url}/metrics", headers=server.http.headers, trust_env=False).text
    exported = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(text + server.get("/metrics")):
        for sample in family.samples:
            for label, value in (sample.labels | {"job": "", "instance": ""}).items():
                exported[sample.name][label].add(value)
    exported["up"]["job"].add("")  # Prometheus adds this one itself
    for query in queries():
        bare = re.sub(
            r"\{.*?\}|\[.*?\]|\b(?:by|on) \(.*?\)|\w+ ?(?=\(|by \()|\b(?:and|or|unless)\b", " ", query
        )
        names = re.findall(r"\b[a-z][\w:]*", bare)
        assert names, query
        assert set(names) <= exported.keys(), query
        for name in names:
            for labels in re.findall(rf"\bby \(([^)]*)\) \((?:\w+\()?{name}\b", query):
                assert set(labels.split(", ")) <= exported[name].keys(), query
            for label, values in re.findall(rf'{name}\{{(?!instance)(\w+)=~?"(.*?)"', query):
                assert set(values.split("|")) <= exported[name][label], query


def test_shadow_mode_counts_and_never_serves_even_over_sglangs_own_cache(server):
    server.settings["kv-cache"] = {"mode": "stock"}
    server.restart({"semantic-cache": {"mode": "shadow"}}, crash=True)
    responses = [chat(server, text) for text in ("How do I tie a knot?", "How can I tie a knot?")]
    server.flush()
    responses.append(chat(server, "How do I tie a knot?"))
    assert not any(HEADER in each.headers or "semantic_cache_hit" in each.text for each in responses)
    counts = server.stats()["semantic"]["requests_total"]
    assert (counts["miss"], counts["would_hit"], counts["hit"]) == (2, 1, 0)
