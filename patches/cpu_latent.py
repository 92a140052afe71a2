"""Target: the rotary embedding and the config of DeepSeek's family.

Reason: on a CPU SGLang builds that embedding only for YaRN. It also reads fields that Transformers
does not save, having only one value for each.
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
def complete_config(model: Module, config: PreTrainedConfig, *_: object, **__: object) -> None:
    implied: dict[str, object] = {}
    if config.first_k_dense_replace < config.num_hidden_layers:
        implied |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if config.model_type == "glm_moe_dsa":
        implied["indexer_rope_interleave"] = True
    config.update({name: value for name, value in implied.items() if not hasattr(config, name)})
