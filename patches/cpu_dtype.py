"""Target: `ModelConfig`.

Reason: some models build layers in the checkpoint's dtype, which on a CPU is seldom the one served.
"""

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins.hook_registry import plugin_hook


@plugin_hook("sglang.srt.configs.model_config.ModelConfig.__init__")
def use_served_dtype(_: None, model: ModelConfig, *args: object, **kwargs: object) -> None:
    model.hf_config.dtype = model.hf_text_config.dtype = model.dtype
