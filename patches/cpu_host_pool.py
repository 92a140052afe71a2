"""Target: the MHA and MLA host pools' construction and copies.

Reason: they pin memory and call CUDA kernels. Unpinned, the pool is still a page-aligned mapping,
as direct I/O needs. They also insist on 10 GiB of free memory to spare, which a laptop may not have.
"""

import torch
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.cpu.copies import copy_rows

POOLS = "sglang.srt.mem_cache.pool_host"
MHA = f"{POOLS}.mha.MHATokenToKVPoolHost"
MLA = f"{POOLS}.mla.MLATokenToKVPoolHost"

base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30


@plugin_hook(f"{POOLS}.base.HostKVCache.__init__", HookType.BEFORE)
def unpin(*args: object, **options: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if (layout := options.get("layout", "page_first")) not in ("page_first", "layer_first"):
        raise ValueError(f"hicache-mem-layout {layout} needs a GPU; use page_first or layer_first")
    return args, options | {"pin_memory": False}


def _layers(pool: HostKVCache) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
    """For each of K and V, or for MLA's one buffer: the host's and the engine's tensors, by layer."""
    if hasattr(pool, "device_kv_buffers"):
        return [(pool.data_refs, pool.device_kv_buffers)]
    return [(pool.k_data_refs, pool.device_k_buffers), (pool.v_data_refs, pool.device_v_buffers)]


@plugin_hook(f"{MHA}.load_to_device_per_layer", HookType.REPLACE)
@plugin_hook(f"{MLA}.load_to_device_per_layer", HookType.REPLACE)
def load(
    pool: HostKVCache,
    device_pool: object,
    host_indices: torch.Tensor,
    device_indices: torch.Tensor,
    layer_id: int,
    io_backend: str,
    *,
    is_draft: bool = False,
) -> None:
    for host, device in _layers(pool):
        copy_rows([device[layer_id]], device_indices, [host[layer_id]], host_indices)


@plugin_hook(f"{MHA}.backup_from_device_all_layer", HookType.REPLACE)
@plugin_hook(f"{MLA}.backup_from_device_all_layer", HookType.REPLACE)
def back_up(
    pool: HostKVCache,
    device_pool: object,
    host_indices: torch.Tensor,
    device_indices: torch.Tensor,
    io_backend: str,
) -> None:
    for host, device in _layers(pool):
        copy_rows(host, host_indices, device, device_indices)
