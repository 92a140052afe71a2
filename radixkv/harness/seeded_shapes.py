"""The configs of the seeded models that keep more than KV, as arguments to Transformers' config classes."""

from radixkv.config.json_types import JsonObject

VOCABULARY = 4096

_SMALL: JsonObject = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DELTA_NET: JsonObject = _SMALL | {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "full_attention_interval": 4,
}
_SPARSE: JsonObject = _SMALL | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "index_n_heads": 4,
    "index_topk": 128,
}
_QWEN_EXPERTS: JsonObject = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_GROUPED_EXPERTS: JsonObject = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}

SHAPES: dict[str, JsonObject] = {
    # gpt-oss: every other layer sees a window of 128 tokens.
    "window": _SMALL
    | {
        "architectures": ["GptOssForCausalLM"],
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
    # Qwen3.5: three layers of gated delta net, then one of full attention.
    "state": _DELTA_NET | {"architectures": ["Qwen3_5ForCausalLM"]},
    # DeepSeek V3.2: latent attention over the 128 tokens that an indexer picks.
    "sparse": _SPARSE | {"architectures": ["DeepseekV32ForCausalLM"]},
    # The same with the widths that CUDA's kernels fix. It picks 2,048 tokens, and is slow on a CPU.
    "sparse-full-width": _SPARSE
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "hidden_size": 256,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 256,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 2048,
    },
    # Its last layer has experts, and reuses the choice of the layer before.
    "glm-5": _SPARSE
    | _GROUPED_EXPERTS
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "num_hidden_layers": 3,
        "index_topk_pattern": "FFS",
        "rms_norm_eps": 1e-6,
    },
    # Windowed and full layers have heads of different widths.
    "gemma-4": _SMALL
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "tie_word_embeddings": True,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3-next": _DELTA_NET | _QWEN_EXPERTS | {"architectures": ["Qwen3NextForCausalLM"], "rope_theta": 1e7},
    "qwen3.5-moe": _DELTA_NET | _QWEN_EXPERTS | {"architectures": ["Qwen3_5MoeForCausalLM"]},
    # Mamba2.
    "nemotron-h": {name: value for name, value in _SMALL.items() if name != "num_hidden_layers"}
    | _GROUPED_EXPERTS
    | {
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": "ME*M-",
        "head_dim": 64,
        "mamba_num_heads": 4,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 64,
    },
    # Latent attention, and a delta net whose decay differs by channel.
    "kimi-linear": _SMALL
    | {
        "architectures": ["KimiLinearForCausalLM"],
        "num_attention_heads": 2,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "linear_num_heads": 2,
        "linear_head_dim": 32,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
}
