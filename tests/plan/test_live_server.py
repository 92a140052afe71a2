import json
import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.plan.sizes import assert_sized_as_built

pytestmark = pytest.mark.server


def test_a_shadow_server_feeds_metrics_simulate_and_plan(serve, cli, tmp_path):
    logging = {"log-requests": True, "log-requests-format": "json", "log-requests-level": 3}
    server = serve(
        {"mode": "shadow", "trace": str(tmp_path / "trace.jsonl")},
        sglang=logging | {"max-total-tokens": 2048},
    )
    assert_sized_as_built(server)
    pick = random.Random(0)
    documents = [[pick.randrange(10, 1000) for _ in range(640)] for _ in range(8)]  # 2.5 GPU pools
    for _ in range(3):
        for document in documents:
            server.decision(server.generate([*document, pick.randrange(10, 1000)], 1))

    stats = cli("metrics", server.url, "--json")
    assert stats["gain"] > 0.5
    assert f"{stats['gain_tokens']:+,} tokens" in cli("metrics", server.url)
    families = text_string_to_metric_families(server.http.get(f"{server.url}/metrics").text)
    assert [f.samples[0].value for f in families if f.name == "radixkv_hit_rate"] == [stats["hit_rate"]]

    estimates = stats["comparison"]["estimates"]
    assert list(estimates) == ["stock", "hicache", "radixkv", "radixkv-int8"]
    assert estimates["stock"]["hit_rate"] == pytest.approx(stats["engine_hit_rate"], abs=0.03)
    assert estimates["radixkv"]["hit_rate"] == stats["hit_rate"]
    assert "HiCache (write_back)" in cli("metrics", server.url)

    (tmp_path / "request.json").write_text(json.dumps({"input_ids": [*documents[0], 5]}))
    found = cli("lookup", tmp_path / "request.json", server.url, "--json")
    assert (found["mode"], found["cached_tokens"]) == ("shadow", 640)
    assert [row["requests"] for row in cli("top", server.url, "--json")["hottest"]] == [3] * 5

    plan = cli("plan", server.url, "--json")
    assert "gpu: {" not in plan["config"], "the server's own flag sizes the pool"
    assert plan["today_hit_rate"] == stats["engine_hit_rate"]
    assert plan["assumptions"]["gpu_bytes"] == 2048 * stats["engine"]["bytes_per_token"]
    assert plan["recommended"]["hit_rate"] == pytest.approx(stats["hit_rate"], abs=0.02)

    server.stop()
    sizes = ("--capacity-blocks", 128, "--host-memory-blocks", 256, "--nvme-blocks", 1024)
    replayed = cli("simulate", tmp_path / "trace.jsonl", *sizes, "--json")
    assert replayed["hit_blocks"] * 16 == stats["matched_tokens"]
    from_log = cli("simulate", server.log_path, *sizes, "--json")
    assert from_log["hit_blocks"] == replayed["hit_blocks"]
    from_file = cli("plan", tmp_path / "trace.jsonl", "--json")
    assert (from_file["config"], from_file["today_hit_rate"]) == (plan["config"], plan["today_hit_rate"])
    assert from_file["assumptions"]["prefill_tokens_per_s"] != 15_000
