"""Target: the functions that build the host pools for attention KV, a window's and a draft model's included.

Reason: with `kv-cache.compression` these pools are ours, and SGLang has no registry for them.
"""

from collections.abc import Callable, Sequence

from sglang.srt.mem_cache.pool_host.common import get_allocator_type
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from sglang.srt.runtime_context import get_memory

from radixkv.engine.scheduler.packed_pool import PackedHostPool, Pool, UnpackableError, refusal

ASSEMBLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler"


@plugin_hook(f"{ASSEMBLER}.build_kv_host_pool", HookType.AROUND)
def _for_the_model(
    stock: Callable[..., object],
    *,
    kv_pool: Pool,
    page_size: int,
    mtp_draft_device_pools: Sequence[Pool] = (),
    pool_label: str = "kv",
    **rest: object,
) -> object:
    shared = {"page_size": page_size, "pool_label": pool_label}
    if not kv_pool.layer_num:  # a pipeline stage may have no layer of this kind
        return stock(kv_pool=kv_pool, mtp_draft_device_pools=mtp_draft_device_pools, **shared, **rest)
    try:
        return PackedHostPool(
            kv_pool,
            mtp_draft_device_pools,
            page_size=page_size,
            pool_label=pool_label,
            host_to_device_ratio=get_memory().hicache_ratio,
            allocator_type=get_allocator_type(),
        )
    except UnpackableError as error:
        raise refusal(error) from error


@plugin_hook(f"{ASSEMBLER}._build_mha_mla_host_pool", HookType.AROUND)
def _for_a_draft(stock: Callable[..., object], *, pool: Pool, page_size: int, **options: object) -> object:
    """A draft's own pool that cannot be packed stays exact."""
    names = options.keys() & {"host_to_device_ratio", "allocator_type", "pool_label", "host_token_capacity"}
    try:
        return PackedHostPool(pool, (), page_size=page_size, **{name: options[name] for name in names})
    except UnpackableError:
        return stock(pool=pool, page_size=page_size, **options)
