"""Tenants that come, change and go while a real server with every tier keeps serving."""

import hashlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from decimal import Decimal
from http.client import HTTPConnection

import anthropic
import openai
import pytest
import yaml

from radixkv.core.scope import tenant_id
from radixkv.harness import remote_server
from radixkv.harness.server import merged
from tests import live
from tests.live import bearer, fresh_ids, fresh_text
from tests.waiting import eventually

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED),
]

ADMIN = {"RADIXKV_API_KEY": "sk-admin"}
TIERS = ["gpu", "host-memory", "nvme", "remote"]


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with remote_server.RemoteServer(tmp_path_factory.mktemp("remote")) as server:
        yield server


@pytest.fixture(scope="module")
def server(serve_module, chat_flags, remote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (folder / "steady.keys").write_text("sk-steady\n")
    flags = {"admin-api-key": "sk-admin", "enable-response-store": True, "served-model-name": "default"}
    started = serve_module(
        {"tiers": TIERS, "remote": remote.settings | {"timeout-s": 10}},
        sglang=chat_flags | flags,
        folder=folder,
        tenants={"steady": {"api-key-files": "steady.keys"}},
        prices={"input": "1"},
    )
    yield started
    eventually(lambda: started.check() == live.AT_REST)
    assert started.stats()["engine"]["observer_errors"] == 0
    assert not re.search(r"\bsk-", started.log())


@pytest.fixture
def reload(server, cli):
    def reload(tenants=None, exit_code=0, **sections):
        """Writes the first settings with these changes, and reloads. A tenant's key is `sk-NAME`."""
        listed = {name: {"api-keys": f"sk-{name}"} | own for name, own in (tenants or {}).items()}
        changes = {name.replace("_", "-"): value for name, value in sections.items()} | {"tenants": listed}
        (server.folder / "config.yaml").write_text(yaml.safe_dump(merged(server.settings, changes)))
        return cli("reload", server.url, env=ADMIN, exit_code=exit_code)

    return reload


def generate(server, tenant, ids, headers=None, new_tokens=1):
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True}}
    return server.http.post("/generate", json=body, headers=bearer(f"sk-{tenant}") | (headers or {}))


def cached(server, tenant, ids):
    """Returns once the request's blocks have reached every tier."""
    reply = generate(server, tenant, ids).raise_for_status()
    eventually(lambda: not server.check()["transfers"])
    return reply.json()["meta_info"]["cached_tokens"]


def stream(server, tenant, new_tokens=300):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": fresh_ids(40), "sampling_params": sampling, "stream": True}
    return server.http.stream("POST", "/generate", json=body, headers=bearer(f"sk-{tenant}"))


@contextmanager
def paused(server):
    server.post("/pause_generation", {"mode": "in_place"})
    try:
        yield
    finally:
        server.post("/continue_generation", {})


def used(server, namespace):
    tiers = server.stats()["tiers"]
    return [tiers[tier]["namespaces"][namespace]["used_tokens"] for tier in TIERS[:3]]


def unowned(server):
    return {entry["tenant"]: entry["tokens"] for entry in server.get("/radixkv/offboard")["unowned"]}


def on_remote(remote, namespace):
    return sum(f"{tenant_id(namespace):08x}".encode() in name for name in remote.names())


def test_tenants_and_keys_change_under_load_and_no_request_fails(server, reload):
    done = threading.Event()

    def load():
        statuses = []
        while not done.is_set() or not statuses:
            statuses.append(generate(server, "steady", fresh_ids(20)).status_code)
        return statuses

    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(load)
        try:
            assert generate(server, "new", [5]).status_code == 401
            assert "tenants.new: added" in reload({"new": {}})
            with stream(server, "new", 100) as running:
                next(lines := running.iter_lines())
                (server.folder / "steady.keys").write_text("sk-steady\nsk-second\n")
                said = reload()
                assert [generate(server, key, [5]).status_code for key in ("new", "second")] == [401, 200]
                assert '"completion_tokens":100' in list(lines)[-4]
        finally:
            done.set()
    assert "tenants.new: removed" in said
    assert "tenants.steady.api-keys: changed" in said
    assert set(statuses.result()) == {200}


