"""What a client may ask for in headers. Each function raises ValueError for a malformed one."""

import re

from starlette.datastructures import Headers

from radixkv.policy import Signals

_LONGEST_RETURN_S = 7 * 86_400


def hints(headers: Headers) -> Signals:
    state = headers.get("x-radixkv-conversation", "open").strip().lower()
    if state not in ("open", "ended"):
        raise ValueError("x-radixkv-conversation must be `open` or `ended`")
    returns_in = headers.get("x-radixkv-returns-in", "").strip()
    if returns_in and not (
        re.fullmatch(r"[0-9]+(\.[0-9]+)?", returns_in) and float(returns_in) <= _LONGEST_RETURN_S
    ):
        raise ValueError(f"x-radixkv-returns-in must be a number of seconds, from 0 to {_LONGEST_RETURN_S}")
    return Signals(ended=state == "ended", returns_in_s=float(returns_in) if returns_in else None)


def memory_only(headers: Headers) -> bool:
    words = {word.strip().lower() for word in headers.getlist("x-radixkv-memory-only")}
    if words - {"true", "false"}:
        raise ValueError("x-radixkv-memory-only must be `true` or `false`")
    return "true" in words
