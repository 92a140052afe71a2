"""`route`, `stage`, `hosts`, `metrics` and `probe`, and the files that we ship for them."""

import socket
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from radixkv.cli import route
from radixkv.cli.route import parse_host
from radixkv.config import load
from radixkv.core import wire
from radixkv.core.layout import KvLayout
from radixkv.stage import totals
from radixkv.stage.proxy import Canary
from radixkv.telemetry import Decision, Stats

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch):
    monkeypatch.setenv("RADIXKV_API_KEY", "admin-key")
    monkeypatch.setenv("RADIXKV_ADMIN_KEY", "")


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("text", "name", "url"),
    [
        ("10.0.0.1:30000", "10.0.0.1:30000", "http://10.0.0.1:30000"),
        (" old = HTTP://Box:8000/v1/ ", "old", "http://box:8000"),
        ("https://box/behind/gateway", "box", "https://box/behind/gateway"),
        ("[::1]:30001", "[::1]:30001", "http://[::1]:30001"),
    ],
)
def test_addresses_as_people_paste_them(text, name, url):
    host = parse_host(text)
    assert (host.name, str(host.at("/health"))) == (name, f"{url}/health")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("route", "name from 1 to 256 replicas"),
        ("route ftp://127.0.0.1:1", "is not of the form"),
        ("route 127.0.0.1:99999", "is not of the form"),
        ("route http://me:hunter2@127.0.0.1:1", "an address is not"),
        ("route [b]=127.0.0.1:1", "is not a name"),
        ("route a=127.0.0.1:1 a=127.0.0.1:2", "twice"),
        ("route localhost:30000", "the router's own address"),
        ("route --dns localhost:30000", "the router's own address"),
        ("route 127.0.0.1:1 --host 0.0.0.0", "RADIXKV_ADMIN_KEY"),
        ("route 127.0.0.1:1 --canary abc=0.1", "as in"),
        ("route 127.0.0.1:1 --max-body-size 5tokens", "size in bytes"),
        ("route 127.0.0.1:1 --shadow x.yaml", "--server"),
        ("route --server a=127.0.0.1:1 --shadow missing.yaml", "cannot read"),
        (f"stage {ROOT}/configs/quickstart.yaml", "${RADIXKV_PORT}"),
        (f"stage {ROOT}/configs/stage.yaml --host 0.0.0.0", "admin-api-key"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(cli, arguments, cause, monkeypatch):
    monkeypatch.setattr(route, "serve", lambda *_: pytest.fail("it would have served"))
    assert cause in cli(*arguments.split(), exit_code=2)


def test_the_manuals_commands_are_accepted(cli, monkeypatch, tmp_path):
    served = []
    monkeypatch.setattr(route, "serve", lambda router, *_: served.append(router))
    monkeypatch.setattr(route, "layout", lambda *_: KvLayout.plain(16, 46_080))
    monkeypatch.setattr(route, "ModelTokenizer", lambda _: None)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    for line in (ROOT / "docs/stages.md").read_text().splitlines():
        if line.startswith(("radixkv route", "radixkv stage")):
            cli(*line.split()[1:])
    served[-1].shadowing.close()
    assert [len(router.hosts) for router in served] == [2, 2, 0, 1]


def test_a_port_in_use_is_named(cli, rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = (f"127.0.0.1:{rig.stub('a').port}", "--port", taken.getsockname()[1])
        assert "cannot listen" in cli("route", *arguments, exit_code=2)


def test_the_manifests_hold_valid_settings_and_the_routers_follow_the_replicas_service(
    cli, tmp_path, monkeypatch
):
    manifests = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    found = {(item["kind"], item["metadata"]["name"]): item for item in manifests}
    for name in ("RADIXKV_API_KEY", "RADIXKV_ADMIN_KEY", "VALKEY_PASSWORD"):
        monkeypatch.setenv(name, name.lower())
    (tmp_path / "settings.yaml").write_text(found["ConfigMap", "radixkv"]["data"]["settings.yaml"])
    port = load(tmp_path / "settings.yaml").port
    [router] = found["Deployment", "radixkv-router"]["spec"]["template"]["spec"]["containers"]
    replicas = found["StatefulSet", "radixkv-replica"]["spec"]
    assert found["Service", replicas["serviceName"]]["spec"]["clusterIP"] == "None"
    served = []
    monkeypatch.setattr(route, "serve", lambda router, *_: served.append(router))
    cli(*router["command"][1:], *router["args"])
    assert [str(name.url) for name in served[0].services] == [f"http://{replicas['serviceName']}:{port}"]


def snapshot(release, hits, *, mode="prod", state="ok", ttft_ms=20):
    stats = Stats(mode, lambda: 0)
    stats.set_engine({"model": "m", "release": release})
    figures = {"used_tokens": 250, "capacity_tokens": 1000, "capacity_bytes": 1 << 30, "state": state}
    stats.set_tiers({"nvme": figures})
    for tokens in hits:
        fields = {"action": "reuse_prefix", "request_id": "r", "time": 0, "ttft_ms": ttft_ms}
        stats.record(Decision(**fields, prompt_tokens=100, matched_tokens=tokens, tiers={"nvme": tokens}))
    return stats.snapshot()


def test_sums_weigh_by_tokens_and_leave_out_modelled_hits_and_prefill_replicas():
    parts = [snapshot("r", [90] * 9), snapshot("r", [10], state="slow", ttft_ms=400)]
    hosts = [{"name": "x", "release": "r", "stats": stats} for stats in parts]
    hosts += [hosts[0] | {"role": "prefill"}, {"name": "old", "stats": snapshot(None, [100], mode="shadow")}]
    stage = totals.stage([*hosts, {"name": "down", "stats": None}])
    nvme, ms = stage["tiers"]["nvme"], stage["ttft_ms"]["restored"]
    assert (stage["requests"], stage["hit_rate"], nvme["hit_rate"]) == (10, 0.82, 0.82)
    assert (nvme["state"], nvme["used_tokens"]) == ("slow", 500)
    assert 10 < ms["p50"] <= 25 < 250 < ms["p99"] <= 500
    assert {name: own["replicas"] for name, own in stage["releases"].items()} == {"r": 2, "old": 1}


def test_hosts_and_metrics_compare_releases_through_a_router_or_without_one(cli, rig):
    stubs = [rig.stub("a", release="old"), rig.stub("b", release="new"), rig.stub("c")]
    for stub, stats in zip(
        stubs, [snapshot("old", [50, 70]), snapshot("new", [90], state="slow")], strict=False
    ):

        async def answer(request, stats=stats):
            assert request.path in (wire.STATS_ROUTE, "/radixkv/stats")
            return web.json_response(stats)

        stub.answer = answer
    router = rig.router(*stubs, canary=Canary("new", 0.1))
    stubs[2].stop()
    url, direct = str(router.base_url), [f"127.0.0.1:{stub.port}" for stub in stubs]
    assert "b ready new prod nvme 25% (slow) 1 GiB 90.0% 1" in rows(cli("hosts", url))
    assert [host["state"] for host in cli("hosts", *direct, "--json")] == ["up", "up", "down"]
    compared = {"old prod 1 2 60.0% 20 ms 20 ms", "new (canary, 10%) prod 1 1 90.0% 20 ms 20 ms"}
    assert compared < set(rows(cli("metrics", url)))
    assert "Summed over 2 of 3 hosts" in cli("metrics", *direct)
    assert "refused the key" in cli("hosts", url, env={"RADIXKV_API_KEY": "no"}, exit_code=2)


def test_a_server_that_reports_no_cached_tokens_is_timed_instead(cli, rig):
    async def answer(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "[b]m\x1b[2J", "owned_by": "vllm"}]})
        if request.path == "/version":
            return web.json_response({"version": "9.9"})
        if request.path != "/v1/completions":
            return web.Response(status=404)
        return web.json_response({"usage": {"prompt_tokens": 200, "prompt_tokens_details": None}})

    stub = rig.stub("a")
    stub.answer = answer
    lines = rows(cli("probe", f"127.0.0.1:{stub.port}"))
    assert lines[:3] == ["Server vLLM 9.9", r"Model [b]m\x1b[2J", "Supports completions"]
    assert lines[4].endswith("it reports no cached tokens")


@pytest.mark.parametrize(("status", "cause"), [(401, "refused the key"), (200, "OpenAI-compatible?")])
def test_a_probe_of_something_else_gets_one_clear_line(cli, rig, status, cause):
    async def answer(request):
        return web.Response(status=status, text="<html>")

    stub = rig.stub("a")
    stub.answer = answer
    assert cause in cli("probe", f"127.0.0.1:{stub.port}", exit_code=2)
