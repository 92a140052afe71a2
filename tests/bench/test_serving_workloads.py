import json
import math
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.bench.serve import contenders, counters, experiments, summary, text, tuning, workloads
from radixkv.bench.serve.questions import questions
from radixkv.harness.options import parse_flags
from radixkv.harness.server import ServerError
from radixkv.shadow.trace import read_trace

SCALE = workloads.Scale(requests=120, prompt_tokens=512, new_tokens=4, gpu_tokens=2048, host_tokens=4096)
LIMITS = experiments.Limits.around(1000)


def run_of(per_s, p95_ms=1, p99_ms=1, later_token_ms=None):
    key = {"workload": "w", "contender": "radixkv", "repeat": 0, "clients": 4, "failed": 0}
    times = {"first_token_ms": {"p95": p95_ms, "p99": p99_ms}, "later_token_ms": later_token_ms}
    return key | times | {"requests_per_s": per_s}


def distinct_tokens(requests):
    prefixes = {request.pieces[: n + 1] for request in requests for n in range(len(request.pieces))}
    return sum(prefix[-1].tokens for prefix in prefixes)


@pytest.mark.parametrize("name", workloads.GENERATED)
def test_a_workload_follows_its_seed_reuses_prefixes_and_outgrows_host_memory(name):
    requests = workloads.GENERATED[name](SCALE, 1)
    assert requests == workloads.GENERATED[name](SCALE, 1) != workloads.GENERATED[name](SCALE, 2)
    total_tokens = sum(request.prompt_tokens for request in requests)
    assert SCALE.host_tokens < distinct_tokens(requests) < total_tokens / 2


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from(list(workloads.GENERATED)), st.integers(64, 3000), st.integers(0, 99))
def test_every_request_fits_the_smallest_pool_allowed(name, prompt_tokens, seed):
    scale = workloads.Scale(24, prompt_tokens, 4, 4 * prompt_tokens, 5 * prompt_tokens)
    requests = workloads.with_background(workloads.GENERATED[name](scale, seed), scale)
    assert [request.background for request in requests].count(True) == 4
    assert all(0 < request.prompt_tokens <= scale.longest_tokens for request in requests)


def test_a_salt_changes_the_text_and_keeps_what_is_shared():
    first, second = (text.Piece(0, 40), text.Piece(1, 5)), (text.Piece(0, 40), text.Piece(2, 5))
    one, other, salted = (text.render(*args).split() for args in ((first, 7), (second, 7), (first, 8)))
    assert len(one) == 45
    assert one[:40] == other[:40] != salted[:40]
    assert one[40:] != other[40:]


