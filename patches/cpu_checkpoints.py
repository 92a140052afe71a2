"""Target: the loading of a checkpoint whose shape differs from the published model's.

Reason: for several CPU ranks SGLang pads odd widths, which only its own CPU engine can load. And it ties the
embeddings only for architectures that are published so; the others would keep an empty head.
"""

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn import Module


@plugin_hook("sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", HookType.REPLACE)
def leave_unpadded(model: ModelConfig, *_: object, **__: object) -> ModelConfig:
    return model


@plugin_hook("radixkv.engine.cpu.platform.CpuPlatform.post_load_model")
def tie_embeddings(_: None, platform: object, model: Module) -> None:
    embeddings = [module for name, module in model.named_modules() if name.endswith(".embed_tokens")]
    if embeddings and hasattr(model, "lm_head") and model.config.tie_word_embeddings:
        model.lm_head.weight = embeddings[0].weight
