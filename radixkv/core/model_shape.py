"""A model's `KvLayout`, worked out from its files before it is loaded.

The figures are those of the pools that SGLang allocates, which can exceed what the model needs. A config
that shows signs of state which this module cannot size is refused, and never sized as plain attention.
"""

import json
import math
import re
from importlib.metadata import version
from pathlib import Path

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.core import packing
from radixkv.core.layout import KV, KvLayout, Part

CONFIG_FILE = "config.json"
QUANTIZATION_FILE = "hf_quant_config.json"
_MAX_FILE_BYTES = 64 << 20
_MAX_LAYERS = 4096
_STATE_CHUNK_TOKENS = 64

_ELEMENT_BYTES = {
    **dict.fromkeys(("float32", "float"), 4),
    **dict.fromkeys(("float16", "half", "bfloat16", "bf16"), 2),
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), 1),
}
_TEXT_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_KV_HEAD_KEYS = (
    "n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups",
)  # fmt: skip

# What Transformers fills in where a checkpoint leaves it out, by the start of `model_type`.
_DELTA_NET = {
    "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma": {"head_dim": 256},
    "gemma2": {"sliding_window_pattern": 2, "sliding_window": 4096},
    "gemma3": {"sliding_window_pattern": 6, "sliding_window": 4096},
    "gemma4": {"sliding_window_pattern": 6, "sliding_window": 512, "global_head_dim": 512},
    "gpt_oss": {"head_dim": 64, "sliding_window_pattern": 2, "sliding_window": 128},
    "llama4": {"head_dim": 128, "sliding_window_pattern": 4, "attention_chunk_size": 8192},
    "nemotron_h": {"head_dim": 128, "chunk_size": 256},
    "qwen3_next": _DELTA_NET,
    "qwen3_5": _DELTA_NET,
}
# SGLang 0.5 keeps a pool for windows only for these families. Later releases do for any model
# that mixes window layers with full ones.
_ALWAYS_WINDOWED = re.compile(
    "gptoss|gemma4|diffusiongemma|llama4|mimov2|step3p|granite(moe)?swa|iquestq1|laguna|mellum|museglimmer|beam"
)
# Keys that mean compressed KV, layers that run more than once, or an index of a kind that is not sized here.
_UNSIZED_KEYS = (
    "compress_ratios", "is_encoder_decoder", "loop_num", "num_loops", "attn_type_list", "layer_group_size",
    "local_layer_ids", "swa_kv_lora_rank", "num_key_value_heads_per_layer", "indexer_compress_ratio",
)  # fmt: skip
_UNSIZED_FAMILIES = re.compile("qwen4|deepseekv4|longcat|inkling|unlimitedocr")
_STATE_KEY = re.compile("mamba|^ssm_|^linear_(attn|conv|num)|^conv_(kernel|L_cache)|^state_size")

_FULL, _WINDOW, _STATE, _NEITHER = "full", "window", "state", "neither"
_LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), _FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "M"), _STATE),
    **dict.fromkeys(("mlp", "moe", "-", "E"), _NEITHER),
}
# Layers that attend to every token and keep something more, each with a key that marks the known kind.
_LAYERS_WITH_MORE = {
    "indexed_attention": "index_topk",
    "deepseek_sparse_attention": "index_topk",
    "minimax_m3_sparse": "sparse_attention_config",
    "hybrid": "ssm_multipliers",  # Falcon-H1's
}


