"""Traces that list each prompt's `hash_ids`: Mooncake's, and those in its likeness such as Qwen-Bailian's."""

import msgspec
import numpy as np

from radixkv.config.json_types import JsonObject
from radixkv.policy import Signals
from radixkv.traces.request import Count, Time, TraceRequest, chain, known_stop

BLOCK_TOKENS = 512
TIME_UNITS = {"s": 1, "ms": 1000}  # how many make a second
_UNIX_SECONDS = (1e9, 1e10)
_DOUBTFUL_SPAN_S = 600  # a trace this short in milliseconds would last up to a week in seconds


class _Line(msgspec.Struct):
    timestamp: Time
    hash_ids: list[int]
    input_length: Count | None = None
    output_length: Count = 0
    stop: str | None = None
    duration_ms: Time | None = None


def decode(record: JsonObject, block_tokens: int, time_unit: str) -> TraceRequest:
    line = msgspec.convert(record, _Line, strict=False)
    try:
        labels = np.array(line.hash_ids, np.int64).view(np.uint64)
    except OverflowError:
        labels = np.array([label % 2**64 for label in line.hash_ids], np.uint64)
    room_tokens = len(labels) * block_tokens
    input_tokens = room_tokens if line.input_length is None else line.input_length
    return TraceRequest(
        time_s=line.timestamp / TIME_UNITS[time_unit],
        ids=chain(labels),
        input_tokens=input_tokens,
        output_tokens=line.output_length,
        partial=0 < room_tokens - input_tokens < block_tokens,
        duration_s=(line.duration_ms or 0) / 1000,
        signals=Signals(stop=known_stop(line.stop)),
    )


def block_tokens_of(records: list[JsonObject]) -> int:
    """The power of two that best explains how many ids each prompt has. Mooncake's size wins a tie."""
    lines = list(filter(None, map(_readable, records)))
    lengths = [(line.input_length, len(line.hash_ids)) for line in lines if line.input_length]

    def fitting(size: int) -> int:
        return sum(abs(tokens / size - blocks) < 1 for tokens, blocks in lengths)

    best = max([BLOCK_TOKENS, *(1 << power for power in range(15))], key=fitting)
    return best if fitting(best) > len(lengths) / 2 else BLOCK_TOKENS


def time_unit_of(record: JsonObject) -> str | None:
    """The unit of a trace's timestamps, where its first record settles it."""
    line = _readable(record)
    if line and line.timestamp >= _UNIX_SECONDS[0]:
        return "s" if line.timestamp < _UNIX_SECONDS[1] else "ms"
    if "parent_chat_id" in record:  # Qwen-Bailian's
        return "s"
    return "ms" if "duration_ms" in record else None


def doubt_about_times(requests: list[TraceRequest]) -> tuple[str | None, bool]:
    """For times read as milliseconds: a note if they could be seconds, and whether that is as likely."""
    span_s = requests[-1].time_s - requests[0].time_s
    if not 0 < span_s < _DOUBTFUL_SPAN_S:
        return None, False
    stamps = np.array([request.time_s for request in requests]) * 1000
    note = (
        f"The timestamps span {span_s:,.4g} seconds if they count milliseconds, as Mooncake's do and as was "
        f"assumed, or {span_s / 3.6:,.3g} hours if they count seconds. Say which with --time-unit ms or s."
    )
    return note, bool(np.abs(stamps - stamps.round()).max() > 1e-6)


def _readable(record: JsonObject) -> _Line | None:
    try:
        return msgspec.convert(record, _Line, strict=False)
    except msgspec.ValidationError:
        return None  # decoding it will say why
