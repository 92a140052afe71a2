"""Bytes per token and per resume point, for configs in the shape of published models."""

import json

import pytest

from radixkv.config import load
from radixkv.core import model_shape
from radixkv.core.model_shape import UnknownShapeError, layout_of, read_config
from radixkv.launch import model as launch

KIB, MIB = 1 << 10, 1 << 20


def attention(layers, heads, kv_heads, head_dim, **more):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"num_hidden_layers": layers} | shape | more


SMOLLM2 = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}
QWEN3_8B = attention(36, 32, 8, 128)
LLAMA_70B = attention(80, 64, 8, 128)
DEEPSEEK_V3 = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"index_topk": 2048, "index_head_dim": 128, "num_nextn_predict_layers": 1}
MINIMAX_INDEX = {
    "sparse_index_dim": 128,
    "sparse_attention_freq": [0] * 6 + [1] * 30,
    "sparse_disable_index_value": [0] * 16 + [1] * 20,
}
GPT_OSS = attention(36, 64, 8, 64, model_type="gpt_oss", sliding_window=128)
GEMMA_4 = attention(60, 32, 16, 256, model_type="gemma4_text", sliding_window=1024)
GEMMA_4_PUBLISHED = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
GEMMA_4_SAVED = GEMMA_4 | {
    "per_layer_config": {f"{n:02}": {"head_dim": 512, "num_key_value_heads": 4} for n in range(5, 60, 6)}
}
QWEN35_35B = attention(40, 16, 2, 256, model_type="qwen3_5_moe_text")
QWEN35_27B = attention(64, 24, 4, 256, model_type="qwen3_5_text", linear_num_value_heads=48)
MAMBA2 = {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}
NEMOTRON_NANO = (
    attention(52, 32, 2, 128, hybrid_override_pattern="ME" * 23 + "*" * 6, chunk_size=128) | MAMBA2
)
KDA = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
KIMI_LINEAR = DEEPSEEK_V3 | {
    "num_hidden_layers": 27,
    "linear_attn_config": KDA | {"kda_layers": [n for n in range(1, 27) if n % 4]},
}
KIMI_LINEAR_SAVED = DEEPSEEK_V3 | {
    "num_hidden_layers": 27,
    "layer_types": ["linear_attention"] * 20 + ["full_attention"] * 7,
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def nemotron_super(*groups):
    blocks = [{"attention": {"n_heads_in_group": group, "no_op": group is None}} for group in groups]
    shape = {"num_hidden_layers": len(groups), "num_attention_heads": 64, "hidden_size": 8192}
    return shape | {"num_key_value_heads": None, "block_configs": blocks}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMOLLM2, {"dtype": "float32"}, 46_080),
        (SMOLLM2, {"dtype": "float32", "ranks": 3}, 46_080),
        (SMOLLM2, {"dtype": "float32", "kv_dtype": " FP8_E4M3"}, 11_520),
        (QWEN3_8B, {"dtype": "auto", "kv_dtype": "auto"}, 144 * KIB),
        ({"text_config": QWEN3_8B}, {}, 144 * KIB),
        ({"thinker_config": {"text_config": QWEN3_8B}}, {}, 144 * KIB),
        ({"llm_config": QWEN3_8B, "num_hidden_layers": 2}, {}, 144 * KIB),
        (QWEN3_8B, {"ranks": 16}, 288 * KIB),
        (QWEN3_8B | {"num_key_value_heads": [8] * 36}, {}, 144 * KIB),
        (QWEN3_8B | {"sliding_window": 4096}, {}, 144 * KIB),
        (QWEN3_8B, {"draft": attention(1, 32, 8, 128)}, 148 * KIB),
        (DEEPSEEK_V3, {"ranks": 8}, 8 * 70_272),
        (DEEPSEEK_V32, {}, 61 * (1152 + 132)),
        (DEEPSEEK_V32 | {"layer_types": ["indexed_attention"] * 61}, {}, 61 * (1152 + 132)),
        (DEEPSEEK_V32, {"mtp": True}, 62 * (1152 + 132)),
        (DEEPSEEK_V32, {"kv_dtype": "fp8_e4m3"}, 61 * (656 + 132)),
        (DEEPSEEK_V32 | {"indexer_types": ["full"] + ["shared"] * 60}, {}, 61 * 1152 + 132),
        (QWEN3_8B | {"sparse_attention_config": MINIMAX_INDEX}, {}, 144 * KIB + (30 + 10) * 256),
        (GPT_OSS, {"windows": False}, 72 * KIB),
        # SGLang gives room to the layers that have no attention, too.
        (nemotron_super(*[8] * 49, *[None] * 31), {}, 327_680),
    ],
)
def test_a_model_without_resume_points(config, options, expected):
    layout = layout_of(config, **options)
    assert (layout.token_bytes, layout.point_bytes) == (expected, 0)


