"""Parts a chat request into the question, compared by meaning, and its scope, which must match exactly."""

import hashlib
from typing import NamedTuple

import orjson

from radixkv.config.json_types import JsonObject

# These shape the delivery and not the answer.
_DELIVERY = ("stream", "stream_options", "priority")
# These ask for more than an answer's text, or take the prompt from somewhere other than the messages.
_UNSUPPORTED = ("logprobs", "top_logprobs", "return_", "session_", "bootstrap_", "input_ids", "rid")


class Question(NamedTuple):
    text: str
    scope: bytes


def read_question(body: object, *owner: str | None) -> Question | None:
    """A request's question; None if only the engine may answer. `owner` and unknown fields scope it."""
    if not isinstance(body, dict) or body.get("n") not in (None, 1) or not _delivery_is_plain(body):
        return None
    if any(name.startswith(_UNSUPPORTED) and not (v is None or v is False) for name, v in body.items()):
        return None
    match body.get("messages"):
        case [*earlier, {"role": "user", "content": str(text), **last}]:
            attached: list[object] = []  # the parts before the question: a document, say, or an image
        case [
            *earlier,
            {"role": "user", "content": [*attached, {"type": "text", "text": str(text)}], **last},
        ]:
            pass
        case _:
            return None
    settings = sorted(item for item in body.items() if item[0] not in (*_DELIVERY, "messages"))
    try:
        exact = orjson.dumps([owner, settings, earlier, attached, last])
    except orjson.JSONEncodeError:
        return None
    return Question(text, hashlib.blake2b(exact, digest_size=16).digest()) if text.strip() else None


def _delivery_is_plain(body: JsonObject) -> bool:
    """Whether the fields that say how to send the answer are usual. Odd ones are left to SGLang."""
    options = body.get("stream_options")
    flags = [body.get("stream"), *(options.values() if isinstance(options, dict) else ())]
    return (
        isinstance(options, dict | None)
        and isinstance(body.get("priority"), int | None)
        and all(isinstance(flag, bool | None) for flag in flags)
    )
