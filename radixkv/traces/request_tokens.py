"""Logged requests as the tokens that a model would be given."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson
import xxhash

from radixkv.config.json_types import JsonObject
from radixkv.core.billing_line import drop_from_request
from radixkv.policy import Signals
from radixkv.traces.block_ids import block_ids
from radixkv.traces.lines import TraceError
from radixkv.traces.request import TraceRequest
from radixkv.traces.request_log import LoggedRequest, Message


class Tokenizer(ABC):
    @abstractmethod
    def render(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> str:
        """`messages` as the model reads them, with the request's tools and options."""

    @abstractmethod
    def encode(self, text: str, *, special: bool = False) -> list[int]: ...

    def tokens(self, request: LoggedRequest) -> tuple[list[int], list[int]]:
        """The prompt, and the reply where the log has it."""
        text, reply = self._texts(request)
        if isinstance(request.prompt, list):
            return request.prompt, self.encode(reply)
        return self.encode(text, special=not request.messages), self.encode(reply)

    def _texts(self, request: LoggedRequest) -> tuple[str, str]:
        reply = request.reply["content"] if request.reply else ""
        if not request.messages:
            return request.prompt if isinstance(request.prompt, str) else "", reply
        text = self.render(request, request.messages)
        if request.reply:
            whole = self.render(request, [*request.messages, request.reply], for_reply=False)
            reply = whole.removeprefix(text) if whole.startswith(text) else reply
        return text, reply


class ModelTokenizer(Tokenizer):
    """A model's tokenizer and chat template, from a folder or the hub. No code of the model's is run."""

    def __init__(self, model: str) -> None:
        from transformers import AutoTokenizer

        path = Path(model).expanduser()
        source = str(path.parent if path.is_file() else path) if path.exists() else model
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(": ")
            raise TraceError(f"cannot load a tokenizer from {model}, which text needs ({cause})") from None
        if not self.encode("a"):  # given only a config.json, transformers builds one with no vocabulary
            raise TraceError(f"{model} holds no tokenizer")

    def render(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> str:
        options: JsonObject = {"tools": request.tools or None, "add_generation_prompt": for_reply}
        # A log is data: it may set the template's variables, but not swap the template or the result's type.
        options |= {"tokenize": False, "chat_template": None}
        try:
            return self._tokenizer.apply_chat_template(messages, **request.template_options | options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the model's chat template fails on this request: {error}") from None

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)


class EstimatingTokenizer(Tokenizer):
    """For when no model is named: a plain template, and a token for every four bytes."""

    def render(self, request: LoggedRequest, messages: list[Message], *, for_reply: bool = True) -> str:
        parts = [orjson.dumps(part).decode() for part in (request.template_options, request.tools) if part]
        for message in messages:
            calls = orjson.dumps(message["tool_calls"]).decode() if "tool_calls" in message else ""
            parts.append(f"<{message['role']}>{message['content']}{calls}\n")
        return "".join(parts) + ("<assistant>" if for_reply else "")

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        data = text.encode()
        return np.frombuffer(data, np.uint32, len(data) // 4).tolist()

    def tokens(self, request: LoggedRequest) -> tuple[list[int], list[int]]:
        if isinstance(request.prompt, list):
            return request.prompt, []
        prompt, reply = self._texts(request)
        tokens, split = self.encode(prompt + reply), len(prompt.encode()) // 4
        return tokens[:split], tokens[split:]


def namespace_hash(request: LoggedRequest) -> int:
    return xxhash.xxh3_64_intdigest(orjson.dumps(request.namespace))


def request_ids(request: LoggedRequest, tokens: list[int], block_tokens: int) -> np.ndarray:
    try:
        return block_ids(np.array(tokens, np.uint32), block_tokens, namespace_hash(request))
    except OverflowError:
        raise ValueError("a token id is negative or too large") from None


def without_billing_line(request: LoggedRequest) -> LoggedRequest:
    """The request as prod passes it on by default, without the line that holds a client's nonce."""
    return replace(request, messages=drop_from_request({"messages": request.messages})["messages"])


def to_trace_request(
    request: LoggedRequest, tokenizer: Tokenizer | None, block_tokens: int, time_s: float
) -> TraceRequest:
    """Raises ValueError. A prompt of token ids needs no tokenizer."""
    prompt, reply = (tokenizer or EstimatingTokenizer()).tokens(without_billing_line(request))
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
