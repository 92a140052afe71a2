"""Prometheus parses every query in monitoring/, and each alert fires on its trouble and not on health."""

import json
import subprocess

from tests.programs import needs
from tests.semantic.queries import FOLDER, queries

pytestmark = needs("promtool")

RULES = FOLDER / "alerts.yaml"
STEADY, NONE = "0+60000x48", "0x48"  # a sample every five minutes, for four hours
# Each series: its alert, its healthy values, and values that should raise the alert by the last sample.
SERIES = {
    "ledger_stalled_seconds": ("LedgerStalled", NONE, "0x47 60"),
    'tier_state{state="failed"}': ("TierUnhealthy", "1x10", "1x48"),
    "tier_corrupt_blocks_total": ("CorruptBlocks", "3x48", "3x46 4 4"),
    'misses_total{reason="deadline"}': ("RestoresTimingOut", "0+600x48", "0+6000x48"),
    "matched_tokens_total": ("HitRateHalved", "0+50000x48", "0+50000x36 1800000x11"),
    'missed_tokens_total{reason="evicted"}': ("CacheTooSmall", "0+6000x48", "0+30000x48"),
    "prompt_cache_refused_holds_total": ("HoldsRefused", NONE, "0+1x48"),
    "log_dropped_total": ("LogDropping", NONE, "0+1x48"),
    'semantic_bypassed_total{kind="busy"}': ("SemanticCacheBypassed", "0+600x48", "0+30000x48"),
    "quality_agreed_tokens_total": ("CompressionDisagrees", "0+59500x48", "0+50000x48"),
    "ledger_damaged_total": ("LedgerDamaged", NONE, "0x46 1 1"),
    "router_ready": ("RouterHostNotReady", "1x47 0", "0x48"),
}
TRAFFIC = dict.fromkeys(
    ["requests_total", "prompt_tokens_total", "semantic_requests_total", "quality_tokens_total"], STEADY
)


def promtool(tmp_path, command, content):
    file = tmp_path / "input.yaml"
    file.write_text(json.dumps(content))
    result = subprocess.run(["promtool", command, "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_query_parses(tmp_path):
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries())]
    promtool(tmp_path, "check", {"groups": [{"name": "all", "rules": rules}]})


def case(series, alerts):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "4h",
        "exp_samples": [{"labels": f'{{alertname="Radixkv{alert}"}}', "value": 1} for alert in alerts],
    }
    given = [{"series": name, "values": values} for name, values in series.items()]
    return {"interval": "5m", "input_series": given, "promql_expr_test": [firing]}


def check(tmp_path, cases):
    promtool(tmp_path, "test", {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": cases})


def test_each_trouble_raises_its_alert_alone(tmp_path):
    def with_trouble(changes, alerts):
        values = TRAFFIC | {name: healthy for name, (_, healthy, _) in SERIES.items()} | changes
        return case({f"radixkv_{name}": value for name, value in values.items()}, alerts)

    assert RULES.read_text().count("- alert:") == len(SERIES) + 1  # the next test has the other
    troubles = [with_trouble({name: bad}, [alert]) for name, (alert, _, bad) in SERIES.items()]
    check(tmp_path, [with_trouble({}, []), *troubles])


def test_a_replica_is_gone_while_it_is_down_and_not_once_it_is_replaced(tmp_path):
    old, new = (f'{{instance="10.0.0.{number}", pod="replica-0"}}' for number in (1, 2))
    replaced = {f"up{old}": "1x42 stale", f"radixkv_mode{old}": "1x42 stale"}
    check(
        tmp_path,
        [
            case({f"up{old}": "1x5 0x42", f"radixkv_mode{old}": "1x5 stale"}, ["ReplicaGone"]),
            case(replaced | {f"up{new}": "_x43 1x5", f"radixkv_mode{new}": "_x43 1x5"}, []),
            case(replaced | {f"up{new}": "_x43 0x5"}, ["ReplicaGone"]),
            case(replaced | {'up{instance="10.0.0.3", pod="another-program"}': "0x48"}, []),
        ],
    )
