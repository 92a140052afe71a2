import json
import random

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.cli import main
from radixkv.explain.text import edits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = " ".join(f"Rule {word}: answer questions about {word} briefly." for word in "abcdefghijklmnopqrst")


def tool(name, **properties):
    schema = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": schema},
    }


def chat(system=RULES, topics=("ships", "tides"), **fields):
    messages = [{"role": "system", "content": system}]
    for topic in topics:
        messages.append({"role": "user", "content": f"Tell me of {topic}, and why {topic} matter. " * 3})
        messages.append({"role": "assistant", "content": f"Much is known on {topic}; {topic} abound. " * 3})
    return {"messages": messages[:-1], **fields}


def edited(body, index, old, new):
    body["messages"][index]["content"] = body["messages"][index]["content"].replace(old, new, 1)
    return body


@pytest.fixture
def explain(tmp_path):
    def run(*bodies, log=False, options=("--json",)):
        texts = ["\n".join(map(json.dumps, bodies))] if log else [json.dumps(b, indent=2) for b in bodies]
        paths = [tmp_path / f"{number}.json" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        result = CliRunner().invoke(main, ["explain", *map(str, [*paths, *options])])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return run


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("Now: 2026-03-01T09:15:02Z.", "Now: 2026-03-01T09:16:40Z.", "timestamp"),
        ("Today is Monday, March 2, 2026.", "Today is Tuesday, March 3, 2026.", "timestamp"),
        ("It is 9:59 AM.", "It is 10:00 AM.", "timestamp"),
        ("t=1772356502", "t=1772356599", "timestamp"),
        ("Run 3f2b8c1e-0a4d-4c7e-9b1a-5d6e7f801234.", "Run 77aa01bc-1234-4abc-8def-0123456789ab.", "id"),
        ("user_id: 7", "user_id: 12", "id"),
        (
            "x-anthropic-billing-header: cch=aaaa;\n",
            "x-anthropic-billing-header: cch=bbbb;\n",
            "billing_header",
        ),
        ("Be kind.\n", "Be kind.\r\n", "whitespace"),
        ("You help Ada.", "You help Grace.", "edited_system"),
    ],
)
def test_a_change_near_the_top_is_named_and_costs_the_rest(explain, before, after, cause):
    report = explain(chat(f"{before} {RULES}"), chat(f"{after} {RULES}"))
    assert [change["cause"] for change in report["changes"]] == [cause]
    assert report["changes"][0]["where"].startswith("messages[0] (system)")
    assert report["matched_tokens"] == 0
    assert report["prompt_tokens"] - 32 < report["avoidable_tokens"] < report["prompt_tokens"]


@pytest.mark.parametrize(
    ("earlier", "later", "cause"),
    [
        (chat(tools=[tool("a"), tool("b")]), chat(tools=[tool("b"), tool("a")]), "reordered_tools"),
        (chat(tools=[tool("a")]), chat(tools=[tool("a"), tool("b")]), "changed_tools"),
        (chat(tools=[tool("a", x={}, y={})]), chat(tools=[tool("a", y={}, x={})]), "reordered_keys"),
        (chat(), edited(chat(), 1, "Tell me", "Speak"), "edited_turn"),
        (chat(topics=("ships", "tides", "maps")), chat(topics=("tides", "maps", "kites")), "dropped_turns"),
        (chat(), chat(topics=("kites", "ships", "tides")), "inserted_turns"),
        (chat(topics=("ships", "tides", "maps")), chat(topics=("tides", "ships", "maps")), "reordered_turns"),
        (chat(cache_salt="one"), chat(cache_salt="two"), "namespace"),
        (chat(), chat(chat_template_kwargs={"enable_thinking": False}), "template_options"),
        ({"prompt": f"Dear Ada. {RULES}"}, {"prompt": f"Dear Grace. {RULES}"}, "edited_text"),
    ],
)
def test_a_change_of_structure_is_named(explain, earlier, later, cause):
    report = explain(earlier, later)
    assert report["cause"] == cause
    assert 0 < report["avoidable_tokens"] <= report["recomputed_tokens"]


@pytest.mark.parametrize(
    "later",
    [chat(), chat(topics=("ships", "tides", "maps")), chat(topics=("geology",)), {"input_ids": [1, 2]}],
)
def test_new_text_is_not_blamed_on_anything(explain, later):
    report = explain(chat(), later)
    assert (report["cause"], report["avoidable_tokens"]) == (None, 0)


def test_the_cost_is_what_removing_the_cause_gains_with_the_models_own_template(explain):
    options = ("--json", "--model", MODEL)
    first, second = chat(f"At 09:15. {RULES}"), chat(f"At 09:16. {RULES}", ("ships", "tides", "maps"))
    report = explain(first, second, options=options)
    fixed = explain(first, edited(second, 0, "09:16", "09:15"), options=options)
    assert not report["estimated"]
    assert abs(fixed["matched_tokens"] - report["matched_tokens"] - report["avoidable_tokens"]) <= 16


def test_tools_are_not_blamed_when_the_template_leaves_them_out(explain):
    pair = chat(tools=[tool("a"), tool("b")]), chat(tools=[tool("b"), tool("a")])
    assert explain(*pair, options=("--json", "--model", MODEL))["cause"] is None


