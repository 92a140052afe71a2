"""The router between a client and servers that misbehave."""

import asyncio
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from radixkv.config import roles
from radixkv.core import wire
from radixkv.harness.route_rig import routed
from radixkv.stage import hosts
from radixkv.stage.proxy import Canary
from tests.waiting import eventually

PROMPT = list(range(100, 1124))


def send(router, ids=PROMPT, key=None, **fields):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return router.post("/generate", json={"input_ids": ids, **fields}, headers=headers)


def chosen(reply):
    return reply.headers["x-radixkv-replica"]


def tokens_to_compute(stub):
    """What the router expected of the last request that it sent to this stub."""
    return int(stub.seen[-1][0].headers[wire.TICKET_HEADER].split()[1])


def answering(status=200, body=None):
    async def answer(request):
        return web.json_response(body, status=status)

    return answer


async def breaking_off(request):
    request.transport.close()
    return web.Response()


async def begin_stream(request, first=b""):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    await stream.write(first)
    return stream


@pytest.fixture
def a(rig):
    """It holds PROMPT, so it is asked first."""
    a = rig.stub("a")
    a.hold(PROMPT)
    return a


@pytest.fixture
def b(rig):
    return rig.stub("b")


@pytest.fixture
def router(rig, a, b):
    return rig.router(b, a)


def test_bodies_keys_paths_and_replies_cross_untouched(router, a, b):
    async def answer(request):
        headers = [("content-encoding", "gzip"), ("set-cookie", "x=1"), ("set-cookie", "y=2")]
        return web.Response(status=418, body=gzip.compress(b"tea"), headers=headers)

    a.answer = b.answer = answer
    body = (
        b'{ "messages" : [{"role":"user","content":[{"type":"text","text":"\\u00e9","cache_control":{}}]}] }'
    )
    own = {"x-api-key": "k1", "authorization": "Bearer k2", "anthropic-version": "2023-06-01"}
    forged = {wire.TICKET_HEADER: "1 1", roles.PAIR_HEADER: "n 1 host"}
    reply = router.post("/v1/messages?beta=a%2Fb", content=body, headers=own | forged)
    assert (reply.status_code, reply.text, reply.headers.get_list("set-cookie")) == (
        418,
        "tea",
        ["x=1", "y=2"],
    )
    [(request, received)] = a.seen + b.seen
    assert (received, request.raw_path) == (body, "/v1/messages?beta=a%2Fb")
    assert own.items() <= {name.lower(): value for name, value in request.headers.items()}.items()
    assert request.headers[wire.TICKET_HEADER] != "1 1"
    assert roles.PAIR_HEADER not in request.headers
    assert "content-type" not in request.headers


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff{",
        b"[" * 5000,
        b"[1]",
        b'{"input_ids": [-1, 99999999999999999999, "x"]}',
        b'{"input_ids": [18446744073709551615]}',
        b'{"input_ids": [[1], [2]], "cache_salt": ["a", "b"]}',
        b'{"messages": [1, {"content": [2]}], "tools": 3}',
        b'{"messages": [{"role": "user", "content": "a"}], "timestamp": [], "cached_content": 7}',
        b'{"messages": [{"role": "user", "content": [{"a": ' + b"[" * 600 + b"]" * 600 + b"}]}]}",
    ],
    ids=lambda body: ascii(body[:24]),
)
def test_a_body_that_the_router_cannot_read_is_left_for_the_replica_to_judge(rig, b, body):
    router = rig.router(b, canary=Canary("new", 0.5))
    for path in ("/v1/chat/completions", "/v1/responses"):
        assert router.post(path, content=body).json() == {"from": "b"}
        assert b.seen.pop()[1] == body


def test_a_key_that_is_not_text_is_left_for_the_replica_too(router):
    headers = {b"x-api-key": b"caf\xe9", b"x-radixkv-conversation-id": b"\xff"}
    assert router.post("/generate", json={"input_ids": PROMPT}, headers=headers).status_code == 200
    assert router.get("/metrics", headers=headers).status_code == 401


def test_a_large_body_is_refused_in_the_apis_own_shape(rig, b):
    router = rig.router(b, most_body_bytes=1024)
    declared = router.post("/v1/messages", content=b"x" * 1025)
    chunked = router.post("/v1/chat/completions", content=iter([b"x" * 600] * 2))
    assert (declared.status_code, declared.json()["type"], chunked.status_code) == (413, "error", 413)
    assert "1 KiB" in chunked.json()["error"]["message"]
    assert not b.seen


