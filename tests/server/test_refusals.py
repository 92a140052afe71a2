"""Models whose KV the tiers cannot hold safely."""

from types import SimpleNamespace

import pytest

from radixkv.harness.server import ServerError


@pytest.mark.server
def test_an_embedding_model_is_refused_at_start_up_by_name(serve):
    with pytest.raises(ServerError) as refusal:
        serve(sglang={"is-embedding": True})
    assert str(refusal.value).endswith("cannot cache embedding and reward models safely; use mode: stock")


@pytest.mark.parametrize(
    ("change", "role", "named"),
    [
        ({"is_hybrid_ssm": True}, "decode", "hybrid state models with prefill and decode apart"),
        ({"is_dsa": True}, "prefill", "sparse-attention models with prefill and decode apart"),
        (
            {"is_multimodal": True},
            "prefill",
            "models that take images, audio or video with prefill and decode apart",
        ),
        ({"is_hybrid_swa": True}, "decode", "sliding-window models with prefill and decode apart"),
        (
            {"is_hybrid_swa": True, "full_tokens_per_layer": 0},
            None,
            "models whose every layer has a sliding window",
        ),
        ({"is_hybrid_swa": True, "is_hybrid_ssm": True, "is_multimodal": True}, None, None),
    ],
)
def test_each_other_kind_is_named(change, role, named):
    from radixkv.engine.scheduler.factory import unsupported_kind

    plain = dict.fromkeys(
        ["is_hybrid_swa", "is_hybrid_ssm", "is_dsa", "is_multimodal", "disable_radix_cache"], False
    )
    ctx = SimpleNamespace(**plain | {"is_generation": True, "full_tokens_per_layer": 64} | change)
    ctx.model_config = ctx
    assert unsupported_kind(ctx, role) == named


@pytest.mark.server
def test_a_block_size_that_the_model_overrides_is_refused_by_its_value(serve):
    with pytest.raises(ServerError) as refusal:
        serve({"block-size": 16}, model="sparse")
    assert "block-size" in (last_line := str(refusal.value).splitlines()[-1])
    assert "64" in last_line


@pytest.mark.server
def test_a_store_folder_that_cannot_be_written_costs_only_its_tier(serve):
    server = serve({"nvme": {"path": "/proc/radixkv"}})
    assert server.stats()["tiers"]["nvme"]["state"] == "bypassed"
    assert "the nvme tier is off" in server.log()
    prompt = list(range(100, 200))
    assert [server.generate(prompt).cached_tokens for _ in range(2)] == [0, 96]
