"""The repairs, the one renderer and the live sample on real servers, each with another template."""

import itertools
import json

import numpy as np
import pytest

from radixkv.config import load
from radixkv.core import wire
from radixkv.core.chat_apis import CHAT, MESSAGES, RESPONSES, ROUTES
from radixkv.traces.request_log import parse_request
from radixkv.traces.request_tokens import ModelTokenizer
from tests.live import bearer, fresh_text
from tests.prompts.chat_model import tokenizer
from tests.prompts.conversations import TEMPLATES, Said, body, conversation
from tests.waiting import eventually

pytestmark = pytest.mark.server

BLOCK = 16
ADMIN = bearer("admin-key")
SETUPS = {
    "prod": ("refuses", {}),
    "shadow": ("gathers", {"mode": "shadow"}),
    "switched off": (
        "takes parts, and no developer",
        {"repair-tool-choice": False, "keep-billing-header": True},
    ),
}


@pytest.fixture(scope="module")
def servers(serve_module, tmp_path_factory):
    started = {}
    for name, (template, cache) in SETUPS.items():
        folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer(TEMPLATES[template]).save_pretrained(folder)
        flags = {"skip-tokenizer-init": False, "tokenizer-path": str(folder), "admin-api-key": "admin-key"}
        flags |= {"tool-call-parser": "hermes", "enable-response-store": True}
        tenants = {tenant: {"api-keys": [f"{tenant}-key"]} for tenant in ("acme", "support")}
        cache = cache | {"explain-sample": "16MiB"}
        started[name] = serve_module(cache, sglang=flags, tenants=tenants, wait=False)
    return {name: server.wait_until_ready() for name, server in started.items()}


