import gzip
import json

import pytest

from radixkv.shadow.simulator import POLICIES
from radixkv.shadow.trace import TraceError, read_trace
from radixkv.traces import reader

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINES = [
    '{"timestamp": 0, "input_length": 1024, "output_length": 5, "hash_ids": [0, 1]}',
    '{"timestamp": 1500, "input_length":1100,"hash_ids":[0,1,2],"stop":"tool_use","duration_ms":250}',
    '{"timestamp": 3000, "input_length":1536,"hash_ids":[0,3,4],"stop":"unknown","duration_ms":null}',
]
CLEAN = "\n".join(LINES).encode()


def test_mooncake_lines_keep_their_sharing_and_signals(tmp_path):
    (tmp_path / "t").write_bytes(CLEAN)
    first, second, third = read_trace(tmp_path / "t")
    assert first.ids.all()
    assert list(first.ids) == list(second.ids[:2]) != list(third.ids[:2])
    assert (second.time_s, second.duration_s, second.partial, second.signals.stop) == (
        1.5,
        0.25,
        True,
        "tool_use",
    )
    assert (third.partial, third.signals.stop) == (False, None)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("clean.jsonl", CLEAN),
        ("windows.jsonl", b"\xef\xbb\xbf" + "\r\n \r\n".join(["", *LINES, ""]).encode()),
        ("packed.JSONL.GZ", gzip.compress(b"\xef\xbb\xbf" + CLEAN)),
        ("unsorted.jsonl", "\n".join(LINES[::-1]).encode()),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_ratio(cli, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert cli("simulate", tmp_path / name, "--capacity-blocks", 9, "--json")["hit_ratio"] == 3 / 8


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1, "hash_ids": [1,', "not JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"timestamp": 1}', "hash_ids"),
        ('{"timestamp": 1, "hash_ids": [1, "x"]}', "hash_ids[1]"),
        ('{"timestamp": "nan", "hash_ids": [1]}', "timestamp"),
        ('{"a":' * 300 + "1" + "}" * 300, "nested"),
        (" " * 5000 + LINES[0], "longer than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_number(cli, tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr("radixkv.traces.lines.MAX_LINE_CHARS", 4000)
    (tmp_path / "t").write_text(f"{LINES[0]}\n\n{line}\n")
    output = cli("simulate", tmp_path / "t", "--capacity-blocks", 9, exit_code=2)
    assert "line 3" in output
    assert cause in output


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t", b"\n\n", "no requests"),
        ("t", CLEAN.decode().encode("utf-16"), "not UTF-8"),
        ("t.gz", gzip.compress(CLEAN)[:-20], "cannot read"),
        ("t", b'[\n {"timestamp": 1, "hash_ids": [1]},\n]', "a JSON array"),
        ("t", b'{"radixkv_trace": 2}', "only version 1"),
        ("t", b'{"matched_tokens": 0}', "decision log"),
        ("t", b'{"prompt": "hello"}', "--model"),
        ("t", b'{"input_ids": [-1]}', "token id"),
        ("t", b'{"input_ids": [1], "timestamp": 5}\n{"input_ids": [1]}', "line 2: some lines have"),
    ],
)
def test_an_unusable_file_says_why(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(TraceError, match=cause):
        read_trace(tmp_path / name)


def test_a_trace_past_the_limit_is_refused_at_that_line(documents, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BLOCKS", 20)
    with pytest.raises(TraceError, match="line 3: over the limit"):
        read_trace(documents)


def test_every_policy_runs_and_none_beats_belady(cli, documents):
    options = ("simulate", documents, "--capacity-blocks", 80, "--json", "--policy")
    ratios = {policy: cli(*options, policy.upper())["hit_ratio"] for policy in POLICIES}
    assert set(ratios) == {"lru", "lfu", "slru", "lru-frequency", "belady"}
    assert 0 < min(ratios.values()) < max(ratios.values()) == ratios["belady"]


def test_tiers_share_out_the_hits(cli, documents):
    options = (
        "simulate",
        documents,
        "--capacity-blocks",
        40,
        "--host-memory-blocks",
        80,
        "--nvme-blocks",
        400,
    )
    result = cli(*options, "--json")
    assert result["hit_ratio"] == 120 / 150  # all but the first sight of each document
    assert min(tier["hit_blocks"] for tier in result["tiers"].values()) > 0
    assert sum(tier["hit_blocks"] for tier in result["tiers"].values()) == result["hit_blocks"]
    assert "Simulated hit ratio under lru-frequency: 0.8000" in cli(*options)


def test_a_request_log_is_tokenised_with_the_models_template(jsonl):
    from transformers import AutoTokenizer

    ask = [
        {"role": "system", "content": "Be brief. " * 20},
        {"role": "user", "content": "Why is the sea salty?"},
    ]
    answer = {"role": "assistant", "content": "Rivers carry minerals into it. " * 10}
    response = {"choices": [{"message": answer, "finish_reason": "stop"}]}
    anthropic = {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;\n" + ask[0]["content"]}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": ask[1]["content"]}]}],
    }
    log = [
        {"timestamp": "2026-03-01T00:00:00Z", "request": {"messages": ask}, "response": response},
        {"timestamp": 1772323205, "messages": [*ask, answer, {"role": "user", "content": "And lakes?"}]},
        {"timestamp": 1772323210_000, "body": json.dumps(anthropic)},
        {"timestamp": "2026-03-01 01:00:15+01:00", "messages": ask, "cache_salt": "other"},
    ]
    first, second, third, salted = read_trace(jsonl(log), model=MODEL)
    template = AutoTokenizer.from_pretrained(MODEL).apply_chat_template
    assert first.input_tokens == len(template(ask, add_generation_prompt=True, return_dict=False))
    assert [request.time_s - first.time_s for request in (second, third, salted)] == [5, 10, 15]
    assert (first.signals.stop, len(first.output_ids) > 2) == ("end_turn", True)
    whole = [*first.ids, *first.output_ids]
    assert list(second.ids[: len(whole)]) == whole
    assert list(third.ids) == list(first.ids)
    assert not set(salted.ids) & set(first.ids)
