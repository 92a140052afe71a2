"""Window, state and sparse models on several ranks and in shadow mode."""

import uuid

import pytest

from tests.live import assert_at_rest, fresh_ids, same_answer
from tests.plan.sizes import assert_sized_as_built

pytestmark = pytest.mark.server


@pytest.mark.parametrize("kind", ["window", "state", "sparse"])
def test_two_ranks_restore_from_their_disks(serve, kind):
    server = serve({"nvme": {"size": "256MiB"}}, model=kind, sglang={"tp-size": 2})
    assert_sized_as_built(server)
    base = fresh_ids(700)
    server.generate(base)
    server.evict("host-memory")
    ids = base + fresh_ids(30)
    reply = server.generate(ids)
    assert server.decision(reply)["tiers"].keys() == {"nvme"}
    assert reply.cached_tokens >= 640
    assert same_answer(reply, server.generate(ids, cache_salt=uuid.uuid4().hex))
    assert_at_rest(server)


@pytest.mark.parametrize("kind", ["window", "state"])
def test_shadow_mode_predicts_a_hit_only_at_a_resume_point(serve, kind):
    server = serve({"mode": "shadow", "nvme": {"size": "256MiB"}}, model=kind)
    assert_sized_as_built(server)
    base = fresh_ids(1100)
    prompts = [base, base + fresh_ids(40), base[:780] + fresh_ids(50), base[:780] + fresh_ids(50)]
    lines = [server.decision(server.generate(ids)) for ids in prompts]
    assert [line["matched_tokens"] for line in lines] == [0, 1088, 0, 768]
    assert lines[2]["miss_reason"] == "no_resume_point"
