import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from radixkv.bench.serve import command, text

TINY = ["--requests", "16", "--prompt-tokens", "64", "--repeats", "1", "--workload", "Agents"]
MODEL = "<script>[bold]m\x1b[2J"
ANSWER = [{"choices": [{"delta": {"content": "hi"}}]}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}]


def bench(*arguments, **env):
    return CliRunner().invoke(command, list(map(str, arguments)), env=env, catch_exceptions=False)


@pytest.mark.server
def test_a_real_server_gives_every_figure(serve, tmp_path):
    tokenizer = text.write_seeded_tokenizer(tmp_path / "tokenizer")
    server = serve(
        {"gpu": {"size": "512 tokens"}, "host-memory": {"size": "1024 tokens"}},
        sglang={"skip-tokenizer-init": None, "tokenizer-path": str(tokenizer)},
    )
    sizes = ["--prompt-tokens", 128, "--requests", 16, "--repeats", 1, "--new-tokens", 2]
    load = ["--workload", "long-documents", "--limit-ms", 600_000, "--rate", 50]
    done = bench(f"{server.url}/v1/", *sizes, *load, "--json", "--html", tmp_path / "page.html")
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)

    (run,) = result["throughput"]
    assert (
        result["headline"]["long-documents"][server.url]["requests_per_s"]["median"] == run["requests_per_s"]
    )
    assert (run["requests"], run["prompt_tokens"]) == (12, 12 * (256 + 24))
    assert sum(run["hit_rate_by_tier"].values()) == pytest.approx(run["hit_rate"])
    assert list(run["tiers"]) == ["gpu", "host-memory", "nvme"]
    assert all(run["tiers"][tier]["evicted_tokens"] > 0 for tier in ("gpu", "host-memory"))
    assert all(run["tiers"][tier]["written_bytes"] > 0 for tier in ("host-memory", "nvme"))
    assert run["preemptions"] is not None

    assert [run["pattern"] for run in result["arrivals"]] == ["steady", "burst"]
    assert all(run["background"]["hit_rate"] == 0 for run in result["arrivals"])

    states = {run["state"]: run for run in result["states"]}
    assert states["cold"]["first_token_ms_by_prefix"]["cold"]["count"] == 4
    assert states["warm"]["first_token_ms_by_prefix"]["local"]["count"] == 4
    assert states["evicted"]["first_token_ms_by_prefix"]["restored"]["count"] >= 2
    # Of 12. Rounding may rarely settle a near tie of the random model the other way.
    assert sum(score["same"] for run in states.values() for score in run["answers"].values()) >= 10

    page = (tmp_path / "page.html").read_text()
    assert page.count("<table>") == 5
    assert re.search(r">([\d.]+)</text>", page)[1] in {f"{run['requests_per_s']:.{n}f}" for n in (1, 2)}
    assert "second replica" in page


@pytest.fixture
def plain_server():
    """Another vendor's server, which reports nothing but text. `reply` decides each answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers.get("authorization") != server.authorization:
                return self.answer(401, "")
            models = json.dumps({"data": [{"id": MODEL}]})
            return self.answer(200, models) if self.path == "/v1/models" else self.answer(404, "")

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, chunks = server.reply(len(server.bodies))
            self.answer(status, "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks))

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.authorization, server.reply = [], None, lambda _: (200, ANSWER)
        server.url = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_another_vendors_server_is_told_apart_and_its_text_stays_text(plain_server, tmp_path):
    plain_server.authorization = "Bearer secret"
    urls = [plain_server.url, f" http://{plain_server.url}/v1/chat/completions "]
    done = bench(*urls, *TINY, "--rate", 1000, "--html", tmp_path / "page", RADIXKV_API_KEY="secret\n")
    assert done.exit_code == 0, done.output
    page = (tmp_path / "page").read_text()
    for missing in (
        "No decode speed",
        "No hit rate",
        "No hits by tier",
        "No bytes, evictions or preemptions",
    ):
        assert missing in done.stdout
        assert missing in page
    assert "rerouted" in done.stdout
    assert "<script>" not in page
    assert "secret" not in page + done.output
    standard = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
    assert all(body.keys() == standard and body["model"] == MODEL for body in plain_server.bodies)


def test_a_second_invocation_sends_no_prompt_of_the_first(plain_server):
    sent = []
    for _ in range(2):
        plain_server.bodies.clear()
        assert bench(plain_server.url, *TINY, "--only", "throughput", "--only", "states").exit_code == 0
        sent.append({body["messages"][0]["content"] for body in plain_server.bodies})
    assert len(sent[0]) == len(sent[1]) > 16
    assert not sent[0] & sent[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((429, ["slow down"]), "status 429"),
        ((200, ANSWER[:1]), "not a finished stream"),
        ((200, [{"error": {"message": "no room"}}]), "no room"),
        ((200, [{"choices": 3}]), "choices"),
    ],
)
def test_failed_requests_never_count_as_throughput(plain_server, fault, cause):
    plain_server.reply = lambda number: fault if number > 4 and number % 4 == 0 else (200, ANSWER)
    done = bench(plain_server.url, *TINY, "--only", "throughput", "--json")
    result = json.loads(done.stdout)
    assert done.exit_code == 1
    assert cause in " ".join(result["notes"])
    assert [each["requests_per_s"]["max"] for each in result["headline"]["agents"].values()] == [0]

    plain_server.reply = lambda _: fault
    done = bench(plain_server.url, *TINY)
    assert done.exit_code == 2
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu-tokens", 300], "at least 4 times --prompt-tokens"),
        (["--only", "turns"], "not for a URL"),
        (["--disk-mib", 0], "not for a URL"),
        (["--modelled-gpu", "--model", "seeded"], "leave out --model"),
        (["--modelled-gpu", "--only", "states"], "no real answers"),
        (["--requests", 100_000, "--prompt-tokens", 100_000], "over the limit"),
        (["--rate", "nan"], "must be a number"),
        (["--server", "radixkv"], "not for a URL"),
        (["--html", "missing/page.html"], "folder is missing"),
        (["--trace", "short.jsonl"], "fewer than 8 requests"),
        (["--trace", "notes.txt"], "notes.txt, line 1"),
        ([], "RADIXKV_API_KEY"),
    ],
)
def test_bad_input_is_refused_before_any_request(plain_server, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.jsonl").write_text('{"timestamp": 0, "hash_ids": [1, 2]}\n')
    (tmp_path / "notes.txt").write_text("hello\n")
    plain_server.authorization = "Bearer secret"
    done = bench(plain_server.url, *arguments)
    assert (done.exit_code, plain_server.bodies) == (2, [])
    assert cause in done.stderr


def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = bench(f"http://user:password@{address}")
    assert done.exit_code == 2
    assert f"cannot reach http://{address}" in done.stderr
    assert "password" not in done.stderr
