"""Where two texts part, whether they meet again, and what kind of thing lies between."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from radixkv.core.billing_line import BILLING_LINE

REJOIN_CHARS = 40  # less in common than this may be chance
_WINDOW_CHARS = 4000
_NEAR_CHARS = 100

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIME_PART = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?:z|[+-]\d\d:?\d\d)?"
    rf"|(?:{_MONTH} {_DAY}|{_DAY} {_MONTH})(?:,? \d{{4}})?\b"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:mon|tue|wed|thu|fri|sat|sun)(?=,? (?:\d|[a-z]{3} \d))"
    r"|[12]\d{9}(?:\d{3}|\.\d+)?\b)"
)
# In order of precedence: a date also looks like an id.
_VOLATILE = {
    "billing_header": BILLING_LINE,
    "timestamp": re.compile(rf"(?<![\w-]){_TIME_PART}(?:(?:t|,? |,? at ){_TIME_PART})*", re.IGNORECASE),
    "id": re.compile(r"(?a)(?<![\w-])(?=[\w-]*\d)[\w-]{6,}|(?i:(?<=id[:=])|(?<=id[:=] ))[\w-]+"),
}
VOLATILE_KINDS = tuple(_VOLATILE)


class Edit(NamedTuple):
    kind: str | None  # None: ordinary words
    start: int  # in the later text
    before: str
    after: str
    rejoined_chars: int  # equal text that follows


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items are equal. It bisects, since slices compare at the speed of C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def edits(old: str, new: str) -> Iterator[Edit]:
    """The differences from left to right. The last runs to the end if the texts never meet again."""
    old_done = new_done = 0
    shared = common_prefix(old, new)
    while old_done + shared < len(old) or new_done + shared < len(new):
        old_at, new_at = old_done + shared, new_done + shared
        kind, back, old_end, new_end = _volatile(old, old_at, new, new_at) or _words(old, old_at, new, new_at)
        back = min(back, shared)
        shared = common_prefix(old[old_end:], new[new_end:])
        yield Edit(kind, new_at - back, old[old_at - back : old_end], new[new_at - back : new_end], shared)
        old_done, new_done = old_end, new_end


def _covering(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    found = pattern.finditer(text, max(at - 2 * _NEAR_CHARS, 0), at + 2 * _NEAR_CHARS)
    return next((match for match in found if match.start() <= at <= match.end()), None)


def _volatile(old: str, old_at: int, new: str, new_at: int) -> tuple[str | None, int, int, int] | None:
    for kind, pattern in _VOLATILE.items():
        was, now = _covering(pattern, old, old_at), _covering(pattern, new, new_at)
        if was and now and (was.end() > old_at or now.end() > new_at):
            return kind, new_at - now.start(), was.end(), now.end()
    return None


def _words(old: str, old_at: int, new: str, new_at: int) -> tuple[str | None, int, int, int]:
    old_end, new_end = len(old), len(new)
    starts = [new_at + word.start() for word in re.finditer(r"\S+", new[new_at : new_at + _WINDOW_CHARS])]
    for start in starts:
        anchor = new[start : start + REJOIN_CHARS]
        found = old.find(anchor, old_at, old_at + _WINDOW_CHARS) if len(anchor) == REJOIN_CHARS else -1
        if found >= 0:
            old_end, new_end = found, start
            break
    tail = common_prefix(old[old_at:old_end][::-1], new[new_at:new_end][::-1])
    old_end, new_end = old_end - tail, new_end - tail
    if old[old_at:old_end].split() == new[new_at:new_end].split():
        return "whitespace", 0, old_end, new_end
    # Whole words read better than the letters that differ.
    head = new[max(new_at - _NEAR_CHARS, 0) : new_at]
    back, rest = (_word_chars(head[::-1]), _word_chars(new[new_end : new_end + min(tail, _NEAR_CHARS)]))
    return None, back, old_end + rest, new_end + rest


def _word_chars(text: str) -> int:
    return next((index for index, char in enumerate(text) if not char.isalnum()), len(text))
