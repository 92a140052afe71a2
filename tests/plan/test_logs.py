"""Traces and request logs as other programs write them."""

import json

import pytest

from radixkv.shadow.trace import TraceError, read_trace
from radixkv.traces.request_log import parse_request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = "Weigh each crate twice, and write down the lower figure. " * 8


def hashed(timestamps, block_tokens=512, **fields):
    return [
        {
            "timestamp": stamp,
            "input_length": (n + 2) * block_tokens - 3,
            "hash_ids": list(range(n + 2)),
            **fields,
        }
        for n, stamp in enumerate(timestamps)
    ]


@pytest.mark.parametrize(
    ("records", "options", "block_tokens", "duration_s"),
    [
        (hashed([0.25, 3000.5, 7200.25], 16, chat_id=1, parent_chat_id=-1), (), 16, 7200),
        (hashed([1_790_000_000, 1_790_007_200], 64), (), 64, 7200),
        (hashed([1_790_000_000_000, 1_790_007_200_000]), (), 512, 7200),
        (hashed([0.5, 7_200_000.5]), (), 512, 7200),
        (hashed([0.5, 7200.5], duration_ms=5), (), 512, 7.2),
        (hashed([0.5, 7200.5]), ("--time-unit", "S"), 512, 7200),
        (hashed([0.5, 7200.5], parent_chat_id=-1), ("--time-unit", "ms"), 512, 7.2),
    ],
)
def test_the_unit_of_time_and_the_block_size_follow_from_the_trace(
    cli, jsonl, records, options, block_tokens, duration_s
):
    result = cli("simulate", jsonl(records), "--capacity-blocks", 9, "--json", *options)
    assert (result["block_tokens"], result["duration_s"]) == (block_tokens, pytest.approx(duration_s))
    assert result["notes"] == []


def test_an_unclear_unit_of_time_names_the_option(cli, jsonl, model_config):
    plan = ("plan", "--model", model_config, "--max-nvme", 0, "--jobs", 1)
    fractions, whole = jsonl(hashed([0.5, 7200.25]), "fractions"), jsonl(hashed([0, 7200]), "whole")
    assert "--time-unit" in cli(*plan, fractions, exit_code=2)
    assert "or 2 hours" in cli("simulate", fractions, "--capacity-blocks", 9, "--json")["notes"][0]
    assert "--time-unit" in cli(*plan, whole, "--json")["cautions"][0]
    assert cli(*plan, fractions, "--time-unit", "s", "--json")["duration_s"] == 7199.75


@pytest.mark.parametrize("tail", [b'{"timestamp": 9, "hash_i', '{"note": "é'.encode()[:-1]])
def test_a_trace_may_end_inside_its_last_line(jsonl, tail):
    path = jsonl(hashed([0, 10**6]))
    path.write_bytes(path.read_bytes() + tail)
    trace = read_trace(path)
    assert (len(trace), trace.notes) == (2, ("Skipped 1 line: cut short (line 3).",))


def sglang_line(event, second, rid, obj, **more):
    record = {
        "timestamp": f"2026-05-04T10:00:{second:02}",
        "event": f"request.{event}",
        "rid": rid,
        "obj": obj,
    }
    return f"[2026-05-04 10:00:{second:02}] {json.dumps(record | more)}\n"


def test_sglangs_log_gives_each_request_once(cli, tmp_path):
    first, second = {"text": None, "input_ids": list(range(40))}, {"input_ids": [list(range(50)), [7] * 16]}
    out = {"text": "", "output_ids": list(range(40, 49)), "meta_info": {"finish_reason": {"type": "length"}}}
    (tmp_path / "log").write_text(
        "[2026-05-04 09:59:00] server_args={'port': 1}\n"
        + sglang_line("received.openai", 1, None, {"prompt": "a"})
        + sglang_line("received", 1, "a", first)
        + sglang_line("received", 2, "HEALTH_CHECK_1", {"input_ids": [0]})
        + sglang_line("finished", 3, "a", first | {"text": "decoded"}, out=out)
        + 'INFO:     127.0.0.1:1 - "POST /generate HTTP/1.1" 200 OK\n'
        + sglang_line("received", 9, ["b", "c"], second)
    )
    finished, *_ = read_trace(tmp_path / "log")
    assert (finished.duration_s, finished.output_tokens, finished.signals.stop) == (2, 9, "length")
    result = cli("simulate", tmp_path / "log", "--capacity-blocks", 99, "--json")
    figures = [
        result[key] for key in ("requests", "requested_blocks", "hit_blocks", "duration_s", "skipped_lines")
    ]
    assert figures == [3, 6, 3, 8, 2]


