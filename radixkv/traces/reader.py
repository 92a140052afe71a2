"""Reads a trace in any of the three formats. Its first line decides which."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from radixkv.traces.formats import decode_mooncake, decode_recorded
from radixkv.traces.lines import Progress, TraceError, at_line, read_lines
from radixkv.traces.request import Trace, TraceRequest
from radixkv.traces.request_log import PROMPT_KEYS, WRAPPER_KEYS, parse_request
from radixkv.traces.request_tokens import ModelTokenizer, to_trace_request

MOONCAKE_BLOCK_TOKENS = 512
SERVER_BLOCK_TOKENS = 16
# A trace is held in memory, since servers log a request when it ends and it must be replayed by arrival.
MAX_REQUESTS = 5_000_000
MAX_BLOCKS = 500_000_000


def read_trace(
    path: Path | str,
    *,
    block_tokens: int | None = None,
    model: str | None = None,
    progress: Progress | None = None,
) -> Trace:
    """Raises TraceError. Only a request log needs `model`, for its tokenizer."""
    return parse_trace(read_lines(Path(path), progress), path, block_tokens=block_tokens, model=model)


def parse_trace(
    lines: Iterator[tuple[int, dict[str, Any]]],
    name: object,
    *,
    block_tokens: int | None = None,
    model: str | None = None,
) -> Trace:
    first = next(lines, None)
    if first is None:
        raise TraceError(f"{name} holds no requests")
    number, record = first
    decode: Callable[[dict[str, Any], int], TraceRequest]
    timed = True
    if "radixkv_trace" in record:
        stated = record.get("block_tokens")
        decode, usual_tokens = decode_recorded, stated if isinstance(stated, int) else SERVER_BLOCK_TOKENS
    elif "hash_ids" in record:
        decode, usual_tokens = decode_mooncake, MOONCAKE_BLOCK_TOKENS
    elif any(key in record for key in (*PROMPT_KEYS, *WRAPPER_KEYS)):
        with at_line(name, number):
            timed = parse_request(record).time_s is not None
        decode, usual_tokens = _log_decoder(model, timed), SERVER_BLOCK_TOKENS
    elif "matched_tokens" in record:
        raise TraceError(f"{name} is a decision log, which holds no blocks; record one with `kv-cache.trace`")
    else:
        raise TraceError(
            f"{name}, line {number}: unknown format; expected `hash_ids` (Mooncake), "
            "`messages` or `prompt` (a request log), or `radixkv_trace`"
        )
    block_tokens = block_tokens or usual_tokens
    requests: list[TraceRequest] = []
    blocks = 0
    for number, record in itertools.chain([first], lines):
        with at_line(name, number):
            requests.append(decode(record, block_tokens))
            blocks += len(requests[-1].ids) + len(requests[-1].output_ids)
            if len(requests) > MAX_REQUESTS or blocks > MAX_BLOCKS:
                raise ValueError(f"over the limit of {MAX_REQUESTS:,} requests or {MAX_BLOCKS:,} blocks")
    return Trace(sorted(requests, key=lambda request: request.time_s), block_tokens, timed)


def _log_decoder(model: str | None, timed: bool) -> Callable[[dict[str, Any], int], TraceRequest]:
    load = cache(ModelTokenizer)  # only once text turns up: a log of token ids needs none
    position = itertools.count()

    def decode(record: dict[str, Any], block_tokens: int) -> TraceRequest:
        request = parse_request(record)
        if (request.time_s is not None) != timed:
            raise ValueError("some lines have a `timestamp` and others do not; give all or none")
        tokenizer = load(model) if model and not isinstance(request.prompt, list) else None
        time_s = next(position) if request.time_s is None else request.time_s
        return to_trace_request(request, tokenizer, block_tokens, time_s)

    return decode
