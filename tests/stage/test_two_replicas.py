"""Two real replicas with tenants behind `radixkv route`. The tests share them, and the last restarts one."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from radixkv.harness import seeded
from radixkv.harness.route_rig import routed
from tests.live import anthropic_client, bearer, fresh_ids, fresh_text, openai_client
from tests.waiting import eventually

pytestmark = pytest.mark.server

ADMIN = "admin-key"
TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def replicas(serve_module, chat_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    flags = chat_flags | {"admin-api-key": ADMIN}
    flags |= {"enable-response-store": True, "lora-paths": [f"red={seeded.adapter(1)}"]}
    tenants = {name: {"api-keys": [f"{name}-key"]} for name in ("acme", "other")}
    started = {
        name: serve_module(sglang=flags, tenants=tenants, state=str(folder / name), wait=False)
        for name in "ab"
    }
    return {name: server.wait_until_ready() for name, server in started.items()}


class Stage:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, headers=bearer(ADMIN))

    def post(self, path, body, key="acme-key", on=None):
        headers = bearer(key) | ({"x-radixkv-replica": on} if on else {})
        return self.http.post(path, json=body, headers=headers).raise_for_status()

    def generate(self, ids, key="acme-key"):
        """Where it went, and the cached tokens."""
        reply = self.post("/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}, key)
        return reply.headers["x-radixkv-replica"], reply.json()["meta_info"]["cached_tokens"]

    def stats(self):
        return self.http.get("/radixkv/stats").json()

    def hosts(self):
        return {host["name"]: host for host in self.stats()["hosts"]}

    def known(self, tier):
        return sum(host["known_blocks"][tier] for host in self.hosts().values())

    def states(self):
        return [host["state"] for host in self.hosts().values()]


def addresses(replicas):
    return [f"{name}={server.url}" for name, server in replicas.items()]


@pytest.fixture(scope="module")
def shared(replicas):
    with routed(addresses(replicas), ADMIN) as router:
        yield Stage(router.url)


@pytest.fixture
def stage(shared, monkeypatch):
    monkeypatch.setenv("RADIXKV_API_KEY", ADMIN)
    eventually(lambda: shared.states() == ["ready", "ready"])
    shared.post("/flush_cache?timeout=60", None, ADMIN)
    eventually(lambda: not any(map(shared.known, ("gpu", "nvme", "guessed"))))
    return shared


def compute_on(server):
    """A new prompt of 16 blocks, sent past the router."""
    body = {"input_ids": fresh_ids(257), "sampling_params": {"max_new_tokens": 1}}
    server.http.post("/generate", json=body, headers=bearer("acme-key")).raise_for_status()
    return body["input_ids"]


def make_cache(stage):
    body = {"model": "m", "systemInstruction": {"parts": [{"text": fresh_text(100)}]}}
    return stage.post("/v1/cachedContents", body).json()


def caches_on(server):
    listed = server.http.get("/v1/cachedContents", headers=bearer("acme-key")).json()["cachedContents"]
    return {cache["name"]: cache for cache in listed}


def test_conversations_stay_with_their_blocks_through_the_official_clients(stage):
    chat = openai_client(stage, "acme-key").chat.completions
    messages = anthropic_client(stage, "other-key").messages

    def with_openai(system, turns):
        parts = [{"type": "text", "text": system}, {"type": "text", "text": "the end"}]
        *_, last = chat.create(
            model="m",
            messages=[{"role": "system", "content": parts}, *turns],
            tools=[{"type": "function", "function": dict(reversed(TOOL.items()))}],
            max_tokens=3,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"cache_salt": "salt"},
        )
        return last.usage.prompt_tokens_details.cached_tokens

    def with_anthropic(system, turns):
        line = f"x-anthropic-billing-header: cch={len(turns)};"
        blocks = [{"type": "text", "text": text} for text in (line, system)]
        tool = {"name": "look", "description": "Looks.", "input_schema": TOOL["parameters"]}
        reply = messages.create(model="m", system=blocks, messages=turns, tools=[tool], max_tokens=3)
        return reply.usage.cache_read_input_tokens or 0

    talks = [(ask, fresh_text(200), []) for ask in [with_openai, with_anthropic] * 2]
    for turn in range(3):
        for ask, system, turns in talks if turn % 2 else talks[::-1]:
            turns.append({"role": "user", "content": fresh_text(30)})
            cached = ask(system, turns)
            assert cached >= 200 + 20 * turn if turn else cached < 32
            turns.append({"role": "assistant", "content": "seven"})
    # The replicas confirm every id that the router worked out.
    eventually(lambda: stage.known("gpu") and not stage.known("guessed"), 20)
    assert all(host["routed_total"] for host in stage.hosts().values())


def test_a_new_router_finds_prefixes_on_every_tier_and_keeps_tenants_apart(stage, replicas):
    prompts = {}
    for tier in ("host-memory", "gpu", None):  # the first ends on disk, the next in host memory
        for name, server in replicas.items():
            prompts[name, tier] = compute_on(server)
            if tier:
                server.evict(tier)
    with routed(addresses(replicas), ADMIN) as router:
        second = Stage(router.url)
        eventually(lambda: [second.known(tier) for tier in ("gpu", "host-memory", "nvme")] == [32, 32, 96])
        for (name, _), ids in prompts.items():
            assert second.generate(ids) == (name, 256)
        assert second.generate(ids, "other-key")[1] == 0
        assert second.stats()["router"]["expected_hit_tokens"] == 6 * 256
        eventually(
            lambda: all(h["speeds"]["host_s"] and h["speeds"]["nvme_s"] for h in second.hosts().values())
        )
    for path in ("/radixkv/holdings", "/radixkv/holdings/stats"):
        assert replicas["a"].http.get(path, headers=bearer("acme-key")).status_code == 403


def test_an_adapters_blocks_are_known_apart(stage):
    body = {"input_ids": fresh_ids(257), "sampling_params": {"max_new_tokens": 1}}
    for name in "ab":
        stage.post("/generate", body | {"input_ids": [5], "lora_path": "red"}, ADMIN, on=name)
    stage.post("/generate", body, ADMIN, on="a")
    stage.post("/generate", body | {"lora_path": "red"}, ADMIN, on="b")
    eventually(lambda: stage.known("gpu") == 32)
    for fields, name in (({"lora_path": "red"}, "b"), ({}, "a")):
        assert stage.post("/generate", body | fields, ADMIN).headers["x-radixkv-replica"] == name


def test_invalidation_reaches_both_and_only_for_the_admin(stage, replicas):
    prompts = [compute_on(server) for server in replicas.values()]
    eventually(lambda: stage.known("nvme") == 32)
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        stage.post("/radixkv/invalidate", {"tenant": "acme"})
    assert stage.post("/radixkv/invalidate", {"tenant": "acme"}, ADMIN).json()["failed"] == []
    eventually(lambda: not stage.known("gpu") and not stage.known("nvme"))
    assert [stage.generate(ids)[1] for ids in prompts] == [0, 0]


def test_responses_and_named_caches_are_found_on_whichever_replica_has_them(stage, replicas):
    key, names = bearer("acme-key"), []
    for name, server in replicas.items():
        body = {"model": server.settings["model"], "input": "the river", "max_output_tokens": 4}
        made = server.http.post("/v1/responses", json=body, headers=key).json()["id"]
        again = stage.post("/v1/responses", body | {"previous_response_id": made})
        assert again.headers["x-radixkv-replica"] == name
        cache = {"model": body["model"], "systemInstruction": {"parts": [{"text": fresh_text(100)}]}}
        names.append(server.http.post("/v1beta/cachedContents", json=cache, headers=key).json()["name"])
        chat = {"model": body["model"], "messages": [{"role": "user", "content": "the"}], "max_tokens": 1}
        reply = stage.post("/v1/chat/completions", chat | {"cached_content": names[-1]})
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96
    listed = stage.http.get("/v1beta/cachedContents", headers=key).json()["cachedContents"]
    assert [cache["name"] for cache in listed] == sorted(names)
    eventually(lambda: all(list(caches_on(server)) == sorted(names) for server in replicas.values()))
    assert [stage.http.delete(f"/v1beta/{name}", headers=key).status_code for name in names] == [200, 200]
    assert not any(map(caches_on, replicas.values()))


def test_a_named_caches_changes_are_on_every_replica_when_the_client_is_told(stage, replicas):
    key = bearer("acme-key")
    made = make_cache(stage)
    assert [caches_on(server) for server in replicas.values()] == [{made["name"]: made}] * 2
    changed = stage.http.patch(f"/v1/{made['name']}", json={"ttl": "7200s"}, headers=key).json()
    assert changed["expireTime"] > made["expireTime"]
    assert [caches_on(server) for server in replicas.values()] == [{made["name"]: changed}] * 2
    assert stage.http.get(f"/v1/{made['name']}", headers=bearer("other-key")).status_code == 404
    record = f"/radixkv/holdings/record?kind=named&name={made['name']}"
    assert replicas["a"].http.get(record, headers=key).status_code == 403
    replicas["b"].post("/radixkv/invalidate", {"tenant": "acme"})
    eventually(lambda: not caches_on(replicas["a"]))


def test_a_client_that_leaves_frees_its_replica(stage):
    sampling = {"max_new_tokens": 2000, "ignore_eos": True}
    body = {"input_ids": [5, 6, 7], "sampling_params": sampling, "stream": True}
    with stage.http.stream("POST", "/generate", json=body) as reply:
        next(reply.iter_raw())
    eventually(lambda: not any(host["running"] for host in stage.hosts().values()))
    eventually(lambda: stage.http.post("/flush_cache").is_success)  # refused while anything runs


def test_the_commands_see_the_whole_stage(cli, stage, replicas):
    found = cli("probe", stage.url, "--json")
    assert (found["server"], found["tiers"]) == ("radixkv", ["gpu", "host-memory", "nvme"])
    assert all(found["supports"].values())
    assert (found["prefix"]["reused"], found["prefix"]["cache_salt_isolates"]) == (True, True)
    stage.generate(fresh_ids(64))
    release = replicas["a"].stats()["engine"]["release"]
    assert cli("hosts", stage.url).count(release) == 2
    assert "Summed over 2 of 2 hosts" in cli("metrics", stage.url)


def test_draining_a_crash_and_a_return_as_another_release_with_no_state(cli, stage, replicas, tmp_path):
    ids = fresh_ids(257)
    home = stage.generate(ids)[0]
    other = "ab".replace(home, "")
    stage.post("/radixkv/drain", {"draining": True}, ADMIN, on=home)
    eventually(lambda: "draining" in stage.states())
    assert stage.generate(ids) == (other, 0)
    stage.post("/radixkv/drain", {"draining": False}, ADMIN, on=home)
    eventually(lambda: "draining" not in stage.states())
    mine = compute_on(replicas[home])
    eventually(lambda: stage.hosts()[home]["known_blocks"]["nvme"] == 32)
    cache = make_cache(stage)
    chat = {
        "messages": [{"role": "user", "content": "the"}],
        "max_tokens": 1,
        "cached_content": cache["name"],
    }

    with ThreadPoolExecutor(4) as clients:
        answers = [clients.submit(stage.generate, fresh_ids(300)) for _ in range(12)]
        replicas[home].kill()
    lost = [answer.exception().response.status_code for answer in answers if answer.exception()]
    assert lost == [502] * min(len(lost), 4)  # only those that it had
    eventually(lambda: "down" in stage.states())
    stage.post("/v1/chat/completions", chat)
    pin = stage.http.put("/radixkv/pins/p", json={"input_ids": fresh_ids(64), "tenant": "acme"})
    assert (pin.status_code, pin.json()["later"]) == (200, [home])
    changes = {"kv-cache": {"eviction": "lru"}, "state": str(tmp_path)}
    replicas[home].restart(changes, crash=True, keep_port=True)
    eventually(lambda: stage.states() == ["ready", "ready"])
    eventually(lambda: [pin["tokens"] for pin in replicas[home].get("/radixkv/pins")["pins"]] == [64])
    eventually(lambda: caches_on(replicas[home]) == {cache["name"]: cache})
    eventually(lambda: stage.hosts()[home]["known_blocks"]["nvme"] >= 32)
    assert stage.generate(mine) == (home, 256)
    releases = {host["release"] for host in stage.hosts().values()}
    assert len(releases) == 2
    assert all(release in cli("metrics", stage.url) for release in releases)
    assert replicas[other].stop() == 0  # the router's open stream does not hold it up
