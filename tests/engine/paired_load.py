"""Prints what a prefill reads from pages whose copy from host memory another request has started.

It installs the CPU's stand-ins, so it needs a process of its own.
"""

import os
from array import array
from pathlib import Path
from types import SimpleNamespace

from radixkv.config import Settings, runtime
from radixkv.engine import cpu


def main():
    settings = {"model": "none", "state": "state", "kv-cache": {"nvme": {"path": "kv", "size": "1GiB"}}}
    Path("settings.json").write_text(Settings.model_validate(settings).model_dump_json())
    Path("flags.json").write_text('{"flags": {}}')
    os.environ.update(cpu.ENVIRONMENT | {runtime.VARIABLE: os.getcwd()})
    cpu.import_sglang()
    from sglang.srt.plugins import load_plugins

    load_plugins()
    import torch
    from radixkv_patches.disagg_decode import wait_for_paired_loads
    from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope
    from sglang.srt.runtime_context import get_context

    from radixkv.cache.base import GPU
    from radixkv.harness.tree_rig import Rig

    hicache = {"hicache_ratio": 2.0, "hicache_io_backend": "kernel", "hicache_mem_layout": "page_first"}
    with (
        get_context().override_server_args(device="cpu", page_size=16, **hicache),
        host_memory_budget_scope(1 << 30),
    ):
        pool = MHATokenToKVPool(1024, 16, torch.float16, 2, 8, 2, "cpu", False)
        rig, prompt = Rig("radixkv", 64, kv_pool=pool, has_host=True), array("q", range(257))
        cache = rig.cache
        pool.k_buffer[0].fill_(1)
        rig.serve(prompt)
        rig.manager.settle(1)
        rig.manager.engine.evict(GPU, 64)
        pool.k_buffer[0].fill_(-9)  # as another prompt would leave it

        paired, lone = rig.request(prompt), rig.request(prompt)
        rig.match(paired)
        cache.init_load_back(InitLoadBackParams(paired.best_match_node, paired.host_hit_length, req=paired))
        cache.ready_to_load_host_cache()
        assert rig.match(lone) == 256
        mode = SimpleNamespace(is_extend=lambda: True)
        batch = SimpleNamespace(forward_mode=mode, hicache_consumer_index=cache.ready_to_load_host_cache())

        def read():
            cache.cache_controller.layer_done_counter.set_consumer(batch.hicache_consumer_index)
            return pool.get_key_buffer(0)[cache.path_device_indices(lone.last_node)].unique().tolist()

        print("without the patch", read())
        wait_for_paired_loads(SimpleNamespace(tree_cache=cache), batch)
        print("with the patch", read())


if __name__ == "__main__":
    main()
