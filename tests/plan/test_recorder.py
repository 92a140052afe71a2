import base64
import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.policy import Signals
from radixkv.shadow.trace import TraceRequest, parse_trace, read_trace
from radixkv.traces.recorder import TraceRecorder
from radixkv.traces.request import chain


def request(labels, time_s=0.0, outputs=0, **fields):
    ids = chain(np.array(labels, np.uint64))
    split = len(ids) - outputs
    return TraceRequest(time_s, ids[:split], split * 16, output_ids=ids[split:], **fields)


def hashes(recorder):
    lines = [json.loads(line) for line in recorder.recent()]
    return {int(h) for line in lines for h in np.frombuffer(base64.b64decode(line["blocks"]), "<u8")}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_recording_keeps_exactly_which_blocks_are_shared(paths):
    recorder = TraceRecorder(None, 16)
    for labels in paths:
        recorder.record(request(labels, outputs=1))
    trace = parse_trace(enumerate(map(json.loads, recorder.recent())), "window")
    pairs = {
        (tuple(labels[: depth + 1]), int(block))
        for labels, read in zip(paths, trace, strict=True)
        for depth, block in enumerate([*read.ids, *read.output_ids])
    }
    assert len(pairs) == len({prefix for prefix, _ in pairs}) == len({block for _, block in pairs})


def test_the_file_replays_by_arrival_with_its_signals(tmp_path):
    recorder = TraceRecorder(tmp_path / "trace.jsonl", 32)
    signals = Signals("tool_use", True, 30.0)
    recorder.record(request([1, 2], 20.0, signals=signals, duration_s=1.5, engine_cached_tokens=0))
    recorder.record(request([1], 10.0, signals=Signals("a user's words", False, -1.0)))
    recorder.close(30)
    trace = read_trace(tmp_path / "trace.jsonl")
    early, late = trace
    assert trace.block_tokens == 32
    assert (late.time_s, late.signals, late.duration_s, late.engine_cached_tokens) == (20, signals, 1.5, 0)
    assert (early.signals.stop, early.engine_cached_tokens) == (None, None)
    assert "words" not in (tmp_path / "trace.jsonl").read_text()


def test_hashes_match_neither_the_engines_nor_another_recordings():
    first, second, seen = TraceRecorder(None, 16), TraceRecorder(None, 16), request([1, 2, 3])
    first.record(seen)
    second.record(seen)
    assert len(hashes(first) | hashes(second) | set(seen.ids.tolist())) == 9


def test_the_window_keeps_the_newest_requests_that_fit():
    recorder = TraceRecorder(None, 16, window_bytes=30_000)
    for second in range(20):
        recorder.record(request(range(1000), second))
    assert [json.loads(line)["time_s"] for line in recorder.recent()] == [17, 18, 19]
