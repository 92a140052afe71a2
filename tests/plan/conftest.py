import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="trace.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


@pytest.fixture
def documents(jsonl):
    """An hour of questions on 30 documents of 8 blocks: 120 MiB of KV with `model_config`."""
    pick = random.Random(0)
    chosen = [pick.randrange(30) for _ in range(150)]
    return jsonl(
        {"timestamp": 24_000 * number, "input_length": 4096, "hash_ids": list(range(8 * doc, 8 * doc + 8))}
        for number, doc in enumerate(chosen)
    )


@pytest.fixture
def model_config(tmp_path):
    """1,024 bytes a token: 2 layers, K and V, 2 heads of 64, 2 bytes each."""
    config = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    return tmp_path / "config.json"


@pytest.fixture
def http():
    """Serves `routes`, a dict of path to function, on loopback. It wants a bearer token if `key` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = server.key is None or self.headers["Authorization"] == f"Bearer {server.key}"
            status = 401 if not allowed else 200 if self.path in server.routes else 404
            server.replica = self.headers["x-radixkv-replica"]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(server.routes[self.path]() if status == 200 else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.key, server.url = {}, None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
