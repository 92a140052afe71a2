"""Small models with seeded random weights: no download, much KV for little compute.

Their output depends on every cached page, window and state. They have no tokenizer, so they take ids
below VOCABULARY.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from radixkv.config.json_types import JsonObject
from radixkv.harness.seeded_shapes import SHAPES, VOCABULARY

Shapes = Iterator[tuple[str, tuple[int, ...]]]

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
CONFIGS: dict[str, JsonObject] = {
    # 16 KiB of KV per token in float32.
    "llama": _COMMON | _LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128},
    # Heads and widths that divide among three ranks.
    "llama-tp3": _COMMON
    | _LLAMA
    | {
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "hidden_size": 192,
        "intermediate_size": 384,
    },
    # Latent attention, with dense layers only.
    "mla": _COMMON
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
        "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096},
    },
    **SHAPES,
}
KINDS = tuple(CONFIGS)


def _attention_shapes(config: JsonObject) -> Shapes:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" in config:
        rank, plain, rotary = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        yield "q_proj", (heads * (plain + rotary), width)
        yield "kv_a_proj_with_mqa", (rank + rotary, width)
        yield "kv_a_layernorm", (rank,)
        yield "kv_b_proj", (heads * (plain + config["v_head_dim"]), rank)
        yield "o_proj", (width, heads * config["v_head_dim"])
    else:
        yield "q_proj", (heads * config["head_dim"], width)
        for name in ("k_proj", "v_proj"):
            yield name, (config["num_key_value_heads"] * config["head_dim"], width)
        yield "o_proj", (width, heads * config["head_dim"])


def _model_shapes(config: JsonObject) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    yield "model.embed_tokens", (VOCABULARY, width)
    yield "model.norm", (width,)
    yield "lm_head", (VOCABULARY, width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from ((f"{layer}.self_attn.{name}", shape) for name, shape in _attention_shapes(config))
        yield f"{layer}.input_layernorm", (width,)
        yield f"{layer}.post_attention_layernorm", (width,)
        yield f"{layer}.mlp.gate_proj", (inner, width)
        yield f"{layer}.mlp.up_proj", (inner, width)
        yield f"{layer}.mlp.down_proj", (width, inner)


def _adapter_shapes(config: JsonObject, rank: int) -> Shapes:
    for index in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in _attention_shapes(config):
            module = f"base_model.model.model.layers.{index}.self_attn.{name}"
            yield f"{module}.lora_A", (rank, inputs)
            yield f"{module}.lora_B", (outputs, rank)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "radixkv")


def write_once(name: str, seed: int, config: JsonObject, write: Callable[[Path], None]) -> Path:
    """The cached folder for this seed and config. If there is none yet, `write` fills a new one."""
    cache = cache_folder() / "seeded"
    folder = cache / f"{name}-{xxh3_64_hexdigest(json.dumps(config, indent=2).encode(), seed)}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch, name)
        draft.mkdir()
        write(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another process has just written the same model
                raise
    return folder


def _write_once(name: str, seed: int, config: JsonObject, shapes: Shapes, files: tuple[str, str]) -> Path:
    """As `write_once`, for random weights of the given shapes. `files` names the config and the weights."""

    def write(folder: Path) -> None:
        from safetensors.numpy import save_file

        random = np.random.default_rng(seed)
        weights = {
            f"{key}.weight": (np.ones(shape) if len(shape) == 1 else random.normal(0, 0.05, shape)).astype(
                "f2"
            )
            for key, shape in shapes
        }
        (folder / files[0]).write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_file(weights, folder / files[1], metadata={"format": "pt"})

    return write_once(name, seed, config, write)


def model(kind: str = "llama", seed: int = 0) -> Path:
    """The folder of one of KINDS, written to the user's cache on first use."""
    config = CONFIGS[kind]
    if kind not in SHAPES:
        return _write_once(kind, seed, config, _model_shapes(config), ("config.json", "model.safetensors"))

    def write(folder: Path) -> None:
        from radixkv.harness import seeded_transformers

        seeded_transformers.write(config, seed, folder)
        # Published configs have fields that Transformers drops, and that SGLang needs on a GPU.
        file = folder / "config.json"
        file.write_text(json.dumps(config | json.loads(file.read_bytes()), indent=2), encoding="utf-8")

    return write_once(kind, seed, config, write)


def reference_logprobs(folder: Path, prompt: Sequence[int], answer: Sequence[int]) -> list[float]:
    """Transformers' logprob, in float32, of each token of `answer` after `prompt`."""
    from radixkv.harness import seeded_transformers

    return seeded_transformers.logprobs(folder, prompt, answer)


def adapter(seed: int, rank: int = 8) -> Path:
    """The folder of a LoRA adapter for the "llama" model. It changes K and V in every layer."""
    shapes = _adapter_shapes(CONFIGS["llama"], rank)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}
    return _write_once("lora", seed, config, shapes, ("adapter_config.json", "adapter_model.safetensors"))


def prompt(seed: int, tokens: int, vocabulary: int = VOCABULARY) -> list[int]:
    """Random token ids, clear of the special ones. A longer prompt of one seed extends a shorter one."""
    return np.random.default_rng(seed).integers(100, vocabulary, tokens).tolist()


def settings(kind: str = "llama") -> JsonObject:
    """The part of a settings file that serves a seeded model."""
    return {"model": str(model(kind)), "sglang": {"skip-tokenizer-init": True}}
