"""A prefill and a decode replica, with tenants, joined by Mooncake over TCP, beside a plain server."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from radixkv.config import roles
from radixkv.engine.cuda import has_gpu
from radixkv.harness import remote_server, seeded
from radixkv.harness.route_rig import routed
from radixkv.harness.server import free_port
from radixkv.harness.walk import served_by
from radixkv.tenancy import ledger
from tests.programs import MOONCAKE_LIBRARIES, needs

pytestmark = [
    pytest.mark.server,
    needs("ss", *MOONCAKE_LIBRARIES),
    pytest.mark.skipif(has_gpu() or not find_spec("mooncake"), reason="needs Mooncake, and no GPU"),
    pytest.mark.skipif(not remote_server.program(), reason=remote_server.NOT_INSTALLED),
]

ADMIN = "the-admin-key"
TENANTS = {name: {"api-keys": [f"key-of-{name}"]} for name in ("acme", "bolt", "cask")}
AT_REST = {"ok": True, "transfers": 0, "leaked_tokens": 0, "locked_tokens": 0}


class Replicas:
    def __init__(self, serve, remote):
        self.bootstrap_port = free_port()
        flags = {"admin-api-key": ADMIN, "chunked-prefill-size": 192}
        prefill = {"disaggregation-mode": "prefill", "disaggregation-bootstrap-port": self.bootstrap_port}
        shared = {"remote": remote.settings | {"timeout-s": 60}}
        self.decode = serve(
            shared | {"tiers": ["gpu", "host-memory", "remote"]},
            sglang=flags | {"disaggregation-mode": "decode"},
            tenants=TENANTS,
            env={"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"},
            wait=False,
        )
        tiers = {"tiers": ["gpu", "host-memory", "nvme", "remote"]}
        self.prefill = serve(shared | tiers, sglang=flags | prefill, tenants=TENANTS, wait=False)
        self.plain = serve({"mode": "off"}, wait=False)
        for server in (self.prefill, self.decode, self.plain):
            server.wait_until_ready()

    def pairing(self, key=ADMIN):
        return roles.paired_headers("127.0.0.1", self.bootstrap_port, key)

    def paired(self, body, tenant="acme"):
        headers = self.pairing()
        with ThreadPoolExecutor() as pool:
            computed = pool.submit(send, self.prefill, body, tenant, headers)
            answer = send(self.decode, body, tenant, headers)
        assert computed.result().is_success, computed.result().text
        return answer

    def alone(self, body, tenant="acme"):
        return send(self.decode, body, tenant)

    def cached(self, answer, body):
        """The answer's cached tokens, once it has been found equal to the plain server's."""
        assert answer.is_success, answer.text
        assert_same(answer.json(), self.plain.post("/generate", body))
        return answer.json()["meta_info"]["cached_tokens"]


@pytest.fixture(scope="module")
def replicas(serve_module, tmp_path_factory):
    with remote_server.RemoteServer(tmp_path_factory.mktemp("remote")) as remote:
        yield Replicas(serve_module, remote)


def send(server, body, tenant, headers=None):
    headers = {"authorization": f"Bearer key-of-{tenant}"} | (headers or {})
    return server.http.post("/generate", json=body, headers=headers, timeout=60)


def ask(ids, new_tokens=6, **sampling):
    sampling |= {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": ids, "sampling_params": sampling, "return_logprob": True}


def assert_same(answer, reference):
    ours, theirs = (
        [row[0] for row in it["meta_info"]["output_token_logprobs"]] for it in (answer, reference)
    )
    assert answer["output_ids"] == reference["output_ids"]
    assert ours == pytest.approx(theirs, abs=1e-3)


def soon(condition):
    return any(condition(attempt) or time.sleep(0.2) for attempt in range(200))


def tiers(server, answer):
    return served_by(server, answer.headers["x-radixkv-request-id"])


def test_a_pair_answers_as_one_server_does_and_skips_the_prefill_that_is_cached(replicas):
    body = ask(seeded.prompt(0, 515))
    assert replicas.cached(replicas.paired(body), body) == 0
    for above, tier in ((None, "gpu"), ("gpu", "host-memory"), ("host-memory", "nvme")):
        if above:
            replicas.prefill.evict(above)
            replicas.decode.evict(above)
        answer = replicas.paired(body)
        assert replicas.cached(answer, body) == 512
        assert tiers(replicas.decode, answer) == {tier: 512}


def test_a_decode_replica_takes_the_next_turn_alone_from_any_tier(replicas):
    talk = seeded.prompt(1, 500)
    talk += replicas.paired(ask(talk, 20)).json()["output_ids"]
    requests = replicas.prefill.stats()["requests"]
    for turn, (above, tier) in enumerate(((None, "gpu"), ("gpu", "host-memory"), ("host-memory", "remote"))):
        held = (len(talk) - 1) // 16 * 16
        if above:
            replicas.decode.evict(above)
        body = ask(talk + seeded.prompt(10 + turn, 40))
        assert not roles.needs_prefill(len(body["input_ids"]), held)
        answer = replicas.alone(body)
        assert replicas.cached(answer, body) == held
        assert tiers(replicas.decode, answer) == {tier: held}
        talk = body["input_ids"] + answer.json()["output_ids"]
    assert replicas.prefill.stats()["requests"] == requests

    # Only the decode replica has computed these turns, and the prefill replica need not do so again.
    replicas.decode.evict("host-memory")
    replicas.prefill.evict("host-memory")
    body = ask(talk + seeded.prompt(19, 300))
    answer = replicas.paired(body)
    assert replicas.cached(answer, body) == (len(talk) - 1) // 16 * 16
    assert tiers(replicas.decode, answer) == {"nvme": 496, "remote": (len(talk) - 1) // 16 * 16 - 496}


def test_the_router_pairs_a_new_prompt_and_sends_its_next_turn_to_the_decode_replica_alone(replicas):
    with routed([replicas.prefill.url, replicas.decode.url], ADMIN) as router:

        def through(body):
            headers = {"authorization": "Bearer key-of-acme"}
            return httpx.post(
                f"{router.url}/generate", json=body, headers=headers, trust_env=False, timeout=60
            )

        def was_paired(ids):
            before, body = replicas.prefill.stats()["requests"], ask(ids)
            replicas.cached(through(body), body)
            return replicas.prefill.stats()["requests"] > before

        # The router hears of replicas, and of their blocks, a moment late.
        assert soon(lambda attempt: was_paired(seeded.prompt(200 + attempt, 300)))
        assert soon(lambda attempt: not was_paired(seeded.prompt(200, 300) + seeded.prompt(attempt, 20)))


def test_samples_and_batches_are_paired_prompt_by_prompt(replicas):
    prompts = [seeded.prompt(seed, 70) for seed in (2, 3, 2)]
    for body in (ask(prompts[0], n=2), ask(prompts), ask(prompts[:2], 1)):
        answers, references = replicas.paired(body).json(), replicas.plain.post("/generate", body)
        for answer, reference in zip(answers, references, strict=True):
            assert_same(answer, reference)


def test_paired_and_lone_requests_share_a_full_decode_replica(replicas):
    bodies = [ask(seeded.prompt(20 + seed % 3, 100) + seeded.prompt(30 + seed, 250), 12) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        ways = [replicas.paired, replicas.alone] * 4
        answers = list(pool.map(lambda way, body: way(body), ways, bodies))
    for answer, body in zip(answers, bodies, strict=True):
        replicas.cached(answer, body)
    assert sum(answer.json()["meta_info"]["num_retractions"] for answer in answers) > 0


def test_aborts_leave_nothing_held(replicas):
    with ThreadPoolExecutor(8) as pool:
        # More than the pool holds, so that some are still queued. The last two never get a partner.
        waiting = [pool.submit(replicas.alone, ask(seeded.prompt(50 + n, 900), 900)) for n in range(4)]
        for server in (replicas.prefill, replicas.decode):
            waiting.append(pool.submit(send, server, ask(seeded.prompt(60, 99)), "acme", replicas.pairing()))
        time.sleep(0.5)
        while not all(future.done() for future in waiting):
            for server in (replicas.prefill, replicas.decode):
                server.post("/abort_request", {"abort_all": True})
            time.sleep(0.1)
    body = ask(seeded.prompt(61, 40))
    replicas.cached(replicas.paired(body), body)
    for server in (replicas.prefill, replicas.decode):
        assert soon(lambda _, server=server: server.check() == AT_REST), server.check()
        assert server.stats()["engine"]["observer_errors"] == 0


def test_tenants_stay_apart_and_each_request_is_billed_once(replicas):
    body = ask(seeded.prompt(4, 259))
    replicas.paired(body, "bolt")
    assert replicas.cached(replicas.paired(body, "cask"), body) == 0
    assert replicas.cached(replicas.paired(body, "cask"), body) == 256
    other = ask(seeded.prompt(5, 259))
    replicas.paired(other, "bolt")
    assert replicas.cached(replicas.alone(other, "cask"), other) == 0

    files = [file for it in (replicas.prefill, replicas.decode) for file in Path(it.folder).glob("state/*")]
    ledgers = [file for file in files if file.name == ledger.FILE_NAME]
    [bill] = [group for file in ledgers for group in ledger.read(file) if group.tenant == "cask"]
    assert (bill.rows, bill.usage.read_tokens, bill.usage.output_tokens) == (3, 256, 18)
    assert bill.usage.uncached_tokens == 3 * 259 - 256


def test_a_prompt_that_is_invalidated_on_its_way_is_not_kept(replicas):
    body, headers = ask(seeded.prompt(7, 99)), replicas.pairing()

    def waiting():
        return replicas.decode.get("/v1/loads")["loads"][0]["num_waiting_reqs"]

    assert soon(lambda _: waiting() == 0)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(send, replicas.decode, body, "bolt", headers)
        assert soon(lambda _: waiting() == 1)
        replicas.decode.post("/radixkv/invalidate", {"tenant": "bolt"})
        send(replicas.prefill, body, "bolt", headers | {"x-radixkv-memory-only": "true"})
    replicas.cached(answer.result(), body)
    assert replicas.cached(replicas.alone(body, "bolt"), body) == 0


def test_only_the_admin_names_a_partner(replicas):
    body = ask(seeded.prompt(6, 40))
    for key in (None, "key-of-acme"):
        assert send(replicas.decode, body, "acme", replicas.pairing(key)).status_code == 403
    garbled = send(replicas.decode, body, "acme", replicas.pairing() | {roles.PAIR_HEADER: "nonsense"})
    assert (garbled.status_code, "must be a nonce" in garbled.text) == (400, True)

    named = body | {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": replicas.bootstrap_port,
        "bootstrap_room": 7,
    }
    assert replicas.cached(replicas.alone(named), body) == 0, "it waited for no partner"
    refused = send(replicas.prefill, named, "acme")
    assert (refused.status_code, "this is a prefill replica" in refused.text) == (400, True)
    echo = send(replicas.decode, body | {"logprob_start_len": 0}, "acme", replicas.pairing())
    assert (echo.status_code, "no logprobs for the prompt" in echo.text) == (400, True)


def test_nothing_listens_beyond_the_host(replicas):
    pids = [process.pid for server in (replicas.prefill, replicas.decode) for process in server.processes()]
    table = subprocess.check_output(["ss", "-Hlnptu"], text=True)
    ours = [line.split()[4] for line in table.splitlines() if any(f"pid={pid}," in line for pid in pids)]
    assert f"127.0.0.1:{replicas.bootstrap_port}" in ours
    assert [
        address for address in ours if not address.startswith("127.0.0.1:") and "%lo:" not in address
    ] == []
