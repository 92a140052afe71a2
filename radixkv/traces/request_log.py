"""A line of a request log: an API request's body, bare or wrapped with its time and response."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import orjson
import xxhash

PROMPT_KEYS = ("messages", "prompt", "text", "input_ids")
WRAPPER_KEYS = ("body", "request")
_TIME_KEYS = ("timestamp", "time", "created", "created_at")
_NAMESPACE_KEYS = ("cache_salt", "extra_key", "lora_path")
_STOPS = {
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "tool_use": "tool_use",
    "stop": "end_turn",
    "stop_sequence": "end_turn",
    "end_turn": "end_turn",
    "length": "length",
    "max_tokens": "length",
}

Message = dict[str, Any]


@dataclass(frozen=True)
class LoggedRequest:
    """Either `messages` or `prompt` is set. Chats are in OpenAI's shape, with plain text for content."""

    messages: list[Message]
    prompt: str | list[int] | None
    tools: list[dict[str, Any]]
    template_options: dict[str, Any]
    namespace: dict[str, Any]  # requests share blocks only if these are equal
    time_s: float | None
    reply: Message | None
    stop: str | None


class _Body(msgspec.Struct):
    messages: list[Message] | None = None
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    prompt: str | list[int] | None = None
    text: Any = None  # a prompt on /generate, and an options object elsewhere
    input_ids: list[int] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Choice(msgspec.Struct):
    message: Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Response(msgspec.Struct):
    choices: list[_Choice] = []
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None


def parse_request(record: dict[str, Any]) -> LoggedRequest:
    raw = _unwrap(record)
    body = msgspec.convert(raw, _Body)
    prompt = body.input_ids or body.prompt or (body.text if isinstance(body.text, str) else None)
    if not body.messages and not prompt:
        raise ValueError("no prompt: expected `messages`, `prompt`, `text` or `input_ids`")
    messages = []
    for index, message in enumerate(body.messages or []):
        if not isinstance(message.get("role"), str):
            raise ValueError(f"messages[{index}] has no `role`")
        messages += _flatten(message)
    if messages and body.system:
        messages.insert(0, {"role": "system", "content": _text(body.system)})
    reply, stop = _reply(record.get("response"))
    return LoggedRequest(
        messages=messages,
        prompt=None if messages else prompt,
        tools=[_tool(tool) for tool in body.tools or []],
        template_options=body.chat_template_kwargs or {},
        namespace={key: raw[key] for key in _NAMESPACE_KEYS if raw.get(key)},
        time_s=next((_seconds(record[key], key) for key in _TIME_KEYS if record.get(key) is not None), None),
        reply=reply,
        stop=_STOPS.get(stop or ""),
    )


def _unwrap(record: dict[str, Any]) -> dict[str, Any]:
    while not any(key in record for key in PROMPT_KEYS):
        key = next((key for key in WRAPPER_KEYS if key in record), None)
        if key is None:
            break
        inner = _decoded(record[key])
        if not isinstance(inner, dict):
            raise ValueError(f"`{key}` is not a JSON object")
        record = inner
    return record


def _decoded(value: Any) -> Any:
    """Gateways often log a body as a string of JSON, and the API sends tool arguments so."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _seconds(value: Any, key: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        try:
            moment = datetime.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError(f"`{key}` is neither Unix time nor an ISO 8601 date") from None
        number = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= number < 1e14:
        raise ValueError(f"`{key}` is out of range for Unix seconds or milliseconds")
    return number / 1000 if number > 1e11 else number  # as seconds, that would be past the year 5000


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(_part_text(part) for part in content)
    raise ValueError("a message's `content` must be text or a list of parts")


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError("a content part must be an object")
    if isinstance(text := part.get("text", part.get("thinking")), str):
        return text
    # Media cannot be tokenised here. Its digest at least keeps different media apart.
    media = {key: value for key, value in part.items() if key != "cache_control"}
    return f"<media {xxhash.xxh3_64_hexdigest(orjson.dumps(media, option=orjson.OPT_SORT_KEYS))}>"


def _flatten(message: Message) -> list[Message]:
    """One message as OpenAI's; Anthropic's tool results become messages of their own."""
    content = message.get("content")
    calls = [_call(call) for call in msgspec.convert(message.get("tool_calls") or [], list[dict[str, Any]])]
    results = []
    if isinstance(content, list):
        parts, content = content, []
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "tool_use":
                function = {"name": part.get("name"), "arguments": part.get("input")}
                calls.append({"id": part.get("id"), "type": "function", "function": function})
            elif kind == "tool_result":
                text = _text(part.get("content"))
                results.append({"role": "tool", "content": text, "tool_call_id": part.get("tool_use_id")})
            else:
                content.append(part)
    if results and not content:
        return results
    flat = {"role": message["role"], "content": _text(content)}
    flat |= {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if message.get(key)}
    return [*results, flat | {"tool_calls": calls} if calls else flat]


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    return call | {"function": function | {"arguments": _decoded(function.get("arguments"))}}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Fields go in a fixed order, as the server's own parsing leaves them; a schema keeps its order."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    fields = {
        "name": function.get("name"),
        "description": function.get("description"),
        "parameters": function.get("parameters", function.get("input_schema")),
    }
    return {"type": "function", "function": fields}


def _reply(response: Any) -> tuple[Message | None, str | None]:
    """The first choice and why it stopped. An error body or a logged stream gives neither."""
    try:
        parsed = msgspec.convert(_decoded(response), _Response)
    except msgspec.ValidationError:
        return None, None
    if parsed.choices:
        choice = parsed.choices[0]
        message = choice.message or {"content": choice.text}
        return _flatten(message | {"role": "assistant"})[-1], choice.finish_reason
    if parsed.content:
        return _flatten({"role": "assistant", "content": parsed.content})[-1], parsed.stop_reason
    return None, None
