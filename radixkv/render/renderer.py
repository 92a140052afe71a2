"""Takes a request's body through SGLang's handlers as far as its tokens, and generates nothing."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import orjson
from pydantic import ValidationError
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.function_call.utils import normalize_json_schema_types

from radixkv.config.json_types import JsonObject
from radixkv.core import chat_apis
from radixkv.core.billing_line import drop_from_request
from radixkv.core.repairs import BILLING_HEADER
from radixkv.render.repairing import Repairer


class Rendered(NamedTuple):
    tokens: list[int]
    repairs: frozenset[str] = frozenset()  # those that changed the prompt
    has_media: bool = False  # each item then stands as a text that matches nothing in a cache


class Renderer:
    """Safe to use from several threads. Its methods are slow, so keep them off an event loop."""

    def __init__(
        self,
        chat: OpenAIServingChat,
        responses: OpenAIServingResponses | None,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
        check: Callable[[JsonObject], None] = lambda body: None,
    ) -> None:
        """Takes handlers that have no repairs yet. They run within `context`.

        `check` raises ValueError for a body that is too large to be worth tokenising.
        """
        self._chat, self._responses, self._context = copy.copy(chat), copy.copy(responses), context
        self._tokenizer, self._check = chat.tokenizer_manager.tokenizer, check
        with context():
            self.repairer = Repairer(chat)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def render(
        self, route: str, body: JsonObject, repairs: frozenset[str], *, for_reply: bool | None = None
    ) -> Rendered:
        """The prompt of one request to `route`. Raises ValueError.

        On chat completions, `for_reply` says whether to open the assistant's turn after the messages as they
        are. By default the last message is treated as the server treats it.
        """
        self._check(body)
        if body.get("input_ids") is not None or route not in chat_apis.ROUTES:
            return Rendered(self._plain(body))
        made: set[str] = set()
        try:
            if BILLING_HEADER in repairs and (dropped := drop_from_request(body)) != body:
                body, made = dropped, {BILLING_HEADER}
            text_only = chat_apis.with_media_as_text(body)
            # SGLang changes a request as it reads it. A log may lack the fields that no prompt depends on.
            given = orjson.loads(orjson.dumps(text_only)) | {"model": "default", "stream": False}
            handler = copy.copy(self._responses if route == chat_apis.RESPONSES else self._chat)
            if handler is None:
                raise ValueError("SGLang has no Responses API for this model")
            handler._chat_template_cache = OrderedDict()
            self.repairer.attach(handler, repairs, made.add)
            with self._context():
                if route == chat_apis.RESPONSES:
                    prompt = _responses_prompt(handler, given)
                else:
                    prompt = _chat_prompt(handler, _chat_request(handler, route, given), for_reply)
        except ValidationError as error:  # its own text would quote the prompt
            first = error.errors(include_input=False)[0]
            raise ValueError(f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}") from None
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the request cannot be rendered: {error}") from None
        tokens = self.encode(prompt, special=True) if isinstance(prompt, str) else list(prompt)
        return Rendered(tokens, frozenset(made), text_only != body)

    def _plain(self, body: JsonObject) -> list[int]:
        prompt = body.get("input_ids") or body.get("prompt") or body.get("text")
        if isinstance(prompt, str):
            return self.encode(prompt, special=True)
        return chat_apis.token_ids(prompt)


def _chat_request(chat: OpenAIServingChat, route: str, body: JsonObject) -> ChatCompletionRequest:
    if route == chat_apis.CHAT:
        return ChatCompletionRequest(**body)
    request = AnthropicMessagesRequest(**body | {"max_tokens": body.get("max_tokens") or 1})
    return AnthropicServing(chat)._convert_to_chat_completion_request(request)


def _chat_prompt(
    chat: OpenAIServingChat, request: ChatCompletionRequest, for_reply: bool | None
) -> str | list[int]:
    _refuse_own_template(request.chat_template_kwargs)
    # SGLang does this as it checks a request. The rest of that check is slow, and changes nothing.
    for tool in chat._effective_tools(request):
        if tool.function.parameters is not None:
            normalize_json_schema_types(tool.function.parameters)
    request._format_add_generation_prompt = for_reply
    internal, _ = chat._convert_to_internal_request(request)
    return internal.text if internal.input_ids is None else internal.input_ids


def _responses_prompt(responses: OpenAIServingResponses, body: JsonObject) -> str | list[int]:
    request = ResponsesRequest(**body)
    _refuse_own_template(request.chat_template_kwargs)
    earlier = responses.response_store.get(request.previous_response_id)
    if request.previous_response_id and earlier is None:
        raise ValueError("there is no response with that previous_response_id")
    if any(getattr(responses, name, None) for name in ("_translates_tools", "_tool_adapter_cls")):  # 0.5, 1.0
        raise ValueError("SGLang rewrites this model's Responses requests only as it answers them")
    if responses.use_harmony:
        return responses._make_request_with_harmony(request, earlier)[2][0]
    making = responses._make_request(request, earlier, responses.tokenizer_manager.tokenizer)
    try:
        making.send(None)  # it is a coroutine, but waits for nothing
    except StopIteration as done:
        return done.value[2][0]
    raise RuntimeError("SGLang waited for something while it rendered")


def _refuse_own_template(options: JsonObject | None) -> None:
    """A request is data: it may set the template's variables, but not bring code."""
    if "chat_template" in (options or {}):
        raise ValueError("it brings its own chat_template")