@pytest.mark.parametrize("blocks", [3, 900])
def test_a_replay_keeps_conversations_whole_at_any_prompt_length(tmp_path, blocks):
    lines = [
        {
            "timestamp": 1000 * turn + chat,
            "hash_ids": [chat * 10**6 + n for n in range(blocks * (4 + turn) // 4)],
        }
        for turn in range(4)
        for chat in range(5)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    requests = workloads.replayed(read_trace(tmp_path / "trace"))(SCALE, 0)
    assert len(requests) == 20
    assert sum(request.prompt_tokens for request in requests) / 20 == pytest.approx(512, rel=0.25)
    for earlier, later in zip(requests, requests[5:], strict=False):
        assert later.pieces[: len(earlier.pieces)] == earlier.pieces


def test_bursts_and_steady_arrivals_offer_the_same_load():
    steady, burst = (workloads.arrival_times(pattern, 600, 20, 0) for pattern in ("steady", "burst"))
    assert steady[-1] == pytest.approx(30, abs=0.5) == burst[-1]
    assert (len(set(steady)), len(set(burst))) == (600, 100)


def test_each_question_holds_its_answer():
    asked = questions(4, 300, 0)
    assert [question.kind for question in asked] == ["retrieval", "code"] * 2
    assert all(question.answer in question.prompt.split() for question in asked)
    assert len({question.prompt[:80] for question in asked}) == 4


@pytest.mark.parametrize(
    ("ms_per_client", "tried", "best"),
    [(10, [4, 8, 16], 16), (100, [4, 8], 8), (200, [4], 4), (400, [4, 2], 2), (2000, [4, 2, 1], 0)],
)
def test_the_headline_is_the_fastest_run_within_the_limit(ms_per_client, tried, best):
    def run_at(clients):
        return run_of(clients, clients * ms_per_client) | {"clients": clients}

    runs = experiments.search(run_at, 4, 20, LIMITS)
    assert [run["clients"] for run in runs] == tried
    peer = run_at(2) | {"contender": "hicache", "within_limit": True}
    headline = summary.headline([*runs, peer])["w"]
    assert headline["radixkv"]["requests_per_s"]["median"] == best
    assert headline["hicache"]["radixkv_gain"]["median"] == best / 2
    assert headline["radixkv"]["ratio_to_hicache"]["median"] == best / 2


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ({"p99_ms": 3000, "later_token_ms": 500}, True),
        ({"p99_ms": 3001}, False),
        ({"later_token_ms": 501}, False),
    ],
)
def test_starving_a_few_requests_or_the_later_tokens_breaks_the_limits(times, kept):
    [run] = experiments.search(lambda _: run_of(9, **times), 4, 4, LIMITS, 4)
    assert run["within_limit"] == kept


def test_the_search_keeps_each_flag_that_helps_and_none_that_starves_or_fails():
    def measure(flags):
        if flags["hicache-storage-backend"] is None:
            raise ServerError("the server ended:\nno such flag")
        gains = {"write_through": 1.2, "lpm": 2, "fcfs": 1.1, "tlru": 1.01}
        per_s = math.prod(gains.get(str(value), 1) for value in flags.values())
        return [run_of(per_s) | {"within_limit": flags["schedule-policy"] != "lpm"}]

    found = tuning.search(tuning.factors(SCALE, disk=True), measure)
    first, chosen = found["trials"][0]["flags"], found["chosen"]
    assert (first["hicache-write-policy"], first["schedule-policy"]) == (
        "write_back",
        "shortest-prefill-first",
    )
    assert chosen == first | {"hicache-write-policy": "write_through", "schedule-policy": "fcfs"}
    assert found["trials"][-1]["error"] == "no such flag"
    assert parse_flags(shlex.split(tuning.as_option(chosen))[1]) == chosen


def test_the_search_leaves_alone_what_the_user_has_fixed():
    flags = tuning.guess(tuning.factors(SCALE, disk=False, fixed={"schedule-policy"}))
    assert flags == {"hicache-write-policy": "write_back", "hicache-storage-backend": None}


def test_contenders_get_equal_sizes():
    variants = [{}, {"hicache-storage-backend": "fast_file"}]
    own = contenders.settings_of(contenders.NAMES, SCALE, 512, variants, [])
    assert list(own) == ["none", "sglang", "hicache-1", "hicache-2", "radixkv"]
    assert {each["sglang"]["max-total-tokens"] for each in own.values()} == {2048}
    assert own["radixkv"]["kv-cache"]["host-memory"]["size"] == "4096 tokens"
    assert own["radixkv"]["kv-cache"]["nvme"]["size"] == "512MiB"
    for flags in (own["hicache-1"]["sglang"], own["hicache-2"]["sglang"]):
        assert flags["hicache-ratio"] == 2
        assert flags["hicache-storage-backend-extra-config"] == {"max_size": "512Mi"}


def test_compression_gets_the_same_bytes_and_no_disk_means_none_for_either_side():
    own = contenders.settings_of(["hicache", "radixkv"], SCALE, 0, [], [{}, {"compression": "int8"}])
    assert own["radixkv-2"]["kv-cache"]["host-memory"] == {"ratio": own["hicache"]["sglang"]["hicache-ratio"]}
    assert own["radixkv"]["kv-cache"]["tiers"] == ["gpu", "host-memory"]
    assert own["hicache"]["sglang"]["hicache-storage-backend"] is None


def test_ranks_repeat_tokens_and_share_bytes():
    series = {
        "hicache_backup_tokens": 10,
        "hicache_backup_bytes": 500,
        "backuped_tokens": 4,
        "evicted_tokens": 7,
    }
    lines = [
        f'sglang:{name}_total{{tp_rank="{n}"}} {value}' for name, value in series.items() for n in (0, 1)
    ]
    tiers = counters.movement(counters.parse(""), counters.parse("\n".join(lines)))["tiers"]
    assert tiers["gpu"]["evicted_tokens"] == 7
    assert tiers["host-memory"] == {"written_bytes": 1000, "read_bytes": 0, "evicted_tokens": None}
    assert tiers["storage"]["written_bytes"] == 400


def test_with_data_parallel_groups_every_contender_has_the_same_room_in_all():
    scale = replace(SCALE, groups=2)
    own = contenders.settings_of(["hicache", "radixkv"], scale, 512, [], [])
    ours, theirs = own["radixkv"]["kv-cache"], own["hicache"]["sglang"]
    # SGLang applies its flags in each group, and radixkv divides its sizes among the groups.
    assert (theirs["hicache-ratio"], theirs["hicache-storage-backend-extra-config"]) == (
        2,
        {"max_size": "512Mi"},
    )
    assert (ours["host-memory"]["size"], ours["nvme"]["size"]) == ("8192 tokens", "1024MiB")
    assert scale.working_set(512) == 2 * SCALE.working_set(512)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "serve", "--sglang", "{dp: two}"], "dp-size must be a whole number"),
        (["bench", "serve", "--model", "seeded:widow"], "the kinds are llama"),
        (["bench", "serve", "--disk-mib", "3"], "or 0 for no disk"),
        (["demo", "--model", "Seeded: widow"], "the kinds are llama"),
        (["selftest", "seeded:widow"], "the kinds are llama"),
    ],
)
def test_a_wrong_kind_or_group_count_is_refused_before_any_server_starts(cli, arguments, cause):
    assert cause in cli(*arguments, exit_code=2)