def test_a_key_reaches_only_its_own_blocks(rig, a, b):
    a.hold(PROMPT, key="acme")
    router = rig.router(b, a)
    assert chosen(send(router, key="acme")) == "a"
    assert chosen(send(router, key="other")) == "b"


def test_a_stream_is_passed_on_piece_by_piece_and_ends_when_the_client_leaves(router, a):
    ended = threading.Event()

    async def answer(request):
        await begin_stream(request, b"data: 1\n\n")
        try:
            await asyncio.Future()
        finally:
            ended.set()

    a.answer = answer
    with router.stream("POST", "/generate", json={"input_ids": PROMPT}) as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == b"data: 1\n\n"
        assert router.hosts["a"].running > 0
    assert ended.wait(60)
    eventually(lambda: router.hosts["a"].running == 0)
    assert router.hosts["a"].failed_total == 0


async def headers_and_no_more(request):
    await begin_stream(request)
    return await breaking_off(request)


@pytest.mark.parametrize("failure", [breaking_off, headers_and_no_more, answering(503)])
def test_a_living_replicas_failure_before_the_first_byte_is_hidden(router, a, failure):
    a.answer = failure
    assert send(router).json() == {"from": "b"}
    assert len(a.seen) == 1


def test_a_replicas_lookahead_and_resume_points_decide_what_it_holds(rig):
    stubs = [rig.stub(name, keying=name, lookahead_tokens=1, needs_points=True) for name in "ab"]
    stubs[0].hold(PROMPT)
    stubs[1].hold(PROMPT[:513], point=True)
    router = rig.router(*stubs)
    assert chosen(send(router)) == "b"
    assert tokens_to_compute(stubs[1]) == 512


def test_prompts_with_different_images_do_not_look_alike(rig, a):
    router, expected = rig.router(a), []
    for image in ("one", "two", "one"):
        send(router, image_data=[image])
        expected.append(tokens_to_compute(a))
    assert expected == [1024, 1024, 0]


def test_a_failure_after_the_first_byte_is_neither_retried_nor_passed_off_as_an_end(router, a, b):
    async def answer(request):
        await begin_stream(request, b"data: 1\n\n")
        await asyncio.to_thread(received.wait)
        return await breaking_off(request)

    a.answer, received = answer, threading.Event()
    with router.stream("POST", "/generate", json={"input_ids": PROMPT}) as reply:
        received.set()
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()
    assert not b.seen


@pytest.mark.parametrize("path", ["/generate", "/v1/responses/resp_1/cancel", "/v1/cachedContents/c1"])
@pytest.mark.parametrize("death", ["the scheduler", "every process"])
def test_a_request_that_a_replica_died_with_goes_to_no_other(rig, path, death):
    stubs = [rig.stub(name) for name in "abc"]
    for stub in stubs:

        async def die(request, stub=stub):
            stub.healthy = False
            if death == "every process":
                await asyncio.to_thread(stub.stop)
            return await breaking_off(request)

        stub.answer = die
    router = rig.router(*stubs)
    reply = router.post(path, json={"input_ids": PROMPT}, headers={"x-request-id": "mine"})
    assert (reply.status_code, reply.headers["x-request-id"]) == (502, "mine")
    assert "not sent again" in reply.text
    assert sum(len(stub.seen) for stub in stubs) == 1


def test_a_request_that_never_reached_a_dead_replica_goes_to_another(router, rig, a):
    rig.run(next(iter(a._runner.sites)).stop())  # its reports go on, so the router still chooses it
    assert send(router).json() == {"from": "b"}
    assert router.hosts["a"].failed_total == 1


def test_a_tenants_limit_is_passed_on_and_not_got_round(router, a, b):
    async def answer(request):
        return web.Response(status=429, headers={"retry-after": "7"})

    a.answer = answer
    reply = send(router)
    assert (reply.status_code, reply.headers["retry-after"], b.seen) == (429, "7", [])


def test_a_request_whose_connection_breaks_everywhere_is_tried_on_three(rig):
    stubs = [rig.stub(name) for name in "abcd"]
    for stub in stubs:
        stub.answer = breaking_off
    router = rig.router(*stubs)
    assert send(router).status_code == 502
    assert sum(len(stub.seen) for stub in stubs) == 3
    assert not any(host.view.blocks()["guessed"] or host.running for host in router.hosts.values())


def test_a_replicas_own_error_is_the_answer(router, a, b):
    a.answer = answering(500, {"error": "mine"})
    assert send(router).json() == {"error": "mine"}
    assert not b.seen


