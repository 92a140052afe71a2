"""Digests of everything, besides tokens, that shapes the bytes of a block.

Weights and adapters are hashed as they lie in memory. That covers every load format and quantisation,
and a file replaced after loading cannot lend its name to other weights.
"""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
import torch
import xxhash

from radixkv.config import KvCache
from radixkv.core.keys import digest

_SLICE_BYTES = 64 << 20

# Flags that change what is computed. Sizes, ports and scheduling do not, and are left out.
_FLAGS = (
    "attention_backend",
    "decode_attention_backend",
    "prefill_attention_backend",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "model_impl",
    "json_model_override_args",
    "forward_hooks",
    "lora_target_modules",
    "hicache_mem_layout",
    "page_size",
    "tp_size",
    "device",
)


def _tensors(named: Iterable[tuple[str, torch.Tensor]]) -> bytes:
    state = xxhash.xxh3_128()
    for name, tensor in named:
        state.update(digest(name, str(tensor.dtype), str(tuple(tensor.shape))))
        if not tensor.is_meta:
            for piece in tensor.detach().reshape(-1).view(torch.uint8).split(_SLICE_BYTES):
                state.update(piece.cpu().numpy())
    return state.digest()


def model(runner: Any, flags: dict[str, Any], tokenizer: Any) -> bytes:
    """One rank's share of the model, with the settings it runs under."""
    config = runner.model_config.hf_config.to_dict()
    config.pop("_name_or_path", None)  # a model that was moved is the same model
    scales = flags.get("quantization_param_path")
    facts = {
        "sglang": version("sglang"),
        "config": config,
        "context": runner.model_config.context_len,  # dynamic RoPE scaling depends on it
        "kv": str(runner.kv_cache_dtype),
        "flags": {name: flags.get(name) for name in _FLAGS},
        "vocabulary": tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None,
    }
    return digest(
        orjson.dumps(facts, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS),
        Path(scales).read_bytes() if scales else None,
        _tensors(runner.model.named_parameters()),
    )


def release(model: bytes | str, cache: KvCache) -> str:
    """Names a model with its cache settings, leaving out those that differ between replicas."""
    shared = {"mode", "tiers", "share", "block_size", "eviction", "restore", "gpu", "host_memory"}
    nvme = cache.nvme.model_dump_json(include={"drive_writes_per_day", "read_timeout_s"})
    return digest(model, cache.model_dump_json(include=shared), nvme).hex()[:12]


def adapter(lora: Any) -> bytes:
    groups = [lora.embedding_layers, lora.added_tokens_embeddings, *(layer.weights for layer in lora.layers)]
    return digest(str(lora.scaling), *(_tensors(sorted(group.items())) for group in groups))
