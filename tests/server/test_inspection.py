"""`top` and `lookup` on a real server: they tell the truth, show no text, and change nothing."""

import json

import pytest

from tests.live import bearer, fresh_ids, fresh_text
from tests.prompts.clients import call, gemini, generate, marked, user

pytestmark = pytest.mark.server

ADMIN = {"RADIXKV_API_KEY": "admin-key"}


@pytest.fixture(scope="module")
def server(serve_module, chat_flags):
    flags = chat_flags | {"admin-api-key": "admin-key", "served-model-name": "m"}
    tenants = {name: {"api-keys": [f"{name}-key"]} for name in ("acme", "other")}
    return serve_module({"eviction": "lru", "gpu": {"size": "1024 tokens"}}, sglang=flags, tenants=tenants)


@pytest.fixture
def lookup(server, cli, tmp_path):
    def ask(body, *options, tenant="acme", **expected):
        (tmp_path / "request.json").write_text(json.dumps(body, indent=2))
        options = ("--tenant", tenant, *(options or ["--json"]))
        return cli("lookup", tmp_path / "request.json", server.url, *options, env=ADMIN, **expected)

    server.flush()
    return ask


def real_hit(server, path, body):
    reply = call(server, "POST", path, body).raise_for_status()
    return server.decision(reply.headers["x-radixkv-request-id"])


@pytest.mark.parametrize(
    ("path", "make"),
    [
        ("/v1/chat/completions", lambda text: {"messages": [user(text)], "max_tokens": 1, "cache_salt": "s"}),
        ("/v1/messages", lambda text: {"system": text, "messages": [user("why")], "max_tokens": 1}),
        ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 3}),
        ("/v1/completions", lambda text: {"prompt": text, "max_tokens": 1}),
        ("/generate", lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}}),
    ],
)
def test_lookup_foretells_the_hit_of_each_api(server, lookup, path, make):
    start = fresh_text(100)
    first, second = ({"model": "m"} | make(f"{start} {fresh_text(40)}") for _ in range(2))
    assert lookup(first)["cached_tokens"] == 0
    real_hit(server, path, first)
    found, requests = lookup(second), server.stats()["requests"]
    assert lookup(second, tenant="other")["cached_tokens"] == 0
    assert server.stats()["requests"] == requests
    real = real_hit(server, path, second)
    assert (found["prompt_tokens"], found["tiers"]) == (real["prompt_tokens"], real["tiers"])
    assert found["cached_tokens"] >= 96


def test_lookup_follows_a_prompt_down_the_tiers_and_does_not_renew_it(server, lookup):
    oldest, newer = fresh_ids(401), fresh_ids(401)
    for ids in (oldest, newer):
        generate(server, ids)
    for _ in range(3):
        assert lookup({"input_ids": oldest})["tiers"] == {"gpu": 400}
    generate(server, fresh_ids(401))
    assert lookup({"input_ids": newer})["tiers"] == {"gpu": 400}
    assert set(lookup({"input_ids": oldest})["tiers"]) == {"gpu", "host-memory"}
    server.evict("host-memory")
    assert "400 of 401 prompt tokens (100%) are cached: nvme 400." in lookup(
        {"input_ids": oldest}, "--api", "generate"
    )


def test_top_shows_who_has_what_and_no_text(server, cli, lookup):
    shared, system, content = fresh_ids(160), fresh_text(100), fresh_text(100)
    for _ in range(12):
        generate(server, shared + fresh_ids(20), "other")
    generate(server, fresh_ids(801))
    server.evict("gpu")
    cache = gemini(server).caches.create(model="m", config={"contents": [content], "display_name": "notes"})
    body = {"model": "m", "system": marked(system), "messages": [user("why")], "max_tokens": 1}
    real_hit(server, "/v1/messages", body)
    server.http.put(
        "/radixkv/pins/rules", json={"input_ids": fresh_ids(64), "tenant": "other"}
    ).raise_for_status()

    top = cli("top", server.url, "--json", env=ADMIN)
    hottest, largest, (named,) = top["hottest"][0], top["largest"][0], top["named_caches"]
    assert [hottest[key] for key in ("owners", "tokens", "requests")] == [["other"], 160, 12]
    assert (largest["owners"], largest["tiers"]) == (["acme"], {"host-memory": 800})
    holds = [(hold["kind"], hold["owners"], hold["kept_on"], list(hold["tiers"])) for hold in top["holds"]]
    assert holds == [("pin", ["other"], "gpu", ["gpu"]), ("breakpoint", ["acme"], "nvme", ["gpu"])]
    assert (named["name"], named["owners"], named["cached_tokens"]) == (cache.name, ["acme"], named["tokens"])
    assert all(tenant["tiers"]["gpu"] for tenant in top["tenants"])
    assert (
        lookup({"messages": [user("why")], "cached_content": cache.name})["cached_tokens"] >= named["tokens"]
    )
    shown = cli("top", server.url, env=ADMIN) + server.http.get("/radixkv/top").text
    assert "pin rules" in shown
    assert system[:20] not in shown
    assert content[:20] not in shown


def test_both_are_the_admins_and_name_what_is_wrong(server, lookup):
    assert server.http.get("/radixkv/top", headers=bearer("acme-key")).status_code == 403
    assert call(server, "POST", "/radixkv/lookup?tenant=acme", {"text": "a"}).status_code == 403
    assert "from 1 to 100" in server.http.get("/radixkv/top?rows=0").text
    assert "no tenant 'nobody'" in lookup({"text": "a"}, tenant="nobody", exit_code=2)
    assert "name one" in lookup({"text": "a"}, tenant="", exit_code=2)
    for body in ({}, {"messages": 5}, {"input_ids": [-1]}, {"input_ids": [[1], [2]]}, {"text": ["a", "b"]}):
        assert server.http.post("/radixkv/lookup?tenant=acme", json=body).status_code == 400
    assert lookup({"input_ids": [1]})["cached_tokens"] == 0
    assert server.stats()["engine"]["observer_errors"] == 0
