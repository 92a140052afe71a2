"""JSON Lines input, shared by every trace and request-log reader."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import orjson

MAX_LINE_CHARS = 64 << 20
MAX_DEPTH = 254

Progress = Callable[[float], None]
"""Called with the fraction of the work that is done."""


class TraceError(ValueError):
    """The input cannot be used; the message says where and why."""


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
            yield io.TextIOWrapper(binary, encoding="utf-8-sig"), raw
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text; save it as UTF-8, or name it .gz if gzipped") from None
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """A file that holds one object, on any number of lines."""
    with _opened(path) as (text, _):
        content = text.read(MAX_LINE_CHARS + 1)
    return _parse(content, path, 1, "this file must hold one JSON object")


def read_lines(path: Path, progress: Progress | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSONL or JSONL.gz file, with its line number."""
    with _opened(path) as (text, raw):
        size_bytes = path.stat().st_size if raw.seekable() else 0
        for item in parse_lines(text, path):
            if progress and size_bytes:
                progress(raw.tell() / size_bytes)
            yield item


def parse_lines(text: IO[str], name: object) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        if not line.isspace() or len(line) > MAX_LINE_CHARS:
            yield number, _parse(line, name, number, "a trace or log holds one whole object on each line")


def _parse(content: str, name: object, number: int, rule: str) -> dict[str, Any]:
    if len(content) > MAX_LINE_CHARS:
        raise TraceError(f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters")
    try:
        record = orjson.loads(content.rstrip())
    except orjson.JSONDecodeError as error:
        raise TraceError(
            f"{name}, line {number + error.lineno - 1}, column {error.colno}: not JSON ({error.msg}); {rule}"
        ) from None
    if not isinstance(record, dict):
        raise TraceError(f"{name}, line {number}: not a JSON object; {rule}")
    if _too_deep(record):
        raise TraceError(f"{name}, line {number}: nested more than {MAX_DEPTH} levels deep")
    return record


def _too_deep(record: dict[str, Any]) -> bool:
    """orjson reads deeper than it writes, so a trial write finds what would fail later, at C speed."""
    try:
        orjson.dumps(record)
    except orjson.JSONEncodeError:
        return True
    return False
