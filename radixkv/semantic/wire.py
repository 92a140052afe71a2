"""An answer, read from a response or a stream of either chat API, and written as any of them."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from radixkv.config.json_types import JsonObject

# An answer that calls a tool is never kept: a near miss must not act in the world.
_FINISHES = ("stop", "length", "end_turn", "max_tokens", "stop_sequence")


@dataclass(frozen=True, slots=True)
class Answer:
    model: str
    text: str
    reasoning: str
    finish: str  # in its own API's words
    matched_stop: str | int | None
    prompt_tokens: int
    output_tokens: int

    @property
    def size_bytes(self) -> int:
        return self.text.__sizeof__() + self.reasoning.__sizeof__() + self.model.__sizeof__()


def read(api: str, body: bytes, streamed: bool, prompt_tokens: int, output_tokens: int) -> Answer | None:
    """Reads a response; None unless it is a whole answer, of nothing but text and reasoning."""
    records = [body]
    if streamed:
        records = [line[5:].strip() for line in body.split(b"\n") if line.startswith(b"data:")]
        if api == "openai" and records[-1:] != [b"[DONE]"]:
            return None
    try:
        events = [orjson.loads(record) for record in records if record != b"[DONE]"]
        if any("error" in event for event in events):
            return None
        model, parts, finish, stop = (_read_openai if api == "openai" else _read_anthropic)(events)
        text, reasoning = ("".join(part.get(kind) or "" for part in parts) for kind in ("text", "thinking"))
    except (ValueError, LookupError, TypeError):
        return None
    if finish not in _FINISHES or not text:
        return None
    return Answer(model, text, reasoning, finish, stop, prompt_tokens, output_tokens)


def _read_openai(events: list[JsonObject]) -> tuple[str, list[JsonObject], str, str | None]:
    choices = [choice for event in events for choice in event["choices"]]
    messages = [choice.get("message") or choice["delta"] for choice in choices]
    if any(message.get("tool_calls") for message in messages):
        raise ValueError("a tool call")
    parts = [{"text": part.get("content"), "thinking": part.get("reasoning_content")} for part in messages]
    return events[0]["model"], parts, choices[-1]["finish_reason"], choices[-1].get("matched_stop")


def _read_anthropic(events: list[JsonObject]) -> tuple[str, list[JsonObject], str, str | None]:
    if events[0]["type"] == "message":
        start = end = events[0]
        parts = start["content"]
    elif events[-1]["type"] == "message_stop":
        start, end = events[0]["message"], events[-2]["delta"]
        parts = [
            e.get("content_block") or e["delta"]
            for e in events[1:-2]
            if e.keys() & {"content_block", "delta"}
        ]
    else:
        raise ValueError("cut short")
    if any(part["type"].removesuffix("_delta") not in ("text", "thinking") for part in parts):
        raise ValueError("more than text")
    return start["model"], parts, end["stop_reason"], end.get("stop_sequence")


def whole(api: str, answer: Answer) -> bytes:
    if api == "anthropic":
        return orjson.dumps(_message(answer))
    choice = {"index": 0, "message": _assistant(answer), "logprobs": None} | _ending(answer)
    return orjson.dumps(_head(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)})


def stream(api: str, answer: Answer, with_usage: bool) -> Iterator[bytes]:
    if api == "anthropic":
        for event in _message_events(_message(answer)):
            yield b"event: %s\ndata: %s\n\n" % (event["type"].encode(), orjson.dumps(event))
        return
    head, choice = _head(answer, "chat.completion.chunk"), {"index": 0, "finish_reason": None}
    deltas = [{"role": "assistant", "content": ""}, {"content": answer.text}]
    if answer.reasoning:
        deltas.insert(1, {"reasoning_content": answer.reasoning})
    chunks: list[JsonObject] = [{"choices": [choice | {"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [choice | {"delta": {}} | _ending(answer)]})
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(answer)})
    for chunk in chunks:
        yield b"data: %s\n\n" % orjson.dumps(head | chunk)
    yield b"data: [DONE]\n\n"


def _head(answer: Answer, kind: str) -> JsonObject:
    return {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": answer.model}


def _assistant(answer: Answer) -> JsonObject:
    return {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning or None}


def _ending(answer: Answer) -> JsonObject:
    return {"finish_reason": answer.finish, "matched_stop": answer.matched_stop}


def _usage(answer: Answer) -> JsonObject:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.prompt_tokens + answer.output_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.prompt_tokens},
        "semantic_cache_hit": True,
    }


def _message(answer: Answer) -> JsonObject:
    parts = {"thinking": answer.reasoning, "text": answer.text}
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": [{"type": kind, kind: text} for kind, text in parts.items() if text],
        "stop_reason": answer.finish,
        "stop_sequence": answer.matched_stop,
        "usage": {
            "input_tokens": 0,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": answer.prompt_tokens,
            "output_tokens": answer.output_tokens,
            "semantic_cache_hit": True,
        },
    }


def _message_events(message: JsonObject) -> Iterator[JsonObject]:
    ending, usage = {name: message[name] for name in ("stop_reason", "stop_sequence")}, message["usage"]
    opening: JsonObject = dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        yield {"type": "content_block_start", "index": index, "content_block": block | {kind: ""}}
        yield {"type": "content_block_delta", "index": index, "delta": block | {"type": f"{kind}_delta"}}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