@pytest.mark.parametrize(
    ("sections", "fault"),
    [
        ({"prices": {"input": "much"}}, "prices.input"),
        ({"kv_cache": {"mode": "prdo"}}, "did you mean 'prod'"),
        ({"tenants": {"b": {"api-key-files": "missing.keys"}}}, "missing.keys: No such file"),
        ({"tenants": {"b": {"api-keys": "sk-steady"}}}, "is also a key of"),
        ({"tenants": {"b": {"reserved": {"gpu": "1GiB"}}}}, "more than the tier's"),
        ({"tenants": {"tenant-32375": {}, "tenant-42866": {}}}, "same 32-bit id"),
        ({"pins": {"prompts": {"p": {"system": "a", "tenant": "steady"}}}}, "the least is one block"),
        ({"pins": {"prompts": {"p": {"system": 700, "tenant": "steady"}}}}, "the pin does not fit"),
    ],
)
def test_a_bad_file_changes_nothing_and_names_its_fault(server, reload, sections, fault):
    if fault == "the pin does not fit":
        sections["pins"]["prompts"]["p"]["system"] = fresh_text(700)
    said = reload(**merged({"tenants": {"hopeful": {}}}, sections), exit_code=2)
    assert "nothing changed" in said
    assert fault in said
    assert "config.yaml: line " in said
    assert [generate(server, name, [5]).status_code for name in ("hopeful", "steady")] == [401, 200]
    assert server.get("/radixkv/pins")["budget"]["gpu"]["used_tokens"] == 0


def test_a_change_that_needs_a_restart_says_so_and_the_rest_applies(server, reload):
    said = reload({"early": {}}, kv_cache={"eviction": "lru"})
    assert "kv-cache.eviction: not applied, since it needs a restart" in said
    assert generate(server, "early", [5]).status_code == 200
    assert "restart" not in reload()


def test_quotas_and_lifetimes_reach_blocks_that_are_already_cached(server, reload):
    reload({"tight": {}, "brief": {}})
    for tenant in ("tight", "brief"):
        cached(server, tenant, fresh_ids(257))
    assert (used(server, "tight")[::2], used(server, "brief")[::2]) == ([256, 256], [256, 256])
    reload({"tight": {"quota": {"gpu": "64 tokens", "nvme": "128 tokens"}}, "brief": {"ttl": "1s"}})
    assert used(server, "tight")[::2] == [64, 128]
    eventually(lambda: used(server, "brief") == [0, 0, 0])


def test_a_tenant_that_turns_memory_only_leaves_the_stores(server, reload, remote):
    reload({"clinic": {}})
    cached(server, "clinic", ids := fresh_ids(65))
    assert (used(server, "clinic")[2], on_remote(remote, "clinic")) == (64, 4)
    reload({"clinic": {"memory-only": True}})
    assert [cached(server, "clinic", ids) for _ in range(2)] == [0, 64]
    assert (used(server, "clinic")[2], on_remote(remote, "clinic")) == (0, 0)


