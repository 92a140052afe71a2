"""The shape of the model, read before the model itself is loaded."""

import json
import os
from pathlib import Path

from radixkv.config import ConfigError, Settings
from radixkv.config.errors import quoted
from radixkv.config.flags import Flags
from radixkv.config.geometry import kv_bytes_per_token


def bytes_per_token(settings: Settings, flags: Flags) -> int | None:
    """None if only SGLang can tell, as for a GGUF file or an unusual config."""
    file = _config_file(settings.model, flags)
    if file is None:
        return None
    try:
        overrides = flags.get("json-model-override-args") or {}
        config = json.loads(file.read_bytes()) | (
            json.loads(overrides) if isinstance(overrides, str) else overrides
        )
        ranks = max(1, int(flags.get("tp-size", 1)))
        return kv_bytes_per_token(config, flags.get("dtype"), flags.get("kv-cache-dtype"), ranks)
    except (OSError, ValueError, TypeError):
        return None


def _config_file(model: str, flags: Flags) -> Path | None:
    if os.path.isabs(model):
        if os.path.isdir(model) and not [*Path(model).glob("*.json"), *Path(model).glob("*.gguf")]:
            raise ConfigError(f"the folder {model} holds no config.json", "model")
        return Path(model) / "config.json"
    if "://" in model or model.endswith(".gguf") or os.environ.get("SGLANG_USE_MODELSCOPE"):
        return None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    revision = str(flags["revision"]) if "revision" in flags else None
    try:
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        if cached is not None:
            # Anything but a path records that the model has no such file.
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, "config.json", revision=revision))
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
