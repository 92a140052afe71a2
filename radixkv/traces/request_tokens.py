"""Logged requests as the tokens that a model would be given."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import orjson
import xxhash

from radixkv.config import Settings
from radixkv.config.flags import canonical
from radixkv.config.json_types import JsonObject
from radixkv.core import chat_apis, repairs
from radixkv.core.billing_line import drop_from_request
from radixkv.policy import Signals
from radixkv.traces.block_ids import block_ids
from radixkv.traces.lines import TraceError
from radixkv.traces.request import TraceRequest
from radixkv.traces.request_log import LoggedRequest, Message

if TYPE_CHECKING:
    from radixkv.render.renderer import Renderer


class Tokenizer(ABC):
    """Its methods raise ValueError for a request that the server would refuse."""

    repairs: frozenset[str] = frozenset()

    @abstractmethod
    def tokens(self, request: LoggedRequest) -> tuple[list[int], list[int]]:
        """The prompt, and the reply where the log has it."""

    @abstractmethod
    def chat(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> list[int]:
        """Plain `messages` with the request's tools and options, to see what a change to them would do.

        Compare the results only with each other, since the plain view of a request is not exact.
        """

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...


class ServerTokenizer(Tokenizer):
    """Gives the tokens of a server that has this renderer and makes these repairs."""

    def __init__(self, renderer: "Renderer", made: frozenset[str]) -> None:
        self._renderer, self.repairs = renderer, made

    def tokens(self, request: LoggedRequest) -> tuple[list[int], list[int]]:
        return self._renderer.render(request.route, request.body, self.repairs).tokens, self._reply(request)

    def chat(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> list[int]:
        # On chat completions a template may refuse a late system message that another API would have moved.
        made = self.repairs | {repairs.LATE_SYSTEM}
        body = _chat_body(request, messages)
        return self._renderer.render(chat_apis.CHAT, body, made, for_reply=for_reply).tokens

    def encode(self, text: str) -> list[int]:
        return self._renderer.encode(text)

    def decode(self, tokens: list[int]) -> str:
        return self._renderer.decode(tokens)

    def _reply(self, request: LoggedRequest) -> list[int]:
        """What the template makes of the reply after a short question, or else its bare text."""
        if request.reply is None:
            return []
        if request.messages:
            bare, question = replace(request, tools=[]), {"role": "user", "content": "?"}
            with suppress(ValueError):  # a reply that the template refuses does not undo the request
                asked = self.decode(self.chat(bare, [question]))
                whole = self.decode(self.chat(bare, [question, request.reply], for_reply=False))
                if whole.startswith(asked):
                    return self.encode(whole.removeprefix(asked))
        return self.encode(request.reply["content"])


class ModelTokenizer(ServerTokenizer):
    """For a model in a folder or on the hub: a server with these settings, or else with prod's defaults."""

    def __init__(self, model: str, settings: Settings | None = None) -> None:
        from radixkv.render import offline

        path = Path(model).expanduser()
        source = str(path.parent if path.is_file() else path) if path.exists() else model
        flags = {canonical(name): value for name, value in settings.sglang.items()} if settings else {}
        try:
            renderer = offline.load(source, flags)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(": ")
            raise TraceError(f"cannot load a tokenizer from {model}, which text needs ({cause})") from None
        super().__init__(renderer, repairs.in_force(settings.kv_cache) if settings else repairs.ALL)
        if not self.encode("a"):  # given only a config.json, transformers builds one with no vocabulary
            raise TraceError(f"{model} holds no tokenizer")


class EstimatingTokenizer(Tokenizer):
    """For when no model is at hand: a plain template, no repairs, and a token for every four bytes."""

    def tokens(self, request: LoggedRequest) -> tuple[list[int], list[int]]:
        if isinstance(request.prompt, list):
            return request.prompt, []
        prompt = request.prompt or self._text(request, request.messages)
        reply = request.reply["content"] if request.reply else ""
        if request.reply and request.messages:
            reply = _turn_text(request.reply).removeprefix("<assistant>")
        tokens, split = self.encode(prompt + reply), len(prompt.encode()) // 4
        return tokens[:split], tokens[split:]

    def chat(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> list[int]:
        return self.encode(self._text(request, messages, for_reply))

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        return np.frombuffer(data, np.uint32, len(data) // 4).tolist()

    def decode(self, tokens: list[int]) -> str:
        return np.array(tokens, np.uint32).tobytes().decode(errors="ignore")

    def _text(self, request: LoggedRequest, messages: list[Message], for_reply: bool = True) -> str:
        head = [orjson.dumps(part).decode() for part in (request.template_options, request.tools) if part]
        return "".join([*head, *map(_turn_text, messages), "<assistant>" if for_reply else ""])


def _turn_text(message: Message) -> str:
    calls = orjson.dumps(message["tool_calls"]).decode() if "tool_calls" in message else ""
    return f"<{message['role']}>{message['content']}{calls}\n"


def _chat_body(request: LoggedRequest, messages: list[Message]) -> JsonObject:
    tools = [tool for tool in request.tools if tool["function"]["name"]]  # a built-in one may have none
    choice: object = "none" if request.tool_choice == "none" else None
    if any(tool["function"]["name"] == request.tool_choice for tool in tools):
        choice = {"type": "function", "function": {"name": request.tool_choice}}
    return {
        "messages": [
            turn | {"tool_calls": list(map(_sent_call, turn["tool_calls"]))} if "tool_calls" in turn else turn
            for turn in messages
        ],
        "tools": tools or None,
        "tool_choice": choice,
        "chat_template_kwargs": request.template_options or None,
    }


def _sent_call(call: JsonObject) -> JsonObject:
    """A call as a client sends it back, with its arguments as a JSON object in a string."""
    function = call["function"] if isinstance(call.get("function"), dict) else {"name": call.get("type")}
    arguments = function.get("arguments")
    text = orjson.dumps(arguments if isinstance(arguments, dict) else {"input": arguments}).decode()
    return {"id": call.get("id"), "function": function | {"arguments": text}}


def namespace_hash(request: LoggedRequest) -> int:
    return xxhash.xxh3_64_intdigest(orjson.dumps(request.namespace))


def request_ids(request: LoggedRequest, tokens: list[int], block_tokens: int) -> np.ndarray:
    try:
        return block_ids(np.array(tokens, np.uint32), block_tokens, namespace_hash(request))
    except OverflowError:
        raise ValueError("a token id is negative or too large") from None


def without_billing_line(request: LoggedRequest) -> LoggedRequest:
    """The request with a plain view that lacks the line which holds a client's nonce."""
    return replace(request, messages=drop_from_request({"messages": request.messages})["messages"])


def to_trace_request(
    request: LoggedRequest, tokenizer: Tokenizer | None, block_tokens: int, time_s: float
) -> TraceRequest:
    """Raises ValueError. A prompt of token ids needs no tokenizer."""
    prompt, reply = (tokenizer or EstimatingTokenizer()).tokens(request)
    reply = list(request.reply_ids) or reply
    ids = request_ids(request, prompt + reply, block_tokens)
    prompt_blocks = len(prompt) // block_tokens
    return TraceRequest(
        time_s=time_s,
        ids=ids[:prompt_blocks],
        input_tokens=len(prompt),
        output_tokens=len(reply),
        output_ids=ids[prompt_blocks:],
        duration_s=request.duration_s,
        signals=Signals(stop=request.stop),
    )
