"""The two formats that hold block hashes: Mooncake's and our own."""

from typing import Annotated, Any

import msgspec
import numpy as np

from radixkv.policy import Signals
from radixkv.traces.request import TraceRequest, chain

RECORDED_VERSION = 1
_STOPS = ("tool_use", "end_turn", "length", "abort")

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e14)]


class _Mooncake(msgspec.Struct):
    timestamp: _Time
    hash_ids: list[int]
    input_length: _Count | None = None
    output_length: _Count = 0
    stop: str | None = None
    duration_ms: _Time | None = None


class _Recorded(msgspec.Struct, omit_defaults=True):
    """Every line carries the version and the block size, so that any slice of a file is a trace."""

    radixkv_trace: int
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
    time_s: _Time
    input_tokens: _Count
    blocks: bytes  # base64 of little-endian 64-bit hashes
    output_blocks: bytes = b""
    output_tokens: _Count = 0
    partial: bool = False
    duration_s: _Time = 0.0
    stop: str | None = None
    ended: bool = False
    returns_in_s: _Time | None = None
    engine_cached_tokens: _Count | None = None


def _known_stop(stop: str | None) -> str | None:
    return stop if stop in _STOPS else None


def decode_mooncake(record: dict[str, Any], block_tokens: int) -> TraceRequest:
    line = msgspec.convert(record, _Mooncake, strict=False)
    try:
        labels = np.array(line.hash_ids, np.int64).view(np.uint64)
    except OverflowError:
        labels = np.array([label % 2**64 for label in line.hash_ids], np.uint64)
    room_tokens = len(labels) * block_tokens
    input_tokens = room_tokens if line.input_length is None else line.input_length
    return TraceRequest(
        time_s=line.timestamp / 1000,
        ids=chain(labels),
        input_tokens=input_tokens,
        output_tokens=line.output_length,
        partial=0 < room_tokens - input_tokens < block_tokens,
        duration_s=(line.duration_ms or 0) / 1000,
        signals=Signals(stop=_known_stop(line.stop)),
    )


def decode_recorded(record: dict[str, Any], block_tokens: int) -> TraceRequest:
    if record.get("radixkv_trace", RECORDED_VERSION) != RECORDED_VERSION:
        raise ValueError(f"this radixkv reads only version {RECORDED_VERSION} of its trace; upgrade it")
    line = msgspec.convert(record, _Recorded, strict=False)
    if line.block_tokens != block_tokens:
        raise ValueError(f"recorded in blocks of {line.block_tokens} tokens, not {block_tokens}")
    if len(line.blocks) % 8 or len(line.output_blocks) % 8:
        raise ValueError("`blocks` and `output_blocks` must hold whole 8-byte hashes")
    ids = chain(np.frombuffer(line.blocks + line.output_blocks, "<u8"))
    prompt_blocks = len(line.blocks) // 8
    return TraceRequest(
        time_s=line.time_s,
        ids=ids[:prompt_blocks],
        input_tokens=line.input_tokens,
        output_tokens=line.output_tokens,
        partial=line.partial,
        output_ids=ids[prompt_blocks:],
        duration_s=line.duration_s,
        signals=Signals(_known_stop(line.stop), line.ended, line.returns_in_s),
        engine_cached_tokens=line.engine_cached_tokens,
    )


def encode_recorded(request: TraceRequest, block_tokens: int) -> bytes:
    signals, cached_tokens = request.signals, request.engine_cached_tokens
    line = _Recorded(
        radixkv_trace=RECORDED_VERSION,
        block_tokens=block_tokens,
        time_s=round(request.time_s, 3),
        input_tokens=int(request.input_tokens),
        blocks=request.ids.astype("<u8").tobytes(),
        output_blocks=request.output_ids.astype("<u8").tobytes(),
        output_tokens=int(request.output_tokens),
        partial=request.partial,
        duration_s=round(max(request.duration_s, 0.0), 3),
        stop=_known_stop(signals.stop),
        ended=signals.ended,
        # A client chose this number, and must not be able to write a line that we would refuse.
        returns_in_s=None if signals.returns_in_s is None else min(max(signals.returns_in_s, 0.0), 1e9),
        engine_cached_tokens=None if cached_tokens is None else int(cached_tokens),
    )
    return msgspec.json.encode(line) + b"\n"