class UnknownShapeError(ValueError):
    """The model's files do not tell how large its cache is."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"this model's cache cannot be sized from its config: {cause}")


def read_config(file: Path) -> JsonObject:
    """Reads a config.json, with the hf_quant_config.json beside it. Raises ValueError."""
    config = _read_object(file)
    if (beside := file.with_name(QUANTIZATION_FILE)).is_file():
        stated = _section(config, "quantization_config")
        config["quantization_config"] = _section(_read_object(beside), "quantization") | stated
    return config


def layout_of(
    config: JsonObject,
    *,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    state_dtype: str | None = None,
    ranks: int = 1,
    block_tokens: int = DEFAULT_BLOCK_TOKENS,
    windows: bool | None = None,
    mtp: bool = False,
    draft: JsonObject | None = None,
    lookahead_tokens: int = 0,
    compression: str = "none",
) -> KvLayout:
    """The layout of one data-parallel group of `ranks` ranks. Raises UnknownShapeError.

    What ranks repeat (an MLA latent, an index, too few KV heads) counts once for each rank. The dtypes are
    SGLang's flags, with None for `auto`. `windows` says whether sliding-window layers have a pool of their
    own, and None leaves that to the installed SGLang. `mtp` adds the model's own prediction layers, and
    `draft` the layers of another model. With `compression`, the layout's `stored` has the packed sizes.
    """
    model_bytes = _element_bytes(dtype) or 2  # under `auto`, SGLang runs even a float32 checkpoint in 16 bits
    kv_bytes = _element_bytes(kv_dtype) or (1 if _chooses_fp8_kv(config) else model_bytes)
    model = _TextModel(config, ranks, kv_bytes)
    full = model.layers(_FULL)
    window = model.layers(_WINDOW)
    if not (model.has_window_pool() if windows is None else windows):
        full, window = sorted(full + window), []
    if not full:
        raise UnknownShapeError("none of its layers attends to every token")
    states = model.layers(_STATE)

    def parts(packed_block_tokens: int = 0) -> tuple[Part, ...]:
        sized = _TextModel(config, ranks, kv_bytes, packed_block_tokens)
        found = [Part(KV, sized.attention_bytes(full))]
        if index_bytes := sized.index_bytes(full, model_bytes):
            found.append(Part("indexer", index_bytes))
        if draft is not None:
            drafting = _TextModel(draft, ranks, kv_bytes, packed_block_tokens)
            found.append(Part("draft", drafting.draft_bytes(model_bytes, mtp)))
        elif mtp:
            found.append(Part("draft", sized.mtp_bytes(model_bytes)))
        if window:
            tokens = math.ceil(sized.window_tokens() / block_tokens) * block_tokens
            found.append(Part("window", 0, tokens * sized.attention_bytes(window, _WINDOW), tokens))
        if states:
            layer_bytes = sized.state_bytes(model_bytes, _element_bytes(state_dtype))
            found.append(Part("state", 0, len(states) * layer_bytes))
        return tuple(found)

    grid_tokens = 0
    if states:
        grid_tokens = math.lcm(model.state_chunk_tokens(), block_tokens)
        lookahead_tokens = 0  # SGLang's tree does not look ahead for a model with states
    packs = compression != "none" and not packing.obstacle(kv_bytes, block_tokens)
    return KvLayout(
        block_tokens, parts(), grid_tokens, lookahead_tokens, parts(block_tokens) if packs else ()
    )


class _TextModel:
    """The text model of a config, as it is split over ranks. Every size counts all the ranks."""

    def __init__(self, config: JsonObject, ranks: int, kv_bytes: int, packed_block_tokens: int = 0) -> None:
        """With `packed_block_tokens`, attention KV has the size that it has in packed blocks that long."""
        text = config
        for key in _TEXT_KEYS:
            text = _section(text, key) or text
        model_type = str(text.get("model_type") or config.get("model_type") or "")
        self._text: JsonObject = {}
        for start, defaults in _DEFAULTS.items():
            self._text |= defaults if model_type.startswith(start) else {}
        self._text |= {key: value for key, value in text.items() if value is not None}
        self._family = re.sub("[^a-z0-9]", "", f"{config.get('architectures')} {model_type}".lower())
        self._ranks, self._kv_bytes, self._packed_block_tokens = ranks, kv_bytes, packed_block_tokens
        if unsized := [key for key in _UNSIZED_KEYS if self._text.get(key)]:
            raise UnknownShapeError(f"the effect of its `{unsized[0]}` is not known")
        if family := _UNSIZED_FAMILIES.search(self._family):
            raise UnknownShapeError(f"the pools of the {family[0]} family are not known")
        self._kinds = self._layer_kinds()

    def layers(self, kind: str) -> list[int]:
        if kind == _STATE and "falconh1" in self._family:  # each layer has a state beside its attention
            return list(range(len(self._kinds)))
        return [layer for layer, found in enumerate(self._kinds) if found == kind]

    def has_window_pool(self) -> bool:
        if _WINDOW not in self._kinds:
            return False
        if _ALWAYS_WINDOWED.search(self._family) or self._text.get("is_hybrid_swa"):
            return True
        is_mixed = set(self._kinds) == {_FULL, _WINDOW} and "sliding_window" in self._text
        return is_mixed and not version("sglang").startswith("0.")

    def window_tokens(self) -> int:
        return self._count("sliding_window_size", "sliding_window", "window_size", "attention_chunk_size")

    def attention_bytes(self, layers: list[int], kind: str = _FULL) -> int:
        """A token's KV in the pool that these layers share."""
        rank_bytes = len(layers) * self._layer_bytes(kind)
        if self._packed_block_tokens:
            rank_bytes = packing.token_bytes(rank_bytes, self._kv_bytes, self._packed_block_tokens)
        return rank_bytes * self._ranks

    def _layer_bytes(self, kind: str) -> int:
        """One rank's share of a token's KV in one layer."""
        if self._text.get("kv_lora_rank") and self._text.get("use_mla", True):
            return self._latent_bytes()
        # A window layer that has no pool of its own takes the room of a full layer.
        shapes = {self._heads(layer, kind) for layer in self.layers(kind)} - {None}
        if len(shapes) > 1:
            raise UnknownShapeError("its layers differ in KV heads, and SGLang's pool has one shape")
        heads, width = (shapes.pop() if shapes else None) or self._usual_heads()
        return max(heads // self._ranks, 1) * width * self._kv_bytes

    def index_bytes(self, layers: list[int], model_bytes: int) -> int:
        """A token's keys in the index of a sparse model; 0 for any other."""
        if sparse := _section(self._text, "sparse_attention_config"):
            keys = sum(map(bool, _list(sparse, "sparse_attention_freq")))
            values = keys - sum(map(bool, sparse.get("sparse_disable_index_value") or []))
            return (keys + values) * _count(sparse, "sparse_index_dim") * model_bytes * self._ranks
        if "index_topk" not in self._text:
            return 0
        width = self._count("index_head_dim")
        # Keys are FP8, with a float32 scale for every 128 of them.
        layer_bytes = math.ceil((width + width // 128 * 4) / self._count("index_kpool", default=1))
        return sum(map(self._has_own_index, layers)) * layer_bytes * self._ranks

    def state_bytes(self, model_bytes: int, recurrent_bytes: int | None) -> int:
        """One layer's state: its recurrent matrices, and the last inputs of its convolution."""
        text, count = self._text, self._count
        if kda := _section(text, "linear_attn_config"):
            heads = groups = _count(kda, "num_heads")
            head_dim = state_dim = _count(kda, "head_dim")
            kernel = _count(kda, "short_conv_kernel_size")
        elif "linear_num_heads" in text:  # the same, as Transformers saves it
            heads = groups = count("linear_num_heads")
            head_dim = state_dim = count("linear_head_dim")
            kernel = count("linear_conv_kernel_dim")
        elif "linear_num_value_heads" in text:
            heads, groups = count("linear_num_value_heads"), count("linear_num_key_heads")
            head_dim, state_dim = count("linear_value_head_dim"), count("linear_key_head_dim")
            kernel = count("linear_conv_kernel_dim")
        else:
            heads, groups = count("mamba_num_heads", "mamba_n_heads"), count("n_groups", "mamba_n_groups")
            head_dim = count("mamba_head_dim", "mamba_d_head")
            state_dim, kernel = count("ssm_state_size", "mamba_d_state"), count("conv_kernel", "mamba_d_conv")
        if groups % self._ranks:
            groups = self._ranks  # each rank keeps a copy
        recurrent_bytes = recurrent_bytes or _element_bytes(text.get("mamba_ssm_dtype")) or 4
        inputs = (heads * head_dim + 2 * groups * state_dim) * (kernel - 1)
        return heads * head_dim * state_dim * recurrent_bytes + inputs * model_bytes

    def state_chunk_tokens(self) -> int:
        return self._count("mamba_chunk_size", "chunk_size", default=_STATE_CHUNK_TOKENS)

    def mtp_bytes(self, model_bytes: int) -> int:
        if _WINDOW in self._kinds:
            raise UnknownShapeError("the prediction layers of a sliding-window model are not known")
        # A model with states drafts with one layer of full attention.
        layers = 1 if _STATE in self._kinds else self._count("num_nextn_predict_layers")
        return layers * (self.attention_bytes([0]) + self.index_bytes([0], model_bytes))

    def draft_bytes(self, model_bytes: int, mtp: bool) -> int:
        """With `mtp`, a draft may be a whole model's checkpoint, of which only the prediction layers run."""
        if mtp and (self._text.get("num_nextn_predict_layers") or _STATE in self._kinds):
            return self.mtp_bytes(model_bytes)
        if self.layers(_STATE) or self.has_window_pool():
            raise UnknownShapeError("its draft keeps windows or states")
        layers = list(range(len(self._kinds)))
        return self.attention_bytes(layers) + self.index_bytes(layers, model_bytes)

    def _layer_kinds(self) -> list[str]:
        text = self._text
        if "layers_block_type" in text or "hybrid_override_pattern" in text:
            names = list(str(text.get("hybrid_override_pattern", ""))) or _list(text, "layers_block_type")
        else:
            names = self._layer_names(self._count("num_hidden_layers"))
        known = _LAYER_KINDS | {name: _FULL for name, key in _LAYERS_WITH_MORE.items() if key in text}
        if unknown := [name for name in names if str(name) not in known]:
            raise UnknownShapeError(f"it has layers of the type {str(unknown[0])[:40]!r}")
        kinds = [known[str(name)] for name in names]
        state_key = next((key for key, value in text.items() if value and _STATE_KEY.search(key)), None)
        stated = text.keys() & {"layer_types", "layers_block_type", "hybrid_override_pattern"}
        if state_key and not stated and _STATE not in kinds and "falconh1" not in self._family:
            raise UnknownShapeError(f"it has `{state_key[:40]}`, and does not say which layers keep a state")
        return kinds

    def _layer_names(self, layers: int) -> list[object]:
        """Each layer's type, in the words of Transformers' `layer_types`."""
        text = self._text
        if layers > _MAX_LAYERS:
            raise UnknownShapeError(f"it has over {_MAX_LAYERS:,} layers")
        if "layer_types" in text:
            return _list(text, "layer_types", layers)[:layers]  # prediction layers may follow
        if "hybrid_layer_pattern" in text:
            slides = _list(text, "hybrid_layer_pattern", layers)[:layers]
            return ["sliding_attention" if flag else "full_attention" for flag in slides]
        if kda := _section(text, "linear_attn_config"):
            first = 0 if "glm5next" in self._family else 1
            linear = _list(kda, "kda_layers")
            return ["linear_attention" if n + first in linear else "full_attention" for n in range(layers)]
        other, period = "full_attention", 1
        if "full_attention_interval" in text:
            other, period = "linear_attention", self._count("full_attention_interval")
        elif isinstance(text.get("sliding_window_pattern"), int):
            other, period = "sliding_attention", self._count("sliding_window_pattern")
        return [other if (n + 1) % period else "full_attention" for n in range(layers)]

    def _usual_heads(self) -> tuple[int, int]:
        """KV heads, and the width of a head's key and value together."""
        text, heads = self._text, self._count("num_attention_heads")
        key_dim = self._count("head_dim") if text.get("head_dim") else self._count("hidden_size") // heads
        value_dim = self._count("v_head_dim") if text.get("v_head_dim") else key_dim
        if not key_dim:
            raise UnknownShapeError("it has more heads than `hidden_size`")
        if text.get("multi_query") and not text.get("new_decoder_architecture"):
            return 1, key_dim + value_dim
        return self._count(*_KV_HEAD_KEYS, default=heads), key_dim + value_dim

    def _heads(self, layer: int, kind: str) -> tuple[int, int] | None:
        """As `_usual_heads`, with what the config says of one layer. None if that has no attention."""
        text = self._text
        heads, width = self._usual_heads()
        if "block_configs" in text and "hybrid_override_pattern" not in text:
            attention = _section(_list(text, "block_configs", layer + 1)[layer], "attention")
            if attention.get("no_op") or attention.get("replace_with_linear"):
                return None
            return self._count("num_attention_heads") // _count(attention, "n_heads_in_group"), width
        own: JsonObject = {}
        if "per_layer_config" in text:
            by_layer = _section(text, "per_layer_config")
            own = next(
                (_section(by_layer, key) for key in by_layer if key.lstrip("0") == str(layer or "")), {}
            )
        elif kind == _FULL and "global_head_dim" in text:
            own = {"head_dim": text["global_head_dim"]}
            if text.get("attention_k_eq_v"):
                own["num_key_value_heads"] = text.get("num_global_key_value_heads")
        elif kind == _WINDOW:
            groups = _section(text, "attention_other_setting").get("num_attention_groups")
            own = {key.removeprefix("swa_"): value for key, value in text.items() if key.startswith("swa_")}
            own.setdefault("num_key_value_heads", groups)
        if own.get("head_dim"):
            width = _count(own, "head_dim") + _count(own, "v_head_dim", "head_dim")
        return _count(own, "num_key_value_heads", default=heads), width

    def _latent_bytes(self) -> int:
        latent = self._count("kv_lora_rank")
        no_rope = self._text.get("qk_rope_head_dim") == 0
        rope = 0 if no_rope else self._count("qk_rope_head_dim")
        if self._kv_bytes == 1 and "index_topk" in self._text:
            # Sparse FP8 rows carry scales, and keep their rotary part in 16 bits.
            return latent + latent // 128 * 4 + rope * 2
        return (latent + rope) * self._kv_bytes

    def _has_own_index(self, layer: int) -> bool:
        """False for a layer that reuses the tokens which the layer before it chose."""
        for key, shared in (("indexer_types", "shared"), ("index_topk_pattern", "S")):
            if key in self._text:
                marks = list(self._text[key]) if isinstance(self._text[key], str) else _list(self._text, key)
                return marks[layer : layer + 1] != [shared]
        offset = self._count("index_skip_topk_offset", default=2)
        return max(layer - offset + 1, 0) % self._count("index_topk_freq", default=1) == 0

    def _count(self, *keys: str, default: int | None = None) -> int:
        return _count(self._text, *keys, default=default)


def _count(section: JsonObject, *keys: str, default: int | None = None) -> int:
    """The positive whole number under the first of these keys that is set."""
    key = next((key for key in keys if section.get(key) is not None), None)
    if key is None:
        if default is None:
            raise UnknownShapeError(f"it has no `{keys[0]}`")
        return default
    value = section[key]
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # stated for each layer, and the same for all
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1 << 31 or value % 1:
        raise UnknownShapeError(f"its `{key}` is not one positive whole number")
    return int(value)


def _list(section: JsonObject, key: str, least: int = 0) -> list[object]:
    value = section.get(key)
    if not isinstance(value, list) or len(value) < least:
        raise UnknownShapeError(f"its `{key}` is not a list with an entry for each layer")
    return value


def _section(config: object, key: str) -> JsonObject:
    value = config.get(key) if isinstance(config, dict) else None
    return value if isinstance(value, dict) else {}


def _element_bytes(dtype: object) -> int | None:
    name = str(dtype or "auto").strip().lower().removeprefix("torch.")
    if name != "auto" and name not in _ELEMENT_BYTES:
        raise UnknownShapeError(f"the size of a {name[:40]} element is not known")
    return _ELEMENT_BYTES.get(name)


def _chooses_fp8_kv(config: JsonObject) -> bool:
    """Whether the checkpoint makes SGLang keep KV in FP8 when its flag says `auto`."""
    text = _section(config, "text_config")
    stated = _section(config, "quantization_config") or _section(text, "quantization_config")
    stated = _section(stated, "quantization") | stated
    if scheme := _section(stated, "kv_cache_scheme"):
        is_static = scheme.get("strategy") == "tensor" and not scheme.get("dynamic")
        is_usable = is_static or stated.get("quant_method") != "compressed-tensors"
        return is_usable and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")).upper() == "FP8"


def _read_object(file: Path) -> JsonObject:
    """Python's reader takes the `Infinity` and `NaN` that Transformers writes."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{file} is over {_MAX_FILE_BYTES >> 20} MiB, so it is not a model's config")
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{file} is not a JSON object")
    return config