def test_every_cause_is_listed_in_the_order_of_the_prompt(explain):
    later = edited(chat(f"At 09:16. {RULES}", tools=[tool("b"), tool("a")]), 1, "Tell me", "Speak")
    report = explain(chat(f"At 09:15. {RULES}", tools=[tool("a"), tool("b")]), later)
    assert [change["cause"] for change in report["changes"]] == [
        "reordered_tools",
        "timestamp",
        "edited_turn",
    ]


def interleaved_log():
    for turn in range(1, 5):
        yield chat(f"At 09:1{turn}. {RULES}", [f"clocks{'x' * n}" for n in range(turn)])
        yield chat("Be steady. " * 20, [f"rocks{'y' * n}" for n in range(turn)])


def test_a_log_is_explained_conversation_by_conversation(explain):
    report = explain(*interleaved_log(), log=True)
    (finding,) = report["findings"]
    assert (finding["cause"], finding["requests"]) == ("timestamp", 3)
    assert (finding["line"], finding["earlier_line"]) == (7, 5)
    assert report["matched_tokens"] + report["avoidable_tokens"] < report["prompt_tokens"]
    assert "a timestamp" in explain(*interleaved_log(), log=True, options=())


def sentences(seed, count):
    """Text from so few words that any two samples share some long stretches."""
    pick, things = random.Random(seed), ("lantern", "harbour", "ledger")
    return " ".join(
        f"The {pick.choice(things)} keeper inspects the {pick.choice(things)} near the {pick.choice(things)}."
        for _ in range(count)
    )


def conversation(name, turns, words, system=RULES):
    roles = ("user", "assistant")
    said = [{"role": roles[n % 2], "content": words(f"{name}{n}")} for n in range(2 * turns - 1)]
    return [{"role": "system", "content": system}] * bool(system) + said


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("last", [None, "Go on."])
def test_separate_conversations_are_not_taken_for_an_edit(explain, seed, last):
    chats = [conversation(f"{name}{seed}", 3, lambda key: sentences(key, 4)) for name in "ab"]
    for messages in chats:
        messages[-1]["content"] = last or messages[-1]["content"]
    bodies = [{"messages": messages} for messages in chats]
    assert explain(*bodies)["changes"] == []
    log = [{"messages": messages[:count]} for count in (2, 4, 6) for messages in chats]
    assert explain(*log, log=True)["findings"] == []


def test_separate_conversations_that_share_a_long_text_are_told_to_put_it_first(explain):
    first, second = (
        {"messages": [{"role": "user", "content": f"For {name}. {RULES}"}]} for name in ("Ada", "Grace")
    )
    assert explain(first, second)["cause"] == "edited_text"


def test_an_edit_is_found_however_long_the_new_text_is(explain):
    later = chat(topics=("ships", "tides", "maps"))
    later["messages"][1]["content"] = sentences(0, 40)
    assert explain(chat(), later)["cause"] == "edited_turn"


@pytest.mark.parametrize("system", [RULES, ""])
@pytest.mark.parametrize("kept", [3, 4, 5])
@pytest.mark.parametrize("words", [lambda key: sentences(key, 3), lambda key: f"Is {key} in stock?"])
def test_a_client_that_keeps_its_last_messages_is_named(explain, system, kept, words):
    top = bool(system)
    whole = [conversation("c", turns, words, system) for turns in range(1, 8)]
    log = [{"messages": messages[:top] + messages[top:][-kept:]} for messages in whole]
    assert explain(*log[-2:])["cause"] == "dropped_turns"
    assert [finding["cause"] for finding in explain(*log, log=True)["findings"]] == ["dropped_turns"]


def test_a_template_that_drops_reasoning_is_named(explain, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content and messages[-1].role != 'user' %}({{ m.reasoning_content }}){% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    loop = [
        {"role": "user", "content": "Count the crates."},
        {"role": "assistant", "content": "Looking.", "reasoning_content": sentences(0, 3)},
        {"role": "tool", "content": RULES},
    ]
    asked = [*loop, {"role": "assistant", "content": "Nine."}, {"role": "user", "content": sentences(1, 20)}]
    report = explain(
        {"messages": loop}, {"messages": asked}, options=("--json", "--model", tmp_path / "model")
    )
    assert report["cause"] == "dropped_reasoning"
    assert abs(report["avoidable_tokens"] - len(tokenizer.encode(RULES))) <= 32


def test_a_log_forgets_what_has_left_its_window(explain, monkeypatch):
    monkeypatch.setattr("radixkv.explain.log.WINDOW_TOKENS", 500)
    other = chat("Be steady. " * 150, ["rocks"])
    assert explain(chat(), other, chat(), log=True)["matched_tokens"] == 0
    assert explain(other, chat(), chat(), log=True)["matched_tokens"] > 0


def test_prompt_text_cannot_drive_the_terminal_and_salts_stay_unsaid(explain):
    later = chat(f"[bold]\x1b[2J {RULES}", cache_salt="secret-two")
    output = explain(chat(f"plain {RULES}", cache_salt="secret-one"), later, options=())
    assert r"[bold]\x1b[2J" in output
    assert "\x1b" not in output
    assert "secret" not in output


WORDS = st.lists(
    st.sampled_from(["09:15", "09:16", "id=7", "abc123de", " ", "\n", "a", "b", RULES[:50]]), max_size=12
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(WORDS.map("".join), WORDS.map("".join))
def test_undoing_the_edits_gives_back_the_earlier_text(old, new):
    text = new
    for edit in reversed(list(edits(old, new))):
        assert new[edit.start :].startswith(edit.after)
        text = text[: edit.start] + edit.before + text[edit.start + len(edit.after) :]
    assert text == old
