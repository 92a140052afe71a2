"""A stage of two replicas with everything on, under reloads, restarts, kills and aborts.

RADIXKV_SOAK_S=1800 makes it a full soak, and RADIXKV_SOAK_CLIENTS sets the load. Add -s to see the figures.
"""

import itertools
import json
import os
import random
import sqlite3
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from radixkv.harness import remote_server, seeded, warm
from radixkv.harness.route_rig import running
from radixkv.harness.server import free_port, merged
from tests.live import AT_REST, bearer, fresh_text
from tests.waiting import eventually

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED),
]

SECONDS = float(os.environ.get("RADIXKV_SOAK_S", "0"))
CLIENTS = int(os.environ.get("RADIXKV_SOAK_CLIENTS", "4"))
PAUSE_S = 0.4  # on average, between a client's requests
ADMIN = "admin-key"
REPLICAS = ("replica-0", "replica-1")
TENANTS = {
    "acme": {"quota": {"nvme": "3072 tokens"}, "reserved": {"gpu": "128 tokens"}, "weight": 2},
    "brief": {"ttl": "20s"},
    "private": {"memory-only": True},
    "limited": {"concurrent-requests": 1, "tokens-per-minute": 2000},
}
CASES = [(family, blocks) for family in range(12) for blocks in (4, 14)]
DOCUMENTS = [fresh_text(100) for _ in range(3)]
QUESTION = {"role": "user", "content": "the river"}


def prompt(family, blocks):
    return seeded.prompt(family % 3, 40) + seeded.prompt(100 + family, 16 * blocks)


def three_ports():
    """The first of three free ports in a row."""
    while (port := free_port()) + 1 != free_port() or port + 2 != free_port():
        pass
    return port


def settings(folder, remote, chat_flags, edition):
    """Each edition has other prices, another quota, another pin and another guest."""
    tenants = {name: {"api-keys": [f"{name}-key"], **own} for name, own in TENANTS.items()}
    tenants["acme"]["quota"] = {"nvme": f"{3072 - 512 * (edition % 2)} tokens"}
    tenants["guest"] = {"api-keys": [f"guest-key-{edition}"]}
    own = folder / "${RADIXKV_REPLICA}"
    cache = {
        "tiers": ["gpu", "host-memory", "nvme", "remote"],
        "restore": "always",
        "gpu": {"size": "1536 tokens"},
        "host-memory": {"size": "2048 tokens"},
        "nvme": {"size": "4096 tokens", "path": f"{own}/kv", "drive-writes-per-day": "unlimited"},
        "remote": remote.settings,
        "log": f"{own}/decisions.jsonl",
    }
    everything = {
        "port": "${RADIXKV_PORT}",
        "state": f"{own}/state",
        "sglang": chat_flags | {"admin-api-key": ADMIN, "chunked-prefill-size": 128},
        "kv-cache": cache,
        "tenants": tenants,
        "prices": {"input": 1 + edition % 3, "cached-input": 0.1, "output": 4, "storage": 1},
        "pins": {"prompts": {"file": {"system": DOCUMENTS[edition % 2], "tenant": "acme"}}},
    }
    return merged(seeded.settings(), everything)


class Refused(Exception):
    """The tenant's limit was reached."""


