"""The architectures that run on a CPU, and what each needs beyond the stand-ins that a Llama uses."""

from typing import NamedTuple


class Architecture(NamedTuple):
    module: str  # under `sglang.srt.models`; naming it spares SGLang the import of every model
    patches: tuple[str, ...] = ()
    limits_attention: bool = False  # SGLang accepts only a list of back ends, which lacks `torch_native`


_LOADING = ("cpu_checkpoints", "cpu_dtype")
_GEMMA = (*_LOADING, "cpu_gemma")
_QWEN = (*_LOADING, "cpu_states", "cpu_delta_net", "cpu_qwen")
_SPARSE = (*_LOADING, "cpu_latent", "cpu_indexer")

ARCHITECTURES = {
    "DeepseekV3ForCausalLM": Architecture("deepseek_v2", ("cpu_latent",)),
    "DeepseekV32ForCausalLM": Architecture("deepseek_v2", _SPARSE),
    "Gemma4ForCausalLM": Architecture("gemma4_causal", _GEMMA, limits_attention=True),
    "Gemma4ForConditionalGeneration": Architecture("gemma4_mm", _GEMMA, limits_attention=True),
    "GlmMoeDsaForCausalLM": Architecture("glm4_moe", _SPARSE),
    "GptOssForCausalLM": Architecture("gpt_oss", _LOADING, limits_attention=True),
    "KimiLinearForCausalLM": Architecture("kimi_linear", (*_LOADING, "cpu_latent", "cpu_states", "cpu_kda")),
    "NemotronHForCausalLM": Architecture("nemotron_h", (*_LOADING, "cpu_states", "cpu_mamba2")),
    "Qwen2_5_VLForConditionalGeneration": Architecture("qwen2_5_vl"),
    "Qwen3NextForCausalLM": Architecture("qwen3_next", _QWEN),
    "Qwen3_5ForCausalLM": Architecture("qwen3_5_text", _QWEN),
    "Qwen3_5MoeForCausalLM": Architecture("qwen3_5_text", _QWEN),
    "Qwen3_5ForConditionalGeneration": Architecture("qwen3_5", _QWEN),
    "Qwen3_5MoeForConditionalGeneration": Architecture("qwen3_5", _QWEN),
}