def send(server, route, request, tenant="acme", **headers):
    reply = server.http.post(route, json=request, headers=bearer(f"{tenant}-key") | headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def counts(reply):
    """The prompt's tokens, and those that were read from the cache."""
    usage = reply["usage"]
    if "cache_read_input_tokens" in usage:
        read = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + read + usage["cache_creation_input_tokens"], read
    name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


def repaired(server):
    return server.http.get("/radixkv/stats", headers=ADMIN).json()["repairs"]["requests_total"]


def log_requests(server, on):
    logging = {"log_requests": on, "log_requests_level": 3, "log_requests_format": "json"}
    server.http.post("/configure_logging", json=logging, headers=ADMIN).raise_for_status()


def prompts_run(server):
    """The tokens of each request that SGLang has logged."""
    lines = [line[line.index("{") :] for line in server.log().splitlines() if '"request.received"' in line]
    return [json.loads(line)["obj"]["input_ids"] for line in lines]


@pytest.mark.parametrize("name", SETUPS)
def test_the_tools_and_the_router_get_the_tokens_that_the_server_runs(servers, name):
    server, offline, routed = servers[name], [], []
    settings = load(server.folder / "config.yaml")
    tools = ModelTokenizer(settings.model, settings)
    choices = itertools.cycle((None, "none", None, "move", None))
    log_requests(server, True)
    for seed, route in enumerate(ROUTES * 2):
        for said in conversation(f"{name} {seed}", rounds=2):
            request = body(route, said, next(choices), nonce=len(said) % 2 and len(said))
            send(server, route, request)
            offline.append(tools.tokens(parse_request(request))[0])
            reply = server.http.post(wire.RENDER_ROUTE, params={"route": route}, json=request, headers=ADMIN)
            routed.append(np.frombuffer(reply.content, "<u4").tolist())
    log_requests(server, False)
    assert offline == routed == prompts_run(server)


def agent_turns(route):
    """Three requests of a tool loop. Each has a fresh nonce and another choice, and ends in a note."""
    said = [Said("system", [fresh_text(60)]), Said("user", [fresh_text(60)])]
    for number, choice in enumerate((None, "none", "move"), 1):
        said += [
            Said("call", ["a"]),
            Said("result", [fresh_text(60)]),
            Said("system", [f"Budget: {number}."]),
        ]
        yield body(route, said, choice, nonce=number)


@pytest.mark.parametrize("route", ROUTES)
def test_prod_reuses_all_of_the_turn_before_and_counts_its_repairs(servers, route):
    server, before, earlier_tokens = servers["prod"], repaired(servers["prod"]), 0
    for request in agent_turns(route):
        tokens, read = counts(send(server, route, request))
        assert read >= earlier_tokens - 2 * BLOCK
        earlier_tokens = tokens
    made = {repair: count - before[repair] for repair, count in repaired(server).items()}
    assert made == {"billing_header": 3, "late_system": 3, "tool_choice": 2}


def test_shadow_mode_changes_nothing_and_counts_what_prod_would_repair(servers):
    server, before = servers["shadow"], repaired(servers["shadow"])
    turns = [counts(send(server, MESSAGES, request)) for request in agent_turns(MESSAGES)]
    assert max(read for _, read in turns) <= 2 * BLOCK
    made = {repair: count - before[repair] for repair, count in repaired(server).items()}
    assert made == {"billing_header": 3, "late_system": 3, "tool_choice": 2}


def test_a_breakpoint_on_a_late_system_message_holds_up_to_its_end(servers):
    note = {"type": "text", "text": fresh_text(50), "cache_control": {"type": "ephemeral"}}
    request = body(MESSAGES, [Said("user", [fresh_text(50)]), Said("assistant", ["a"])], "none")
    request["messages"] += [
        {"role": "system", "content": [note]},
        {"role": "user", "content": fresh_text(80)},
    ]
    usage = send(servers["prod"], MESSAGES, request)["usage"]
    assert 80 < usage["input_tokens"] < 80 + 3 * BLOCK
    assert usage["cache_creation_input_tokens"] >= 100


def test_a_pin_that_ends_in_a_late_system_message_is_read_whole(servers):
    server = servers["prod"]
    said = [Said("user", [fresh_text(40)]), Said("assistant", ["a"]), Said("system", [fresh_text(60)])]
    prefix = {"tenant": "acme", "tier": "nvme"} | {
        key: body(CHAT, said)[key] for key in ("messages", "tools")
    }
    pinned = server.http.put("/radixkv/pins/late", json=prefix, headers=ADMIN).raise_for_status().json()
    tokens, read = counts(send(server, CHAT, body(CHAT, [*said, Said("user", ["the city"])], "none")))
    assert read >= pinned["tokens"] > tokens - 3 * BLOCK


def test_the_answer_keeps_to_the_choice_though_the_model_would_not(servers):
    server, request = servers["prod"], body(CHAT, [Said("user", [fresh_text(20)])], "finish")
    spelled = tokenizer().encode("lo")  # pushes the model towards the tool `look`
    answer = send(server, CHAT, request | {"max_tokens": 40, "logit_bias": dict.fromkeys(spelled, 100)})
    message = answer["choices"][0]["message"]
    said = json.dumps(message.get("tool_calls") or message["content"])
    assert "finish" in said
    answer = send(server, CHAT, request | {"max_tokens": 8, "tool_choice": "none"})
    assert not answer["choices"][0]["message"].get("tool_calls")


def test_a_stored_response_is_continued_with_a_late_instruction_under_any_model_name(servers):
    server = servers["prod"]
    first = send(server, RESPONSES, {"model": "default", "input": fresh_text(100), "max_output_tokens": 4})
    late = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Go on."}]
    request = {"model": "gpt-5", "input": late, "previous_response_id": first["id"], "max_output_tokens": 4}
    assert counts(send(server, RESPONSES, request))[1] >= counts(first)[0] - BLOCK


@pytest.mark.parametrize("name", ["prod", "shadow"])
def test_live_traffic_is_explained_by_tenant_and_quoted_only_on_request(servers, name, cli, monkeypatch):
    server, rules = servers[name], fresh_text(200)
    for minute in range(10, 14):
        messages = [{"role": "system", "content": f"It is 09:{minute}. {rules}"}]
        request = {"messages": [*messages, {"role": "user", "content": fresh_text(20)}], "max_tokens": 1}
        send(server, CHAT, request, "support")
    monkeypatch.setenv("RADIXKV_API_KEY", "admin-key")
    eventually(lambda: not cli("explain", server.url, "--json")["waiting"])
    report = cli("explain", server.url, "--json")
    (support,) = (entry for entry in report["tenants"] if entry["tenant"] == "support")
    assert [(found["cause"], found["requests"]) for found in support["findings"]] == [("timestamp", 3)]
    assert 3 * (200 - 2 * BLOCK) <= support["avoidable_tokens"] <= 3 * (200 + BLOCK)
    share = support["avoidable_tokens"] / support["prompt_tokens"]
    printed = cli("explain", server.url)
    assert (
        f"support loses {share:.0%} of its prompt tokens to a timestamp at the top of its system" in printed
    )
    assert "09:1" not in printed + json.dumps(report)
    assert rules[:60] not in server.log()
    assert "09:1" in cli("explain", server.url, "--text")
    for route, method in ((wire.RENDER_ROUTE, "POST"), ("/radixkv/explain?text=true", "GET")):
        assert server.http.request(method, route, headers=bearer("support-key")).status_code in (401, 403)
    if name == "prod":
        server.http.post("/radixkv/invalidate", json={"tenant": "support"}, headers=ADMIN).raise_for_status()
        assert "support" not in cli("explain", server.url, "--text")
