"""Target: sparse attention's `Indexer`, its host pool, and the choice of its CUDA back ends.

Reason: none of them has a path without CUDA.
"""

import torch
from radixkv_patches.cpu_host_pool import unpin
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn.functional import linear

from radixkv.engine.cpu.copies import copy_rows
from radixkv.engine.cpu.indexer import KeyPages, select

HOST_POOL = "sglang.srt.mem_cache.pool_host.dsa.DSAIndexerPoolHost"

plugin_hook(f"{HOST_POOL}.__init__", HookType.BEFORE)(unpin)


@plugin_hook("torch.cuda.get_device_capability", HookType.REPLACE)
def no_capability(device: object = None) -> tuple[int, int]:
    return 0, 0


@plugin_hook("sglang.srt.arg_groups.overrides._dsa_kv_cache_dtype_default", HookType.REPLACE)
@plugin_hook("sglang.srt.arg_groups.overrides._dsa_split_backend_resolution", HookType.REPLACE)
def keep_flags(flags: object) -> dict[str, object]:
    return {}


@plugin_hook("sglang.srt.layers.attention.dsa.dsa_indexer.Indexer.forward_native", HookType.REPLACE)
def choose_tokens(
    indexer: Indexer,
    x: torch.Tensor,
    q_lora: torch.Tensor,
    positions: torch.Tensor,
    forward_batch: ForwardBatch,
    layer_id: int,
    **_: object,
) -> torch.Tensor:
    """Stores the new tokens' keys, and returns the positions that each new token attends to."""
    queries = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, indexer.head_dim))
    keys = indexer.k_norm(indexer.wk(x)[0]).unsqueeze(1)
    rotary = (..., slice(indexer.rope_head_dim))
    queries[rotary], keys[rotary] = indexer.rotary_emb(
        positions, queries[rotary].clone(), keys[rotary].clone()
    )
    head_weights = linear(x.float(), indexer.weights_proj.weight.float())

    backend, batch = get_attn_backend(), forward_batch
    pages = KeyPages(backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id), indexer.head_dim)
    pages.write(batch.out_cache_loc, keys[:, 0])
    new_tokens = 1 if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    slot_table = backend.req_to_token_pool.req_to_token
    requests = zip(
        queries.split(new_tokens),
        head_weights.split(new_tokens),
        batch.req_pool_indices.tolist(),
        batch.seq_lens.tolist(),
        strict=True,
    )
    return torch.cat(
        [
            select(query, weights, pages.read(slot_table[row, :length]), indexer.index_topk)
            for query, weights, row, length in requests
        ]
    )


def _host_layers(pool: DSAIndexerPoolHost) -> list[torch.Tensor]:
    buffer = pool.index_k_with_scale_buffer
    return list(buffer if pool.layout == "layer_first" else buffer[:, :, 0].unbind(1))


@plugin_hook(f"{HOST_POOL}.load_to_device_per_layer", HookType.REPLACE)
def load(
    pool: DSAIndexerPoolHost,
    device_pool: DSATokenToKVPool,
    host_indices: torch.Tensor,
    device_indices: torch.Tensor,
    layer_id: int,
    io_backend: str,
    *,
    is_draft: bool = False,
) -> None:
    # A layer that reuses an earlier layer's choice has no keys.
    if is_draft or pool._is_device_layer_owned(device_pool, layer_id):
        layer = pool._draft_host_layer(layer_id) if is_draft else pool._host_layer_index(layer_id)
        host_pages, device_pages = pool._get_indexer_page_indices(host_indices, device_indices)
        target, source = pool.packed_device_index_buffers[layer], _host_layers(pool)[layer]
        copy_rows([target], device_pages, [source], host_pages)


@plugin_hook(f"{HOST_POOL}.backup_from_device_all_layer", HookType.REPLACE)
def back_up(
    pool: DSAIndexerPoolHost,
    device_pool: DSATokenToKVPool,
    host_indices: torch.Tensor,
    device_indices: torch.Tensor,
    io_backend: str,
) -> None:
    host_pages, device_pages = pool._get_indexer_page_indices(host_indices, device_indices)
    copy_rows(_host_layers(pool), host_pages, pool.packed_device_index_buffers, device_pages)
