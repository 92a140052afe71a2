"""Holds an answer to its `tool_choice` by a grammar, so that the prompt can keep every tool."""

from typing import NamedTuple

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, Tool, ToolChoice
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from xgrammar.structural_tag import AnyTextFormat, StructuralTag

Constraint = tuple[str, object] | None

_TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
_UNMARKED_CALLS = ('{"name": "look", "parameters": {}}', "[look()]")


class Grammars(NamedTuple):
    """Which choices a server can enforce without hiding tools."""

    none: bool
    named: bool
    call_marker: str  # the text that opens a call; empty if the model's format is unknown

    @classmethod
    def probe(cls, chat: OpenAIServingChat) -> "Grammars":
        configured = chat.tool_call_parser
        name = configured or chat.template_manager.suggested_tool_call_parser
        if not name:
            return cls(none=True, named=True, call_marker="")
        try:
            parser = FunctionCallParser([Tool(**_TOOL)], name, tokenizer=chat.tokenizer_manager.tokenizer)
        except ValueError:  # it does not fit this tokenizer
            return cls(none=False, named=False, call_marker="")
        has_xgrammar = chat.tokenizer_manager.config_value("grammar_backend") in (None, "xgrammar")
        marker = _call_marker(parser) if has_xgrammar else ""
        choice = ToolChoice(function={"name": "look"})
        named = not parser.detector.parses_required_natively() or parser.get_structure_constraint(choice)
        return cls(none=bool(marker), named=bool(named) or not configured, call_marker=marker)

    def enforces(self, request: ChatCompletionRequest) -> bool:
        """Whether SGLang would hide some of this request's tools, and need not."""
        choice = request.tool_choice
        if not request.tools:
            return False
        return choice == "none" and self.none if isinstance(choice, str) else self.named

    def constraint(
        self, request: ChatCompletionRequest, tools: list[Tool], given: Constraint, has_format: bool
    ) -> Constraint:
        """The grammar for a request whose tools were all kept. `given` is SGLang's own."""
        if request.tool_choice != "none":
            return given and (given[0], _only(request.tool_choice.function.name, tools, given[1]))
        wanted = request.response_format
        has_format |= bool(request.regex or request.ebnf or (wanted and wanted.type != "text"))
        if given or has_format or not self.call_marker:  # a request takes only one grammar
            return given
        return "structural_tag", StructuralTag(format=AnyTextFormat(excludes=[self.call_marker]))


def _call_marker(parser: FunctionCallParser) -> str:
    """The shortest text by which the parser knows a call, or "" if a call needs none."""
    detector = parser.detector
    if any(map(detector.has_tool_call, _UNMARKED_CALLS)):
        return ""
    opening = detector.bot_token or getattr(detector, "tool_call_start_token", "")
    starts = (opening[:end] for end in range(1, len(opening)))
    return next(filter(detector.has_tool_call, starts), opening).strip()


def _only(name: str, tools: list[Tool], grammar: object) -> object:
    """Narrows SGLang's older kind of grammar, which allows any tool and trusts the prompt to show one."""
    if not (hasattr(grammar, "structures") and hasattr(grammar, "triggers")):
        return grammar
    pairs = zip(tools, grammar.structures, strict=True)
    grammar.structures = kept = [structure for tool, structure in pairs if tool.function.name == name]
    grammar.triggers = [start for start in grammar.triggers if any(s.begin.startswith(start) for s in kept)]
    return grammar
