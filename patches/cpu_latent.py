"""Target: the rotary embedding and the config of DeepSeek's family.

Reason: on a CPU SGLang builds that embedding only for YaRN. It also reads `moe_layer_freq`, which
Transformers does not save.
"""

from collections.abc import Callable

from sglang.srt.layers.rotary_embedding.factory import get_rope
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.nn import Module
from transformers import PreTrainedConfig


@plugin_hook("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", HookType.AROUND)
def rotary_embedding(stock: Callable[..., Module], *args: object) -> Module:
    scaling = args[5]
    is_yarn = isinstance(scaling, dict) and scaling.get("rope_type") == "deepseek_yarn"
    return stock(*args) if is_yarn else get_rope(*args[:-1])


@plugin_hook("sglang.srt.models.deepseek_v2.DeepseekV2ForCausalLM.__init__", HookType.BEFORE)
def default_moe_frequency(model: Module, config: PreTrainedConfig, *_: object, **__: object) -> None:
    config.moe_layer_freq = getattr(config, "moe_layer_freq", 1)
