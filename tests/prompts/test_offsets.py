"""Breakpoints land where the template put the ends of their blocks."""

import json
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xgrammar import TokenizerInfo

from radixkv.tenancy.breakpoints import outline
from radixkv.tenancy.breakpoints_offsets import Offsets
from tests.prompts import chat_model
from tests.prompts.chat_model import TEMPLATES, words

MARK = {"cache_control": {"type": "ephemeral"}}
TOKENIZER = chat_model.tokenizer()
OFFSETS = Offsets(TokenizerInfo.from_huggingface(TOKENIZER).decoded_vocab)
AFTER, FIRST, NEITHER = TEMPLATES.values()


def held(template, messages, tools=None):
    """The text up to each breakpoint, and the whole prompt."""
    plain = json.loads(json.dumps([messages, tools]), object_hook=_as_sglang_passes_it)
    text = TOKENIZER.apply_chat_template(plain[0], plain[1], chat_template=template, tokenize=False)
    ids = TOKENIZER.encode(text)
    marks = OFFSETS.marks(outline({"messages": messages, "tools": tools}), array("q", ids))
    return [TOKENIZER.decode(ids[:tokens]) for tokens, _ in marks], text


def _as_sglang_passes_it(item):
    item.pop("cache_control", None)
    return item | ({"arguments": json.loads(item["arguments"])} if "arguments" in item else {})


def tool(name, description):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def calling(**arguments):
    call = {"function": {"name": "look", "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=40), min_size=2, max_size=8), st.data())
def test_a_breakpoint_ends_with_its_block_whatever_the_text(template, texts, data):
    roles = ["system", *["user", "assistant", "tool"] * 3]
    messages = [{"role": roles[i], "content": f"{i}: {text} end{i}"} for i, text in enumerate(texts)]
    index = data.draw(st.integers(0, len(texts) - 1))
    messages[index] |= MARK
    (prefix,), prompt = held(template, messages)
    assert prefix == prompt[: prompt.rindex(f" end{index}")] + f" end{index}"


def test_repeated_text_is_counted_in_order():
    messages = [{"role": role, "content": words(1, 30)} for role in ("system", "user", "assistant", "user")]
    messages[2] |= MARK
    (prefix,), _ = held(AFTER, messages)
    assert prefix.count(words(1, 30)) == 3


@pytest.mark.parametrize("template", [AFTER, FIRST])
def test_tools_are_covered_in_order_and_the_system_breakpoint_covers_them_all(template):
    tools = [tool(f"tool_{n}", 'Looks "it" up.\nQuickly.') for n in range(12)]
    tools[10] |= MARK
    messages = [
        {"role": "system", "content": "Use tool_10 often."} | MARK,
        {"role": "user", "content": "city"} | MARK,
    ]
    (to_tool, to_system, to_user), _ = held(template, messages, tools)
    assert to_tool.endswith('"required": ["city')
    assert '"tool_10"' in to_tool
    assert "tool_11" not in to_tool
    assert "often." in to_system
    assert to_system.count('"required": ["city') == 12
    assert to_user.endswith("user\ncity")


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize("result", ["Paris", "Paris is sunny"])
def test_a_result_is_not_taken_for_the_argument_that_it_repeats(template, result):
    messages = [{"role": "user", "content": "Go."}, calling(city="Paris", notes=words(2, 300))]
    (prefix,), prompt = held(template, [*messages, {"role": "tool", "content": result} | MARK])
    assert prefix == prompt[: prompt.rindex(result)] + result


def test_what_the_template_leaves_out_ends_where_the_last_block_did():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Call look."},
        {"role": "assistant", "content": "<think>a secret</think>\nDone."} | MARK,
        calling(city="Oslo") | MARK,
        {"role": "user", "content": "Thanks."} | MARK,
    ]
    (to_tool, to_answer, to_call, to_end), _ = held(NEITHER, messages, [tool("look", "Looks.") | MARK])
    assert to_tool == ""
    assert to_answer.endswith("Done.")
    assert to_call == to_answer
    assert to_end.endswith("Thanks.")


def text(content, ttl=None):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral", "ttl": ttl}}


def chat(*blocks, **fields):
    return {"messages": [{"role": "user", "content": list(blocks)}], **fields}


def test_the_top_level_breakpoint_falls_on_the_last_block_and_counts_once():
    assert outline(chat(*[text("a")] * 4, **MARK)).marks == dict.fromkeys(range(4), 300)
    result = {"type": "tool_result", "content": [text("a", "1h"), {"type": "text", "text": "b"}]}
    found = outline(chat(result, **MARK))
    assert {found.blocks[index]: ttl_s for index, ttl_s in found.marks.items()} == {"a": 3600, "b": 300}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(*[text("a")] * 5), "may have 4 breakpoints"),
        (chat(*[text("a")] * 4, {"type": "text", "text": "b"}, **MARK), "this one has 5"),
        (
            chat(text("a"), text("b", "1h")),
            r'messages\.0\.content\.1\.cache_control\.ttl: "1h" may not follow',
        ),
        (chat(text("a", "1h"), **MARK), "already has a breakpoint with another ttl"),
        (chat(text("a", ["5m"])), "must be a time of up to an hour"),
        (chat(text("a", "3601s")), "must be a time of up to an hour"),
        (chat(text("a", True)), "must be a time of up to an hour"),
        (chat(cache_control={"type": "forever"}), 'must be "ephemeral"'),
        (chat(cache_control={"type": "ephemeral", "tll": "1h"}), "optional"),
        ({"tools": [{"cache_control": "ephemeral"}]}, r"tools\.0\.cache_control"),
    ],
)
def test_a_malformed_breakpoint_is_named(body, cause):
    with pytest.raises(ValueError, match=cause):
        outline(body)


@pytest.mark.parametrize(
    ("ttl", "ttl_s"),
    [("300s", 300), ("30 sec", 300), (300, 300), ("10m", 3600), ("3600s", 3600), ("1H", 3600)],
)
def test_a_ttl_in_any_unit_gets_the_shortest_lifetime_that_covers_it(ttl, ttl_s):
    assert outline(chat(text("a", ttl))).marks == {0: ttl_s}


KEYS = [
    "type",
    "text",
    "content",
    "role",
    "function",
    "name",
    "arguments",
    "description",
    "input",
    "tool_calls",
    "parameters",
]
ANYTHING = st.recursive(
    st.sampled_from([None, 1, "", "a", "system", "tool_use", "tool_result", "thinking"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=12,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(ANYTHING, max_size=3), ANYTHING)
def test_a_body_of_any_shape_is_left_for_its_route_to_refuse(items, system):
    found = outline({"tools": items, "system": system, "messages": [*items, {"content": "a"}], **MARK})
    ((tokens, _),) = OFFSETS.marks(found, array("q", TOKENIZER.encode("b a c")))
    assert 0 <= tokens <= 4
