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
}
