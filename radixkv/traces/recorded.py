"""The trace that radixkv records: block hashes and timings, a request on each line."""

from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np

from radixkv.config.json_types import JsonObject
from radixkv.policy import Signals
from radixkv.traces.engine import EngineProfile
from radixkv.traces.request import Count, Time, TraceRequest, chain, known_stop

RECORDED_VERSION = 1


class _Repaired(msgspec.Struct):
    input_tokens: Count
    blocks: bytes
    output_blocks: bytes = b""


class _Recorded(msgspec.Struct, omit_defaults=True):
    """Every line carries the version and the block size, so that any slice of a file is a trace."""

    radixkv_trace: int
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
    time_s: Time
    input_tokens: Count
    blocks: bytes  # base64 of little-endian 64-bit hashes
    output_blocks: bytes = b""
    output_tokens: Count = 0
    partial: bool = False
    duration_s: Time = 0.0
    stop: str | None = None
    ended: bool = False
    returns_in_s: Time | None = None
    engine_cached_tokens: Count | None = None
    repaired: _Repaired | None = None  # the prompt as prod would have changed it


class _Described(_Recorded, omit_defaults=True):
    """A reader that does not know this field ignores it, so the version stays."""

    engine: EngineProfile | None = None


def engine_of(record: JsonObject) -> EngineProfile | None:
    return msgspec.convert(record.get("engine"), EngineProfile | None)


def decode_recorded(record: JsonObject, block_tokens: int) -> TraceRequest:
    if record.get("radixkv_trace", RECORDED_VERSION) != RECORDED_VERSION:
        raise ValueError(f"this radixkv reads only version {RECORDED_VERSION} of its trace; upgrade it")
    line = msgspec.convert(record, _Recorded, strict=False)
    if line.block_tokens != block_tokens:
        raise ValueError(f"recorded in blocks of {line.block_tokens} tokens, not {block_tokens}")
    ids, output_ids = _decode_ids(line)
    request = TraceRequest(
        time_s=line.time_s,
        ids=ids,
        input_tokens=line.input_tokens,
        output_tokens=line.output_tokens,
        partial=line.partial,
        output_ids=output_ids,
        duration_s=line.duration_s,
        signals=Signals(known_stop(line.stop), line.ended, line.returns_in_s),
        engine_cached_tokens=line.engine_cached_tokens,
    )
    if line.repaired is None:
        return request
    ids, output_ids = _decode_ids(line.repaired)
    repaired = replace(request, ids=ids, output_ids=output_ids, input_tokens=line.repaired.input_tokens)
    return replace(request, repaired=repaired)


def _decode_ids(line: _Recorded | _Repaired) -> tuple[np.ndarray, np.ndarray]:
    if len(line.blocks) % 8 or len(line.output_blocks) % 8:
        raise ValueError("`blocks` and `output_blocks` must hold whole 8-byte hashes")
    ids, prompt_blocks = chain(np.frombuffer(line.blocks + line.output_blocks, "<u8")), len(line.blocks) // 8
    return ids[:prompt_blocks], ids[prompt_blocks:]


def _encode_ids(ids: np.ndarray) -> bytes:
    return ids.astype("<u8").tobytes()


def encode_recorded(request: TraceRequest, block_tokens: int, engine: EngineProfile | None = None) -> bytes:
    signals, cached_tokens = request.signals, request.engine_cached_tokens
    line = _Described(
        radixkv_trace=RECORDED_VERSION,
        block_tokens=block_tokens,
        time_s=round(request.time_s, 3),
        input_tokens=int(request.input_tokens),
        blocks=_encode_ids(request.ids),
        output_blocks=_encode_ids(request.output_ids),
        output_tokens=int(request.output_tokens),
        partial=request.partial,
        duration_s=round(max(request.duration_s, 0.0), 3),
        stop=known_stop(signals.stop),
        ended=signals.ended,
        # A client chose this number, and must not be able to write a line that we would refuse.
        returns_in_s=None if signals.returns_in_s is None else min(max(signals.returns_in_s, 0.0), 1e9),
        engine_cached_tokens=None if cached_tokens is None else int(cached_tokens),
        engine=engine,
    )
    if repaired := request.repaired:
        line.repaired = _Repaired(
            repaired.input_tokens, *map(_encode_ids, (repaired.ids, repaired.output_ids))
        )
    return msgspec.json.encode(line) + b"\n"
