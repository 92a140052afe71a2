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
    ("change", "named"),
    [
        ({"is_hybrid_ssm": True}, "state-space"),
        ({"is_dsa": True}, "sparse-attention"),
        ({"is_multimodal": True}, "images"),
        ({"is_hybrid_swa": True}, "sliding-window"),
        ({}, "KV pools of type object"),
    ],
)
def test_each_other_kind_is_named(change, named):
    from radixkv.engine.scheduler.factory import unsupported_kind

    plain = dict.fromkeys(
        ["is_hybrid_swa", "is_hybrid_ssm", "is_dsa", "is_multimodal", "disable_radix_cache"], False
    )
    ctx = SimpleNamespace(**plain | {"is_generation": True} | change)
    ctx.model_config = ctx
    assert named in unsupported_kind(ctx, object())
