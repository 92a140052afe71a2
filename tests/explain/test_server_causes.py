"""Misses that the server or its template causes, though the client only appends."""

import json

import pytest
import yaml

from radixkv.core.chat_apis import CHAT, MESSAGES, RESPONSES
from tests.prompts.chat_model import tokenizer, words
from tests.prompts.conversations import TEMPLATES, Said, body

EARLIER = [Said("system", [words(1, 100)]), Said("user", [words(2, 300)])]
LATER = [*EARLIER, Said("assistant", ["Done."]), Said("user", [words(3, 50)])]
NOTED = [*LATER, Said("system", ["Budget: 7 steps."])]
PAIRS = {
    "late_system": (body(MESSAGES, EARLIER), body(MESSAGES, NOTED), {"repair-late-system": False}),
    "tool_choice": (body(RESPONSES, EARLIER), body(RESPONSES, LATER, "none"), {"repair-tool-choice": False}),
    "billing_header": (body(CHAT, EARLIER, nonce=1), body(CHAT, LATER, nonce=2), {"mode": "shadow"}),
}


@pytest.fixture
def explain(cli, tmp_path):
    def run(template, earlier, later, cache=None):
        tokenizer(template).save_pretrained(tmp_path / "model")
        settings = {"model": str(tmp_path / "model"), "kv-cache": cache or {}}
        (tmp_path / "server.yaml").write_text(yaml.safe_dump(settings))
        for name, request in (("a", earlier), ("b", later)):
            (tmp_path / name).write_text(json.dumps(request))
        return cli(
            "explain", tmp_path / "a", tmp_path / "b", "--settings", tmp_path / "server.yaml", "--json"
        )

    return run


@pytest.mark.parametrize("cause", PAIRS)
def test_a_repair_that_is_off_is_named_and_costs_what_turning_it_on_gains(explain, cause):
    earlier, later, switched_off = PAIRS[cause]
    lossy, repaired = (explain(TEMPLATES["gathers"], earlier, later, cache) for cache in (switched_off, None))
    assert (lossy["cause"], repaired["cause"]) == (cause, None)
    gain = repaired["matched_tokens"] - lossy["matched_tokens"]
    assert gain >= 288
    if cause != "tool_choice":  # there the tools are gained too, but were not in the shorter prompt
        assert abs(lossy["avoidable_tokens"] - gain) <= 48


def test_a_changed_reasoning_effort_is_not_blamed_on_the_template(explain):
    template = "Effort: {{ reasoning_effort }}" + TEMPLATES["prints every role"]
    earlier, later = body(CHAT, EARLIER) | {"reasoning_effort": "low"}, body(CHAT, LATER)
    assert explain(template, earlier, later)["cause"] == "template_options"


def test_an_address_takes_no_model(cli):
    assert "only --text and --json" in cli("explain", "127.0.0.1:9", "--model", "m", exit_code=2)
