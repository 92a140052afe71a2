"""Limits the schemas, grammars and regular expressions that the scheduler compiles or runs.

The grammar compiler recurses in the scheduler's process, where a stack overflow ends the server. A stop
pattern is searched for at each token, while all other requests wait. Each check raises ValueError.
"""

import re
from re import _compiler, _parser  # type: ignore[attr-defined]

import orjson

from radixkv.server.json_shape import check_shape

MOST_GROUPS = 1_000
MOST_RULES = 5_000
MOST_REFERENCE_DEPTH = 5_000

# A repeat with no end counts as this many ways to match. A pattern may have one, and some small choices.
_OPEN_WAYS = 1_000
_MOST_WAYS = 100 * _OPEN_WAYS
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)


def check_schema(text: str) -> None:
    """Checks a JSON schema or a structural tag. One that is not JSON is left to the compiler."""
    depth, references = check_shape(text.encode()), set()
    try:
        waiting = [orjson.loads(text)]
    except orjson.JSONDecodeError:
        # The compiler's own parser also takes NaN and lone surrogates, so a schema could hide behind them.
        if text.lstrip().startswith("{"):
            raise ValueError("it is not valid JSON") from None
        return
    for value in waiting:
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
            if "$ref" in value:
                references.add(str(value["$ref"]))
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str):
            if value.count("(") > MOST_GROUPS:
                raise ValueError(f"a pattern in it has more than {MOST_GROUPS:,} groups")
            check_grammar(value)
    if len(references) * depth > MOST_REFERENCE_DEPTH:
        raise ValueError(f"its distinct references times its depth is over {MOST_REFERENCE_DEPTH:,}")


def check_grammar(text: str) -> None:
    if text.count("::=") > MOST_RULES:
        raise ValueError(f"it has more than {MOST_RULES:,} rules")


def check_stop_pattern(text: str) -> None:
    """Refuses a regular expression that can backtrack for long, such as `(a+)+b` or `.*.*b`."""
    try:
        ways = _ways(_parser.parse(text), ends=True)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    if ways > _MOST_WAYS:
        raise ValueError("it could backtrack for too long; use fewer repeats, and none inside another")


def _ways(pattern: _parser.SubPattern, ends: bool = False) -> int:
    """An upper bound on the ways in which a search tries the pattern. `ends` says that nothing follows it."""
    ways, items = 1, list(pattern)
    for (kind, value), following in zip(items, [*items[1:], None], strict=False):
        last = ends and following is None
        if kind in _REPEATS:
            least, most, body = value
            ways *= _ways(body) ** min(most, _MOST_WAYS.bit_length())
            if not last and not _stops_at(body, following):
                ways *= min(most - least + 1, _OPEN_WAYS)
        elif kind is _parser.BRANCH:
            ways *= sum(_ways(branch, last) for branch in value[1])
        elif kind in (_parser.SUBPATTERN, _parser.ASSERT, _parser.ASSERT_NOT):
            ways *= _ways(value[-1], last and kind is _parser.SUBPATTERN)
        elif kind is _parser.ATOMIC_GROUP:
            ways *= _ways(value)
        elif kind is _parser.GROUPREF_EXISTS:
            ways *= sum(_ways(branch or []) for branch in value[1:])
        ways = min(ways, _MOST_WAYS + 1)
    return ways


def _stops_at(body: _parser.SubPattern, following: tuple[object, int] | None) -> bool:
    """Whether a repeat of one character is followed by a literal that it cannot take, as in `\\d+\\.`."""
    if following is None or following[0] is not _parser.LITERAL or body.getwidth() != (1, 1):
        return False
    if body[0][0] not in (_parser.LITERAL, _parser.NOT_LITERAL, _parser.IN, _parser.ANY):
        return False
    return not any(_compiler.compile(body, flags).match(chr(following[1])) for flags in (0, re.I | re.S))
