"""Reads `cache_control` from a Messages or a chat completions request, by Anthropic's rules.

Anything else that is wrong with the request is skipped here, and left for its route to refuse.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from radixkv.config.json_types import JsonObject
from radixkv.config.section import Duration

MOST_BREAKPOINTS = 4
SHORT_S, LONG_S = 300, 3600

# Claude Code adds a scope. It cannot widen anything here, where the API key decides who shares.
_KEYS = {"type", "ttl", "scope"}
_DURATION = TypeAdapter[float](Duration)


@dataclass(slots=True)
class Outline:
    """A request's tools, system blocks and conversation, in that order.

    A block is text that a template copies, or else a structure that it lays out in its own way.
    """

    blocks: list[str | list[object] | JsonObject] = field(default_factory=list)
    tools: int = 0
    head: int = 0  # tools and system blocks
    marks: dict[int, int] = field(default_factory=dict)  # seconds to live, by index of block


def outline(body: JsonObject) -> Outline:
    """Lists a request's blocks and breakpoints. Raises ValueError, which names the field."""
    found = Outline()
    for index, tool in _objects(body.get("tools")):
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        found.blocks.append(function)
        _mark(found, tool, "tools", index)
        _mark(found, function, "tools", index, "function")
    found.tools = len(found.blocks)
    _content(found, body.get("system"), "system")
    found.head = len(found.blocks)
    for index, message in _objects(body.get("messages")):
        leads = found.head == len(found.blocks) and message.get("role") in ("system", "developer")
        if thinking := message.get("reasoning_content"):
            found.blocks.append([thinking])
        _content(found, message.get("content"), "messages", index, "content")
        if calls := message.get("tool_calls"):
            for position, call in _objects(calls):
                found.blocks.append([call.get("function")])
                _mark(found, call, "messages", index, "tool_calls", position)
        _mark(found, message, "messages", index)
        if leads:
            found.head = len(found.blocks)
    _mark(found, body)

    if len(found.marks) > MOST_BREAKPOINTS:
        raise ValueError(
            f"cache_control: a request may have {MOST_BREAKPOINTS} breakpoints, the one at its top level "
            f"included; this one has {len(found.marks)}"
        )
    return found


def _objects(value: object) -> list[tuple[int, JsonObject]]:
    return [item for item in enumerate(value) if isinstance(item[1], dict)] if isinstance(value, list) else []


def _content(found: Outline, content: object, *place: object) -> None:
    if isinstance(content, str):
        found.blocks.append(content)
        return
    for index, block in _objects(content):
        kind = block.get("type")
        if isinstance(block.get("text"), str):
            found.blocks.append(block["text"])
        elif kind == "tool_use":
            found.blocks.append([block.get("name"), block.get("input")])
        elif kind == "thinking":
            found.blocks.append([block.get("thinking")])
        elif kind in ("tool_result", "search_result") and len(place) < 6:  # one may hold the other
            found.blocks.append([])
            _content(found, block.get("content"), *place, index, "content")
        else:
            found.blocks.append([])
        _mark(found, block, *place, index)


def _mark(found: Outline, owner: JsonObject, *place: object) -> None:
    """Puts the owner's breakpoint, if it has one, after the latest block."""
    control = owner.get("cache_control")
    if control is None:
        return
    if not isinstance(control, dict) or not control.keys() <= _KEYS:
        raise _malformed(place, ': expected {"type": "ephemeral"}, with an optional "ttl"')
    if control.get("type") != "ephemeral":
        raise _malformed(place, '.type: must be "ephemeral"')
    ttl_s, last = _lifetime_s(control.get("ttl"), place), len(found.blocks) - 1
    if found.marks.get(last, ttl_s) != ttl_s:
        raise _malformed(place, ".ttl: the block that it falls on already has a breakpoint with another ttl")
    if ttl_s > next(reversed(found.marks.values()), ttl_s):
        raise _malformed(place, '.ttl: "1h" may not follow "5m"; the order is tools, system, messages')
    if last >= 0:
        found.marks[last] = ttl_s


def _lifetime_s(ttl: object, place: tuple[object, ...]) -> int:
    """The shorter of the two priced lifetimes that covers `ttl`, which gateways write in any unit."""
    if ttl is None:
        return SHORT_S
    with suppress(ValueError):
        if 0 < (seconds := _DURATION.validate_python(ttl)) <= LONG_S and not isinstance(ttl, bool):
            return SHORT_S if seconds <= SHORT_S else LONG_S
    raise _malformed(place, '.ttl: must be a time of up to an hour, such as "5m", "300s" or "1h"')


def _malformed(place: tuple[object, ...], cause: str) -> ValueError:
    return ValueError(".".join(map(str, (*place, "cache_control"))) + cause)