def test_a_hung_replica_gives_up_its_requests(rig, a, b, monkeypatch):
    async def hang(request):
        a.silent = True
        await asyncio.Future()

    a.answer = hang
    monkeypatch.setattr(hosts, "SILENCE_S", 4)
    router = rig.router(b, a)
    assert (send(router).status_code, b.seen) == (502, [])
    assert "silent" in router.hosts["a"].problem
    assert send(router).json() == {"from": "b"}


def test_draining_and_restarts(router, a, b):
    a.status.state = "draining"
    eventually(lambda: router.hosts["a"].state == "draining")
    assert chosen(send(router)) == "b"
    b.stop()
    eventually(lambda: router.hosts["b"].state == "down")
    assert (router.get("/health").status_code, send(router).status_code) == (503, 503)
    b.start()
    eventually(lambda: router.get("/health").is_success)
    assert not any(router.hosts["b"].view.blocks().values())


def test_a_router_that_is_told_to_stop_first_finishes_its_requests(a):
    async def answer(request):
        stream = await begin_stream(request, b"1")
        await asyncio.to_thread(stopped.wait, 60)
        await stream.write(b"2")
        return stream

    def has_stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(router.url).port))

    a.answer, stopped = answer, threading.Event()
    with routed([f"127.0.0.1:{a.port}"], "admin-key") as router:
        with httpx.stream("POST", f"{router.url}/generate", timeout=60) as reply:
            router.process.terminate()
            eventually(has_stopped_listening)
            stopped.set()
            assert reply.read() == b"12"
        assert router.process.wait(60) == 0


def test_load_from_other_routers_counts_and_our_own_counts_once(rig, router, a):
    release = threading.Event()

    async def answer(request):
        ticket = int(request.headers[wire.TICKET_HEADER].split()[0])
        a.status.requests = [(ticket, 1000), (0, 10**6)]
        await asyncio.to_thread(release.wait)
        return web.Response()

    a.answer = answer
    with ThreadPoolExecutor() as pool:
        pool.submit(send, router, [*PROMPT, 5])
        try:
            eventually(lambda: router.hosts["a"].queued_tokens == 1000 + 10**6)
            assert chosen(send(router)) == "b"
        finally:
            release.set()


def test_commands_reach_every_replica_or_fail(router, a, b):
    reply = router.post("/radixkv/invalidate", json={"tenant": "acme"}, headers=router.admin)
    assert reply.json() == {"replicas": {"a": {"from": "a"}, "b": {"from": "b"}}, "failed": []}
    a.answer = answering(401, {"error": "key"})
    b.stop()
    assert router.post("/flush_cache").json() == {"error": "key"}
    assert "authorization" not in a.seen[-1][0].headers  # the router never lends its own key
    a.answer = answering()
    reply = router.post("/flush_cache", headers=router.admin)
    assert (reply.status_code, reply.json()["failed"]) == (502, ["b"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses/resp_1/cancel", None),
        ("/v1/responses", {"input": "more", "previous_response_id": "resp_1"}),
        ("/v1beta/cachedContents/c1", None),
        ("/v1/cachedContents/c1", None),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}], "cached_content": "c1"}),
    ],
)
def test_what_is_stored_on_one_replica_is_found_there(router, a, b, path, body):
    b.answer = answering(404)
    assert [chosen(router.post(path, json=body)) for _ in range(2)] == ["a", "a"]
    assert len(b.seen) == 1
    a.answer = answering(404)
    assert router.post(path, json=body).status_code == 404
    a.stop()
    assert router.post(path, json=body).status_code == 503


def test_the_lists_of_named_caches_are_merged_into_pages(router, a, b):
    a.answer = answering(200, {"cachedContents": [{"name": "1"}, {"name": "4"}], "nextPageToken": "4"})
    b.answer = answering(200, {"cachedContents": [{"name": "2"}]})
    page = router.get("/v1/cachedContents?pageSize=2").json()
    assert page == {"cachedContents": [{"name": "1"}, {"name": "2"}], "nextPageToken": "2"}


def test_a_replica_that_is_down_or_draining_is_not_asked_for_caches_that_another_has(rig):
    stubs = [rig.stub(name, records={"named": "same"}) for name in "abc"]
    for stub in stubs:
        stub.answer = answering(404)
    router = rig.router(*stubs)
    stubs[0].stop()
    stubs[1].status.state = "draining"
    eventually(lambda: [host.state for host in router.hosts.values()] == ["down", "draining", "ready"])
    eventually(lambda: router.hosts["b"].caught_up and router.hosts["c"].caught_up)
    assert (router.get("/v1/cachedContents/c1").status_code, stubs[1].seen) == (404, [])
    stubs[2].answer = answering(200, {"cachedContents": [{"name": "1"}]})
    assert router.get("/v1/cachedContents").json() == {"cachedContents": [{"name": "1"}]}


