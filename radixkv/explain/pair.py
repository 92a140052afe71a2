"""Why a request reuses less of an earlier one than it could, and what that costs."""

from dataclasses import dataclass, replace

from radixkv.core import repairs
from radixkv.explain.diff import Alignment, Difference, align, settings_change, tools_change
from radixkv.explain.text import common_prefix
from radixkv.traces.request_log import LoggedRequest, Message
from radixkv.traces.request_tokens import Tokenizer, without_billing_line

# Each cause's name in words, and what to do about it.
CAUSES = {
    "timestamp": ("a timestamp", "Move it to the last message, or round it to the day."),
    "id": ("an id", "Move it to the last message, or send it as metadata outside the prompt."),
    "billing_header": (
        "a client's billing header",
        "radixkv drops this line in prod mode, unless keep-billing-header is set.",
    ),
    "whitespace": ("changed whitespace", "Send earlier text back exactly as it was."),
    "reordered_tools": ("reordered tools", "Sort the tools, for example by name."),
    "changed_tools": ("changed tools", "Keep one set of tools for the whole conversation."),
    "reordered_keys": ("reordered JSON keys", "Serialise schemas and arguments with a fixed key order."),
    "edited_system": ("an edited system prompt", "Put the part that varies after the part that does not."),
    "edited_text": ("edited text", "Put the part that varies after the part that does not."),
    "edited_turn": ("an edited earlier turn", "Append a correction, and leave earlier turns as they were."),
    "dropped_turns": ("dropped earlier turns", "Trim history seldom and by a lot, not a turn at a time."),
    "inserted_turns": ("a message inserted among earlier ones", "Add new messages at the end."),
    "reordered_turns": ("reordered messages", "Keep messages in the order in which they were first sent."),
    "dropped_reasoning": (
        "reasoning that the template drops once the user speaks again",
        "Turn on the template's option to keep reasoning, if it has one, or do not send reasoning back.",
    ),
    "template_rewrite": (
        "a template that rewrites earlier messages as the chat grows",
        "The client only appended. Use a template that prints a message the same way wherever it stands.",
    ),
    "late_system": (
        "a late system message that is moved to the top",
        "radixkv keeps it in place in prod mode, unless repair-late-system is off.",
    ),
    "tool_choice": (
        "a tool_choice that takes tools out of the prompt",
        "radixkv keeps the tools in prod mode, if repair-tool-choice is on and the tool-call parser allows.",
    ),
    "template_options": (
        "changed template options",
        "Keep chat_template_kwargs and the reasoning effort fixed in a conversation.",
    ),
    "namespace": ("another salt or adapter", "Such requests are kept apart on purpose, and share nothing."),
}
_SHOWN_CHARS = 200
_REASONING_FIELDS = ("reasoning_effort", "reasoning", "thinking", "output_config")
_MARK = "\N{SECTION SIGN}"


@dataclass(frozen=True)
class Explanation:
    prompt_tokens: int
    matched_tokens: int  # in whole blocks
    avoidable_tokens: int  # sent before, yet computed again because of `changes`
    changes: list[Difference]  # in the order of the prompt; the first one ends the match
    new_from: str  # where text that was never sent before begins

    @property
    def cause(self) -> str | None:
        return self.changes[0].cause if self.changes else None


def as_compared(request: LoggedRequest, tokenizer: Tokenizer) -> LoggedRequest:
    """The request without what the server removes, which can be the cause of nothing."""
    return without_billing_line(request) if repairs.BILLING_HEADER in tokenizer.repairs else request


def explain_pair(
    earlier: LoggedRequest, later: LoggedRequest, tokenizer: Tokenizer, block_tokens: int
) -> tuple[Explanation, int]:
    """Explains the later request, and counts the leading tokens that it shares with the earlier one."""
    earlier, later = as_compared(earlier, tokenizer), as_compared(later, tokenizer)
    prompt, reply = tokenizer.tokens(earlier)
    tokens, _ = tokenizer.tokens(later)
    shared = common_prefix(prompt + reply, tokens) if earlier.namespace == later.namespace else 0
    matched = shared // block_tokens * block_tokens
    return diagnose(earlier, later, align(earlier, later), tokens, matched, tokenizer, block_tokens), shared


