import os
import subprocess
import sys

import orjson
from prometheus_client.parser import text_string_to_metric_families

from radixkv.telemetry import Decision, Stats
from radixkv.telemetry.breakdown import FAMILY_IDLE_S, MOST_FAMILIES


def decision(tiers=None, **fields):
    tiers = tiers or {}
    defaults = {"action": "reuse_prefix", "request_id": "r", "time": 0, "prompt_tokens": 100}
    return Decision(tiers=tiers, matched_tokens=sum(tiers.values()), **defaults | fields)


def samples(stats):
    families = text_string_to_metric_families(stats.prometheus().decode())
    return {(s.name, *map(s.labels.get, sorted(s.labels))): s.value for f in families for s in f.samples}


def test_json_and_prometheus_agree_on_tiers_misses_and_first_tokens():
    stats = Stats("prod", lambda: 3)
    stats.set_tiers({"gpu": {"used_bytes": 7, "evicted_tokens_total": 32}, "nvme": {"state": "failing"}})
    stats.record(decision(action="miss", miss_reason="new", ttft_ms=400))
    stats.record(decision({"gpu": 96}, ttft_ms=10))
    stats.record(decision({"gpu": 16, "nvme": 48}, miss_reason="evicted", ttft_ms=60, bytes_restored=9))
    stats.record(decision(action="miss", miss_reason="new"))

    snapshot = orjson.loads(orjson.dumps(stats.snapshot()))
    assert (snapshot["requests"], snapshot["hit_rate"]) == (4, 0.4)
    assert snapshot["tiers"]["nvme"] == {"state": "failing", "matched_tokens": 48, "hit_rate": 0.12}
    assert (snapshot["misses"]["new"], snapshot["missed_tokens"]["evicted"]) == (2, 36)
    assert {kind: t["p50"] for kind, t in snapshot["ttft_ms"].items()} == {
        "cold": 400,
        "local": 10,
        "restored": 60,
    }
    assert "gain" not in snapshot

    expected = {
        ("radixkv_hit_rate",): 0.4,
        ("radixkv_tier_matched_tokens_total", "gpu"): 112,
        ("radixkv_tier_evicted_tokens_total", "gpu"): 32,
        ("radixkv_tier_used_bytes", "gpu"): 7,
        ("radixkv_tier_state", "failing", "nvme"): 1,
        ("radixkv_misses_total", "new"): 2,
        ("radixkv_log_dropped_total",): 3,
        ("radixkv_ttft_seconds_bucket", "0.01", "local"): 1,
        ("radixkv_ttft_seconds_bucket", "0.05", "restored"): 0,
        ("radixkv_ttft_seconds_sum", "cold"): 0.4,
    }
    assert {key: samples(stats)[key] for key in expected} == expected


def test_shadow_reports_its_gain_and_times_by_what_the_engine_did():
    stats = Stats("shadow", lambda: 0)
    stats.record(decision({"nvme": 80}, action="would_reuse_prefix", ttft_ms=500))
    stats.record(decision({"gpu": 32}, action="would_reuse_prefix", engine_cached_tokens=32, ttft_ms=5))
    snapshot = stats.snapshot()
    assert (snapshot["gain_tokens"], snapshot["gain"], snapshot["engine_hit_rate"]) == (80, 0.4, 0.16)
    assert [latency["count"] for latency in snapshot["ttft_ms"].values()] == [1, 1, 0]


def test_labels_stay_bounded_whatever_is_recorded():
    stats = Stats("prod", lambda: 0)
    series = []
    for number in range(50):
        word = f"w{number}"
        stats.record(decision({word: 1}, action=word, miss_reason=word, tenant=word, request_id=word))
        series.append(set(samples(stats)))
    assert series[0] == series[-1]
    assert stats.snapshot()["requests"] == 50


def test_multiprocess_mode_gets_no_files_from_us(tmp_path):
    script = """
import sys
from radixkv.telemetry import Stats
from radixkv.telemetry.breakdown import FAMILY_IDLE_S, MOST_FAMILIES
assert "prometheus_client" not in sys.modules
print(Stats("prod", lambda: 0).prometheus().decode())
"""
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert b"radixkv_hit_rate 0.0" in subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert not list(tmp_path.iterdir())


def test_a_family_earns_a_label_by_reuse_and_gives_it_up_when_idle():
    now_s = 0.0
    stats = Stats("prod", lambda: 0, ["acme"], clock=lambda: now_s)
    stats.record(decision({}, tenant="acme"), "once")
    for number in range(MOST_FAMILIES + 5):
        stats.record(decision({"gpu": 16}, tenant="acme"), f"f{number}")
    families = stats.snapshot()["prefix_families"]
    assert (len(families), families["other"]["requests"]) == (MOST_FAMILIES + 1, 6)

    now_s += FAMILY_IDLE_S
    stats.record(decision({}), "f0")
    stats.record(decision({"gpu": 16}), "late")
    snapshot = stats.snapshot()
    assert snapshot["prefix_families"].keys() == families.keys() - {"f1"} | {"late"}
    assert snapshot["tenants"]["acme"]["matched_tokens"] == 16 * (MOST_FAMILIES + 5)
    assert sum(counts["requests"] for counts in snapshot["prompt_lengths"].values()) == snapshot["requests"]


def test_labels_that_a_scrape_target_may_also_have_come_with_a_twin():
    stats = Stats("prod", lambda: 0)
    stats.set_engine({"release": "r1"})
    stats.set_tiers({"nvme": {"namespaces": {"acme": {"used_tokens": 16}}}})
    text = stats.prometheus().decode()
    assert 'radixkv_release{cache_release="r1",release="r1"} 1.0' in text
    assert 'radixkv_namespace_used_tokens{cache_namespace="acme",namespace="acme",tier="nvme"} 16.0' in text