class Soak:
    """The clients' and the operator's acts, and a record of what the clients were told."""

    def __init__(self, service, folder, write):
        self.service, self.folder, self.write = service, folder, write
        self.http = httpx.Client(base_url=service.url, timeout=120, trust_env=False)
        self.told = {}  # by request id: the tenant, and the prompt's, read and output tokens
        self.untold = set()  # requests that may be billed, but whose answers have no usage
        self.failures, self.kills = [], []  # each with its start and end
        self.counts, self.editions = Counter(), itertools.count(1)
        self.stopped = threading.Event()

    def call(self, method, path, tenant="admin", on=None, **options):
        headers = bearer(f"{tenant}-key") | ({"x-radixkv-replica": on} if on else {})
        reply = self.http.request(method, path, headers=headers, **options)
        if tenant == "limited" and reply.status_code == 429:
            assert int(reply.headers["retry-after"]) >= 1
            raise Refused
        if reply.status_code == 502:
            reply.raise_for_status()
        assert reply.is_success, (path, reply.status_code, reply.text)
        return reply

    def note(self, reply, tenant, *tokens):
        self.told[reply.headers["x-radixkv-request-id"]] = (tenant, *tokens)

    def generate(self, tenant, case, tokens=1, **fields):
        """The first token's log-probability."""
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt(*case), "sampling_params": sampling, "return_logprob": True, **fields}
        reply = self.call("POST", "/generate", tenant, json=body)
        last = reply.text.split("data: ")[-2] if fields.get("stream") else reply.text
        meta = json.loads(last)["meta_info"]
        self.note(reply, tenant, meta["prompt_tokens"], meta["cached_tokens"], meta["completion_tokens"])
        assert meta["completion_tokens"] == tokens
        return meta["output_token_logprobs"][0][0]

    def chat(self, tenant, *messages, **fields):
        body = {"model": "m", "messages": [*messages, QUESTION], "max_tokens": 1, "temperature": 0}
        reply = self.call("POST", "/v1/chat/completions", tenant, json=body | {"logprobs": True} | fields)
        usage, [choice] = reply.json()["usage"], reply.json()["choices"]
        read = usage["prompt_tokens_details"]["cached_tokens"]
        self.note(reply, tenant, usage["prompt_tokens"], read, usage["completion_tokens"])
        return choice["logprobs"]["content"][0]["logprob"]

    def make_cache(self, tenant, document, ttl_s):
        body = {"model": "m", "systemInstruction": {"parts": [{"text": document}]}, "ttl": f"{ttl_s}s"}
        reply = self.call("POST", "/v1/cachedContents", tenant, json=body)
        self.untold.add(reply.headers.get("x-radixkv-request-id"))
        return reply.json()["name"]

    def abort(self, tenant, case, chance):
        ids = prompt(*case) + seeded.prompt(chance.getrandbits(32), 50)
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
        headers = bearer(f"{tenant}-key")
        with self.http.stream("POST", "/generate", json=body | {"stream": True}, headers=headers) as reply:
            self.untold.add(reply.raise_for_status().headers["x-radixkv-request-id"])

    def learn_answers(self):
        """Each prompt's answer from a cold prefill: the salt keeps these apart from all else."""
        self.right = {case: self.generate("brief", case, cache_salt=str(case)) for case in CASES}
        for document in DOCUMENTS:
            system = {"role": "system", "content": document}
            self.right[document] = self.chat("brief", system, cache_salt=document)
        self.lasting = self.make_cache("acme", DOCUMENTS[2], 86_400)

    def act(self, chance):
        """Does one thing that a client might, checks the answer, and returns what it was."""
        kinds = {"generate": 10, "limited": 3, "abort": 2, "pinned": 1, "lasting cache": 1, "brief cache": 1}
        [kind] = chance.choices(list(kinds), list(kinds.values()))
        tenant = "limited" if kind == "limited" else chance.choice(["acme", "acme", "brief", "private"])
        case, document = chance.choice(CASES), chance.choice(DOCUMENTS[:2])
        if kind == "abort":
            self.abort(tenant, case, chance)
            return kind
        if kind == "pinned":
            case, answer = document, self.chat("acme", {"role": "system", "content": document})
        elif kind == "lasting cache":
            case, answer = DOCUMENTS[2], self.chat("acme", cached_content=self.lasting)
        elif kind == "brief cache":
            name = self.make_cache(tenant, document, 120)
            case, answer = document, self.chat(tenant, cached_content=name)
            self.call("DELETE", f"/v1/{name}", tenant)
            assert self.http.get(f"/v1/{name}", headers=bearer(f"{tenant}-key")).status_code in (404, 502)
        else:
            answer = self.generate(tenant, case, chance.choice([1, 4, 12]), stream=chance.random() < 0.5)
        assert answer == pytest.approx(self.right[case], abs=1e-3), (kind, tenant)
        return kind

    def client(self, seed):
        chance = random.Random(seed)
        try:
            while not self.stopped.wait(2 * PAUSE_S * chance.random()):
                start_s = time.monotonic()
                try:
                    self.counts.update([self.act(chance)])
                except Refused:
                    self.counts.update(["refused"])
                except httpx.HTTPError as error:
                    self.failures.append((start_s, time.monotonic(), error))
        finally:
            self.stopped.set()

    def states(self):
        return [host["state"] for host in self.call("GET", "/radixkv/stats").json()["hosts"]]

    def launcher(self, replica):
        return psutil.Process(int((self.folder / f"{replica}.pid").read_text()))

    def resident_mib(self):
        """The router's, and each replica's."""
        families = [[psutil.Process(self.service.process.pid)]]
        families += [self.launcher(replica).children(recursive=True) for replica in REPLICAS]
        return [sum(process.memory_info().rss for process in family) >> 20 for family in families]

    def reload_until(self, end_s):
        while not self.stopped.is_set():
            self.write(edition := next(self.editions))
            self.call("POST", "/radixkv/reload")
            for key, status in ((edition, 200), (edition - 1, 401)):
                assert self.http.get("/v1/models", headers=bearer(f"guest-key-{key}")).status_code == status
            self.counts.update(["reload"])
            self.stopped.wait(min(max(end_s - time.monotonic(), 1), 10))
            if time.monotonic() > end_s:
                return

    def restart_in_turn(self):
        before = [self.launcher(replica) for replica in REPLICAS]
        self.call("PATCH", "/radixkv/replicas", json={"restart": []}, timeout=900)
        assert not any(launcher.is_running() for launcher in before)
        self.counts.update(["restart in turn"])

    def kill(self, replica):
        """Kills a replica. It must come back by itself, and learn of what was done in the meantime."""
        doomed, start_s = self.make_cache("acme", DOCUMENTS[0], 600), time.monotonic()
        self.launcher(replica).kill()
        eventually(lambda: "down" in self.states())
        self.kills.append((start_s, time.monotonic()))
        old, new = (f"api-{len(self.kills) + step}" for step in (-1, 0))
        self.call("DELETE", f"/v1/{doomed}", "acme")
        self.call("DELETE", f"/radixkv/pins/{old}")
        self.pin(new)
        eventually(lambda: self.states() == ["ready", "ready"], 600, 0.5)
        eventually(lambda: self.pins(replica) == {new, "file"}, pause_s=0.2)
        assert self.http.get(f"/v1/{doomed}", headers=bearer("acme-key")).status_code == 404

    def pin(self, name):
        body = {"input_ids": prompt(0, 4), "tenant": "acme", "tier": "host-memory"}
        self.call("PUT", f"/radixkv/pins/{name}", json=body)

    def pins(self, replica):
        return {
            pin["name"]
            for pin in self.call("GET", "/radixkv/pins", on=replica).json()["pins"]
            if pin["tokens"]
        }

    def hit_tokens(self):
        by_tier = Counter()
        for path in self.folder.glob("*/decisions.jsonl*"):
            for line in path.read_bytes().split(b"\n")[:-1]:
                by_tier.update(json.loads(line)["tiers"])
        return by_tier

    def ledger(self):
        """Both replicas' rows, as (id, kind, tenant, prompt, read and output tokens)."""
        written = "written_5m_tokens + written_1h_tokens"
        query = f"""SELECT id, kind, tenant, uncached_tokens + read_tokens + {written}, read_tokens,
            output_tokens FROM usage"""
        for path in self.folder.glob("*/state/ledger.sqlite"):
            with closing(sqlite3.connect(path)) as connection:
                yield from connection.execute(query)


