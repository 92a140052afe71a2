"""The three APIs whose requests go through a chat template: their routes, and what their bodies share."""

from typing import Annotated

import msgspec
import orjson
import xxhash

from radixkv.config.json_types import JsonObject

CHAT, MESSAGES, RESPONSES = ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PROMPT_ROUTES = (*ROUTES, "/v1/completions", "/generate")

_MEDIA = ("image", "image_url", "input_image", "video_url", "audio_url", "input_audio")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "search_result")
_TokenIds = Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]], msgspec.Meta(min_length=1)]


def route_of(body: JsonObject) -> str:
    """The route that a body was most likely written for. Plain chat is taken as OpenAI's."""
    if not body.get("messages"):
        return RESPONSES if body.get("input") else "/generate"
    blocks = [block for turn in _objects(body["messages"]) for block in _objects(turn.get("content"))]
    is_anthropic = (
        body.get("system")
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS or "signature" in block for block in blocks)
    )
    return MESSAGES if is_anthropic else CHAT


def token_ids(prompt: object) -> list[int]:
    """Checks a prompt that is given as tokens. Raises ValueError."""
    try:
        return msgspec.convert(prompt, _TokenIds)
    except msgspec.ValidationError:
        raise ValueError("expected one prompt, as messages, a text or a list of token ids") from None


def media_text(part: JsonObject) -> str:
    """Stands for a part that cannot be tokenised. Its digest keeps different media apart."""
    media = {key: value for key, value in part.items() if key != "cache_control"}
    return f"<media {xxhash.xxh3_64_hexdigest(orjson.dumps(media, option=orjson.OPT_SORT_KEYS))}>"


def with_media_as_text(body: JsonObject) -> JsonObject:
    """The body with `media_text` for each image, sound and video."""
    kind = "text" if body.get("messages") else "input_text"

    def replaced(item: object) -> object:
        if not isinstance(item, dict):
            return item
        if item.get("type") in _MEDIA:
            return {"type": kind, "text": media_text(item)}
        lists = [key for key in ("messages", "input", "content", "output") if isinstance(item.get(key), list)]
        return item | {key: list(map(replaced, item[key])) for key in lists}

    return msgspec.convert(replaced(body), JsonObject)


def _objects(value: object) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
