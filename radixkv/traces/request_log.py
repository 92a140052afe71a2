"""A line of a request log: an API request's body, bare or wrapped with its time and response."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
import orjson

from radixkv.config.json_types import JsonObject
from radixkv.core import chat_apis, repairs
from radixkv.traces import responses

PROMPT_KEYS = ("messages", "prompt", "text", "input_ids", "input")
WRAPPER_KEYS = ("body", "request", "request_body", "proxy_server_request")
_START_KEYS = (
    "startTime", "start_time", "timestamp", "time", "created", "created_at", "@timestamp", "ts", "logged_at",
)  # fmt: skip
ROUTE_KEYS = ("call_type", "url", "route", "path", "endpoint")
_END_KEYS = ("endTime", "end_time")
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

Message = JsonObject


@dataclass(frozen=True)
class LoggedRequest:
    """A request's body, and a plain view of it for comparing requests of any API.

    Either `messages` or `prompt` is set. Chats are in OpenAI's shape, with plain text for content.
    """

    messages: list[Message]
    prompt: str | list[int] | None
    tools: list[JsonObject]
    template_options: JsonObject
    namespace: JsonObject  # requests share blocks only if these are equal
    time_s: float | None
    reply: Message | None
    stop: str | None
    duration_s: float = 0.0
    reply_ids: tuple[int, ...] = ()  # where the log has the reply as tokens
    tool_choice: str | None = None  # "none", or the one tool that may be called
    route: str = field(default="", compare=False)
    body: JsonObject = field(default_factory=dict, compare=False, repr=False)  # as the client sent it


class _Body(msgspec.Struct):
    messages: list[Message] | None = None
    system: str | list[JsonObject] | None = None
    tools: list[JsonObject] | None = None
    functions: list[JsonObject] | None = None  # the older name of `tools`
    instructions: str | None = None
    input: str | list[JsonObject] | None = None
    prompt: str | list[int] | None = None
    text: object = None  # a prompt on /generate, and an options object elsewhere
    input_ids: list[int] | None = None
    chat_template_kwargs: JsonObject | None = None


class _Choice(msgspec.Struct):
    message: Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Ending(msgspec.Struct):
    finish_reason: JsonObject | None = None


class _Response(msgspec.Struct):
    """The fields of a chat or completion, of Anthropic's message, of a Responses reply, and of /generate."""

    choices: list[_Choice] = []
    content: list[JsonObject] | None = None
    stop_reason: str | None = None
    output: list[JsonObject] | None = None
    status: str | None = None
    text: object = None
    output_ids: tuple[int, ...] | None = None
    meta_info: _Ending | None = None


def parse_request(record: JsonObject) -> LoggedRequest:
    """Raises ValueError if the record holds no prompt that can be read."""
    raw = body_of(record)
    body = msgspec.convert(raw, _Body)
    prompt = body.input_ids or body.prompt or (body.text if isinstance(body.text, str) else None)
    messages = _messages(body)
    if not messages and not prompt:
        raise ValueError("no prompt: expected `messages`, `input`, `prompt`, `text` or `input_ids`")
    response = _response(record.get("response"))
    reply, stop = _reply(response)
    start_s, end_s = _time(record, _START_KEYS), _time(record, _END_KEYS)
    return LoggedRequest(
        messages=messages,
        prompt=None if messages else prompt,
        tools=[_tool(tool) for tool in body.tools or body.functions or []],
        template_options=body.chat_template_kwargs or {},
        namespace={key: raw[key] for key in _NAMESPACE_KEYS if raw.get(key)},
        time_s=start_s,
        reply=reply,
        stop=_STOPS.get(stop or ""),
        duration_s=0.0 if start_s is None or end_s is None else max(end_s - start_s, 0.0),
        reply_ids=response.output_ids or (),
        tool_choice=repairs.tool_choice(raw),
        route=_route(record, raw),
        body=raw,
    )


def _route(record: JsonObject, body: JsonObject) -> str:
    """The route that the log names, if the body could be meant for it. Else the body's likeliest."""
    named, likeliest = " ".join(str(record.get(key)) for key in ROUTE_KEYS), chat_apis.route_of(body)
    if not body.get("messages"):
        return likeliest
    if chat_apis.MESSAGES in named or "anthropic_messages" in named:
        return chat_apis.MESSAGES
    return chat_apis.CHAT if chat_apis.CHAT in named else likeliest


