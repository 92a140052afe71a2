"""Adds the repairs to SGLang's chat handler, through which all three APIs reach the chat template."""

from collections.abc import Callable
from functools import cache

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, MessageProcessingResult
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from typing_extensions import override

from radixkv.config.json_types import JsonObject
from radixkv.core.repairs import LATE_SYSTEM, TOOL_CHOICE
from radixkv.render import late_system
from radixkv.render.late_system import Message, Template
from radixkv.render.tool_choice import Grammars


class Repairer:
    """Knows what one model's template and parser can do, and makes handlers repair for them."""

    def __init__(self, chat: OpenAIServingChat) -> None:
        def text_of(messages: list[JsonObject]) -> str:
            try:
                ids = chat._process_messages(ChatCompletionRequest(messages=messages), False).prompt_ids
                return chat.tokenizer_manager.tokenizer.decode(ids)
            except Exception:  # a template may raise anything
                return ""

        self.template, self.grammars = Template.probe(text_of), Grammars.probe(chat)
        # Otherwise SGLang gathers the instructions of a Messages or a Responses request at its top.
        self.sglang_keeps_places: bool = chat.supports_inline_system
        if chat.chat_encoding_spec and chat.supports_inline_system:  # such an encoder may number its messages
            self.template = self.template._replace(late_roles=self.template.late_roles | {"system"})

    def attach(
        self, handler: OpenAIServingChat, repairs: frozenset[str], note: Callable[[str], None]
    ) -> None:
        """Makes the handler apply `repairs`, and call `note` with the name of each that changes a prompt."""
        handler.__class__ = _repairing(handler.__class__)
        handler.repairer, handler.repairs, handler.note_repair = self, repairs, note
        handler.supports_inline_system |= LATE_SYSTEM in repairs


class Repairing(OpenAIServingChat):
    """Mixed into a handler's class by `Repairer.attach`."""

    repairer: Repairer
    repairs: frozenset[str]
    note_repair: Callable[[str], None]

    @override
    def _process_messages(
        self, request: ChatCompletionRequest, is_multimodal: bool, **options: bool
    ) -> MessageProcessingResult:
        if LATE_SYSTEM in self.repairs and request.input_ids is None:
            request.messages = self._with_instructions_in_place(request.messages)
        result = super()._process_messages(request, is_multimodal, **options)
        if self._keeps_tools(request):
            tools, has_format = self._effective_tools(request), options.get("output_constrained", False)
            result.tool_call_constraint = self.repairer.grammars.constraint(
                request, tools, result.tool_call_constraint, has_format
            )
        return result

    @override
    def _apply_jinja_template(
        self, request: ChatCompletionRequest, tools: list[JsonObject] | None, is_multimodal: bool
    ) -> MessageProcessingResult:
        if self._keeps_tools(request):
            own_form = request._template_tools if self.tool_call_parser == "muse" else None
            every_tool = own_form or [tool.model_dump() for tool in request.tools]
            if every_tool != tools:
                self.note_repair(TOOL_CHOICE)
            tools = every_tool
        return super()._apply_jinja_template(request, tools, is_multimodal)

    def _keeps_tools(self, request: ChatCompletionRequest) -> bool:
        is_rendered = request.input_ids is None and self.template_manager.chat_template_name is None
        return TOOL_CHOICE in self.repairs and is_rendered and self.repairer.grammars.enforces(request)

    def _with_instructions_in_place(self, messages: list[Message]) -> list[Message]:
        template, would_gather = self.repairer.template, not self.repairer.sglang_keeps_places
        head = late_system.leading(messages)
        has_late = any(turn.role == "system" for turn in messages[head:])
        if would_gather and isinstance(self, OpenAIServingResponses):
            messages = repaired = late_system.with_one_leading(messages)  # as it would without the repair
        elif would_gather and head > 1 and "system" not in template.late_roles:
            repaired = late_system.with_one_leading(messages)
        else:
            repaired = messages
        repaired = late_system.in_place(repaired, template)
        if repaired != messages or (would_gather and has_late):
            self.note_repair(LATE_SYSTEM)
        return repaired


@cache
def _repairing(handler_class: type) -> type:
    return type(handler_class.__name__, (Repairing, handler_class), {})