def test_pins_are_added_changed_and_removed(server, reload):
    def read(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": fresh_text(5)}]
        client = live.openai_client(server, "sk-steady")
        answer = client.chat.completions.create(model="default", messages=messages, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    # Each takes over half of the budget, so the second fits only in place of the first.
    for change in ("added", "changed"):
        pin = {"system": fresh_text(100), "tenant": "steady"}
        assert f"pins.prompts.p: {change}" in reload(pins={"budget": "8%", "prompts": {"p": pin}})
        (listed,) = server.get("/radixkv/pins")["pins"]
        assert read(pin["system"]) >= listed["tokens"] >= 96
    assert "pins.prompts.p: removed" in reload()
    pins = server.get("/radixkv/pins")
    assert (pins["pins"], pins["budget"]["gpu"]) == ([], {"used_tokens": 0, "capacity_tokens": 512})


def test_offboarding_erases_everything_of_a_tenant_that_has_left_the_file(server, reload, remote, cli):
    reload({"leaver": {"namespace": "team"}})
    secret, ids, steady, key = fresh_text(60), fresh_ids(129), fresh_ids(65), bearer("sk-leaver")
    server.http.put("/radixkv/pins/own", json={"system": secret, "tenant": "leaver"}).raise_for_status()
    named = {"model": "default", "systemInstruction": {"parts": [{"text": secret}]}}
    server.http.post("/v1beta/cachedContents", json=named, headers=key).raise_for_status()
    marked = [{"type": "text", "text": fresh_text(60), "cache_control": {"type": "ephemeral"}}]
    live.anthropic_client(server, "sk-leaver").messages.create(
        model="default", max_tokens=1, messages=[{"role": "user", "content": marked}]
    )
    responses = live.openai_client(server, "sk-leaver").responses
    response = responses.create(model="default", input=secret, max_output_tokens=4)
    cached(server, "steady", steady)
    cached(server, "leaver", ids)
    assert "still a tenant" in cli("offboard", server.url, "--tenant", "leaver", env=ADMIN, exit_code=2)

    def in_state():
        return any(secret[:40].encode() in file.read_bytes() for file in (server.folder / "state").iterdir())

    assert in_state()
    with ThreadPoolExecutor(2) as pool:
        with paused(server):  # so that a request is computed only after the tenant has gone
            late = pool.submit(generate, server, "leaver", fresh_ids(65))
            eventually(lambda: server.stats()["limits"]["open_requests"]["leaver"])
            reload()
            assert unowned(server)["leaver"]["nvme"] >= 128
            assert on_remote(remote, "team") >= 8
            assert "leaver" in cli("offboard", server.url, env=ADMIN)
            erasing = pool.submit(cli, "offboard", server.url, "--tenant", "leaver", env=ADMIN)
            assert not wait([erasing], timeout=1).done
        said = erasing.result()
        assert late.result().status_code == 200
    assert "erased, breakpoints: 1, pins: 1, responses: 1" in said
    eventually(lambda: not server.check()["transfers"])
    assert {"leaver", f"id:{tenant_id('team'):08x}"}.isdisjoint(unowned(server))
    assert (on_remote(remote, "team"), in_state(), server.stats()["prompt_cache"]["holds"]) == (0, False, 0)
    assert "nothing is on record" in cli("offboard", server.url, "--tenant", "laever", env=ADMIN, exit_code=2)

    reload({"leaver": {"namespace": "team"}})
    assert (cached(server, "leaver", ids), cached(server, "steady", steady)) == (0, 64)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def test_blocks_that_no_name_leads_to_are_listed_and_erased_by_id(server, reload, remote):
    reload({"mover": {"namespace": "before"}, "gone": {}})
    for tenant in ("mover", "gone"):
        cached(server, tenant, fresh_ids(65))
    reload({"mover": {}})
    for name in (f"id:{tenant_id('before'):08x}", "gone"):
        assert unowned(server)[name]["nvme"] == 64
        server.post("/radixkv/invalidate", {"tenant": name})
        assert name not in unowned(server)
    assert (on_remote(remote, "before"), on_remote(remote, "gone")) == (0, 0)


def test_a_tenant_that_shared_a_namespace_leaves_the_others_their_pins(server, reload):
    reload({"lodger": {"namespace": "steady"}})
    cached(server, "lodger", ids := fresh_ids(65))
    pin = {"input_ids": fresh_ids(64), "tenant": "steady"}
    server.http.put("/radixkv/pins/kept", json=pin).raise_for_status()
    reload()
    assert server.post("/radixkv/offboard", {"tenant": "lodger"})["removed"]["pins"] == []
    eventually(lambda: used(server, "steady")[0] == 64)
    assert (cached(server, "steady", ids), cached(server, "steady", [*pin["input_ids"], 5])) == (0, 64)
    server.http.delete("/radixkv/pins/kept").raise_for_status()


def test_a_prefix_of_many_tenants_is_invalidated_in_one_scan(server, reload, remote):
    def scans():
        remote.command("CONFIG", "RESETSTAT")
        server.post("/radixkv/invalidate", {"input_ids": ids[:32]})
        return remote.command("INFO", "commandstats").split(b"cmdstat_scan:calls=")[1].split(b",")[0]

    ids = fresh_ids(65)
    reload()
    for_one = scans()
    reload({f"t{number}": {} for number in range(400)})
    for tenant in ("t0", "t399"):
        cached(server, tenant, ids)
    assert scans() == for_one
    assert [cached(server, tenant, ids) for tenant in ("t0", "t399")] == [0, 0]


def test_each_client_gets_its_own_429_above_the_limit_of_open_requests(server, reload):
    reload({"one": {"concurrent-requests": 1}})
    ask = {"model": "default", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    gpt, claude = live.openai_client(server, "sk-one"), live.anthropic_client(server, "sk-one")
    for _ in range(3):  # a place is free as soon as its stream has ended
        list(gpt.chat.completions.create(**ask, stream=True))
    with paused(server):
        job = gpt.responses.create(model="default", input="a", max_output_tokens=8, background=True)
        for create, library in ((gpt.chat.completions.create, openai), (claude.messages.create, anthropic)):
            with pytest.raises(library.RateLimitError, match="limit of 1 concurrent") as refused:
                create(**ask, timeout=30)
            assert refused.value.response.headers["retry-after"] == "1"
            assert refused.value.response.json()["error"]["type"] == "rate_limit_error"
    eventually(lambda: gpt.responses.retrieve(job.id).usage)
    eventually(lambda: generate(server, "one", [5]).status_code == 200)
    metrics = server.get("/metrics")
    assert 'radixkv_limits_concurrency_refusals_total{tenant="one"}' in metrics
    assert 'radixkv_tenant_ttft_seconds_count{tenant="one"}' in metrics


def test_only_computed_tokens_count_against_the_limit(server, reload):
    reload({"warm": {}, "cold": {}})
    cached(server, "warm", ids := fresh_ids(401))
    reload({name: {"tokens-per-minute": 60} for name in ("warm", "cold")})
    assert {generate(server, "warm", ids).status_code for _ in range(10)} == {200}
    first, second = (generate(server, "cold", fresh_ids(401)) for _ in range(2))
    assert (first.status_code, second.status_code) == (200, 429)
    assert 250 < int(second.headers["retry-after"]) <= 343


def test_the_bill_follows_keys_and_prices_and_a_tenant_reads_its_own(server, reload, cli):
    payer = {"payer": {"api-keys": ["sk-payer", "sk-payer-2"]}}
    reload(payer)
    with stream(server, "payer", 100) as running:  # keeps the price at which it began
        next(lines := running.iter_lines())
        reload(payer, prices={"input": "3"})
        list(lines)
    reply = generate(server, "payer-2", fresh_ids(100), {"x-request-id": "job-7"})
    assert reply.headers["x-request-id"] == "job-7"
    assert server.decision(reply.headers["x-radixkv-request-id"])["client_request_id"] == "job-7"

    options = "--by", "key", "--tenant", "payer", "--json"
    bill = cli("usage", server.url, *options, env=ADMIN)
    first, second = (hashlib.sha256(key).hexdigest()[:8] for key in (b"sk-payer", b"sk-payer-2"))
    assert {line["key"]: Decimal(line["charge"]) * 10**6 for line in bill["keys"]} == {first: 40, second: 300}
    assert cli("usage", server.url, server.folder / "state", *options, env=ADMIN) == bill

    def own(route):
        return server.http.get(route, headers=bearer("sk-payer"))

    assert own("/v1/usage?by=key").json()["keys"] == bill["keys"]
    refused = ("/v1/usage?tenant=steady", "/radixkv/usage", "/radixkv/offboard", "/v1/usage?month=May")
    assert [own(route).status_code for route in refused] == [403, 403, 403, 400]
    assert not any(b"sk-payer" in file.read_bytes() for file in (server.folder / "state").iterdir())


def test_stats_and_ledger_agree_on_requests_whose_clients_left(server, reload):
    reload({"hasty": {}})
    with stream(server, "hasty", 200) as running:
        next(running.iter_lines())
    body = {"input_ids": fresh_ids(300), "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True}}
    with closing(HTTPConnection("127.0.0.1", server.settings["port"])) as connection:
        headers = bearer("sk-hasty") | {"content-type": "application/json"}
        connection.request("POST", "/generate", json.dumps(body), headers)
        eventually(lambda: used(server, "hasty")[0] >= 288)  # it leaves after the prefill, with no output

    def billed():
        return server.get("/radixkv/usage?tenant=hasty")["total"]

    def counted():
        return server.stats()["tenants"]["hasty"]["billed_tokens"]

    eventually(lambda: counted()["uncached"] == billed()["uncached_tokens"] == 340)
    eventually(lambda: counted()["output"] == billed()["output_tokens"] > 0)


def test_a_deleted_state_folder_costs_no_row(server):
    before = server.get("/radixkv/usage")["total"]["requests"]
    (server.folder / "state").rename(server.folder / "deleted")
    generate(server, "steady", [5]).raise_for_status()
    assert server.get("/radixkv/usage")["total"]["requests"] == before + 1
    assert "radixkv_ledger_damaged_total 1.0" in server.get("/metrics")
    assert "ledger.sqlite was deleted" in server.log()
