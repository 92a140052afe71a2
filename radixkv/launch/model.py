"""The shape of the model, read before the model itself is loaded."""

import json
import os
from contextlib import suppress
from pathlib import Path

from radixkv.config import ConfigError, Settings
from radixkv.config.errors import quoted
from radixkv.config.flags import Flags
from radixkv.config.json_types import JsonObject
from radixkv.core import packing
from radixkv.core.layout import KvLayout
from radixkv.core.model_shape import CONFIG_FILE, QUANTIZATION_FILE, layout_of, read_config

_LOOKS_AHEAD = ("EAGLE", "EAGLE3", "NEXTN")


def layout(settings: Settings, flags: Flags) -> KvLayout | None:
    """The layout of one data-parallel group. None if only SGLang can tell, as for a GGUF file."""
    file = _config_file(settings.model, flags.get("revision"))
    if file is None:
        return None
    algorithm = str(flags.get("speculative-algorithm") or "NGRAM").upper()
    try:
        overrides = flags.get("json-model-override-args") or {}
        config = read_config(file) | (json.loads(overrides) if isinstance(overrides, str) else overrides)
        draft = None if algorithm == "NGRAM" else _draft_config(settings.model, flags)
        if int(flags.get("dcp-size", 1)) > 1 or (draft is None and algorithm not in (*_LOOKS_AHEAD, "NGRAM")):
            return None
        return layout_of(
            config,
            dtype=flags.get("dtype"),
            kv_dtype=flags.get("kv-cache-dtype"),
            state_dtype=flags.get("mamba-ssm-dtype"),
            ranks=_attention_ranks(flags),
            block_tokens=settings.kv_cache.block_size,
            windows=False if flags.get("disable-hybrid-swa-memory") else None,
            mtp=algorithm in _LOOKS_AHEAD,
            draft=draft,
            lookahead_tokens=int(algorithm in _LOOKS_AHEAD),
            compression="int8" if packing.is_on(settings.kv_cache) else "none",
        )
    except (ValueError, TypeError):
        return None


def _attention_ranks(flags: Flags) -> int:
    groups = flags.get("attn-dp-size") or (flags.get("dp-size", 1) if flags.get("enable-dp-attention") else 1)
    return max(int(flags.get("tp-size", 1)) // max(int(groups), 1), 1)


def _draft_config(model: str, flags: Flags) -> JsonObject | None:
    """None if the model drafts for itself. Raises ValueError if the draft's config cannot be had."""
    draft = str(flags.get("speculative-draft-model-path") or model)
    if draft == model:
        return None
    try:
        file = _config_file(
            os.path.abspath(draft) if os.path.isdir(draft) else draft,
            flags.get("speculative-draft-model-revision"),
        )
    except ConfigError:
        file = None  # SGLang says what is wrong with it
    if file is None:
        raise ValueError("the draft has no config")
    return read_config(file)


def _config_file(model: str, pinned: object) -> Path | None:
    if os.path.isabs(model):
        if os.path.isdir(model) and not [*Path(model).glob("*.json"), *Path(model).glob("*.gguf")]:
            raise ConfigError(f"the folder {model} holds no config.json", "model")
        return Path(model) / CONFIG_FILE
    if "://" in model or model.endswith(".gguf") or os.environ.get("SGLANG_USE_MODELSCOPE"):
        return None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    revision = None if pinned is None else str(pinned)
    try:
        cached = try_to_load_from_cache(model, CONFIG_FILE, revision=revision)
        if cached is not None:
            # Anything but a path records that the model has no such file.
            return Path(cached) if isinstance(cached, str) else None
        file = Path(hf_hub_download(model, CONFIG_FILE, revision=revision))
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(model, QUANTIZATION_FILE, revision=revision)  # it lands beside the config
        return file
    except errors.GatedRepoError:
        cause = "is gated on the hub; accept its terms and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a folder beside the settings file nor a model that the hub shows to you"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {quoted(revision)}"
    except errors.LocalEntryNotFoundError:
        cause = "is not a folder, has not been downloaded, and the hub does not offer it or cannot be reached"
    except (errors.EntryNotFoundError, OSError):
        return None
    raise ConfigError(f"{quoted(model)} {cause}", "model")
