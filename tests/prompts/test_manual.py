"""The examples of docs/prompt-caching.md, on a real model and with no tenants."""

import re
from pathlib import Path

import pytest
import yaml

from radixkv.harness import seeded
from radixkv.harness.server import ServerError
from tests.prompts.chat_model import words

pytestmark = pytest.mark.server

MANUAL = (Path(__file__).parents[2] / "docs/prompt-caching.md").read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_the_examples_work(serve, tmp_path):
    (tmp_path / "support.txt").write_text(words(1, 40))
    server = serve(folder=tmp_path, **yaml.safe_load(examples("yaml")[0]))
    assert [pin["tokens"] > 0 for pin in server.get("/radixkv/pins")["pins"]] == [True, True]
    assert len(examples("python")) == 2
    for example in examples("python"):
        exec(example, {"URL": server.url, "KEY": "none", "HANDBOOK": words(2, 40), "REPORT": words(3, 40)})

    ids = seeded.prompt(1, 33)
    pin = server.http.put("/radixkv/pins/ids", json={"input_ids": ids}).json()
    assert server.generate(ids, 1).meta["cached_tokens_details"]["device"] == pin["tokens"] == 32
    assert server.post("/radixkv/invalidate", {"input_ids": ids})["removed"]["pins"] == ["ids"]
    assert server.generate(ids, 1).cached_tokens == 0


def test_a_pin_over_the_budget_stops_the_start(serve, chat_flags):
    server = serve(sglang=chat_flags, pins={"prompts": {"long": {"system": words(1, 600)}}}, wait=False)
    with pytest.raises(ServerError, match=r"pins\.prompts\.long: .* the budget for pins on gpu has 512 left"):
        server.wait_until_ready()
    assert server.process.returncode == 2


def test_outside_prod_nothing_is_held_or_charged_as_a_write(serve, chat_flags):
    server = serve({"mode": "stock"}, sglang=chat_flags, pins={"prompts": {"a": {"system": words(1, 600)}}})
    content = {"model": "m", "contents": [{"parts": [{"text": words(2, 100)}]}]}
    name = server.post("/v1beta/cachedContents", content)["name"]
    request = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": words(3, 50)}]}
    request |= {"cache_control": {"type": "ephemeral"}, "cached_content": name}
    usage = server.post("/v1/messages", request)["usage"]
    assert not usage.get("cache_creation_input_tokens")
    assert usage["input_tokens"] > 150
    turns = [{"role": "user", "content": "a", "cache_control": {"type": "ephemeral", "ttl": "?"}}] * 5
    odd = {"model": "m", "max_tokens": 1, "messages": turns, "prompt_cache_key": 7}
    assert server.http.post(
        "/v1/chat/completions", json=odd, headers={"x-radixkv-returns-in": "?"}
    ).is_success
    with pytest.raises(ServerError, match=r"needs kv-cache\.mode: prod"):
        server.post("/radixkv/invalidate", {"everything": True})
