"""Target: SGLang's reading of the configs of Qwen3-Next, Qwen3.5, Kimi Linear, Nemotron-H and Gemma 4.

Reason: it expects the fields of the published checkpoints, which Transformers saves under other names.
"""

from importlib import import_module
from importlib.metadata import version
from types import SimpleNamespace

from sglang.srt.configs.qwen3_next import HybridLayerType, Qwen3NextConfig
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from transformers import PreTrainedConfig

CONFIGS = "sglang.srt.configs"
_OLD_PARSER = "sglang.srt.utils.hf_transformers.config"

Call = tuple[tuple[object, ...], dict[str, object]]

_by_interval = Qwen3NextConfig.layers_block_type.fget


def _qwen_layer_types(config: Qwen3NextConfig) -> list[str]:
    saved = getattr(config, "irregular_layer_types", None)
    return [HybridLayerType[name].value for name in saved] if saved else _by_interval(config)


Qwen3NextConfig.layers_block_type = property(_qwen_layer_types)


@plugin_hook(f"{CONFIGS}.qwen3_next.Qwen3NextConfig.__init__", HookType.BEFORE)
def qwen(*args: object, **fields: object) -> Call:
    types = fields.get("layer_types")
    if isinstance(types, list):
        interval = [*types, "full_attention"].index("full_attention") + 1
        fields["full_attention_interval"] = interval
        if any(
            (name == "full_attention") != (number % interval == 0) for number, name in enumerate(types, 1)
        ):
            fields["irregular_layer_types"] = types
    if isinstance(rotary := fields.get("rope_parameters"), dict):
        fields = {
            name: rotary[name] for name in ("rope_theta", "partial_rotary_factor") if name in rotary
        } | fields
    return args, fields


@plugin_hook(f"{CONFIGS}.kimi_linear.KimiLinearConfig.__init__", HookType.BEFORE)
def kimi_linear(*args: object, **fields: object) -> Call:
    types, mlp_types = fields.get("layer_types"), fields.get("mlp_layer_types")
    if not isinstance(types, list) or not isinstance(mlp_types, list):
        return args, fields
    published = {
        "linear_attn_config": {
            "kda_layers": [number for number, name in enumerate(types, 1) if name == "linear_attention"],
            "full_attn_layers": [number for number, name in enumerate(types, 1) if name == "full_attention"],
            "num_heads": fields["linear_num_heads"],
            "head_dim": fields["linear_head_dim"],
            "short_conv_kernel_size": fields["linear_conv_kernel_dim"],
        },
        "first_k_dense_replace": mlp_types.count("dense"),
        "mla_use_nope": True,
        "max_position_embeddings": fields.get("model_max_length"),
    }
    return args, published | fields


@plugin_hook(f"{CONFIGS}.nemotron_h.NemotronHConfig.__init__", HookType.BEFORE)
def nemotron_h(*args: object, **fields: object) -> Call:
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    for field in ("layers_block_type", "mtp_layers_block_type"):
        if isinstance(types := fields.get(field), list):
            fields[field] = [names.get(name, name) for name in types]
    if "n_groups" in fields:
        fields.setdefault("mamba_n_groups", fields["n_groups"])
    return args, fields


def gemma_4_text(config: PreTrainedConfig) -> None:
    """Flattens the layers' shapes, which SGLang 0.5 does only for a model that also takes images."""
    if config.model_type == "gemma4_text" and not hasattr(config, "swa_head_dim"):
        import_module(_OLD_PARSER)._apply_gemma4_attention_overrides(SimpleNamespace(text_config=config))


if version("sglang").startswith("0."):
    plugin_hook(f"{_OLD_PARSER}.get_hf_text_config", HookType.BEFORE)(gemma_4_text)
