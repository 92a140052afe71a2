"""The packed host pool over SGLang's own pools, in shapes and types that no seeded model has."""

import pytest
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope

from radixkv.engine.packing import reference
from radixkv.engine.scheduler import overrides
from radixkv.engine.scheduler.host_pool import spans_of
from radixkv.engine.scheduler.packed_pool import PackedHostPool, UnpackableError, layers_of
from radixkv.harness.tree_rig import sglang_context

PAGE = 64
SHAPE = {"size": 4 * PAGE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}


@pytest.fixture(autouse=True)
def _context():
    with sglang_context(), host_memory_budget_scope(1 << 30):
        yield


def mha(layers=3, dtype=torch.bfloat16, **widths):
    return memory_pool.MHATokenToKVPool(
        head_num=2, head_dim=96, layer_num=layers, dtype=dtype, **SHAPE, **widths
    )


def mla(layers=3):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    return memory_pool.MLATokenToKVPool(layer_num=layers, dtype=torch.bfloat16, **SHAPE, **widths)


def packed(pool, drafts=()):
    return PackedHostPool(pool, drafts, page_size=PAGE, host_to_device_ratio=2.0)


def rows(*pages):
    return torch.cat([torch.arange(PAGE) + page * PAGE for page in pages])


@pytest.mark.parametrize("build", [mha, lambda layers: mha(layers, v_head_dim=64), mla])
def test_each_layer_and_the_drafts_come_back_at_other_pages_when_they_are_asked_for(build):
    pool, draft = build(3), build(1)
    layers = layers_of(pool, PAGE) + layers_of(draft, PAGE)
    planes = [plane for layer in layers for plane in layer]
    old, new, slots = rows(3, 1), rows(2, 4), rows(7, 0)
    for plane in planes:
        plane[old] = torch.randn(len(old), plane.shape[1]).to(plane.dtype)
    host = packed(pool, [draft])
    host.backup_from_device_all_layer(pool, slots, old, "kernel")
    for number, layer in enumerate(layers):
        assert not any(plane[new].any() for plane in layer)
        host.load_to_device_per_layer(pool, slots, new, number, "kernel", is_draft=number == 3)
        for plane in layer:
            expected = reference.unpack(
                reference.pack(plane[old].unflatten(0, (2, PAGE))), plane.shape[1], plane.dtype
            )
            assert torch.equal(plane[new], expected.flatten(0, 1))

    host.backup_from_device_all_layer(pool, rows(5, 6), new, "kernel")
    assert torch.equal(host.kv_buffer[[5, 6]], host.kv_buffer[[7, 0]]), "a second packing lost something"
    (page_bytes,) = spans_of(host).sizes
    assert sum(plane[:PAGE].nbytes for plane in planes) / page_bytes > 1.84
    assert page_bytes % 512 == 0


def test_what_cannot_be_packed_is_named():
    with pytest.raises(UnpackableError, match="8 bits or fewer"):
        packed(mha(dtype=torch.float8_e4m3fn))
    with pytest.raises(UnpackableError, match="differ in the shape or type"):
        packed(mha(), [mha(1, torch.float16)])
    with pytest.raises(UnpackableError, match="holds no plain keys"):
        packed(object())


def test_the_pool_fits_this_sglang():
    assert overrides.problems(PackedHostPool) == []
