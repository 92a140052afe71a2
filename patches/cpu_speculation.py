"""Target: the settings, kernels and attention back ends of speculative decoding.

Reason: they need CUDA or Triton. The stand-ins draft chains, so settings that ask for a tree are narrowed.
"""

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mambaish_config
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from sglang.srt.speculative import eagle_utils

from radixkv.config import runtime
from radixkv.engine.cpu import speculation, speculation_states
from radixkv.engine.cpu.speculation_attention import DraftAttention, DraftSteps, as_prefill

logger = logging.getLogger(__name__)

KERNELS = "sglang.kernels.ops.speculative"
SPECULATIVE = "sglang.srt.speculative"
BACKENDS = f"{SPECULATIVE}.draft_utils.DraftBackendFactory"

# By now SGLang has renamed NEXTN to EAGLE.
_ALGORITHMS = ("NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "DFLASH")
_GPU_ONLY = ("enable_multi_layer_eagle", "speculative_use_rejection_sampling", "speculative_adaptive")
_BREADTHS = (
    "speculative_eagle_topk",
    "speculative_ngram_max_bfs_breadth",
    "speculative_ngram_min_bfs_breadth",
)


@plugin_hook(f"{SPECULATIVE}.spec_info.SpeculativeAlgorithm.handle_server_args", HookType.BEFORE)
def fit_settings(algorithm: Any, server_args: object) -> None:
    settings = resolved_view(server_args)
    if algorithm.name not in _ALGORITHMS:
        others = f"{', '.join(_ALGORITHMS)} or NEXTN"
        raise runtime.refusal(f"speculative-algorithm {algorithm.name} needs a GPU; on a CPU, use {others}")
    for name in _GPU_ONLY:
        if getattr(settings, name):
            raise runtime.refusal(f"{name.replace('_', '-')} needs a GPU; on a CPU, leave it out")
    model = model_config_of(server_args)
    if mambaish_config(model) and not hybrid_gdn_config(model):
        raise runtime.refusal("speculation on this model's states needs a GPU; a CPU has it for Qwen's alone")
    logger.info("On a CPU, speculative decoding drafts one chain a request, whatever breadth is set.")
    narrowed = {name: 1 for name in _BREADTHS if getattr(settings, name) is not None}
    declare_resolution(server_args, "radixkv", **narrowed)


@plugin_hook("sglang.srt.arg_groups.speculative_hook._auto_choose_speculative_params")
def default_to_a_chain(chosen: tuple[int, int, int], *_: object) -> tuple[int, int, int]:
    steps = chosen[0]
    return steps, 1, steps + 1


# Slots.


@plugin_hook("sglang.srt.mem_cache.allocation.assign_req_to_token_pool_func", HookType.REPLACE)
def assign_slots(
    rows: torch.Tensor,
    table: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    slots: torch.Tensor,
    _requests: int,
) -> None:
    speculation.assign_slots(table, rows, starts, ends, slots)


@plugin_hook(f"{KERNELS}.cache_locs.assign_draft_cache_locs_contiguous_func", HookType.REPLACE)
def slots_to_draft(
    rows: torch.Tensor,
    table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    _breadth: int,
    count: int,
    **_: None,
) -> None:
    slots.copy_(speculation.next_slots(table, rows, lengths, count))


@plugin_hook(f"{KERNELS}.cache_locs.assign_extend_cache_locs_func", HookType.REPLACE)
def slots_to_verify(
    *,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **_: object,
) -> torch.Tensor:
    return speculation.next_slots(req_to_token, req_pool_indices, start_offset, draft_token_num)


@plugin_hook("sglang.srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup", HookType.REPLACE)
@plugin_hook(f"{SPECULATIVE}.spec_utils.move_accept_tokens_to_target_kvcache", HookType.REPLACE)
def move_nothing(*_: object) -> None:
    """SGLang moves a tree's accepted path to the front of its slots, where a chain's lies already."""


# Drafting.


@plugin_hook(f"{KERNELS}.spec_tree.build_tree_kernel_efficient_func", HookType.REPLACE)
def link_drafts(
    _parents: torch.Tensor,
    _scores: torch.Tensor,
    lengths: torch.Tensor,
    _mask: torch.Tensor,
    *rest: torch.Tensor,
) -> None:
    speculation.link_chains(lengths, *rest[:4])


def link_ngrams(_mask: torch.Tensor, lengths: torch.Tensor, *rest: torch.Tensor) -> None:
    speculation.link_chains(lengths, *rest[:4])


# This module cannot be hooked, since it imports a CUDA library as it loads.
_ngram_kernels = sys.modules[f"{KERNELS}.reconstruct_tree"] = ModuleType(f"{KERNELS}.reconstruct_tree")
vars(_ngram_kernels)["reconstruct_indices_from_tree_mask_func"] = link_ngrams


@plugin_hook(f"{SPECULATIVE}.ngram_worker.NGRAMWorker._prepare_draft_tokens")
def prune_ngrams(
    trees: tuple[NDArray[np.int64], NDArray[np.int64]], worker: Any, _batch: object
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Even at a breadth of 1, matches of several lengths branch from the root."""
    return speculation.longest_chains(*trees, worker.draft_token_num)


@plugin_hook(f"{BACKENDS}.create_decode_backend", HookType.REPLACE)
def decode_backend(factory: Any) -> DraftSteps | None:
    steps = factory.speculative_num_steps
    return DraftSteps(factory.draft_model_runner, steps) if steps > 1 else None


@plugin_hook(f"{BACKENDS}.create_draft_extend_backend", HookType.REPLACE)
def prefill_backend(factory: Any) -> DraftAttention:
    return DraftAttention(factory.draft_model_runner)


@plugin_hook(f"{SPECULATIVE}.draft_worker_common.resolve_draft_worker_attention_backend", HookType.REPLACE)
def block_draft_backend(**_: object) -> str:
    return "torch_native"


@plugin_hook(
    "sglang.srt.arg_groups.speculative_hook._resolve_dflash_draft_attention_backend", HookType.REPLACE
)
def keep_the_targets_backend(_server_args: object) -> None:
    """SGLang would pick one of its GPU back ends for a DFLASH draft."""


@plugin_hook("sglang.srt.model_executor.model_runner.ModelRunner._extend_forward_kwargs")
def keep_precision(
    arguments: dict[str, object], _runner: object, batch: Any, *_: object, **__: object
) -> None:
    """SGLang 0.5.23 casts a DFLASH draft's input to bfloat16, whatever the type of its weights."""
    if batch.forward_mode.is_target_verify() and batch.input_embeds is not None:
        arguments["input_embeds"] = batch.input_embeds


@plugin_hook("torch.Tensor.record_stream", HookType.REPLACE)
def keep_alive(*_: object) -> None:
    """Torch has no such call for a CPU tensor, whose memory is never freed while in use."""


# Verifying.


@plugin_hook(
    "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend", HookType.AROUND
)
def attend(original: Callable[..., torch.Tensor], *args: Any, **options: object) -> torch.Tensor:
    backend, q, k, v, layer, batch, *rest = args
    if batch.forward_mode.is_target_verify():
        batch = as_prefill(batch)
    return original(backend, q, k, v, layer, batch, *rest, **options)


@plugin_hook(f"{KERNELS}.spec_tree.verify_tree_greedy_func", HookType.REPLACE)
def accept_greedily(
    *,
    candidates: torch.Tensor,
    target_predict: torch.Tensor,
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    speculation.accept(candidates, target_predict, predicts, accept_index, accept_token_num)
    return predicts, accept_index, accept_token_num


def accept_samples(
    *, target_probs: torch.Tensor, uniform_samples: torch.Tensor, **rest: torch.Tensor
) -> None:
    """Every token is drawn from the target's own distribution, so the draft cannot bias the answer."""
    accept_greedily(target_predict=speculation.draw(target_probs, uniform_samples), **rest)


# Without CUDA these names are None, which no hook can wrap.
eagle_utils.tree_speculative_sampling_target_only = accept_samples
eagle_utils.top_k_renorm_prob = speculation.keep_top_k
eagle_utils.top_p_renorm_prob = speculation.keep_top_p


@plugin_hook(f"{KERNELS}.eagle.fill_bonus_tokens_func", HookType.REPLACE)
def last_accepted(
    tokens: torch.Tensor, counts: torch.Tensor, last: torch.Tensor, width: int, _requests: int
) -> None:
    last.copy_(tokens.view(-1, width).gather(1, counts.long().unsqueeze(1) - 1).flatten())


# Models with states.


@plugin_hook("sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_extend", HookType.AROUND)
def recur(original: Callable[..., torch.Tensor], backend: Any, **inputs: Any) -> torch.Tensor:
    if not inputs["forward_batch"].forward_mode.is_target_verify():
        return original(backend, **inputs)
    return speculation_states.verify(backend, inputs["layer"], inputs["mixed_qkv"], inputs["a"], inputs["b"])


@plugin_hook(
    "sglang.kernels.ops.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify",
    HookType.REPLACE,
)
def keep_accepted_states(
    pool: object,
    slots: torch.Tensor,
    steps: torch.Tensor,
    snapshot_slots: torch.Tensor | None,
    snapshot_steps: torch.Tensor,
    **_: object,
) -> None:
    speculation_states.commit(pool, slots, steps)
    if snapshot_slots is not None:
        speculation_states.commit(pool, snapshot_slots, snapshot_steps)
