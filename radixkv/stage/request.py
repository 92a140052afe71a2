"""What a router reads from a request. It only reads: the replica gets the client's bytes, and judges them."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import orjson
import xxhash

from radixkv.config.json_types import JsonObject
from radixkv.core import wire
from radixkv.tenancy import named
from radixkv.traces.request_log import LoggedRequest, parse_request
from radixkv.traces.request_tokens import without_billing_line

CONVERSATION_HEADER = "x-radixkv-conversation-id"
_OPENING_ITEMS = 1024  # characters or token ids that stand for a conversation without messages
_STORED = ("/v1/responses/", *(f"{route}/" for route in named.ROUTES))
_NO_PREFILL = ("/v1/messages/count_tokens", "/v1/tokenize", "/tokenize")


@dataclass(frozen=True)
class RoutedRequest:
    scope: wire.RootQuery
    prompt: LoggedRequest | None  # None if it has none, or one that we cannot read
    data: bytes  # the body
    stored: str | None  # names a response or a cache, which only one replica has
    conversation: str | None
    # A digest of the first image, sound or video, if the body has it apart from the prompt. Its place
    # there is unknown, so none of the prompt's blocks may match a report. In a message, media has a place.
    media: bytes = b""
    # Its tokens, by the `rendering` of the replicas that would make them.
    rendered: dict[str, array] = field(default_factory=dict, compare=False)

    def draw(self) -> float:
        """A number from 0 to 1 that is the same for every turn of a conversation, on every router."""
        opening: object = self.conversation
        if opening is None and self.prompt is not None:
            messages = self.prompt.messages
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
        prompt = None
        if body and path not in _NO_PREFILL:  # the line's nonce must not decide where a conversation goes
            prompt = without_billing_line(parse_request({"route": path, "body": body}))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        prompt = None
    return RoutedRequest(scope, prompt, data, stored, headers.get(CONVERSATION_HEADER), _first_media(body))


def _first_media(body: JsonObject) -> bytes:
    item = body.get("image_data") or body.get("video_data") or body.get("audio_data")
    while item and isinstance(item, list):
        item = item[0]
    return xxhash.xxh3_128_digest(str(item).encode()) if item else b""
