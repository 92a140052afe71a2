"""Breakpoints and named caches on real servers with resume points, and with data-parallel groups."""

import pytest

from tests.live import anthropic_client, assert_at_rest, fresh_ids, fresh_text
from tests.prompts.clients import marked, user

pytestmark = pytest.mark.server


def ask(server, **fields):
    """A request with a new question. Returns its usage, and the tokens that the engine really reused."""
    request = {"model": "m", "max_tokens": 1, "messages": [user(fresh_text(150))]} | fields
    raw = anthropic_client(server).messages.with_raw_response.create(**request)
    return raw.parse().usage, server.decision(raw.headers["x-radixkv-request-id"])["matched_tokens"]


@pytest.mark.parametrize("kind", ["window", "state"])
def test_a_held_prefix_hits_at_once_and_is_billed_only_as_far_as_it_did(serve, chat_flags, kind):
    server = serve({"nvme": {"size": "256MiB"}}, model=kind, sglang=chat_flags)
    system = marked(fresh_text(300))
    written = ask(server, system=system)[0].cache_creation_input_tokens
    assert written >= 256
    assert written % max(server.stats()["engine"]["point_grid_tokens"], 1) == 0
    usage, reused = ask(server, system=system)
    assert usage.cache_read_input_tokens == reused == written

    content = {"model": "m", "contents": [{"parts": [{"text": fresh_text(300)}]}]}
    cache = server.post("/v1beta/cachedContents", content)
    usage, reused = ask(server, extra_body={"cached_content": cache["name"]})
    assert usage.cache_read_input_tokens == reused == cache["usageMetadata"]["totalTokenCount"] >= 256

    server.evict("host-memory")
    server.post("/radixkv/tiers/nvme", {"enabled": False})
    usage, reused = ask(server, system=system)
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens, reused) == (0, 0, 0)
    assert_at_rest(server)


def test_a_pin_is_in_every_group_and_a_breakpoint_draws_its_readers_to_one(serve, chat_flags):
    server = serve({"host-memory": {"size": "8192 tokens"}}, sglang=chat_flags | {"dp-size": 2})
    ids = fresh_ids(128, 256)
    assert server.http.put("/radixkv/pins/p", json={"input_ids": ids}).json()["tokens"] == 128
    assert [server.generate([*ids, 5], 1, routed_dp_rank=group).cached_tokens for group in (0, 1)] == [
        128
    ] * 2

    system = marked(fresh_text(300))
    written = ask(server, system=system)[0].cache_creation_input_tokens
    assert min(ask(server, system=system)[1] for _ in range(3)) >= written >= 288

    assert server.post("/radixkv/invalidate", {"input_ids": ids})["removed"]["pins"] == ["p"]
    assert [server.generate([*ids, 5], 1, routed_dp_rank=group).cached_tokens for group in (0, 1)] == [0, 0]
    assert_at_rest(server)
