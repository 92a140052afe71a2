"""Why a request reuses less of an earlier one than it could, and what that costs."""

from dataclasses import dataclass, replace

from radixkv.explain.diff import Alignment, Difference, align, settings_change, tools_change, truncated
from radixkv.explain.text import common_prefix
from radixkv.traces.request_log import LoggedRequest
from radixkv.traces.request_tokens import Tokenizer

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
    "template_options": ("changed template options", "Keep chat_template_kwargs fixed in a conversation."),
    "namespace": ("another salt or adapter", "Such requests are kept apart on purpose, and share nothing."),
}
_SHOWN_CHARS = 200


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


def explain_pair(
    earlier: LoggedRequest, later: LoggedRequest, tokenizer: Tokenizer, block_tokens: int
) -> tuple[Explanation, int]:
    """Explains the later request, and counts the leading tokens that it shares with the earlier one."""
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
    if not changes and (rewrite := _template_rewrite(earlier, later, tokenizer)):
        change, old_text = rewrite
        reach = common_prefix(tokenizer.encode(old_text), tokens) // block_tokens * block_tokens
        return Explanation(len(tokens), matched_tokens, max(reach - matched_tokens, 0), [change], new_from)
    if not changes or isinstance(later.prompt, list):
        return Explanation(len(tokens), matched_tokens, 0, changes, new_from)
    old_part, _ = tokenizer.tokens(truncated(later, alignment.end))
    reach = common_prefix(old_part, tokens) // block_tokens * block_tokens
    # The changed words themselves would have to be computed wherever they stood.
    fresh = sum(len(tokenizer.encode(c.after)) for c in alignment.changes if c.cause != "reordered_keys")
    return Explanation(len(tokens), matched_tokens, max(reach - matched_tokens - fresh, 0), changes, new_from)


def _template_rewrite(
    earlier: LoggedRequest, later: LoggedRequest, tokenizer: Tokenizer
) -> tuple[Difference, str] | None:
    """Finds a change that only the template made. Also returns the text before the new messages."""
    count = len(earlier.messages)
    if not 0 < count < len(later.messages) or later.messages[:count] != earlier.messages:
        return None
    was, now = tokenizer.render(earlier, earlier.messages), tokenizer.render(later, later.messages)
    at = common_prefix(was, now)
    # The prompt for a reply may rightly differ from the opening of the reply as it is sent back.
    if at >= common_prefix(was, tokenizer.render(earlier, earlier.messages, for_reply=False)):
        return None
    first_new, *rest = later.messages[count:]
    marked = [*earlier.messages, first_new | {"content": "\N{SECTION SIGN}" + first_new["content"]}, *rest]
    old_text = now[: common_prefix(tokenizer.render(later, marked), now)]
    before, after = was[at : at + _SHOWN_CHARS], now[at : at + _SHOWN_CHARS]
    has_reasoning = any(m.get("reasoning_content") or "</think>" in m["content"] for m in earlier.messages)
    cause = "dropped_reasoning" if has_reasoning and len(old_text) < len(was) else "template_rewrite"
    return Difference(cause, f"the rendered prompt, character {at}", before, after), old_text


def _in_prompt_order(
    earlier: LoggedRequest, later: LoggedRequest, in_messages: list[Difference], tokenizer: Tokenizer
) -> list[Difference]:
    """Sorts all changes by their place in the rendered prompt, since templates differ in where tools go."""
    first = [change] if (change := settings_change("namespace", earlier.namespace, later.namespace)) else []
    outside = [
        (tools_change(earlier.tools, later.tools), replace(later, tools=earlier.tools)),
        (
            settings_change("template_options", earlier.template_options, later.template_options),
            replace(later, template_options=earlier.template_options),
        ),
    ]
    if not (earlier.messages and later.messages and any(change for change, _ in outside)):
        return first + in_messages
    text = tokenizer.render(later, later.messages)
    placed = [(common_prefix(tokenizer.render(later, earlier.messages), text), in_messages)]
    for change, undone in outside:
        if change and (other := tokenizer.render(undone, later.messages)) != text:
            placed.append((common_prefix(other, text), [change]))
    return first + [change for _, group in sorted(placed, key=lambda pair: pair[0]) for change in group]