@pytest.mark.parametrize(
    "line",
    [
        sglang_line("received", 1, "a", {"input_ids": [1] * 1024 + ["..."] + [1] * 1024}),
        sglang_line("received", 1, "a", {"text": "x" * 1024 + "..." + "x" * 1024}),
        sglang_line("received", 1, "a", {"stream": False}),
        "[2026-05-04 10:00:00] Receive: obj=GenerateReqInput(rid='a', sampling_params={'n': 1})\n",
    ],
    ids=["ids abridged", "text abridged", "no prompt", "text format"],
)
def test_an_sglang_log_without_whole_prompts_names_the_flags(tmp_path, line):
    (tmp_path / "log").write_text(line)
    with pytest.raises(TraceError, match="--log-requests-format json --log-requests-level 3"):
        read_trace(tmp_path / "log")


TOOL = {"name": "weigh", "description": "Weighs a crate.", "parameters": {"type": "object"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weigh", "arguments": '{"crate": 4}'}}
CHAT = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": "How heavy is it?"},
    {
        "role": "assistant",
        "content": "Checking.",
        "reasoning_content": "Ask the scale.",
        "tool_calls": [CALL],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "12 kg"},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "How heavy is it?"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask the scale."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "12 kg"},
]
CHAT_TOOLS, RESPONSES_TOOLS = [{"type": "function", "function": TOOL}], [{"type": "function", **TOOL}]


@pytest.mark.parametrize(
    "record",
    [
        {"startTime": 60, "endTime": 62.5, "messages": CHAT, "model_parameters": {"tools": CHAT_TOOLS}},
        {
            "startTime": "1970-01-01 00:01:00",
            "endTime": "1970-01-01 00:01:02.5",
            "messages": {},
            "proxy_server_request": json.dumps({"messages": CHAT, "tools": CHAT_TOOLS}),
        },
        {
            "call_type": "aresponses",
            "startTime": 60,
            "endTime": 62.5,
            "messages": ITEMS,
            "model_parameters": {"instructions": RULES, "tools": RESPONSES_TOOLS},
        },
        {
            "time": 60,
            "end_time": 62.5,
            "body": {"instructions": RULES, "input": ITEMS, "tools": RESPONSES_TOOLS},
        },
        {"ts": 60, "end_time": 62.5, "messages": CHAT, "functions": [TOOL]},
    ],
    ids=["LiteLLM's callback", "LiteLLM's spend log", "LiteLLM's Responses", "Responses", "functions"],
)
def test_one_request_reads_the_same_in_every_log(record):
    plain = parse_request({"timestamp": 60, "end_time": 62.5, "messages": CHAT, "tools": CHAT_TOOLS})
    assert (len(plain.messages), len(plain.tools), plain.time_s, plain.duration_s) == (4, 1, 60, 2.5)
    assert parse_request(record) == plain


def test_foreign_lines_are_counted_and_stored_responses_are_followed(cli, jsonl):
    def answered(name, text, **body):
        output = [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        ]
        return {
            "request": {"instructions": RULES, "input": text, **body},
            "response": {"id": name, "output": output},
        }

    path = jsonl(
        [
            {"level": "info", "msg": "started"},
            {"model": "bge", "input": ["one", "two"]},
            answered("r1", "Start with the north shed."),
            {"url": "/v1/embeddings", "body": {"input": "one"}},
            {"model": "text-embedding-3-small", "input": "one"},
            answered("r2", "Now the south shed.", previous_response_id="r1"),
            answered("r3", "And then?", previous_response_id="lost"),
            {"cache_hit": True, "messages": CHAT, "model_parameters": {}},
            {"messages": [{"role": "user", "content": "redacted-by-litellm"}], "model_parameters": {}},
            {"messages": [{"content": "no role"}]},
        ]
    )
    path.write_text(path.read_text() + '{"request": {"input": "Now the ea')
    trace = read_trace(path, model=MODEL, block_tokens=1)
    first, second = trace
    assert list(second.ids[: first.input_tokens + first.output_tokens]) == [*first.ids, *first.output_ids]
    assert (first.signals.stop, trace.skipped_lines, len(trace.notes)) == ("end_turn", 9, 6)
    assert "Skipped 4 lines: not a request to generate text (first at line 1)." in trace.notes
    explained = cli("explain", path, "--json")
    assert (explained["requests"], explained["notes"]) == (2, list(trace.notes))
