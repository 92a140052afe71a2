"""Fuzz targets for the parsers that radixkv wrote. Each takes bytes, and raises only on a fault of ours.

The fuzzer is not part of CI. To run it: `pip install atheris`, then
`python -m tests.fuzz body -max_total_time=120`, or `router`, `trace` or `store` in place of `body`.
"""

import contextlib
import copy
import io
import itertools
import tempfile
from pathlib import Path

import numpy as np
import orjson

from radixkv.core import billing_line
from radixkv.semantic.question import read_question
from radixkv.server import limits
from radixkv.server.json_shape import check_shape
from radixkv.stage.request import read_request
from radixkv.store import StoreError, admin, layout
from radixkv.store.remote.purges import OwedPurges, by_identity
from radixkv.tenancy import breakpoints, named
from radixkv.traces.lines import TraceError, parse_lines
from radixkv.traces.log_reader import LogReader
from radixkv.traces.reader import parse_trace
from tests.store import blocks

_MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_TEXT = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=2;\nBe brief."} | _MARK
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [_TEXT]}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BODIES = {
    "/v1/chat/completions": {
        "model": "m",
        "messages": [
            {"role": "system", "content": [_TEXT]},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "4"},
            {"role": "user", "content": [_IMAGE, _TEXT]},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}} | _MARK],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
        "cached_content": None,
        "n": 2,
    },
    "/v1/messages": {
        "system": [_TEXT],
        "messages": [{"role": "assistant", "content": [_USE]}, {"role": "user", "content": [_RESULT, _TEXT]}],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "max_tokens": 0,
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "4"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "previous_response_id": None,
    },
    "/generate": {
        "input_ids": [[1, 2], [3]],
        "image_data": [["data:,"]],
        "sampling_params": [{"n": 2, "stop_regex": r"(a|b)\d+\.", "json_schema": '{"$ref": "#"}'}],
    },
    "/v1/completions": {"prompt": [1, 2, 3], "logit_bias": {"1": 2.0}, "cache_salt": "s"},
}
_TIMES = {"timestamp": 1.5e9, "response": {"choices": [{"message": {"role": "assistant", "content": "a"}}]}}
RECORDS = [
    {"timestamp": 5, "input_length": 1024, "output_length": 4, "hash_ids": [0, 1]},
    {"radixkv_trace": 1, "block_tokens": 16, "time_s": 1.5, "input_tokens": 20, "blocks": "AQAAAAAAAAA="}
    | {"output_blocks": "", "duration_s": 1, "stop": "length", "engine": None},
    {"call_type": "acompletion", "status": "success", "startTime": 1.7e9, "endTime": 1.7e9}
    | {"messages": [{"role": "user", "content": "a"}], "model_parameters": {"tools": []}},
    {"event": "request.finished", "timestamp": "2026-01-01T00:00:00", "obj": {"input_ids": [[1, 2], [3]]}}
    | {"out": {"output_ids": [4], "meta_info": {"completion_tokens": 1, "finish_reason": {"type": "stop"}}}},
    *(body | _TIMES for body in BODIES.values()),
]
_ODD = [None, True, 0, -1, 2**31, 2**63, 2**64 - 1, -(2**63), 0.5, 1e308, "", "nan", "user", "text", [], {}]
_ODD += [[None], [[]], [{}], ["a"], {"type": []}, {"role": {}}, _TEXT, _CALL, _USE, _RESULT, _IMAGE]


def _cells(value):
    """Each (container, key) in a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value) * isinstance(value, list)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _cells(value[key])


def _edited(sample, data):
    """The sample as JSON, with an edit for each two bytes. What follows a 0xFF is text for one more value."""
    document, (edits, has_text, text) = copy.deepcopy(sample), data.partition(b"\xff")
    for where, what in itertools.islice(zip(edits[::2], edits[1::2], strict=False), 6):
        if cells := list(_cells(document)):
            holder, key = cells[where % len(cells)]
            if what >= 0xE0:
                del holder[key]
            elif what >= 0xA0 and has_text:
                holder[key] = text.decode(errors="ignore")
            else:
                holder[key] = copy.deepcopy(_ODD[what % len(_ODD)])
    return orjson.dumps(document)


def _request(data):
    """A route and a body: an edited sample or, from a first byte of 0xF0 on, the other bytes themselves."""
    choice = data[0] if data else 0
    path, sample = list(BODIES.items())[choice % len(BODIES)]
    return path, data[1:] if choice >= 0xF0 else _edited(sample, data[1:])


def _depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def body(data):
    raw = _request(data)[1]
    try:
        depth, parsed = check_shape(raw), orjson.loads(raw)
    except ValueError:
        return
    assert depth >= _depth(parsed)  # a repeated key can hide a level from the parser
    if not isinstance(parsed, dict):
        return
    read_question(parsed)
    checking = lambda request: limits.check_body(request, limits.ModelLimits(1000, 1000))  # noqa: E731
    for read in (checking, named.name_in, billing_line.drop_from_request, breakpoints.outline):
        with contextlib.suppress(ValueError):
            read(parsed)


def router(data):
    path, raw = _request(data)
    assert 0 <= read_request(path, {}, raw).draw() < 1


def trace(data):
    choice = data[0] if data else 0
    sample = RECORDS[choice % len(RECORDS)]
    lines = [data[1:]] if choice >= 0xF0 else [_edited(sample, data[1:]), orjson.dumps(sample)]
    text = b"\n".join(lines[:: -1 if choice & 0x40 else 1]).decode(errors="surrogateescape")
    with contextlib.suppress(TraceError):
        times = [request.time_s for request in parse_trace(parse_lines(io.StringIO(text), "t"), "t").requests]
        assert np.isfinite(times).all()
    with contextlib.suppress(TraceError):  # without a model, the above stops at the first line of text
        list(LogReader("t").requests(parse_lines(io.StringIO(text), "t")))


def store(data):
    """Damages a store's files, and opens it. It may lose blocks, but must serve no wrong byte, and heal."""
    keys, choice = blocks.chain(1, 6), data[0] if data else 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.closing(blocks.open_store(folder, blocks=8)) as opened:
            blocks.put(opened, keys)
        _damage(folder, choice, data[1:])
        with contextlib.suppress(StoreError):
            admin.describe(folder)
            admin.verify(folder)
            with contextlib.closing(blocks.open_store(folder, blocks=8)) as opened:
                opened.check()
                list(opened.runs())
                blocks.get(opened, keys)
                opened.delete(opened.ids_in(0, 0))
                assert blocks.heals(opened, keys)
        (folder / "purges").write_bytes(data)
        by_identity(OwedPurges(folder / "purges", "0" * 32).snapshot())


def _damage(folder, choice, data):
    manifest, index = folder / layout.MANIFEST, folder / layout.INDEX
    if choice % 4 == 0:
        manifest.write_bytes(data if choice & 4 else _edited(orjson.loads(manifest.read_bytes()), data))
    elif choice % 4 == 1:
        index.write_bytes(index.read_bytes()[: choice * 2] + data)
    else:
        records = np.frombuffer(bytearray(index.read_bytes()), layout.RECORD)
        flat = records.view(np.uint8)
        for where, what in zip(data[::2], data[1::2], strict=False):
            if what < 0xF0:
                flat[where * 3 % len(flat)] = what
            else:  # a write that went to the wrong place
                records[where % len(records)] = records[what % len(records)]
        if choice % 4 == 3:  # so that the odd records get past their checksums
            layout.seal(records, layout.Manifest.parse(manifest.read_bytes()).salt)
        index.write_bytes(records.tobytes())
