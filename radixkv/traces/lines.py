"""JSON Lines input, shared by every trace and request-log reader."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import orjson

from radixkv.config.json_types import JsonObject

MAX_LINE_CHARS = 64 << 20
MAX_DEPTH = 254

Progress = Callable[[float], None]
"""Called with the fraction of the work that is done."""

# What a logger puts before a record: some words with a time among them.
_LOGGER_PREFIX = re.compile(
    r'[^{"]{0,100}?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?)[^{"=]{0,200}(?=\{)'
)
_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_ARRAY_ADVICE = "a JSON array; put one object on each line, as `jq -c '.[]'` does"
_UNDECODED = re.compile("[\udc80-\udcff\0]")


class TraceError(ValueError):
    """The input cannot be used; the message says where and why."""


@dataclass(frozen=True)
class BadLine:
    """Stands for a line that holds no JSON object. Each format decides whether that ends the run."""

    cause: str
    start: str = ""  # its first characters, which are never shown
    is_cut: bool = False  # the file ends inside it, as a log does while it is being written


Lines = Iterator[tuple[int, JsonObject | BadLine]]


class Skipped:
    """Counts the lines that a reader has left out, by the reason."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._examples: dict[str, str] = {}

    @property
    def lines(self) -> int:
        return sum(self._counts.values())

    def add(self, number: int, reason: str, detail: object = "") -> None:
        self._counts[reason] = self._counts.get(reason, 0) + 1
        self._examples.setdefault(reason, f"line {number}: {detail}" if detail else f"line {number}")

    def notes(self) -> list[str]:
        return [
            f"Skipped {count:,} {'line' if count == 1 else 'lines'}: {reason} "
            f"({'' if count == 1 else 'first at '}{self._examples[reason]})."
            for reason, count in self._counts.items()
        ]


@contextmanager
def at_line(name: object, number: int) -> Iterator[None]:
    """Puts the file and the line in front of any complaint about a record."""
    try:
        yield
    except TraceError:
        raise
    except ValueError as error:
        raise TraceError(f"{name}, line {number}: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """The text, and the file beneath it."""
    try:
        with path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            yield io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape"), raw
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_object(path: Path) -> JsonObject:
    """Reads a file that holds one object, on any number of lines."""
    with _opened(path) as (text, _):
        content = text.read(MAX_LINE_CHARS + 1)
    if len(content) > MAX_LINE_CHARS:
        raise TraceError(f"{path} is longer than the limit of {MAX_LINE_CHARS:,} characters")
    try:
        return _parse(content, "this file must hold one JSON object")
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None


def read_lines(path: Path) -> Iterator[tuple[int, JsonObject]]:
    """Each object of a file in which every line must hold one, with its line number."""
    for number, record in scan_lines(path):
        if isinstance(record, BadLine):
            raise TraceError(f"{path}, line {number}: {record.cause}")
        yield number, record


def scan_lines(path: Path, progress: Progress | None = None) -> Lines:
    """Each line of a JSONL or JSONL.gz file that is not blank, with its number."""
    with _opened(path) as (text, raw):
        size_bytes = path.stat().st_size if raw.seekable() else 0
        for item in parse_lines(text, path):
            if progress and size_bytes:
                progress(raw.tell() / size_bytes)
            yield item


def parse_lines(text: IO[str], name: object) -> Lines:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise TraceError(f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters")
        if not line.isspace():
            yield number, _record(line)


def _record(line: str) -> JsonObject | BadLine:
    content = line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
    prefix = _LOGGER_PREFIX.match(content)
    try:
        record = _parse(content[prefix.end() if prefix else 0 :], "each line must hold one whole object")
    except ValueError as error:
        cause = _ARRAY_ADVICE if _ARRAY.match(content) else str(error)
        return BadLine(cause, line[:200], is_cut=not line.endswith("\n"))
    return {"logged_at": prefix[1]} | record if prefix else record


def _parse(content: str, rule: str) -> JsonObject:
    try:
        record = orjson.loads(content.rstrip())
    except orjson.JSONDecodeError as error:
        if _UNDECODED.search(content):
            raise ValueError("not UTF-8 text; save it as UTF-8, or name it .gz if gzipped") from None
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise ValueError(f"not JSON at {place} ({error.msg}); {rule}") from None
    if not isinstance(record, dict):
        raise ValueError(f"not a JSON object; {rule}")
    try:
        orjson.dumps(record)  # orjson reads deeper than it writes, so this finds what would fail later
    except orjson.JSONEncodeError:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep") from None
    return record
