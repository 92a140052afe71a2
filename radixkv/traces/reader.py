"""Reads a trace in any of the three formats. Its first record decides which."""

import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.traces import mooncake
from radixkv.traces.lines import BadLine, Lines, Progress, Skipped, TraceError, at_line, scan_lines
from radixkv.traces.log_reader import UNREADABLE, LogReader, is_request, refuse_text_log
from radixkv.traces.recorded import decode_recorded, engine_of
from radixkv.traces.request import Trace, TraceRequest
from radixkv.traces.request_tokens import ModelTokenizer, to_trace_request

# A trace is held in memory, since servers log a request when it ends and it must be replayed by arrival.
MAX_REQUESTS = 5_000_000
MAX_BLOCKS = 500_000_000
_MOST_LEADING_LINES = 10_000  # a server's log opens with other lines
_SAMPLED_LINES = 200  # these tell the size of a block


def read_trace(
    path: Path | str,
    *,
    block_tokens: int | None = None,
    model: str | None = None,
    progress: Progress | None = None,
    time_unit: str | None = None,
) -> Trace:
    """Raises TraceError. Only a request log needs `model`, for its tokenizer.

    `time_unit` is "s" or "ms", and says what the timestamps of a trace with `hash_ids` count.
    """
    lines = scan_lines(Path(path), progress)
    return parse_trace(lines, path, block_tokens=block_tokens, model=model, time_unit=time_unit)


def parse_trace(
    lines: Lines,
    name: object,
    *,
    block_tokens: int | None = None,
    model: str | None = None,
    time_unit: str | None = None,
) -> Trace:
    first, lines = _first_record(lines, name)
    if "hash_ids" in first and "radixkv_trace" not in first:
        return _hashed_trace(lines, name, block_tokens, time_unit)
    if time_unit:
        raise TraceError(f"--time-unit is for a trace with `hash_ids`; the times in {name} need none")
    if "radixkv_trace" in first:
        stated = first.get("block_tokens")
        return _recorded_trace(lines, name, block_tokens or (stated if isinstance(stated, int) else 0))
    return _logged_trace(lines, name, block_tokens or DEFAULT_BLOCK_TOKENS, model)


class _Requests:
    """A trace's requests as they are read, within the limits."""

    def __init__(self) -> None:
        self.items: list[TraceRequest] = []
        self._blocks = 0

    def add(self, request: TraceRequest) -> None:
        self.items.append(request)
        self._blocks += len(request.ids) + len(request.output_ids)
        if len(self.items) > MAX_REQUESTS or self._blocks > MAX_BLOCKS:
            raise ValueError(f"over the limit of {MAX_REQUESTS:,} requests or {MAX_BLOCKS:,} blocks")

    def by_arrival(self) -> list[TraceRequest]:
        return sorted(self.items, key=lambda request: request.time_s)


def _first_record(lines: Lines, name: object) -> tuple[JsonObject, Lines]:
    """The first record of a known format, and all the lines from the start."""
    leading = []
    for number, record in itertools.islice(lines, _MOST_LEADING_LINES):
        leading.append((number, record))
        if isinstance(record, BadLine):
            refuse_text_log(name, record)
        elif "radixkv_trace" in record or "hash_ids" in record or is_request(record):
            return record, itertools.chain(leading, lines)
        elif "matched_tokens" in record:
            raise TraceError(
                f"{name} is a decision log, which holds no blocks; record one with `kv-cache.trace`"
            )
        elif len(leading) > 1:
            leading[-1] = number, {}  # it will only be counted
    if not leading:
        raise TraceError(f"{name} holds no requests")
    number, record = leading[0]
    expected = "`hash_ids` (Mooncake), `messages`, `input` or `prompt` (a request log), or `radixkv_trace`"
    cause = record.cause if isinstance(record, BadLine) else f"unknown format; expected {expected}"
    raise TraceError(f"{name}, line {number}: {cause}")


def _whole_records(lines: Lines, name: object, skipped: Skipped) -> Iterator[tuple[int, JsonObject]]:
    """A trace holds nothing but requests, so only its last line may be broken."""
    for number, record in lines:
        if not isinstance(record, BadLine):
            yield number, record
        elif record.is_cut:
            skipped.add(number, "cut short")
        else:
            raise TraceError(f"{name}, line {number}: {record.cause}")


def _hashed_trace(lines: Lines, name: object, block_tokens: int | None, time_unit: str | None) -> Trace:
    requests, skipped = _Requests(), Skipped()
    records = _whole_records(lines, name, skipped)
    sampled = list(itertools.islice(records, _SAMPLED_LINES))
    block_tokens = block_tokens or mooncake.block_tokens_of([record for _, record in sampled])
    known_unit = time_unit or mooncake.time_unit_of(sampled[0][1])
    for number, record in itertools.chain(sampled, records):
        with at_line(name, number):
            requests.add(mooncake.decode(record, block_tokens, known_unit or "ms"))
    ordered = requests.by_arrival()
    doubt, is_ambiguous = (None, False) if known_unit else mooncake.doubt_about_times(ordered)
    return Trace(
        ordered,
        block_tokens,
        notes=(*skipped.notes(), *filter(None, [doubt])),
        skipped_lines=skipped.lines,
        ambiguous_times=is_ambiguous,
    )


def _recorded_trace(lines: Lines, name: object, block_tokens: int) -> Trace:
    requests, skipped = _Requests(), Skipped()
    latest: tuple[int, JsonObject] = 0, {}  # its engine has measured the most prefill
    for number, record in _whole_records(lines, name, skipped):
        with at_line(name, number):
            requests.add(decode_recorded(record, block_tokens))
        if "engine" in record:
            latest = number, record
    with at_line(name, latest[0]):
        engine = engine_of(latest[1])
    notes = tuple(skipped.notes())
    return Trace(requests.by_arrival(), block_tokens, engine=engine, notes=notes, skipped_lines=skipped.lines)


def _logged_trace(lines: Lines, name: object, block_tokens: int, model: str | None) -> Trace:
    requests, log = _Requests(), LogReader(name)
    load = cache(ModelTokenizer)  # only once text turns up: a log of token ids needs none
    timed = None
    for number, logged in log.requests(lines):
        has_text = not isinstance(logged.prompt, list)
        with at_line(name, number):
            timed = logged.time_s is not None if timed is None else timed
            if (logged.time_s is not None) != timed:
                raise ValueError("some lines have a `timestamp` and others do not; give all or none")
            if has_text and not model:
                raise ValueError(
                    "a request log holds text; name the model whose tokenizer to use with --model"
                )
        tokenizer = load(model) if model and has_text else None
        time_s = len(requests.items) if logged.time_s is None else logged.time_s
        try:
            request = to_trace_request(logged, tokenizer, block_tokens, time_s)
        except ValueError as error:  # the server would have refused it too
            log.skipped.add(number, UNREADABLE, error)
            continue
        with at_line(name, number):
            requests.add(request)
    notes = tuple(log.skipped.notes())
    if not requests.items:
        raise TraceError(" ".join([f"{name} holds no requests.", *notes]))
    return Trace(
        requests.by_arrival(), block_tokens, bool(timed), notes=notes, skipped_lines=log.skipped.lines
    )
