"""The gate and the exchange around a small app: odd requests, and a ledger that cannot be written."""

import resource
import sqlite3
from contextlib import closing

import pytest
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, Router, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from radixkv.config import load
from radixkv.server import billing, context
from radixkv.server.admission import Admission
from radixkv.server.gate import AuthGate
from radixkv.server.middleware import ContextMiddleware
from radixkv.server.state import ServerState
from radixkv.tenancy import ledger
from tests.waiting import eventually

SETTINGS = """
model: a/b
state: .
max-body-size: 1000 bytes
kv-cache: {mode: stock}
sglang: {hicache-storage-backend: file}
tenants: {acme: {api-keys: [a1, a2]}, globex: {api-keys: g1}}
"""
ACME = {"x-api-key": "a1"}


@pytest.fixture
def client(tmp_path):
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    server = ServerState(load(tmp_path / "settings.yaml"))

    async def answer(request):
        opened = context.current.get()
        if request.method == "POST":
            server.reused_answer(opened, 10, 1)
        if "stream" in request.query_params:
            return StreamingResponse(iter([b"data: [DONE]\n\n"]))
        return JSONResponse({"tenant": opened and opened.tenant, "headers": dict(request.headers)})

    async def realtime(socket):
        await socket.accept()

    paths = "/ready", "/health", "/healthy", "/generate", "/flush_cache", "/v1/responses"
    routes = [Route(path, answer, methods=["GET", "POST", "OPTIONS"]) for path in paths]
    app = Router([*routes, WebSocketRoute("/v1/realtime", realtime)])
    gate = server.gate = AuthGate(server.settings.tenants, app.routes, ["admin", None], lambda *_: "inner")
    layers = ContextMiddleware(Admission(server, None).around(app), server)
    client = TestClient(gate.around(layers), follow_redirects=False)
    client.server = server
    yield client
    server.close()


@pytest.mark.parametrize(
    ("headers", "tenant"),
    [
        ({"authorization": "Bearer a2"}, "acme"),
        ({"authorization": "bearer  g1 "}, "globex"),
        ({"x-goog-api-key": "g1"}, "globex"),
        ({"authorization": "Bearer from-a-proxy", "x-api-key": "a1"}, "acme"),
        ({"authorization": "Bearer admin"}, None),
    ],
)
def test_the_key_names_the_tenant_and_goes_no_further(client, headers, tenant):
    seen = client.get("/generate", headers=headers).json()
    assert seen["tenant"] == tenant
    assert {name: value for name, value in seen["headers"].items() if "key" in name or "auth" in name} == {
        "authorization": "Bearer inner"
    }


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"x-api-key": ""},
        {"x-api-key": "A1"},
        {"x-api-key": b"\xe41"},
        {"authorization": "a1"},
        {"authorization": "Bearer "},
        {"authorization": "Bearer None"},
        {"authorization": "Bearer g1", "x-api-key": "a1"},
    ],
)
def test_any_other_key_is_a_401(client, headers):
    assert client.get("/generate", headers=headers).status_code == 401


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS", "POST", "DELETE"])
def test_no_method_or_spelling_opens_a_closed_route(client, method):
    for path in ("/flush_cache", "/flush_cache/", "/flush%5Fcache", "/health/%2E%2E/flush_cache", "/healthy"):
        assert client.request(method, path).status_code == 401
        assert client.request(method, path, headers=ACME).status_code in (403, 404)


def test_a_websocket_is_closed_to_tenants(client):
    for headers in ({}, ACME):
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/v1/realtime", headers=headers):
            pass


def test_a_route_is_known_by_what_it_matches(client):
    foreign = {"previous_response_id": "resp_1"}
    for path in ("/v1/responses", "/v1/responses%0A"):  # the router's patterns allow a final line break
        assert client.post(path, json=foreign, headers=ACME).status_code == 404


def test_the_body_limit_holds_with_no_declared_length(client):
    assert client.post("/generate", content=iter([b"x" * 500] * 2), headers=ACME).status_code == 200
    refused = client.post("/generate", content=iter([b"x" * 500] * 3), headers=ACME)
    assert refused.status_code == 413
    assert "1000 bytes" in refused.json()["error"]["message"]


def test_memory_only_is_refused_where_sglang_would_store_it(client):
    assert client.post("/generate", headers=ACME | {"x-radixkv-memory-only": "true"}).status_code == 400


@pytest.mark.parametrize("path", ["/generate", "/generate?stream"])
def test_an_answer_that_cannot_be_recorded_is_withheld_and_free(client, tmp_path, monkeypatch, path):
    file = tmp_path / ledger.FILE_NAME
    with closing(sqlite3.connect(file)) as other, monkeypatch.context() as patch:
        patch.setattr(billing, "TIMEOUT_S", 0.05)
        other.execute("BEGIN IMMEDIATE")  # to the writer, this is a disk that hangs
        if "stream" in path:
            with pytest.raises(ConnectionAbortedError):
                client.post(path, headers=ACME)
        else:
            assert client.post(path, headers=ACME).status_code == 503
        assert client.get("/health").status_code == 200
    assert client.post(path, headers={"x-api-key": "g1"}).status_code == 200
    assert [(group.tenant, group.rows) for group in ledger.read(file)] == [("globex", 1)]


def test_a_server_whose_state_disk_is_full_is_not_ready_until_there_is_room(client, tmp_path, monkeypatch):
    assert client.get("/ready").status_code == 200
    monkeypatch.setattr(billing, "TIMEOUT_S", 0.05)
    limits, log = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / f"{ledger.FILE_NAME}-wal"
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size, limits[1]))
    try:
        status = client.post("/generate", headers=ACME).status_code
        monkeypatch.undo()
        # The answer's row has been withdrawn, so nothing is left to write. That must not look like room.
        retries = client.server.billing.figures()["errors_total"] + 2
        eventually(lambda: client.server.billing.figures()["errors_total"] >= retries, within_s=20)
        statuses = [client.get(path).status_code for path in ("/ready", "/health")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, statuses) == (503, [503, 200])
    eventually(lambda: client.get("/ready").status_code == 200)


@pytest.mark.parametrize("headers", [{}, ACME])
def test_a_clients_id_is_echoed_even_on_a_refusal_unless_it_is_not_plain_text(client, headers):
    def echoed(value):
        return client.post("/generate", headers=headers | {"x-request-id": value}).headers.get("x-request-id")

    assert [echoed(value) for value in ("job 7/a", "x" * 257, b"\xe4", "a\x1bb")] == [
        "job 7/a",
        None,
        None,
        None,
    ]
