"""Tenants on a real server in every mode, through the official clients."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from decimal import Decimal

import anthropic
import httpx
import openai
import pytest
import yaml
from click.testing import CliRunner

from radixkv.cli import main
from radixkv.harness import seeded
from radixkv.harness.server import merged
from radixkv.tenancy.isolation import extra_key_for
from radixkv.tenancy.usage import Usage
from tests import live
from tests.live import fresh_ids, fresh_text
from tests.waiting import eventually

pytestmark = pytest.mark.server

ADMIN = "sk-admin-0"
KEYS = {"Acme_EU": "sk-Acme_1", "globex": "sk-globex-2", "globex-lab": "sk-lab-3", "clinic": "sk-clinic-4"}
TENANTS = {name: {"api-keys": [key]} for name, key in KEYS.items()}
TENANTS["globex-lab"]["namespace"] = "globex"
TENANTS["clinic"]["memory-only"] = True
TENANTS["Acme_EU"]["quota"] = {"nvme": "8192 tokens"}
PRICES = {"input": "0.30", "cached-input": "0.03", "cache-write": "0.375", "output": "1.10"}
ONE_TOKEN = {"max_new_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def start(serve_module, chat_flags, tmp_path_factory):
    flags = chat_flags | {"admin-api-key": ADMIN}
    flags |= {"enable-response-store": True, "page-size": 16, "served-model-name": "default"}

    def start(mode):
        folder = tmp_path_factory.mktemp(mode)
        cache = {"mode": mode, "trace": str(folder / "trace.jsonl"), "gpu": {"size": "1024 tokens"}}
        settings = {"tenants": TENANTS, "prices": PRICES, "max_body_size": "1MiB"}
        return serve_module(cache, sglang=flags, folder=folder, **settings)

    return start


@pytest.fixture(scope="module")
def prod(start):
    return start("prod")


@pytest.fixture(scope="module", params=["prod", "shadow", "stock", "off"])
def server(request, start):
    if request.param == "prod":
        yield request.getfixturevalue("prod")
    else:
        started = start(request.param)
        yield started
        started.kill()


def bearer(tenant):
    return live.bearer(KEYS[tenant])


def gpt(server, tenant):
    return live.openai_client(server, KEYS.get(tenant, tenant))


def claude(server, tenant):
    return live.anthropic_client(server, KEYS.get(tenant, tenant))


def asking(text):
    return {"model": "default", "messages": [{"role": "user", "content": text}], "max_tokens": 3}


def generate(server, tenant, ids, headers=None, **fields):
    body = {"input_ids": ids, "sampling_params": ONE_TOKEN} | fields
    return server.http.post("/generate", json=body, headers=bearer(tenant) | (headers or {}))


def cached(reply):
    return reply.raise_for_status().json()["meta_info"]["cached_tokens"]


def row(server, reply):
    """The tenant, kind and usage that the ledger has for a reply, at this moment."""
    with closing(sqlite3.connect(server.folder / "state/ledger.sqlite")) as ledger:
        query = f"SELECT tenant, kind, {', '.join(Usage._fields)} FROM usage WHERE id = ?"
        found = ledger.execute(query, [reply.headers["x-radixkv-request-id"]]).fetchone()
    return found and (*found[:2], Usage(*found[2:]))


def reads_by_route(server, tenant, texts):
    """How many tokens each generating route says that it read from the cache."""
    client, text = gpt(server, tenant), iter(texts)
    plain = {"model": "default", "max_tokens": 1}
    streamed = client.chat.completions.create(
        **asking(next(text)), stream=True, stream_options={"include_usage": True}
    )
    return [
        list(streamed)[-1].usage.prompt_tokens_details.cached_tokens,
        client.completions.create(prompt=next(text), **plain).usage.prompt_tokens_details.cached_tokens,
        client.responses.create(
            model="default", input=next(text), max_output_tokens=8
        ).usage.input_tokens_details.cached_tokens,
        claude(server, tenant).messages.create(**asking(next(text))).usage.cache_read_input_tokens,
        cached(generate(server, tenant, None, text=next(text))),
    ]


class TestEveryMode:
    def test_a_prefix_hits_only_in_its_own_namespace_on_every_route(self, server):
        caches = server.settings["kv-cache"]["mode"] != "off"
        texts = [fresh_text(60) for _ in range(5)]
        assert max(reads_by_route(server, "globex", texts)) <= 16  # the template's own opening
        assert [read >= 48 for read in reads_by_route(server, "globex-lab", texts)] == [caches] * 5
        assert max(reads_by_route(server, "Acme_EU", texts)) <= 16

    def test_no_field_of_a_request_reaches_another_namespace(self, server):
        ids = fresh_ids(65)
        generate(server, "globex", ids)
        hints = {"protocol_version": "radixkv/1", "message_id": "x", "actions": []}
        for fields in (
            {"extra_key": extra_key_for("globex")},
            {"extra_key": "globex"},
            {"cache_salt": "globex"},
            {"kv_hints": hints, "session_id": "globex"},
        ):
            assert cached(generate(server, "Acme_EU", ids, **fields)) == 0
        assert generate(server, "Acme_EU", ids, session_params={"id": "s"}).status_code == 400
        own_salt = cached(generate(server, "Acme_EU", ids, cache_salt="globex"))
        assert own_salt == (0 if server.settings["kv-cache"]["mode"] == "off" else 64)

    def test_keys_open_only_their_own_routes(self, server):
        with httpx.Client(base_url=server.url, trust_env=False) as anyone:
            assert anyone.get("/health").status_code == 200
            assert anyone.post("/generate", json={}).status_code == 401
            for path in ("/flush_cache", "/server_info", "/radixkv/stats", "/openapi.json"):
                assert anyone.get(path).status_code == 401
                assert anyone.get(path, headers=bearer("globex")).status_code == 403
            assert (
                anyone.post("/abort_request", json={"abort_all": True}, headers=bearer("globex")).status_code
                == 403
            )
            assert anyone.get("/v1/models", headers=bearer("globex")).status_code == 200
            assert anyone.get("/flush_cache?timeout=60", headers={"x-api-key": ADMIN}).status_code == 200
            shown = anyone.get("/server_info", headers={"x-api-key": ADMIN}).raise_for_status().text
        shown += json.dumps(server.stats()) + server.log()
        assert [key for key in (ADMIN, *KEYS.values()) if key in shown] == []

    def test_a_tenant_comes_is_limited_and_goes_without_a_restart(self, server):
        def reload(tenants):
            settings = merged(server.settings, {"tenants": tenants})
            (server.folder / "config.yaml").write_text(yaml.safe_dump(settings))
            return server.post("/radixkv/reload")["changed"]

        def status():
            body = {"input_ids": fresh_ids(100), "sampling_params": ONE_TOKEN}
            return server.http.post("/generate", json=body, headers=live.bearer("guest-1")).status_code

        assert reload({"guest": {"api-keys": "guest-1", "tokens-per-minute": 1}}) == ["tenants.guest: added"]
        assert [status(), status()] == [200, 429]
        assert reload({}) == ["tenants.guest: removed"]
        assert status() == 401
        assert [server.post("/radixkv/offboard", {"tenant": "guest"})["found"] for _ in "12"] == [True, False]

    def test_samples_are_billed_one_prompt_as_it_arrived(self, server):
        body = {"model": "default", "prompt": [fresh_text(120), fresh_text(120)], "n": 3, "max_tokens": 2}
        reply = server.http.post(
            "/v1/completions", json=body | {"ignore_eos": True}, headers=bearer("globex")
        )
        usage = reply.json()["usage"]
        assert (usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]) == (0, 12)
        assert row(server, reply) == ("globex", "answered", Usage(usage["prompt_tokens"], output_tokens=12))


@pytest.mark.smoke
@pytest.mark.parametrize("stream", [False, True])
def test_each_client_sees_writes_and_reads_in_its_own_shape(prod, stream):
    def marked(ttl):
        return [{"type": "text", "text": fresh_text(120), "cache_control": {"type": "ephemeral", "ttl": ttl}}]

    def message(request):
        if not stream:
            return claude(prod, "globex").messages.create(**request).usage
        with claude(prod, "globex").messages.stream(**request) as events:
            return events.get_final_message().usage

    def completion(request):
        create = gpt(prod, "globex").chat.completions.create
        if not stream:
            return create(**request).usage
        return list(create(**request, stream=True, stream_options={"include_usage": True}))[-1].usage

    request = asking(marked("5m")) | {"system": marked("1h")}
    counted = claude(prod, "globex").messages.count_tokens(
        model="default", system=request["system"], messages=request["messages"]
    )
    first, second = message(request), message(request)
    for usage in (first, second):
        parts = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
        assert parts == counted.input_tokens
    written = first.cache_creation.ephemeral_1h_input_tokens, first.cache_creation.ephemeral_5m_input_tokens
    assert min(written) >= 96
    assert sum(written) == first.cache_creation_input_tokens <= second.cache_read_input_tokens
    assert second.cache_creation_input_tokens == 0

    request = asking(marked("5m"))
    first, second = (completion(request).prompt_tokens_details for _ in range(2))
    assert 96 <= first.cache_write_tokens <= second.cached_tokens
    assert second.cache_write_tokens == 0


@pytest.mark.smoke
def test_refusals_reach_each_client_as_its_own_errors(prod):
    for connect, library, create in (
        (gpt, openai, lambda client, **request: client.chat.completions.create(**request)),
        (claude, anthropic, lambda client, **request: client.messages.create(**request)),
    ):
        client = connect(prod, "globex")
        for status, sender, request in (
            (401, connect(prod, "sk-unknown"), asking("hello")),
            (400, client, asking("hello") | {"messages": 7}),
            (400, client, asking("hello") | {"extra_headers": {"x-radixkv-memory-only": "perhaps"}}),
            (413, client, asking("x" * 2**20)),
        ):
            with pytest.raises(library.APIStatusError) as refused:
                create(sender, **request)
            body = refused.value.response.json()
            assert refused.value.status_code == status
            assert body["error"]["message"]
            assert (body.get("type") == "error") == (library is anthropic)
            assert "sk-unknown" not in str(body)


@pytest.mark.parametrize(
    "path", ["/api/chat", "/api/generate", "/invocations", "/v1/score", "/vertex_generate"]
)
def test_the_other_routes_are_kept_apart_and_billed_too(prod, path):
    text, ollama = fresh_text(120), {"model": "default", "stream": False, "options": {"num_predict": 1}}
    body = {
        "/api/chat": ollama | {"messages": asking(text)["messages"]},
        "/api/generate": ollama | {"prompt": text},
        "/invocations": asking(text),
        "/v1/score": {"model": "default", "query": text, "items": [" the"], "label_token_ids": [5]},
        "/vertex_generate": {"instances": [{"text": text}], "parameters": {"sampling_params": ONE_TOKEN}},
    }[path]
    tenants = ["globex", "globex", "Acme_EU"]
    rows = [
        row(prod, prod.http.post(path, json=body, headers=bearer(name)).raise_for_status())
        for name in tenants
    ]
    assert [(name, usage.read_tokens > 16) for name, _, usage in rows] == list(
        zip(tenants, [False, True, False], strict=True)
    )


def test_a_stored_response_is_its_tenants_alone(prod):
    owner, other = gpt(prod, "globex").responses, gpt(prod, "globex-lab").responses
    ask = {"model": "default", "input": fresh_text(120), "max_output_tokens": 8}
    stored = owner.create(**ask)
    for attempt in (other.retrieve, other.cancel, lambda id_: other.create(**ask, previous_response_id=id_)):
        with pytest.raises(openai.NotFoundError):
            attempt(stored.id)
    assert other.create(**ask, extra_body={"request_id": stored.id}).id != stored.id
    assert owner.retrieve(stored.id).output_text == stored.output_text
    last = list(owner.create(**ask, previous_response_id=stored.id, stream=True))[-1].response.usage
    assert last.input_tokens > stored.usage.input_tokens + 64
    assert (last.input_tokens_details.cached_tokens >= 96, last.input_tokens_details.cache_write_tokens) == (
        True,
        0,
    )

    queued = prod.http.post("/v1/responses", json=ask | {"background": True}, headers=bearer("globex"))
    eventually(lambda: owner.retrieve(queued.json()["id"]).usage)
    assert eventually(lambda: (row(prod, queued) or "--")[1] == "answered")


def long_stream(server, tenant, rid, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
    body = {
        "input_ids": fresh_ids(40),
        "rid": rid,
        "sampling_params": sampling,
        "stream": True,
    }
    return server.http.stream("POST", "/generate", json=body, headers=bearer(tenant))


@pytest.mark.parametrize("ids", [[5, seeded.VOCABULARY], [-1], [[5], [10**6]]])
def test_a_token_that_the_model_lacks_is_a_400(prod, ids):
    refused = generate(prod, "globex", ids)
    assert (refused.status_code, row(prod, refused)) == (400, None)
    assert generate(prod, "Acme_EU", [5, seeded.VOCABULARY - 1]).status_code == 200


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sampling_params": {"top_k": 2**31}}, "top_k"),
        ({"sampling_params": {"n": 200_000}}, "n: must be from 1 to 1024"),
        ({"sampling_params": {"min_new_tokens": 1, "stop_token_ids": [10**6]}}, "stop_token_ids"),
        ({"return_logprob": True, "top_logprobs_num": 10**6}, "top_logprobs_num"),
        ({"positional_embed_overrides": {"a": 1}}, "positional_embed_overrides"),
        ({"input_ids": [[5], []]}, "empty"),
        ({"lora_id": "x"}, None),
        ({"custom_labels": {"a": "b"}}, None),
        ({"sampling_params": {"max_new_tokens": 1, "stop_token_ids": [10**6]}}, None),
    ],
)
def test_a_value_that_would_end_the_scheduler_is_refused_or_ignored(prod, fields, cause):
    reply = generate(prod, "globex", [5, 6], **fields)
    assert reply.status_code == (400 if cause else 200), reply.text
    assert (cause or "meta_info") in reply.text
    assert generate(prod, "Acme_EU", [5, 6]).status_code == 200


@pytest.mark.parametrize("parameters", [{"top_k": 1.5}, {"ignore_eos": "perhaps"}, {"is_normalized": True}])
def test_sampling_parameters_are_checked_on_a_route_where_sglang_checks_none(prod, parameters):
    body = {"instances": [{"input_ids": [5, 6]}], "parameters": {"sampling_params": parameters}}
    reply = prod.http.post("/vertex_generate", json=body, headers=bearer("globex"))
    assert reply.status_code == 400
    assert next(iter(parameters)) in reply.text


def last_meta(lines):
    return json.loads([line for line in lines if line.startswith("data: {")][-1][5:])["meta_info"]


def test_leaving_a_stream_is_billed_and_aborts_nobody_else(prod):
    with long_stream(prod, "globex", "job-1", 150) as other:
        lines = other.iter_lines()
        next(lines)
        assert generate(prod, "Acme_EU", [5, 6], rid="job-1").json()["meta_info"]["id"] == "job-1"
        with long_stream(prod, "Acme_EU", "job", 600) as left:
            next(left.iter_lines())
        assert last_meta(lines)["finish_reason"]["type"] == "length"
    assert row(prod, other) == ("globex", "answered", Usage(40, output_tokens=150))
    tenant, kind, usage = eventually(lambda: row(prod, left))
    assert (tenant, kind, usage.prompt_tokens) == ("Acme_EU", "aborted", 40)
    assert 0 < usage.output_tokens < 600


def test_a_preempted_request_is_billed_as_it_arrived(prod):
    with long_stream(prod, "globex", "preempted", 900) as reply:
        next(lines := reply.iter_lines())
        prod.post("/pause_generation", {"mode": "retract"})
        prod.post("/continue_generation", {})
        next(line for line in lines if '"num_retractions":1' in line)
        prod.post("/abort_request", {"rid": "globex:preempted"})
        meta = last_meta(lines)
    assert (meta["finish_reason"]["type"], meta["cached_tokens"]) == ("abort", 0)
    assert row(prod, reply) == ("globex", "aborted", Usage(40, output_tokens=meta["completion_tokens"]))


def test_the_log_and_the_metrics_know_tenants_apart(prod):
    ids = fresh_ids(129)
    replies = [generate(prod, tenant, ids) for tenant in ("globex", "globex", "Acme_EU")]
    lines = [prod.decision(reply.headers["x-radixkv-request-id"]) for reply in replies]
    assert [(line["tenant"], line["matched_tokens"]) for line in lines] == [
        ("globex", 0),
        ("globex", 128),
        ("Acme_EU", 0),
    ]
    assert lines[2]["miss_reason"] == "new"
    stats, metrics = prod.stats(), prod.get("/metrics")
    assert stats["tiers"]["gpu"]["namespaces"]["Acme_EU"]["used_tokens"] >= 128
    labels = 'cache_namespace="Acme_EU",namespace="Acme_EU",tier="nvme"'
    assert f"radixkv_namespace_quota_tokens{{{labels}}} 8192.0" in metrics
    matched = stats["tenants"]["globex"]["matched_tokens"]
    assert f'radixkv_tenant_matched_tokens_total{{tenant="globex"}} {matched}.0' in metrics
    release = stats["engine"]["release"]
    assert f'radixkv_release{{cache_release="{release}",release="{release}"}} 1.0' in metrics
    assert len(stats["prefix_families"]) > 1
    assert stats["engine"]["observer_errors"] == 0


def test_memory_only_leaves_nothing_on_the_disk_but_counts(prod):
    def traced():
        """Only prompts of this test's length count, since an earlier test's abort can be traced late."""
        lines = prod.http.get("/radixkv/trace").text.splitlines()
        return sum(json.loads(line)["input_tokens"] == 65 for line in lines)

    prod.flush()
    senders = [("clinic", "false"), ("globex", "True"), ("globex", "false")]
    prompts = [fresh_ids(65) for _ in senders]

    def send_all():
        return [
            generate(prod, tenant, ids, {"x-radixkv-memory-only": word})
            for (tenant, word), ids in zip(senders, prompts, strict=True)
        ]

    before = traced()
    for reply in send_all():
        prod.decision(reply.headers["x-radixkv-request-id"])
        assert row(prod, reply)[2] == Usage(65, output_tokens=1)
    assert traced() == before + 1
    assert list(map(cached, send_all())) == [64, 64, 64]
    prod.evict("host-memory")
    assert list(map(cached, send_all())) == [0, 0, 64]


def test_kill_9_loses_no_answered_request_and_counts_none_twice(start):
    server, answered = start("stock"), []

    def client(seed):
        with suppress(httpx.TransportError):
            while True:
                answered.append(generate(server, "globex", seeded.prompt(seed, 33)).raise_for_status())

    with ThreadPoolExecutor(4) as pool, long_stream(server, "Acme_EU", "cut", 800) as cut:
        next(lines := cut.iter_lines())
        clients = pool.map(client, range(4))
        eventually(lambda: len(answered) >= 20)
        for process in server.processes():
            process.kill()
        server.kill()
        list(clients)
        lines.close()
    assert [row(server, reply)[2].read_tokens for reply in answered] == list(map(cached, answered))
    assert row(server, cut)[:2] == ("Acme_EU", "aborted")

    arguments = ["usage", str(server.folder / "config.yaml"), "--tenant", "globex", "--json"]
    total = json.loads(CliRunner().invoke(main, arguments).output)["total"]
    assert len(answered) <= total["requests"] <= len(answered) + 4  # those on their way may be in
    assert total["uncached_tokens"] + total["read_tokens"] == 33 * total["requests"]
    cents = 30 * total["uncached_tokens"] + 3 * total["read_tokens"] + 110 * total["output_tokens"]
    assert Decimal(total["charge"]) == Decimal(cents) / 10**8