@pytest.mark.parametrize(
    ("config", "options", "token_bytes", "point_mib", "grid_tokens"),
    [
        (GPT_OSS, {}, 36 * KIB, 4.5, 0),
        (GPT_OSS, {"block_tokens": 256}, 36 * KIB, 9, 0),
        ({"text_config": GEMMA_4_PUBLISHED}, {}, 80 * KIB, 800, 0),
        ({"text_config": GEMMA_4_SAVED}, {}, 80 * KIB, 800, 0),
        ({"text_config": QWEN35_35B}, {}, 20 * KIB, 61.41, 64),
        (QWEN35_35B, {"mtp": True, "block_tokens": 128}, 22 * KIB, 61.41, 128),
        (QWEN35_35B, {"ranks": 4}, 40 * KIB, 61.41, 64),
        (QWEN35_35B, {"state_dtype": "bfloat16"}, 20 * KIB, 31.41, 64),
        (QWEN35_27B, {}, 65_536, 146.81, 64),
        (NEMOTRON_NANO, {}, 6_144, 46.81, 128),
        (KIMI_LINEAR, {}, 8_064, 41.41, 64),
        (KIMI_LINEAR_SAVED, {}, 8_064, 41.41, 64),
        (QWEN35_35B, {"mtp": True, "draft": QWEN35_35B}, 22 * KIB, 61.41, 64),
    ],
)
def test_windows_and_states_are_counted_apart(config, options, token_bytes, point_mib, grid_tokens):
    layout = layout_of(config, **options)
    assert (layout.token_bytes, layout.point_grid_tokens) == (token_bytes, grid_tokens)
    assert layout.point_bytes / MIB == pytest.approx(point_mib, abs=0.005)


def test_a_model_with_states_never_looks_ahead():
    assert layout_of(QWEN35_35B, mtp=True, lookahead_tokens=1).lookahead_tokens == 0


@pytest.mark.parametrize(("release", "token_bytes"), [("0.5.23", 48 * 8 * KIB), ("1.0.1", 8 * 8 * KIB)])
def test_only_later_releases_keep_gemma_3s_windows_apart(monkeypatch, release, token_bytes):
    monkeypatch.setattr(model_shape, "version", lambda _: release)
    text = attention(48, 16, 8, None, model_type="gemma3_text", hidden_size=3840, sliding_window=1024)
    assert layout_of({"text_config": text}).token_bytes == token_bytes
    assert layout_of(text | {"layer_types": ["sliding_attention"] * 48}).token_bytes == 48 * 8 * KIB


FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("stated", "beside", "expected"),
    [
        (None, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, 163_840),
        (None, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}, 327_680),
        ({"quant_method": "modelopt", "kv_cache_scheme": FP8}, None, 163_840),
        (
            {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8 | {"strategy": "tensor"}},
            None,
            163_840,
        ),
        (
            {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8 | {"strategy": "token"}},
            None,
            327_680,
        ),
        ({"quant_method": "fp8"}, None, 327_680),
    ],
)
def test_a_checkpoint_can_choose_fp8_kv(tmp_path, stated, beside, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"quantization_config": stated}))
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    config = read_config(tmp_path / "config.json")
    assert layout_of(config).token_bytes == expected
    assert layout_of(config, kv_dtype="bf16").token_bytes == 327_680


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_hold_infinity(tmp_path, encoding):
    text = json.dumps(QWEN3_8B | {"time_step_limit": [0.0, float("inf")]}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert layout_of(read_config(tmp_path / "config.json")).token_bytes == 144 * KIB


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"n_layer": 12}, {}, "num_hidden_layers"),
        (SMOLLM2, {"kv_dtype": "nvfp4"}, "nvfp4"),
        (QWEN3_8B | {"num_hidden_layers": -1}, {}, "num_hidden_layers"),
        (QWEN3_8B | {"num_hidden_layers": 10**9}, {}, "layers"),
        (QWEN3_8B | {"head_dim": float("inf")}, {}, "head_dim"),
        (QWEN3_8B | {"num_key_value_heads": [4, 8]}, {}, "num_key_value_heads"),
        (QWEN3_8B | {"layer_types": ["indexed_attention"] * 36}, {}, "'indexed_attention'"),
        (QWEN3_8B | {"layer_types": ["conv"] * 36}, {}, "'conv'"),
        (QWEN3_8B | {"layer_types": ["full_attention"]}, {}, "each layer"),
        (QWEN3_8B | {"layer_types": ["mamba"] * 36}, {}, "attends to every token"),
        (QWEN3_8B | {"attn_layer_period": 8, "mamba_d_state": 16}, {}, "mamba_d_state"),
        (QWEN3_8B | {"compress_ratios": [4, 128]}, {}, "compress_ratios"),
        (QWEN3_8B, {"mtp": True}, "num_nextn_predict_layers"),
        (nemotron_super(8, 16), {}, "differ in KV heads"),
    ],
)
def test_what_cannot_be_sized_is_refused_with_its_cause(config, options, cause):
    with pytest.raises(UnknownShapeError, match=f"cannot be sized.*{cause}"):
        layout_of(config, **options)


@pytest.mark.parametrize(
    ("flags", "token_bytes", "lookahead_tokens"),
    [
        ({"tp-size": 8}, 8 * 61 * 1284, 0),
        ({"tp-size": 8, "dp-size": 4, "enable-dp-attention": True}, 2 * 61 * 1284, 0),
        ({"tp-size": 2, "dp-size": 4}, 2 * 61 * 1284, 0),
        ({"speculative-algorithm": "nextn"}, 62 * 1284, 1),
        ({"speculative-algorithm": "NGRAM"}, 61 * 1284, 0),
    ],
)
def test_the_launcher_reads_the_engines_flags(tmp_path, flags, token_bytes, lookahead_tokens):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V32))
    (tmp_path / "server.yaml").write_text(f"model: {tmp_path}\nkv-cache: {{mode: prod}}\n")
    layout = launch.layout(load(tmp_path / "server.yaml"), flags)
    assert (layout.token_bytes, layout.lookahead_tokens) == (token_bytes, lookahead_tokens)
