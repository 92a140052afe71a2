"""Models whose KV the tiers cannot hold safely."""

import pytest

from radixkv.harness.server import ServerError


@pytest.mark.server
def test_an_embedding_model_is_refused_at_start_up_by_name(serve):
    with pytest.raises(ServerError) as refusal:
        serve(sglang={"is-embedding": True})
    assert str(refusal.value).endswith("cannot cache embedding and reward models safely; use mode: stock")
