"""Keeps system and developer messages where the client put them, in templates that would not."""

from collections.abc import Callable
from typing import NamedTuple

from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageContentTextPart as TextPart
from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageGenericParam as Message
from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageUserParam as UserMessage

from radixkv.config.json_types import JsonObject
from radixkv.core.repairs import INSTRUCTION_ROLES

Content = str | list[object]

_GAP = "\n\n"


class Template(NamedTuple):
    """What a chat template can show."""

    late_roles: frozenset[str]  # it prints these in mid-conversation, in their place
    leading_developer: bool
    tool_results: bool

    @classmethod
    def probe(cls, render: Callable[[list[JsonObject]], str]) -> "Template":
        """Finds out by rendering. `render` gives an empty text for what the template refuses."""

        def shows(*turns: JsonObject) -> bool:
            words = [f"probe{number}word" for number in range(len(turns))]
            text = render([turn | {"content": word} for turn, word in zip(turns, words, strict=True)])
            places = [text.find(word) for word in words]
            return min(places) >= 0 and places == sorted(places)

        system, user, assistant = ({"role": role} for role in ("system", "user", "assistant"))
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        loop: list[JsonObject] = [
            user | {"content": "Look."},
            assistant | {"content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "probeword"},
        ]
        return cls(
            frozenset(
                role
                for role in INSTRUCTION_ROLES
                if shows(system, user, {"role": role}, assistant, {"role": role}, user)
            ),
            leading_developer=shows({"role": "developer"}, user),
            tool_results="probeword" in render(loop),
        )


def leading(messages: list[Message]) -> int:
    """How many instructions a conversation begins with."""
    return next((n for n, turn in enumerate(messages) if not _is_instruction(turn)), len(messages))


def with_one_leading(messages: list[Message]) -> list[Message]:
    """Joins the leading instructions into one system message, as SGLang does for the Responses API."""
    count = leading(messages)
    pieces = [piece for turn in messages[:count] for piece in _pieces(turn.content)]
    head = [Message(role="system").model_copy(update={"content": _joined(*pieces)})] if count else []
    return head + messages[count:]


def in_place(messages: list[Message], template: Template) -> list[Message]:
    """The conversation in a form whose every instruction the template prints where it stands.

    An instruction that it cannot print joins the user or tool message before it, or else the one after it. A
    turn of its own would break templates that want turns to alternate, or that drop reasoning when the user
    speaks.
    """
    hosts = ("user", "tool") if template.tool_results else ("user",)
    result: list[Message] = []
    head, has_own_turn = leading(messages), False
    for index, turn in enumerate(messages):
        is_shown = turn.role in template.late_roles or (
            index == 0 and (turn.role == "system" or template.leading_developer)
        )
        if is_shown or not _is_instruction(turn):
            if has_own_turn and turn.role in hosts:
                turn = _with(turn, _joined(result.pop().content, turn.content))
            result.append(turn)
            has_own_turn = False
        elif index < head or "system" in template.late_roles:
            result.append(turn.model_copy(update={"role": "system"}))
        elif turn.content and result[-1].role in hosts:
            result[-1] = _with(result[-1], _joined(result[-1].content, _tagged(turn.content)))
        elif turn.content:
            result.append(_with(UserMessage(role="user", content=""), _tagged(turn.content)))
            has_own_turn = True
    return result


def _is_instruction(turn: Message) -> bool:
    """One that declares tools is left alone, since only templates that print it in place can read those."""
    return turn.role in INSTRUCTION_ROLES and not turn.tools


def _with(turn: Message, content: Content) -> Message:
    return turn.model_copy(update={"content": content})


def _pieces(content: Content | None) -> list[Content]:
    """Each part by itself, and as a string if it is text."""
    if isinstance(content, list):
        return [part.text if isinstance(part, TextPart) else [part] for part in content]
    return [content or ""]


def _tagged(content: Content) -> Content:
    return _joined("<system>", _joined(*_pieces(content)), "</system>", gap="")


def _joined(*contents: Content | None, gap: str = _GAP) -> Content:
    """One content from several. It is a string unless one of them has parts."""
    present = [content for content in contents if content]
    texts = [content for content in present if isinstance(content, str)]
    if len(texts) == len(present):
        return gap.join(texts)
    parts: list[object] = []
    for content in present:
        parts += [TextPart(type="text", text=content)] if isinstance(content, str) else content
    return parts
