"""Digests of everything, besides tokens, that shapes the bytes of a block.

Weights and adapters are hashed as they lie in memory. That covers every load format and quantisation,
and a file replaced after loading cannot lend its name to other weights.

Every block's key starts from these digests, so a change to what they cover empties existing stores. A flag
therefore enters a digest only when the operator has moved it off its default.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import msgspec
import orjson
import torch
import xxhash

from radixkv.config import KvCache
from radixkv.core import packing
from radixkv.core.keys import digest
from radixkv.engine.cuda import has_gpu

# SGLang's resolved arguments, by field name.
Arguments = Mapping[str, object]


class Runner(Protocol):
    """The part of SGLang's `ModelRunner` that the digests read."""

    model: torch.nn.Module
    model_config: Any
    server_args: msgspec.Struct  # as the operator gave them
    kv_cache_dtype: torch.dtype


_SLICE_BYTES = 64 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# These count with the value that SGLang resolved, whether or not the operator set them.
_ALWAYS = (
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
# The fields that cannot change a block's bytes, as patterns for each of SGLang's groups of flags. Any
# other field counts, so a flag that nobody has looked at can cost hits but never gives wrong KV.
_HARMLESS = {
    # The weights and the context length are digested themselves, however they were loaded.
    "model": "*_path load_format *loader* trust_remote_code revision context_length download_dir *_port"
    " model_checksum delete_ckpt_* decrypted_* checkpoint_engine_* *weight_load_mode weight_cache_*"
    " modelexpress_config",
    "mm": "*_worker_num allow* media_url_* limit_mm_* *_cache *_cache_* *_transport enable_broadcast_*",
    "exec.features": "enable_fp32_lm_head enable_memory_saver *_cpu_backup enable_custom_logit_processor"
    " *return_* aux_hidden_* sampling_* *watermark* disable_outlines_* *_weight_versions",
    "exec.kernel": "sampling_backend grammar_backend *autotune*",
    "exec.mamba": "mamba_max_states_per_path mamba_track_interval mamba_radix_cache_strategy"
    " hybrid_cache_checkpoints_level disable_mamba_decode_tracking int8_mamba_ckpt_size",
    "exec.moe": "*eplb* expert_distribution_* expert_balancedness_* *_ib_device",
    # Adapters and drafts have digests of their own.
    **dict.fromkeys(("lora", "spec"), "*"),
    **dict.fromkeys(("serving", "schedule", "memory", "parallel", "device", "observability", "disagg"), "*"),
    **dict.fromkeys(("exec.graph", "exec.comm", "exec.overlap", "exec.offload"), "*"),
}
# Members of those groups that do change the bytes.
_EXCEPTIONS = (
    "c128_page_size disable_hybrid_swa_memory cp_kv_layout enable_dsa_cache_layer_split"
    " enable_quant_communications engram_config hi_engram_config uno_lora_path"
)
# Environment variables that reorder a page, set a state's type, or change how images are prepared.
_VARIABLES = "*_HND_* *_KV_*LAYOUT *MAMBA_*_DTYPE *_STATE_DTYPE *_MAX_PIXELS *_RESAMPLE"
# These decide how many tokens a draft proposes, not the KV that it keeps for the accepted ones.
_HARMLESS_TO_DRAFTS = (
    "*_path *_revision *_load_format *_num_steps *_topk *_num_draft_tokens *_block_size *_accept_*"
    " *_use_* *_token_map *_attention_mode *_adaptive* *_ngram_* *_pool_size *_graph_tier *_lm_head_*"
)
_HIDING_FLAGS = {
    "enable_paged_experts": "enable-paged-experts keeps most experts outside the model",
    "kt_weight_path": "kt-weight-path keeps experts outside the model",
}


def model(runner: Runner, flags: Arguments, tokenizer: object) -> bytes:
    """The digest of one rank's share of the model, with the settings that it runs under."""
    scales = flags.get("quantization_param_path")
    facts = _description(runner) | {
        "sglang": version("sglang"),
        "flags": {name: flags.get(name) for name in _ALWAYS},
        "vocabulary": tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None,
    }
    if unusual := _changed_flags(runner.server_args) | _changed_variables():
        facts["unusual"] = unusual
    return digest(
        _json(facts),
        Path(str(scales)).read_bytes() if scales else None,
        _tensors(runner.model.named_parameters()),
    )


def draft(runner: Runner, flags: Arguments) -> bytes:
    """The digest of one rank's share of a draft model, with the flags that shape the draft's KV."""
    chosen = {
        name: value
        for name, value in flags.items()
        if name.startswith("speculative_") and not _matches(name, _HARMLESS_TO_DRAFTS)
    }
    return digest(_json(_description(runner) | {"flags": chosen}), _tensors(runner.model.named_parameters()))


def hidden_weights(runner: Runner, flags: Arguments) -> str | None:
    """Why the digest cannot see some of the weights, or None if it sees them all.

    Two models could then have one digest, so their blocks must not outlive the process.
    """
    if reason := next((reason for name, reason in _HIDING_FLAGS.items() if flags.get(name)), None):
        return reason
    if flags.get("load_format") == "expert_pack":
        return "load-format expert_pack reads experts from disk as they are needed"
    absent = (name for name, weight in runner.model.named_parameters() if weight.is_meta and weight.numel())
    return next((f"the weight {name} is offloaded, and cannot be read" for name in absent), None)


def adapter(lora: Any) -> bytes:
    """The digest of one rank's share of a LoRA adapter."""
    groups = [lora.embedding_layers, lora.added_tokens_embeddings, *(layer.weights for layer in lora.layers)]
    return digest(str(lora.scaling), *(_tensors(sorted(group.items())) for group in groups))


def release(model: bytes | str, cache: KvCache) -> str:
    """Names a model with its cache settings, leaving out those that differ between replicas."""
    shared = {"mode", "tiers", "share", "block_size", "eviction", "restore", "gpu", "host_memory"}
    shared |= {"compression"} if packing.is_on(cache) else set()
    nvme = cache.nvme.model_dump_json(include={"drive_writes_per_day", "read_timeout_s"})
    return digest(model, cache.model_dump_json(include=shared), nvme).hex()[:12]


def _description(runner: Runner) -> dict[str, object]:
    config = runner.model_config.hf_config.to_dict()
    config.pop("_name_or_path", None)  # a model that was moved is the same model
    # Dynamic RoPE scaling depends on the context length.
    return {"config": config, "context": runner.model_config.context_len, "kv": str(runner.kv_cache_dtype)}


def _changed_flags(given: Any) -> dict[str, object]:
    """The flags that may matter, among those that the operator moved off their defaults."""
    changed = {}
    for field in msgspec.structs.fields(given):
        name, value = field.name, getattr(given, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if value == default or name in _ALWAYS or name.startswith("_"):
            continue
        if _matches(name, _EXCEPTIONS) or not _matches(name, _HARMLESS.get(given._NS_BY_FIELD[name], "")):
            changed[name] = value
    return changed


def _changed_variables() -> dict[str, object]:
    from sglang.srt.environ import envs

    variables = {name: getattr(envs, name) for name in dir(envs) if _matches(name, _VARIABLES)}
    return {name: found.get() for name, found in variables.items() if found.get() != found.default}


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _json(facts: Mapping[str, object]) -> bytes:
    return orjson.dumps(facts, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)


def _tensors(named: Iterable[tuple[str, torch.Tensor]]) -> bytes:
    """Hashes the elements in row-major order, through one buffer that a GPU can fill at full speed."""
    state = xxhash.xxh3_128()
    buffer = torch.empty(_SLICE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=has_gpu())
    for name, tensor in named:
        state.update(digest(name, str(tensor.dtype), str(tuple(tensor.shape))))
        if tensor.is_meta:
            continue
        # As integers, because torch cannot copy every quantised type with strides.
        for piece in _slices(tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))):
            filled = buffer[: piece.nbytes]
            filled.view(piece.dtype).view(piece.shape).copy_(piece)
            state.update(filled.numpy())
    return state.digest()


def _slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of consecutive parts of the tensor, none larger than the buffer."""
    if tensor.nbytes <= _SLICE_BYTES:
        yield tensor
    elif rows := _SLICE_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _slices(row)
