"""Target: the step of SGLang's argument resolution that adjusts flags to the model.

Reason: SGLang's defaults there assume CUDA. This is also the first place that knows the architecture, so
its stand-ins load here, before the workers fork, and other models do not pay for them.
"""

import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import radixkv_patches
from sglang.srt.arg_groups import overrides
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

from radixkv.config import runtime
from radixkv.engine.cpu.architectures import ARCHITECTURES, Architecture

logger = logging.getLogger(__name__)

INDEX_WIDTH = 128
MIN_STATES = 32
TOKENS_PER_STATE = 128


@register_resolution_hook("handle_model_specific_adjustments")
def adjust_to_model(server_args: ServerArgs, stock: Callable[[ServerArgs], None]) -> None:
    def declare(**fields: object) -> None:
        overrides.declare_resolution(server_args, "radixkv", **fields)

    flags, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    name = model.hf_config.architectures[0]
    if not (architecture := ARCHITECTURES.get(name)):
        return stock(server_args)
    _load(name, architecture)
    if (width := getattr(model.hf_text_config, "index_head_dim", INDEX_WIDTH)) != INDEX_WIDTH:
        raise runtime.refusal(
            f"the model's index_head_dim is {width}, and SGLang's pool takes only {INDEX_WIDTH}"
        )
    if not flags.skip_tokenizer_init and _lacks(flags.tokenizer_path, "token*", "vocab*", "*.model"):
        logger.warning("radixkv: the model has no tokenizer, so it takes only token ids")
        declare(skip_tokenizer_init=True)
    if model.is_multimodal and _lacks(flags.tokenizer_path, "*processor_config.json"):
        logger.warning("radixkv: the model has no processor, so it takes no images, audio or video")
        declare(enable_multimodal=False)
        server_args._model_config = None  # SGLang builds it again
    if model.is_hybrid_swa and flags.swa_full_tokens_ratio is None:
        declare(swa_full_tokens_ratio=1.0)  # a CPU's pool is so small that one chunk may fill it
    if mambaish_config(model):
        if not envs.SGLANG_MAMBA_CONV_DTYPE.is_set():
            envs.SGLANG_MAMBA_CONV_DTYPE.set(str(model.dtype).removeprefix("torch."))
        if flags.max_mamba_cache_size is None:  # else states take half of the machine's memory
            declare(max_mamba_cache_size=max(MIN_STATES, (flags.max_total_tokens or 0) // TOKENS_PER_STATE))
        if flags.mamba_radix_cache_strategy == "auto" and not flags.disable_radix_cache:
            declare(mamba_radix_cache_strategy="extra_buffer")  # as on a GPU, where the overlap selects it
    # SGLang would pick CUDA kernels for some of these models.
    backends = {"attention_backend": flags.attention_backend, "moe_runner_backend": flags.moe_runner_backend}
    if architecture.limits_attention:
        declare(attention_backend="intel_amx")
    stock(server_args)
    declare(**backends)


def _lacks(path: str, *patterns: str) -> bool:
    """Whether `path` is a folder that has no file of any of these names."""
    return Path(path).is_dir() and not any(any(Path(path).glob(pattern)) for pattern in patterns)


def _load(name: str, architecture: Architecture) -> None:
    from sglang.srt.models.registry import ModelRegistry

    module = import_module(f"sglang.srt.models.{architecture.module}")
    ModelRegistry.models.setdefault(name, getattr(module, name))
    radixkv_patches.apply(*architecture.patches)
    HookRegistry.apply_hooks()
    radixkv_patches.verify()
