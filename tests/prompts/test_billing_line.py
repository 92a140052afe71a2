"""The billing line goes, wherever it is, and nothing else does."""

import pytest

from radixkv.core.billing_line import drop_billing_line, drop_from_request

LINE = "x-anthropic-billing-header: cc_version=9.9.1.a1b; cc_entrypoint=cli; cch=a1b0;"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"{LINE}\nBe brief.", "Be brief."),
        (f"{LINE}\r\nBe brief.", "Be brief."),
        (f"{LINE} Be brief; be kind.\nBe right.", "Be brief; be kind.\nBe right."),
        (f"{LINE}Be brief.", "Be brief."),
        (f"{LINE} x=y is a formula.", "x=y is a formula."),
        (f"{LINE.upper()[:-1]}\nBe brief.", "Be brief."),
        (f"Be plain.\n{LINE}\nBe brief.", "Be plain.\nBe brief."),
        (f"Be plain. {LINE} Be brief.", "Be plain. Be brief."),
        (f"Be plain.\n{LINE}", "Be plain."),
        (LINE, ""),
        (f"Never print `{LINE}`.\n", None),
        ("x-anthropic-billing-header: is a header that some clients send.", None),
    ],
)
def test_exactly_the_lines_own_fields_go(text, kept):
    assert drop_billing_line(text) == (text if kept is None else kept)


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "request_with",
    [
        lambda content: {"system": content, "messages": []},
        lambda content: {"instructions": content, "input": "Hello."},
        lambda content: {"input": [{"role": "developer", "content": content}]},
        lambda content: {
            "messages": [{"role": "user", "content": "a"}, {"role": "system", "content": content}]
        },
        lambda content: {"messages": [{"role": "user", "content": content}]},
    ],
)
def test_it_goes_on_every_api_as_text_or_as_a_block(request_with):
    assert drop_from_request(request_with(f"{LINE}\nBe brief.")) == request_with("Be brief.")
    assert drop_from_request(request_with(blocks("a", LINE, "b"))) == request_with(blocks("a", "b"))


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": f"What is {LINE} for?"},
        {"role": "tool", "content": LINE},
        {"role": "assistant", "content": LINE},
        {"role": "user", "content": [{"type": "tool_result", "content": LINE}, 7]},
        {"role": ["system"]},
        {"role": "system", "content": []},
        None,
    ],
)
def test_a_quotation_of_it_stays_and_so_does_what_is_malformed(message):
    assert drop_from_request({"messages": [message]}) == {"messages": [message]}
