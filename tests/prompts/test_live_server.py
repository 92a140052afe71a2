"""Breakpoints, named caches, pins and invalidation on a real server, through the vendors' own clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import openai
import pytest
from google import genai

from radixkv.harness import seeded
from radixkv.tenancy import ledger
from tests.live import anthropic_client, fresh_ids, fresh_text, openai_client
from tests.prompts.chat_model import tokenizer, words
from tests.prompts.clients import (
    BLOCK,
    GPU,
    LONG,
    NVME,
    SHORT,
    admin,
    call,
    figures,
    flood,
    gemini,
    generate,
    invalidate,
    marked,
    message,
    pins_computed,
    reused,
    state_bytes,
    user,
)
from tests.waiting import eventually

pytestmark = pytest.mark.server

PINNED = words("pinned", 100)
TENANTS = {
    "acme": {},
    "other": {},
    "small": {"quota": {"nvme": "256 tokens"}},
    "private": {"memory-only": True},
}


@pytest.fixture(scope="module")
def shared(serve_module, chat_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    (folder / "pinned.txt").write_text(f"\ufeff{PINNED}\r\n\r\n", encoding="utf-8")
    sizes = {"gpu": GPU, "host-memory": GPU * 3 // 2, "nvme": NVME}
    return serve_module(
        {tier: {"size": f"{tokens} tokens"} for tier, tokens in sizes.items()},
        sglang=chat_flags
        | {
            "admin-api-key": "admin-key",
            "served-model-name": "m",
            "lora-paths": [f"red={seeded.adapter(1)}"],
        },
        folder=folder,
        tenants={name: {"api-keys": [f"{name}-key"], **limits} for name, limits in TENANTS.items()},
        prices={"input": 1, "storage": 1},
        pins={"prompts": {"greeting": {"file": "pinned.txt", "tenant": "acme"}}},
    )


@pytest.fixture
def server(shared):
    yield shared
    assert admin(shared, "GET", "/radixkv/stats").json()["engine"]["observer_errors"] == 0
    invalidate(shared, everything=True)


@pytest.mark.smoke
def test_breakpoints_are_written_once_then_read_as_a_conversation_grows(server):
    tools = [{"name": "look", "description": fresh_text(40), "input_schema": {"type": "object"}}]
    system, turns = fresh_text(100), [user(fresh_text(50))]
    plain = message(server, system, turns, tenant="other", tools=tools)[0]
    assert (plain.cache_creation_input_tokens, plain.cache_read_input_tokens) == (0, 0)

    first = message(server, marked(system, LONG), turns, tools=tools, cache_control=SHORT)[0]
    split = first.cache_creation
    assert first.cache_creation_input_tokens + first.input_tokens == plain.input_tokens
    assert split.ephemeral_1h_input_tokens > 140
    assert 32 <= split.ephemeral_5m_input_tokens <= 96
    assert first.input_tokens < 2 * BLOCK

    turns += [{"role": "assistant", "content": fresh_text(30)}, user(fresh_text(30))]
    second = message(server, marked(system, LONG), turns, tools=tools, cache_control=SHORT)[0]
    assert second.cache_read_input_tokens >= first.cache_creation_input_tokens
    assert 48 <= second.cache_creation.ephemeral_5m_input_tokens <= 96
    assert second.cache_creation.ephemeral_1h_input_tokens == 0

    chat = openai_client(server, "acme-key").chat.completions.create
    request = {"model": "m", "max_tokens": 1, "prompt_cache_key": "any", "n": 2}
    system = {"role": "system", "content": marked(fresh_text(100))}
    written = chat(messages=[system, user(fresh_text(50))], **request).usage.prompt_tokens_details
    assert written.cached_tokens == 0
    assert 96 <= written.cache_write_tokens <= 112
    options = {"stream": True, "stream_options": {"include_usage": True}}
    read = list(chat(messages=[system, user(fresh_text(50))], **request, **options))[
        -1
    ].usage.prompt_tokens_details
    assert read.cache_write_tokens == 0
    assert read.cached_tokens >= written.cache_write_tokens

    cache = gemini(server).caches.create(model="m", config={"contents": [fresh_text(100)]})
    named = chat(messages=[user("why")], **request, extra_body={"cached_content": cache.name})
    assert named.usage.prompt_tokens_details.cached_tokens >= cache.usage_metadata.total_token_count


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_for_no_tokens_only_warms_the_cache(server, stream):
    system, messages = marked(fresh_text(100)), anthropic_client(server, "acme-key").messages
    request = {"model": "m", "max_tokens": 0, "system": system, "messages": [user("a")]}
    if stream:
        with messages.stream(**request) as events:
            answer = events.get_final_message()
    else:
        answer = messages.create(**request)
    assert (answer.content, answer.stop_reason, answer.usage.output_tokens) == ([], "max_tokens", 0)
    usage, tiers = message(server, system)
    assert usage.cache_read_input_tokens == tiers["gpu"] >= answer.usage.cache_creation_input_tokens >= 96
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        message(server, system, max_tokens=-1)


def test_the_billing_line_goes_wherever_it_is_and_the_rest_stays(server):
    def line(nonce):
        return f"x-anthropic-billing-header: cc_version=9.9.{nonce}; cch={nonce};"

    text, turns, client = fresh_text(100), [user("a")], openai_client(server, "acme-key")
    blocks = [{"type": "text", "text": part} for part in ("First.", line(1), text)]
    clean = message(server, [blocks[0], blocks[2]], turns)[0]
    usage = message(server, blocks, turns)[0]
    assert usage.cache_read_input_tokens + usage.input_tokens == clean.input_tokens
    assert usage.input_tokens <= BLOCK
    system = {"role": "system", "content": f"First.\n{line(2)} {text}"}
    chat = client.chat.completions.create(model="m", messages=[system, *turns], max_tokens=1).usage
    response = client.responses.create(
        model="m", instructions=system["content"], input="a", max_output_tokens=4
    )
    assert chat.prompt_tokens == response.usage.input_tokens == clean.input_tokens


def test_held_prefixes_survive_a_flood_that_evicts_an_unheld_one(server):
    held, unheld = fresh_text(200), fresh_text(200)
    written = message(server, marked(held))[0].cache_creation_input_tokens
    message(server, unheld)
    cache = gemini(server).caches.create(model="m", config={"contents": [fresh_text(200)]})
    cold = admin(
        server,
        "PUT",
        "/radixkv/pins/cold",
        {"system": (text := fresh_text(200)), "tenant": "acme", "tier": "nvme"},
    )
    flood(server)
    assert message(server, PINNED)[1]["gpu"] >= 96
    assert reused(server, unheld) == 0
    assert reused(server, held) >= written >= 192
    assert reused(server, text) >= cold.json()["tokens"] >= 192
    tokens = cache.usage_metadata.total_token_count
    assert reused(server, anthropic.omit, extra_body={"cached_content": cache.name}) >= tokens


def test_a_held_prefix_bills_as_a_read_even_when_it_is_computed_again(server):
    system = marked(fresh_text(100))
    written = message(server, system)[0].cache_creation_input_tokens
    admin(server, "POST", "/radixkv/evict", {"tier": "host-memory"})
    admin(server, "POST", "/radixkv/tiers/nvme", {"enabled": False})
    try:
        usage, tiers = message(server, system)
    finally:
        admin(server, "POST", "/radixkv/tiers/nvme", {"enabled": True})
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens, tiers) == (written, 0, {})


def test_a_hold_over_the_quota_is_refused_and_not_charged(server):
    usage = message(server, marked(fresh_text(100)), [user(marked(fresh_text(300)))], tenant="small")[0]
    assert 96 <= usage.cache_creation_input_tokens <= 112
    assert message(server, marked(fresh_text(200)), tenant="small")[0].cache_creation_input_tokens == 0
    with pytest.raises(genai.errors.ClientError, match="the quota on nvme") as refused:
        gemini(server, "small").caches.create(model="m", config={"contents": [fresh_text(200)]})
    assert refused.value.status == "RESOURCE_EXHAUSTED"


def test_pins_have_a_budget_and_never_starve_a_request(server):
    pin = {"system": fresh_text(120), "tenant": "other"}
    assert admin(server, "PUT", "/radixkv/pins/a", pin).json()["tokens"] in (112, 128)
    for name in ("a", "b"):
        over = admin(server, "PUT", f"/radixkv/pins/{name}", pin | {"system": fresh_text(200)})
        assert over.status_code == 409
        assert "the budget for pins on gpu" in over.text
    listed = admin(server, "GET", "/radixkv/pins").json()
    assert [item["name"] for item in listed["pins"]] == ["a", "greeting"]
    assert sum(item["tokens"] for item in listed["pins"]) == listed["budget"]["gpu"]["used_tokens"] <= GPU / 4

    assert generate(server, fresh_ids(GPU - 2 * BLOCK, 256))["completion_tokens"] == 1
    assert reused(server, pin["system"], tenant="other") >= 112
    flood(server)
    assert message(server, pin["system"], tenant="other")[1]["gpu"] >= 112

    assert admin(server, "POST", "/flush_cache?timeout=30").is_success
    pins_computed(server)
    assert message(server, pin["system"], tenant="other")[1]["gpu"] >= 112
    assert admin(server, "DELETE", "/radixkv/pins/greeting").status_code == 409
    assert admin(server, "DELETE", "/radixkv/pins/a").is_success
    assert call(server, "GET", "/radixkv/pins").status_code == 403


def test_a_named_cache_is_made_used_extended_metered_and_deleted(server):
    client, text = gemini(server), fresh_text(150)
    tool = {"name": "look", "parameters": {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}}
    config = {
        "system_instruction": fresh_text(20),
        "contents": [text],
        "tools": [{"function_declarations": [tool]}],
    }
    cache = client.caches.create(model="m", config=config | {"ttl": "600s", "display_name": "book"})
    tokens, naming = cache.usage_metadata.total_token_count, {"cached_content": cache.name}
    assert (cache.expire_time - cache.create_time).total_seconds() == pytest.approx(600)
    assert message(server, extra_body=naming)[0].cache_read_input_tokens == tokens > 200
    nested = {"extra_body": {"google": naming}}
    chat = openai_client(server, "acme-key").chat.completions.create(
        model="m", messages=[user("a")], max_tokens=1, extra_body=nested
    )
    assert chat.usage.prompt_tokens_details.cached_tokens >= tokens
    response = openai_client(server, "acme-key").responses.create(
        model="m", input="b", max_output_tokens=4, extra_body=naming
    )
    assert response.usage.input_tokens_details.cached_tokens >= tokens

    second = client.caches.create(model="m", config={"contents": [fresh_text(40)]})
    assert [c.name for c in client.caches.list(config={"page_size": 1})] == sorted([cache.name, second.name])
    assert client.caches.update(name=cache.name, config={"ttl": "7200s"}).expire_time > cache.expire_time
    assert client.caches.get(name=cache.name).display_name == "book"

    stranger = gemini(server, "other")
    assert list(stranger.caches.list()) == []
    for method in ("GET", "PATCH", "DELETE"):
        assert call(server, method, f"/v1beta/{cache.name}", {"ttl": "1s"}, "other").status_code == 404
    with pytest.raises(anthropic.NotFoundError):
        message(server, tenant="other", extra_body=naming)
    with pytest.raises(anthropic.BadRequestError, match="the cache begins the prompt"):
        message(server, "a system prompt", extra_body=naming)

    def stored():
        return sum(
            g.usage.stored_token_seconds for g in ledger.read(server.folder / "state" / ledger.FILE_NAME)
        )

    client.caches.delete(name=second.name)
    before = stored()
    last = client.caches.update(name=cache.name, config={"ttl": "0.1s"})
    eventually(lambda: text.encode() not in state_bytes(server))
    assert stored() - before == pytest.approx(
        tokens * (last.expire_time - cache.create_time).total_seconds(), abs=2
    )
    for name in (cache.name, second.name):
        with pytest.raises(genai.errors.ClientError, match="404 NOT_FOUND"):
            client.caches.get(name=name)


def test_nothing_of_a_memory_only_request_is_saved(server):
    pins_computed(server)
    before, header = state_bytes(server), {"x-radixkv-memory-only": "true"}
    assert message(server, marked(fresh_text(100)), tenant="private")[0].cache_creation_input_tokens >= 96
    assert message(server, marked(fresh_text(100)), extra_headers=header)[0].cache_creation_input_tokens >= 96
    gemini(server, "private").caches.create(model="m", config={"contents": [fresh_text(100)]})
    cache = gemini(server, **header).caches.create(model="m", config={"contents": [fresh_text(100)]})
    assert reused(server, anthropic.omit, extra_body={"cached_content": cache.name}) >= 96
    pin = {"system": fresh_text(50), "tenant": "private"}
    assert admin(server, "PUT", "/radixkv/pins/p", pin | {"tier": "nvme"}).status_code == 400
    assert admin(server, "PUT", "/radixkv/pins/p", pin).is_success  # this commits all that waits
    assert state_bytes(server) == before
    admin(server, "POST", "/radixkv/evict", {"tier": "host-memory"})
    assert admin(server, "GET", "/radixkv/stats").json()["tiers"]["nvme"]["used_tokens"] <= 112  # the pin


def test_invalidation_removes_what_it_names_and_no_more(server):
    shared, first, second = fresh_text(60), fresh_text(60), fresh_text(60)
    cases = {
        "first": {"messages": [user(marked(first))]},
        "second": {"messages": [user(marked(second))]},
        "adapter": {"messages": [user(marked(first))], "model": "m:red"},
        "other": {"messages": [user(marked(first))], "tenant": "other"},
    }

    def whole():
        """Which cases hit in full. It also brings the rest back."""
        usages = {name: message(server, shared, **case)[0] for name, case in cases.items()}
        return {name for name, usage in usages.items() if not usage.cache_creation_input_tokens}

    assert whole() == set()
    assert invalidate(server, tenant="acme", system=shared, messages=[user(first)])["breakpoints"] == 1
    assert whole() == {"second", "adapter", "other"}
    assert invalidate(server, text=f"<|start|>system\n{shared}")["breakpoints"] == 3
    assert whole() == {"adapter"}
    invalidate(server, adapter="red")
    assert whole() == {"first", "second", "other"}
    invalidate(
        server, adapter="red", tenant="acme", input_ids=tokenizer().encode(f"<|start|>system\n{shared}")
    )
    assert whole() == {"first", "second", "other"}
    invalidate(server, tenant="acme")
    assert whole() == {"other"}
    assert message(server, PINNED)[1]["gpu"] >= 96


def test_concurrent_and_abandoned_requests_leave_the_counts_right(server):
    pins_computed(server)
    before, system = figures(server), marked(fresh_text(100))
    with suppress(anthropic.APIStatusError):
        message(server, marked(fresh_text(GPU + 100)))
    with ThreadPoolExecutor(4) as pool:
        usages = [usage for usage, _ in pool.map(lambda _: message(server, system), range(4))]
    tokens = max(usage.cache_creation_input_tokens for usage in usages)
    assert (
        min(usage.cache_creation_input_tokens + usage.cache_read_input_tokens for usage in usages) == tokens
    )
    eventually(lambda: figures(server)["holds"] == before["holds"] + 1)
    assert figures(server)["held_tokens"]["nvme"] == before["held_tokens"]["nvme"] + tokens


def test_malformed_fields_get_a_400_in_the_shape_of_their_api(server):
    with pytest.raises(anthropic.BadRequestError, match=r"system\.0\.cache_control\.ttl") as refused:
        message(server, marked("a", {"type": "ephemeral", "ttl": "2h"}))
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    chat = openai_client(server, "acme-key").chat.completions.create
    for field in ("cache_control", "prompt_cache_key", "cached_content"):
        with pytest.raises(openai.BadRequestError, match=field) as refused:
            chat(model="m", messages=[user("a")], extra_body={field: 7})
        assert field in refused.value.body["message"]
    content = {"model": "m", "contents": [{"parts": [{"text": fresh_text(40)}]}]}
    for body, cause in [
        (content | {"ttl": "5m"}, "ttl: expected seconds"),
        (content | {"expireTime": "2001-01-01T00:00:00Z"}, "in the next 30 days"),
        (content | {"contents": [{"parts": [{"text": "a"}]}]}, "the least is one block"),
        (content | {"contents": [{"parts": [{"text": fresh_text(GPU * 2)}]}]}, "a prompt must have fewer"),
        (content | {"toolConfig": {}}, "toolConfig: this field is not supported"),
        (content | {"model": "m:unknown"}, "unknown"),
        ([], "a JSON object"),
    ]:
        error = call(server, "POST", "/v1beta/cachedContents", body).json()["error"]
        assert (error["code"], error["status"]) == (400, "INVALID_ARGUMENT")
        assert cause in error["message"]
    assert figures(server)["named_caches"] == 0
    for scope in ({}, {"tenant": "nobody"}, {"adapter": "none"}, {"tennant": "acme"}, {"input_ids": [1]}):
        assert admin(server, "POST", "/radixkv/invalidate", scope).status_code == 400
    for pin in ({}, {"input_ids": [10**6] * 16}, {"messages": [{"role": 1}]}, {"text": "a", "system": "b"}):
        assert admin(server, "PUT", "/radixkv/pins/a", pin | {"tenant": "acme"}).status_code == 400
    assert call(server, "POST", "/radixkv/invalidate", {"everything": True}).status_code == 403


def test_holds_and_invalidation_outlast_a_crash(server):
    kept, gone, pinned, book, secret = (fresh_text(100) for _ in range(5))
    written = message(server, marked(kept, LONG))[0].cache_creation_input_tokens
    message(server, marked(gone), tenant="other")
    cache = gemini(server).caches.create(model="m", config={"contents": [book]})
    doomed = gemini(server, "other").caches.create(model="m", config={"contents": [secret]})
    admin(server, "PUT", "/radixkv/pins/a", {"system": pinned, "tenant": "acme"}).raise_for_status()
    admin(server, "PUT", "/radixkv/pins/b", {"system": secret, "tenant": "other", "tier": "nvme"})
    admin(server, "POST", "/radixkv/evict", {"tier": "host-memory"})
    assert secret.encode() in state_bytes(server)
    removed = invalidate(server, tenant="other")
    assert removed == {"breakpoints": 1, "named_caches": [doomed.name], "pins": ["b"]}
    assert secret.encode() not in state_bytes(server)
    assert kept.encode() not in state_bytes(server)

    server.restart(crash=True)
    assert message(server, PINNED)[1]["gpu"] >= 96
    assert message(server, pinned)[1]["gpu"] >= 96
    assert reused(server, gone, tenant="other") == reused(server, secret, tenant="other") == 0
    assert call(server, "GET", f"/v1beta/{doomed.name}", tenant="other").status_code == 404
    flood(server)
    assert message(server, kept)[1]["nvme"] >= written
    tokens = cache.usage_metadata.total_token_count
    assert message(server, extra_body={"cached_content": cache.name})[1]["nvme"] >= tokens
