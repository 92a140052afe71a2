"""The items of OpenAI's Responses API, as chat messages."""

import msgspec

from radixkv.config.json_types import JsonObject


def chat_messages(items: object) -> list[JsonObject]:
    """Converts a request's `input` or a response's `output`. Raises ValueError.

    The reasoning, text and calls of one answer are separate items, and become one message.
    """
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[JsonObject] = []
    for message in map(_message, msgspec.convert(items, list[JsonObject])):
        if messages and messages[-1].get("role") == message.get("role") == "assistant":
            messages[-1] = _merged(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _message(item: JsonObject) -> JsonObject:
    kind = item.get("type") or "message"
    if kind in ("function_call", "custom_tool_call"):
        function = {"name": item.get("name"), "arguments": item.get("arguments", item.get("input"))}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        parts = msgspec.convert(item.get("summary") or item.get("content") or [], list[JsonObject])
        return {"role": "assistant", "reasoning_content": "\n".join(str(part.get("text")) for part in parts)}
    if kind != "message":
        return {"role": "user", "content": [item]}  # it only needs to be told apart from other items
    role = item.get("role")
    return {"role": "system" if role == "developer" else role, "content": item.get("content")}


def _merged(first: JsonObject, second: JsonObject) -> JsonObject:
    both = (first, second)
    contents = [m["content"] for m in both if m.get("content")]
    return {
        "role": "assistant",
        "content": [part for found in contents for part in (found if isinstance(found, list) else [found])],
        "tool_calls": [call for m in both for call in m.get("tool_calls", [])],
        "reasoning_content": "\n".join(m["reasoning_content"] for m in both if m.get("reasoning_content")),
    }