@pytest.fixture
def soak(tmp_path, chat_flags):
    file = tmp_path / "stage.yaml"
    options = ["--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"]
    with remote_server.RemoteServer(tmp_path / "remote", options=options) as remote:

        def write(edition):
            file.write_text(yaml.safe_dump(settings(tmp_path, remote, chat_flags, edition)))

        write(0)
        command = [sys.executable, str(Path(__file__).with_name("warm_stage.py")), str(file)]
        with running(command, warm.ENVIRONMENT | {"OMP_NUM_THREADS": "1"}, port=three_ports()) as service:
            soak = Soak(service, tmp_path, write)
            with soak.http:
                eventually(lambda: soak.states() == ["ready", "ready"], 600, 0.2)
                yield soak


def test_a_stage_serves_rightly_and_bills_what_it_told_through_every_change(soak):
    soak.learn_answers()
    soak.pin("api-0")
    start_s, rounds = time.monotonic(), 1 + int(SECONDS // 600)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(soak.client, seed) for seed in range(CLIENTS)]
        try:
            # Restarts take the first third. A leak shows only in processes that then keep running.
            for number in range(rounds):
                soak.reload_until(start_s + SECONDS / 3 * (number + 0.5) / rounds)
                soak.restart_in_turn()
                soak.kill(REPLICAS[number % 2])
            left_s = max(start_s + SECONDS - time.monotonic(), 0)
            resident_mib = []
            for _ in range(4):
                soak.reload_until(time.monotonic() + left_s / 4)
                resident_mib.append(soak.resident_mib())
            eventually(lambda: len(+soak.hit_tokens()) == 4 or soak.stopped.is_set(), 120, 1)  # every tier
        finally:
            soak.stopped.set()
            for client in clients:
                client.result()

    for replica in REPLICAS:
        eventually(lambda on=replica: soak.call("POST", "/radixkv/check", on=on).json() == AT_REST)
    stats, rows = soak.call("GET", "/radixkv/stats").json(), list(soak.ledger())
    print(f"\n{time.monotonic() - start_s:.0f} s: {dict(soak.counts)}, {len(soak.kills)} kills")
    print(f"{len(soak.told)} answers, {len(rows)} ledger rows, {len(soak.failures)} requests lost in kills")
    print(f"tokens hit: {dict(soak.hit_tokens())}")
    print(f"MiB of the router and each replica, by quarter: {resident_mib}")

    # Only a request that was in a replica as it was killed may fail.
    assert [f for f in soak.failures if not any(f[0] <= end and f[1] >= at for at, end in soak.kills)] == []
    assert len({row[0] for row in rows}) == len(rows), "two replicas billed one thing"
    assert {row[0]: row[2:] for row in rows if row[0] in soak.told and row[1] == "answered"} == soak.told
    known = soak.told.keys() | soak.untold
    strangers = [row for row in rows if row[1] != "storage" and row[0] not in known]
    assert len(strangers) <= len(soak.failures), strangers
    bill, own = soak.call("GET", "/v1/usage", "acme").json()["total"], [r for r in rows if r[2] == "acme"]
    assert [bill["read_tokens"], bill["output_tokens"]] == [sum(row[n] for row in own) for n in (4, 5)]
    assert {"aborted", "storage"} <= {row[1] for row in rows}
    assert stats["misses"]["corrupt"] == stats["engine"]["observer_errors"] == 0
    assert not [path for path in soak.folder.glob("*.log") if "Traceback" in path.read_text()]
    router_mib, *replicas_mib = (last - first for first, *_, last in zip(*resident_mib, strict=True))
    assert router_mib < 20
    assert max(replicas_mib) < 50
