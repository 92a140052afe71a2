"""Drops the billing line, with its fresh nonce, that some clients put in every system prompt.

The line is meant for a vendor's gateway and not for the model, and no prefix matches beyond it. A gateway in
between may move it, or join it to the next block with a space, so only the line's own fields are dropped.
"""

import re

from radixkv.config.json_types import JsonObject

NAME = "x-anthropic-billing-header"

_FIELD = r"[ \t]*[\w.-]+=[^;\s]*(?:;|(?=[ \t]*(?:[\r\n]|\Z)))"
BILLING_LINE = re.compile(rf"(?<!\S){NAME}:(?:{_FIELD})+[ \t]*(?:\r?\n)?", re.IGNORECASE)


def drop_billing_line(text: str) -> str:
    """A system prompt's text, as it would be had it never had the line."""
    *before, last = BILLING_LINE.split(text)
    return "".join(before) + last if last or not before else "".join(before).rstrip()


def drop_from_request(body: JsonObject) -> JsonObject:
    """A request of any chat API without the line. What is malformed stays, for its route to refuse."""
    changed: JsonObject = {
        key: _from_content(body[key], True) for key in ("system", "instructions") if key in body
    }
    for key in ("messages", "input"):
        if isinstance(body.get(key), list):
            changed[key] = list(map(_from_message, body[key]))
    return body | changed


def _from_message(message: object) -> object:
    if not isinstance(message, dict) or message.get("role") not in ("system", "developer", "user"):
        return message
    if "content" not in message:
        return message
    return message | {"content": _from_content(message["content"], message["role"] != "user")}


def _from_content(content: object, anywhere: bool) -> object:
    """In a user's turn the line goes only from the very start, where a gateway may fold a system prompt."""
    if isinstance(content, str):
        if anywhere:
            return drop_billing_line(content)
        found = BILLING_LINE.match(content)
        return content[found.end() :] if found else content
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            parts.append(part)
        elif (text := _from_content(part["text"], anywhere)) or not part["text"] or "cache_control" in part:
            parts.append(part | {"text": text})
    return parts or ("" if content else content)
