"""SGLang's host pools for models that cannot run on a CPU, through a real store."""

from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.mem_cache import memory_pool, memory_pool_host
from sglang.srt.mem_cache.pool_host import mha
from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

from radixkv.engine.scheduler.components import WindowComponent
from radixkv.engine.scheduler.host_pool import HostPools, UnstorableError, spans_of
from radixkv.harness.tree_rig import sglang_context
from radixkv.store import Meta, NvmeStore

PAGE = 16


@pytest.fixture(autouse=True)
def _context():
    with sglang_context(), host_memory_budget_scope(1 << 30):
        yield


def host_pools(pools, sidecars, window_pages=0):
    """`sidecars` maps a pool's name to that of the pool whose indices it shares."""
    tree = SimpleNamespace(page_size=PAGE, extras=[])
    if window_pages:
        window = WindowComponent.__new__(WindowComponent)
        window.tree_core, window._swa_kv_pool_host = tree, pools["swa"]
        window.full_window_pages, window.gates_prefix_match = window_pages, True
        tree.extras.append(window)
    cache = SimpleNamespace(
        tree_core=tree,
        full_kv_pool_host=pools["kv"],
        host_pool_group=SimpleNamespace(
            entries=[SimpleNamespace(name=n, host_pool=p) for n, p in pools.items()]
        ),
        sidecar_pool_specs=[SimpleNamespace(pool_name=n, indices_from_pool=s) for n, s in sidecars.items()],
    )
    return HostPools(cache)


def deepseek_v4():
    def paged(name, item_bytes):
        layers = [torch.zeros(8, item_bytes, dtype=torch.uint8) for _ in range(3)]
        return memory_pool_host.DeepSeekV4PagedHostPool(
            name, layers, item_bytes, 16, PAGE, "page_first", pin_memory=False
        )

    scores = SimpleNamespace(kv_score_buffer=SimpleNamespace(kv_score=torch.zeros(64, 40)), ring_size=4)
    scores.pages = torch.zeros(16, 640, dtype=torch.uint8)  # as SGLang 1.0 describes the same buffer
    state = memory_pool_host.DeepSeekV4StateHostPool(
        "state", [scores] * 2, 16, PAGE, "page_first", pin_memory=False
    )
    pools = {"kv": memory_pool_host.LogicalHostPool(16 * PAGE, PAGE, "page_first"), "state": state}
    pools |= {"swa": paged("swa", 9344), "c4": paged("c4", 2336), "indexer": paged("indexer", 528)}
    return pools, {"c4": "kv", "indexer": "kv", "state": "swa"}, 2


def minimax_m3():
    if not version("sglang").startswith("0."):
        pytest.skip("SGLang 1.0 builds these pools from descriptors that only a loaded model has")
    layers = {"device_capacity_tokens": 8 * PAGE, "start_layer": 0, "end_layer": 3}
    shape = {"size": 8 * PAGE, "page_size": PAGE, "dtype": torch.float16, "device": "cpu"}
    shape |= {"layer_num": 3, "enable_memory_saver": False}
    main = memory_pool.MHATokenToKVPool(head_num=2, head_dim=32, **shape)
    keys = memory_pool.MHATokenToKOnlyPool(head_num=1, head_dim=24, **shape)
    kv = mha.MHATokenToKVPoolHost(
        main.get_device_pool_infos()[0].buffer_info,
        2.0,
        0,
        PAGE,
        layout="page_first",
        pin_memory=False,
        **layers,
    )
    return (
        {"kv": kv, "indexer": mha.MHATokenToKOnlyPoolHost(keys, kv, "page_first", pin_memory=False)},
        {"indexer": "kv"},
        0,
    )


@pytest.mark.parametrize("model", [deepseek_v4, minimax_m3])
def test_every_pool_comes_back_at_other_slots(model, tmp_path):
    pools, sidecars, window_pages = model()
    host, random = host_pools(pools, sidecars, window_pages), torch.Generator().manual_seed(0)
    pools = [pool for pool in pools.values() if pool.size_per_token]
    for pool in pools:
        for index in (0, PAGE):
            page = pool.get_data_page(index)
            noise = torch.randint(1, 60, (page.nbytes,), dtype=torch.uint8, generator=random)
            pool.set_from_flat_data_page(index, noise.view(page.dtype))

    store = NvmeStore(tmp_path / "kv", identity=bytes(16), block_bytes=host.block_bytes, size_bytes=64 << 20)
    for seed, (name, pages) in enumerate(
        [("kv", host.pages), ("swa", host.point_pages)][: 1 + bool(window_pages)]
    ):
        old, new = (pages({name: np.arange(2 * PAGE) + first * PAGE}) for first in (0, 5))
        keys = np.random.default_rng(seed).integers(1, 2**63, (len(old.addresses), 2)).astype(np.uint64)
        for start in (lambda: store.put(keys, old, Meta(0)), lambda: store.get(keys, new)):  # noqa: B023
            transfer = start()
            assert (transfer.wait(20), transfer.error) == (True, None)
    store.close()
    for pool in pools:
        for index in (0, PAGE):
            assert torch.equal(pool.get_data_page(index + 5 * PAGE), pool.get_data_page(index))


def test_a_states_side_buffers_are_among_its_spans():
    pool = MambaPoolHost.__new__(MambaPoolHost)
    pool.layout, pool.page_size, pool.size_per_token = "page_first", 1, 1
    pool.temporal_buffer, pool.conv_buffer = torch.zeros(4, 3, 1, 8), [torch.zeros(4, 3, 1, 2)]
    pool.slot_state_device_tensors = pool.slot_state_buffers = [torch.zeros(4, 5)]
    assert spans_of(pool).sizes.tolist() == [96, 24, 20]


def test_a_pool_that_nothing_indexes_turns_the_stores_off_by_its_name():
    pools, sidecars, window_pages = deepseek_v4()
    del sidecars["indexer"]
    with pytest.raises(UnstorableError, match="what indexes the host pools indexer"):
        host_pools(pools, sidecars, window_pages)