def test_a_change_to_a_cache_is_not_confirmed_if_its_replica_dies_before_it_is_copied(rig):
    async def answer(request):
        return await (breaking_off if request.path == wire.RECORD_ROUTE else answering(200, {}))(request)

    stub = rig.stub("a", records={"named": ""})
    stub.answer = answer
    assert rig.router(stub).delete("/v1/cachedContents/c1").status_code == 502


def test_a_tenants_usage_is_never_that_of_only_some_replicas(router, a):
    a.stop()
    reply = router.get("/v1/usage")
    assert (reply.status_code, reply.json()["error"]["message"][:16]) == (502, "a did not answer")


def test_the_routers_own_routes_and_naming_a_replica_need_the_admin_key(router, b):
    named = {"x-radixkv-replica": "b"}
    for path, headers in (("/radixkv/stats", {}), ("/metrics", {}), ("/v1/models", named)):
        assert router.get(path, headers=headers | {"authorization": "Bearer no"}).status_code == 401
    assert 'radixkv_router_ready{host="a"} 1.0' in router.get("/metrics", headers=router.admin).text
    assert router.post("/radixkv/drain", headers=router.admin).status_code == 400
    assert router.post("/radixkv/drain", headers=router.admin | named).json() == {"from": "b"}
    assert router.get("/health", headers=router.admin | {"x-radixkv-replica": "c"}).status_code == 404


def test_a_wrong_admin_key_is_named_as_the_problem(rig, a):
    router = rig.router(a, admin_key="wrong", wait=False)
    eventually(lambda: "RADIXKV_ADMIN_KEY" in router.hosts["a"].problem)


def test_other_servers_go_by_model_or_name_and_never_see_the_admin_key(rig, a, b):
    b.answer = answering(200, {"data": [{"id": "theirs"}]})
    router = rig.router(a, foreign=[b])
    assert chosen(send(router, model="theirs")) == "b"
    assert chosen(send(router, [1] * 64, model="m:adapter")) == "a"
    assert chosen(router.post("/completion", headers=router.admin | {"x-radixkv-replica": "b"})) == "b"
    assert list(router.post("/flush_cache", headers=router.admin).json()["replicas"]) == ["a"]
    assert not any("authorization" in request.headers for request, _ in b.seen)


def test_a_canary_gets_its_share_of_whole_conversations_on_every_router(rig):
    old, new = rig.stub("old", release="1"), rig.stub("new", release="2", keying="other")
    routers = [rig.router(old, new, canary=Canary("2", 0.25)) for _ in range(2)]

    def side(router, number, turns):
        system = {"role": "system", "content": f"x-anthropic-billing-header: cch={turns};\nBe brief."}
        turn = [{"role": "user", "content": f"Question {number}"}, {"role": "assistant", "content": "No."}]
        return chosen(router.post("/v1/chat/completions", json={"messages": [system, *(turn * turns)[:-1]]}))

    sides = [side(routers[0], number, 1) for number in range(100)]
    assert 15 <= sides.count("new") <= 35
    assert sides == [side(routers[1], number, 3) for number in range(100)]
    new.stop()
    assert side(routers[0], sides.index("new"), 1) == "old"


def test_a_decode_replica_is_paired_unless_it_holds_the_prompt_or_its_partner_fails(rig):
    prefill = rig.stub("prefill", role="prefill", bootstrap_port=8998, identity="kv")
    stranger = rig.stub("stranger", role="prefill", bootstrap_port=8999, identity="other")
    decode = rig.stub("decode", role="decode", identity="kv")
    decode.hold(PROMPT)
    computed = asyncio.Event()

    async def compute(request):
        computed.set()
        return web.Response()

    async def answer(request):
        if roles.PAIR_HEADER in request.headers:
            await computed.wait()
        return web.json_response(request.headers.get(roles.PAIR_HEADER))

    prefill.answer, decode.answer = compute, answer
    router = rig.router(stranger, prefill, decode)
    assert send(router).json() is None
    assert send(router, [7] * 999).json() == prefill.seen[0][0].headers[roles.PAIR_HEADER]
    assert json.loads(prefill.seen[0][1]) == {"input_ids": [7] * 999}
    computed.clear()
    prefill.answer = answering(400, "too long")
    assert send(router, [8] * 999).json() == "too long"
    prefill.answer = breaking_off
    assert send(router, [9] * 999).json() is None
    assert not stranger.seen
    assert not any(host.running for host in router.hosts.values())
