"""A seeded Llama of any shape, written about as fast as the disk takes it, even at the 16 GB of an 8B.

Drawing eight billion random numbers would take minutes, and under SGLang's dummy weights the answer does not
depend on the prefix. So each matrix is a stretch of one pool of random numbers, from a seeded offset.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from radixkv.bench.serve.text import write_seeded_tokenizer
from radixkv.config.json_types import JsonObject
from radixkv.harness import seeded

LLAMA_8B: JsonObject = seeded.CONFIGS["llama"] | {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 500_000.0,
}
# A prime, so that no two rows of a matrix start at the same place in the pool.
_POOL_VALUES = 4_194_301
# Attention's scores then have a spread of about 2, so that it looks at some tokens and not at their mean.
_GAIN = 1.5
_WRITERS = 8


def _files(config: JsonObject) -> dict[str, dict[str, tuple[int, ...]]]:
    """The tensors' shapes, by file."""
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    return {
        "embedding": {"model.embed_tokens": (words, width)},
        "head": {"model.norm": (width,), "lm_head": (words, width)},
        **{
            f"layer-{index}": {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
            for index in range(config["num_hidden_layers"])
        },
    }


def write(config: JsonObject, folder: Path) -> Path:
    """Writes a Llama of this shape and a tokenizer to `folder`, unless a whole one is there already."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    pool = random.normal(0, _GAIN / math.sqrt(config["hidden_size"]), _POOL_VALUES).astype("f2")

    files = _files(config)
    largest = max(math.prod(shape) for shapes in files.values() for shape in shapes.values())
    # Repeated once and for all, so that each matrix is a view and nothing is copied before it is written.
    pool = np.resize(pool, largest + _POOL_VALUES)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, "f2")
        return pool[random.integers(_POOL_VALUES) :][: math.prod(shape)].reshape(shape)

    places: dict[str, str] = {}
    with ThreadPoolExecutor(_WRITERS) as writers:
        writes = []
        for file, shapes in files.items():
            weights = {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}
            writes.append(
                writers.submit(save_file, weights, folder / f"{file}.safetensors", {"format": "pt"})
            )
            places |= dict.fromkeys(weights, f"{file}.safetensors")
        for each in writes:
            each.result()
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    write_seeded_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return folder