def body_of(record: JsonObject) -> JsonObject:
    """The request's body, out of whatever a gateway wrapped it in. Raises ValueError."""
    while not any(map(record.get, PROMPT_KEYS)):
        key = next((key for key in WRAPPER_KEYS if key in record), None)
        if key is None:
            break
        inner = decoded(record[key])
        if not isinstance(inner, dict):
            raise ValueError(f"`{key}` is not a JSON object")
        record = inner
    return _litellm_body(record) if "model_parameters" in record else record


def decoded(value: object) -> object:
    """Decodes a string of JSON. Gateways often log a body so, and the API sends tool arguments so."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _litellm_body(record: JsonObject) -> JsonObject:
    """LiteLLM logs any API's prompt as `messages`, and the rest of the body, tools included, apart."""
    body = msgspec.convert(decoded(record["model_parameters"]) or {}, JsonObject)
    body = msgspec.convert(body.get("extra_body") or {}, JsonObject) | body
    call_type = str(record.get("call_type"))
    prompt = record.get("messages")
    key = "input" if "responses" in call_type else "prompt" if isinstance(prompt, str) else "messages"
    return body | {key: prompt}


def _messages(body: _Body) -> list[Message]:
    given = body.messages or (responses.chat_messages(body.input) if body.input else [])
    messages = []
    for index, message in enumerate(given):
        if not isinstance(message.get("role"), str):
            raise ValueError(f"messages[{index}] has no `role`")
        messages += _flatten(message)
    if messages and (system := body.system or body.instructions):
        messages.insert(0, {"role": "system", "content": _text(system)})
    return messages


def _time(record: JsonObject, keys: tuple[str, ...]) -> float | None:
    return next((_seconds(record[key], key) for key in keys if record.get(key) is not None), None)


def _seconds(value: object, key: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        try:
            moment = datetime.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError(f"`{key}` is neither Unix time nor an ISO 8601 date") from None
        number = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= number < 1e14:
        raise ValueError(f"`{key}` is out of range for Unix seconds or milliseconds")
    return number / 1000 if number > 1e11 else number  # as seconds, that would be past the year 5000


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(_part_text(part) for part in content)
    raise ValueError("a message's `content` must be text or a list of parts")


def _part_text(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError("a content part must be an object")
    text = part.get("text", part.get("thinking"))
    return text if isinstance(text, str) else chat_apis.media_text(part)


def _flatten(message: Message) -> list[Message]:
    """One message as OpenAI's; Anthropic's tool results become messages of their own."""
    content = message.get("content")
    calls = [_call(call) for call in msgspec.convert(message.get("tool_calls") or [], list[JsonObject])]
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
            elif kind == "thinking" and isinstance(part.get("thinking"), str):
                message = message | {"reasoning_content": part["thinking"]}
            else:
                content.append(part)
    if results and not content:
        return results
    flat = {"role": message["role"], "content": _text(content)}
    flat |= {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if message.get(key)}
    return [*results, flat | {"tool_calls": calls} if calls else flat]


def _call(call: JsonObject) -> JsonObject:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    return call | {"function": function | {"arguments": decoded(function.get("arguments"))}}


def _tool(tool: JsonObject) -> JsonObject:
    """A tool in OpenAI's shape. Its schema keeps its own order."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    fields = {
        "name": function.get("name"),
        "description": function.get("description"),
        "parameters": function.get("parameters", function.get("input_schema")),
    }
    return {"type": "function", "function": fields}


def _response(value: object) -> _Response:
    """An error body or a logged stream gives an empty response."""
    try:
        return msgspec.convert(decoded(value), _Response)
    except msgspec.ValidationError:
        return _Response()


def _reply(response: _Response) -> tuple[Message | None, str | None]:
    """The first answer, and why it stopped."""
    if response.choices:
        choice = response.choices[0]
        message = choice.message or {"content": choice.text}
        return _flatten(message | {"role": "assistant"})[-1], choice.finish_reason
    if response.content:
        return _flatten({"role": "assistant", "content": response.content})[-1], response.stop_reason
    if response.output:
        reply = _flatten(responses.chat_messages(response.output)[-1] | {"role": "assistant"})[-1]
        ended = "tool_use" if "tool_calls" in reply else "end_turn"
        return reply, "length" if response.status == "incomplete" else ended
    ending = response.meta_info.finish_reason if response.meta_info else None
    text = {"role": "assistant", "content": response.text} if isinstance(response.text, str) else None
    return text, str(ending.get("type")) if ending else None