def diagnose(
    earlier: LoggedRequest,
    later: LoggedRequest,
    alignment: Alignment,
    tokens: list[int],
    matched_tokens: int,
    tokenizer: Tokenizer,
    block_tokens: int,
) -> Explanation:
    changes = _in_prompt_order(earlier, later, alignment.changes, tokenizer)
    index, chars = alignment.end
    new_from = f"messages[{index + (chars is None)}]" if later.messages else "that point of the prompt"
    if not changes and (rewrite := _template_rewrite(earlier, later, tokens, tokenizer)):
        changes = [rewrite]
    if not changes or isinstance(later.prompt, list):
        return Explanation(len(tokens), matched_tokens, 0, changes, new_from)
    old_tokens = len(tokens) - _new_tokens(later, alignment.end, tokenizer)
    # The changed words themselves would have to be computed wherever they stood.
    fresh = sum(len(tokenizer.encode(c.after)) for c in alignment.changes if c.cause != "reordered_keys")
    avoidable = old_tokens // block_tokens * block_tokens - matched_tokens - fresh
    return Explanation(len(tokens), matched_tokens, max(avoidable, 0), changes, new_from)


def _new_tokens(request: LoggedRequest, end: tuple[int, int | None], tokenizer: Tokenizer) -> int:
    """How many tokens follow `end`. A mark put there shows where that is in the rendered prompt."""
    index, chars = end
    if isinstance(request.prompt, str):
        return len(tokenizer.encode(request.prompt[chars:])) if chars is not None else 0
    messages, index = list(request.messages), index + (chars is None)
    whole = tokenizer.chat(request, messages)
    if index < len(messages):
        messages[index] = _marked(messages[index], chars)
    return len(whole) - common_prefix(tokenizer.chat(request, messages, for_reply=False), whole)


def _marked(turn: Message, chars: int | None) -> Message:
    at = chars or 0
    turn = turn | {"content": turn["content"][:at] + _MARK + turn["content"][at:]}
    if chars is None and turn.get("reasoning_content"):
        turn["reasoning_content"] = f"{_MARK}{turn['reasoning_content']}"
    return turn


def _template_rewrite(
    earlier: LoggedRequest, later: LoggedRequest, tokens: list[int], tokenizer: Tokenizer
) -> Difference | None:
    """Finds a change that only the server made, to a conversation whose client appended."""
    count = len(earlier.messages)
    if not 0 < count < len(later.messages) or later.messages[:count] != earlier.messages:
        return None
    was, now = tokenizer.decode(tokenizer.tokens(earlier)[0]), tokenizer.decode(tokens)
    at = common_prefix(was, now)
    # What follows the last message's text may rightly change: it closes the message and opens a reply.
    whole = tokenizer.chat(earlier, earlier.messages)
    end = count - 1, len(earlier.messages[-1]["content"])
    closing = tokenizer.decode(whole[len(whole) - _new_tokens(earlier, end, tokenizer) :])
    if at >= len(was) - len(closing):
        return None
    before, after = was[at : at + _SHOWN_CHARS], now[at : at + _SHOWN_CHARS]
    notes = [turn["content"] for turn in later.messages[count:] if turn["role"] in repairs.INSTRUCTION_ROLES]
    if any(earlier.body.get(name) != later.body.get(name) for name in _REASONING_FIELDS):
        cause = "template_options"
    elif any(note and note[:_SHOWN_CHARS].strip() in now[: at + 2 * _SHOWN_CHARS] for note in notes):
        cause = "late_system"
    elif any(_loses_reasoning(turn, was, now) for turn in earlier.messages):
        cause = "dropped_reasoning"
    else:
        cause = "template_rewrite"
    return Difference(cause, f"the rendered prompt, character {at}", before, after)


def _loses_reasoning(turn: Message, was: str, now: str) -> bool:
    reasoning = str(turn.get("reasoning_content") or turn["content"].rpartition("</think>")[0])
    end = reasoning.strip()[-_SHOWN_CHARS:]
    return now.count(end) < was.count(end) if end else False


def _in_prompt_order(
    earlier: LoggedRequest, later: LoggedRequest, in_messages: list[Difference], tokenizer: Tokenizer
) -> list[Difference]:
    """Sorts all changes by their place in the rendered prompt, since templates differ in where tools go."""
    first = [change] if (change := settings_change("namespace", earlier.namespace, later.namespace)) else []
    choices = (request.tool_choice or "auto" for request in (earlier, later))
    choice = Difference("tool_choice", "tool_choice", *choices)
    outside = [
        (tools_change(earlier.tools, later.tools), replace(later, tools=earlier.tools)),
        (choice if choice.before != choice.after else None, replace(later, tool_choice=earlier.tool_choice)),
        (
            settings_change("template_options", earlier.template_options, later.template_options),
            replace(later, template_options=earlier.template_options),
        ),
    ]
    if not (earlier.messages and later.messages and any(change for change, _ in outside)):
        return first + in_messages
    tokens = tokenizer.chat(later, later.messages)
    placed = [(common_prefix(tokenizer.chat(later, earlier.messages), tokens), in_messages)]
    for change, undone in outside:
        if change and (other := tokenizer.chat(undone, later.messages)) != tokens:
            placed.append((common_prefix(other, tokens), [change]))
    return first + [change for _, group in sorted(placed, key=lambda pair: pair[0]) for change in group]
