"""Limits on the work that one request asks for, checked before SGLang reads it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.server import patterns
from radixkv.server.json_shape import check_shape
from radixkv.server.limits import ModelLimits, check_body

MODEL = ModelLimits(vocabulary=1000, context_tokens=65_536)
LONG = "a" * (16 * 65_536 + 1)
PICTURE = "data:image/png;base64," + "A" * 5_000_000

_text = st.text('[]{}"\\ a')
_json = st.recursive(_text | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_text, inner))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


def user(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(_json)
def test_brackets_and_quotes_in_strings_are_not_nesting(value):
    assert check_shape(json.dumps(value).encode()) == depth(value)


async def test_deep_or_wide_json_is_refused_on_our_own_routes_too(start):
    post = start().http.post
    for text, cause in [("[" * 101 + "]" * 101, "100 levels"), (f"[{'[],' * 1_000_000}0]", "1,000,000")]:
        reply = await post("/radixkv/evict", content=f'{{"tier": {text}}}')
        assert (reply.status_code, cause in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": LONG}, "prompt: the prompt is too long"),
        ({"text": ["a", LONG]}, "too long"),
        ({"input_ids": [1] * len(LONG)}, "too long"),
        (user(*[{"type": "text", "text": LONG[:200_000]}] * 6), "messages: the prompt is too long"),
        (user({"type": "tool_use", "input": {"data": LONG}}), "too long"),
        ({"system": LONG[:600_000], "tools": [{"description": LONG[:600_000]}]}, "too long"),
        ({"chat_template_kwargs": {"documents": [LONG]}}, "too long"),
        ({"messages": [1] * 65_537}, "65,536 messages"),
        ({"n": 200_000}, "n: must be from 1 to 1024"),
        ({"sampling_params": [{"n": 1}, {"n": 1025}]}, "n: must be"),
        ({"prompt": ["a"] * 16_385}, "16,384"),
        ({"prompt": ["a"] * 17, "n": "1000"}, "16,384"),
        ({"parameters": {"sampling_params": {"n": 1000}}, "instances": [{"text": "a"}] * 17}, "16,384"),
        ({"query": LONG[:200_000], "items": ["a"] * 10_000}, "1 GiB"),
        ({"image_data": PICTURE, "sampling_params": {"n": 1000}}, "1 GiB"),
        ({"stop": ["a"] * 33}, "stop: it has more than 32 values"),
        ({"stop_sequences": ["a" * 4097]}, "4,096 characters"),
        ({"regex": "a" * 65_537}, "65,536 characters"),
        ({"ebnf": "a ::= b\n" * 5001}, "5,000 rules"),
        ({"json_schema": "[" * 101}, "json_schema: the JSON is nested"),
        ({"json_schema": json.dumps([{"$ref": f"#/{n}"} for n in range(3000)])}, "references"),
        ({"json_schema": '{"a": NaN}'}, "not valid JSON"),
        ({"custom_params": {"__req__": 1}}, "custom_params"),
    ],
)
def test_too_much_work_is_refused_by_its_limit(body, cause):
    with pytest.raises(ValueError, match=cause):
        check_body(body, MODEL)


def test_large_requests_of_real_kinds_pass():
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "a", "signature": "A" * 2000}]}
    for body in [
        user({"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": LONG[:900_000]}),
        user({"type": "tool_result", "content": [{"type": "image", "source": {"data": PICTURE}}]}),
        {"messages": [turn] * 5000, "tools": [{"name": "f", "input_schema": {}}] * 1000},
        {"text": ["a" * 4000] * 1024, "image_data": [PICTURE[:20_000]] * 1024, "sampling_params": {"n": 16}},
        {"prompt": [1] * 65_536, "n": 1024, "logit_bias": dict.fromkeys(map(str, range(1000)), -100)},
    ]:
        assert check_body(body, MODEL) is None
    assert check_body({"prompt": LONG}, ModelLimits(1000, 65_536, truncates=True)) is None


@pytest.mark.parametrize(
    "pattern", ["(a+)+b", "(a|aa)*b", ".*.*b", "a?" * 30 + "b", r"(?i)a*Aa*Ab", "(", "a{9" * 2 + "(?"]
)
def test_a_stop_pattern_that_could_stall_the_scheduler_is_refused(pattern):
    with pytest.raises(ValueError, match=r"backtrack|not a regular expression"):
        patterns.check_stop_pattern(pattern)


@pytest.mark.parametrize(
    "pattern", [r"\d+\.\d+", r"Answer:\s*\d+", r"<\w+>.*</\w+>", r"(yes|no)[.!]?\s*$", r"\n{2,}"]
)
def test_a_usual_stop_pattern_passes(pattern):
    assert patterns.check_stop_pattern(pattern) is None
