"""What a router reads from a request. It only reads: the replica gets the client's bytes, and judges them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import orjson
import xxhash

from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.core.billing_line import drop_from_request
from radixkv.tenancy import named
from radixkv.traces.request_log import LoggedRequest, parse_request

CONVERSATION_HEADER = "x-radixkv-conversation-id"
_OPENING_ITEMS = 1024  # characters or token ids that stand for a conversation without messages
_STORED = ("/v1/responses/", *(f"{route}/" for route in named.ROUTES))
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_NO_PREFILL = ("/v1/messages/count_tokens", "/v1/tokenize", "/tokenize")


@dataclass(frozen=True)
class RoutedRequest:
    scope: wire.RootQuery
    prompt: LoggedRequest | None  # None if it has none, or one that we cannot read
    size_bytes: int
    stored: str | None  # names a response or a cache, which only one replica has
    conversation: str | None
    # A digest of the first image, sound or video, if the body has it apart from the prompt. Its place
    # there is unknown, so none of the prompt's blocks may match a report. In a message, media has a place.
    media: bytes = b""

    def draw(self) -> float:
        """A number from 0 to 1 that is the same for every turn of a conversation, on every router."""
        opening: object = self.conversation
        if opening is None and self.prompt is not None:
            messages = _without_billing_line(self.prompt).messages
            first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
            opening = messages[: first + 1] or (self.prompt.prompt or "")[:_OPENING_ITEMS]
        return xxhash.xxh3_64_intdigest(ascii(opening).encode()) / 2**64


def read_request(path: str, headers: Mapping[str, str], data: bytes) -> RoutedRequest:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError:
        body = None
    body = body if isinstance(body, dict) else {}
    text = {key: value for key, value in body.items() if isinstance(value, str)}
    keys = tuple((name, headers[name]) for name in wire.KEY_HEADERS if name in headers)
    scope = wire.RootQuery(keys, *map(text.get, ("extra_key", "cache_salt", "model", "lora_path")))
    stored = next((path.removeprefix(p).split("/")[0] for p in _STORED if path.startswith(p)), None)
    try:
        stored = stored or text.get("previous_response_id") or named.name_in(body)
        prompt = _prompt(path, body) if body and path not in _NO_PREFILL else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        prompt = None
    return RoutedRequest(
        scope, prompt, len(data), stored, headers.get(CONVERSATION_HEADER), _first_media(body)
    )


def _first_media(body: JsonObject) -> bytes:
    item = body.get("image_data") or body.get("video_data") or body.get("audio_data")
    while item and isinstance(item, list):
        item = item[0]
    return xxhash.xxh3_128_digest(str(item).encode()) if item else b""


def _prompt(path: str, body: JsonObject) -> LoggedRequest:
    if body.get("messages"):
        body = body | {"messages": list(map(_joined, body["messages"]))}
    prompt = parse_request(body)
    if not prompt.messages:
        return prompt
    # Templates often print a tool as JSON, so its fields must be those that SGLang passes on, in its order.
    pairs = zip(body.get("tools") or [], prompt.tools, strict=True)
    if path == "/v1/chat/completions":
        functions = [{k: v for k, v in raw["function"].items() if k in _FUNCTION_FIELDS} for raw, _ in pairs]
    else:
        functions = [tool["function"] | {"strict": raw.get("strict", False)} for raw, tool in pairs]
    tools = [{"type": "function", "function": function} for function in functions]
    return replace(prompt, tools=[] if body.get("tool_choice") == "none" else tools)


def as_seen_by(status: wire.Status, prompt: LoggedRequest) -> LoggedRequest:
    """The request with the changes that this replica makes before it applies the chat template."""
    if blank := status.blank_tool:
        tools = []
        for tool in prompt.tools:
            absent = {key: value for key, value in blank["function"].items() if key not in tool["function"]}
            tools.append(blank | {"function": tool["function"] | absent})
        prompt = replace(prompt, tools=tools)
    return _without_billing_line(prompt) if status.drops_billing_line else prompt


def _without_billing_line(prompt: LoggedRequest) -> LoggedRequest:
    return replace(prompt, messages=drop_from_request({"messages": prompt.messages})["messages"])


def _joined(message: JsonObject) -> JsonObject:
    """Joins the parts of a message that is all text with spaces, as SGLang does."""
    parts = message.get("content")
    if isinstance(parts, list) and all(part.get("type") == "text" for part in parts):
        return message | {"content": " ".join(part["text"] for part in parts)}
    return message
