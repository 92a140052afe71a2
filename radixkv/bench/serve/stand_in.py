"""Sets servers up to stand in for a modelled GPU. `engine/cpu/modelled.py` has its times."""

from pathlib import Path

from radixkv.bench.serve import llama_weights
from radixkv.bench.serve.workloads import Scale
from radixkv.config.json_types import JsonObject
from radixkv.engine.cpu import modelled
from radixkv.harness import seeded

NAME = "a modelled 8B on an H100"
_DISK_BYTES = 2e12
_BLOCK_TOKENS = 64  # for every server, since int8 needs as many
# In bfloat16 a token has `modelled.STAND_IN_TOKEN_BYTES` of KV, which int8 packs as well as a real model's.
_CONFIG = seeded.CONFIGS["llama"] | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262_144,
}


def gpu_of(scale: Scale) -> modelled.Gpu:
    """The engine's pool stands for the modelled GPU's, and that sets the scale of everything else."""
    return modelled.Gpu(modelled.POOL_TOKENS / scale.gpu_tokens)


def disk_mib(scale: Scale) -> int:
    return max(16, round(_DISK_BYTES / gpu_of(scale).bytes_each) >> 20)


def environment(scale: Scale) -> dict[str, str]:
    return {modelled.VARIABLE: str(gpu_of(scale).tokens_each), "OMP_NUM_THREADS": "1"}


def settings(scale: Scale, flags: JsonObject, folder: Path) -> JsonObject:
    """The part of a settings file that serves the stand-in, whose weights are written to `folder`."""
    blocks = max(1, round(modelled.CHUNK_TOKENS / gpu_of(scale).tokens_each / _BLOCK_TOKENS))
    own = {"dtype": "bfloat16", "page-size": _BLOCK_TOKENS, "chunked-prefill-size": blocks * _BLOCK_TOKENS}
    return {"model": str(llama_weights.write(_CONFIG, folder)), "sglang": own | flags}


def description(scale: Scale) -> JsonObject:
    return {"gpu": NAME, "tokens_each": gpu_of(scale).tokens_each, "speed": modelled.SPEED}


def note(scale: Scale) -> str:
    return (
        f"Every figure is modelled, and no GPU ran. The scheduler and the caches are real. Forward passes, "
        f"copies and disk reads took the times of {NAME}; the scheduler's CPU time and disk writes were "
        f"free. Times and rates are that GPU's, though the HTTP path's share of a time counts "
        f"{modelled.SPEED}-fold. Each token counted here stands for {gpu_of(scale).tokens_each:.0f}, "
        "in answers too."
    )
