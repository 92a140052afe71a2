"""Seeded draft models for speculative decoding, and the SGLang flags that run each algorithm.

The drafts' weights are random, so the target accepts few of their tokens, but what they propose depends on
every page of their own KV. The exception is STANDALONE with seed 0, which is the seeded Llama itself.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from radixkv.config.json_types import JsonObject
from radixkv.harness import seeded

ALGORITHMS = ("NGRAM", "STANDALONE", "EAGLE", "MTP", "EAGLE3", "DFLASH")
DRAFT_TOKENS = 4

_FEATURE_LAYERS = [0, 1, 2]  # the target's layers whose outputs EAGLE3 and DFLASH read
_CHANGES_TO_LLAMA: dict[str, JsonObject] = {
    "EAGLE": {"architectures": ["LlamaForCausalLMEagle"]},
    # Called a next-token layer, an EAGLE draft has its KV packed into the target's pages, as MTP's is.
    "MTP": {"architectures": ["LlamaForCausalLMEagle"], "num_nextn_predict_layers": 1},
    "EAGLE3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": seeded.VOCABULARY,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": _FEATURE_LAYERS},
    },
    "DFLASH": {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": DRAFT_TOKENS,
        "num_target_layers": 4,
        "dflash_config": {"mask_token_id": 3, "target_layer_ids": _FEATURE_LAYERS},
    },
}

Shapes = dict[str, tuple[int, ...]]


def _layer(config: JsonObject, input_width: int, query_copies: int = 1) -> Shapes:
    """What every draft's one decoder layer has."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    return {
        "layers.0.self_attn.q_proj.weight": (query_copies * queries, input_width),
        "layers.0.self_attn.k_proj.weight": (keys, input_width),
        "layers.0.self_attn.v_proj.weight": (keys, input_width),
        "layers.0.self_attn.o_proj.weight": (width, queries),
        "layers.0.post_attention_layernorm.weight": (width,),
        "layers.0.mlp.gate_proj.weight": (inner, width),
        "layers.0.mlp.up_proj.weight": (inner, width),
        "layers.0.mlp.down_proj.weight": (width, inner),
    }


def _norms(width: int, *names: str) -> Shapes:
    return {f"{name}.weight": (width,) for name in names}


def _shapes(config: JsonObject) -> Shapes:
    """`fc` projects the target's hidden states to the layer's input."""
    architecture, width = config["architectures"][0], config["hidden_size"]
    if architecture == "LlamaForCausalLMEagle":
        return _layer(config, width) | {"fc.weight": (width, 2 * width), "fc.bias": (width,)}
    shapes = _norms(width, "layers.0.input_layernorm", "norm")
    shapes["fc.weight"] = (width, len(_FEATURE_LAYERS) * width)
    if architecture == "LlamaForCausalLMEagle3":
        shapes["lm_head.weight"] = (seeded.VOCABULARY, width)
        return shapes | _layer(config, 2 * width) | _norms(width, "layers.0.hidden_norm")
    shapes |= _norms(config["head_dim"], "layers.0.self_attn.q_norm", "layers.0.self_attn.k_norm")
    if architecture == "DFlashDraftModel":
        return shapes | _layer(config, width) | _norms(width, "hidden_norm")
    # Qwen3.5's own next-token layer. Its queries come with a gate.
    shapes |= _layer(config, width, query_copies=2) | {"fc.weight": (width, 2 * width)}
    shapes |= _norms(width, "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    return {f"mtp.{name}": shape for name, shape in shapes.items()}


def model(algorithm: str, seed: int = 0, target: str = "llama") -> Path:
    """The folder of a draft for one of the seeded kinds, written to the user's cache on first use."""
    if algorithm == "STANDALONE":
        return seeded.model("llama", seed)
    config = json.loads((seeded.model(target) / "config.json").read_bytes())
    if (algorithm, target) != ("MTP", "state"):
        size = {"hidden_size": config["hidden_size"], "num_hidden_layers": 1}
        config = seeded.CONFIGS["llama"] | size | _CHANGES_TO_LLAMA[algorithm]

    def write(folder: Path) -> None:
        random = np.random.default_rng(seed)
        weights = {
            name: random.normal("norm" in name, 0.05, shape).astype("f2")
            for name, shape in _shapes(config).items()
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    return seeded.write_once("draft", seed, config, write)


def flags(algorithm: str, seed: int = 0, target: str = "llama") -> JsonObject:
    """The `sglang` section that speculates with one of ALGORITHMS."""
    result: JsonObject = {
        "speculative-algorithm": "NEXTN" if algorithm == "MTP" else algorithm,
        "speculative-num-draft-tokens": DRAFT_TOKENS,
    }
    if algorithm != "NGRAM":
        result["speculative-draft-model-path"] = str(model(algorithm, seed, target))
    if algorithm not in ("NGRAM", "DFLASH"):
        result |= {"speculative-num-steps": DRAFT_TOKENS - 1, "speculative-eagle-topk": 1}
    return result
