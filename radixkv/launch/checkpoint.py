"""What the files of a model that is already on this machine say. Nothing here downloads."""

import json
import math
import os
from pathlib import Path


def folder_of(name: object, revision: object) -> Path | None:
    """The model's folder, if it is on this machine."""
    if os.path.isabs(str(name)):
        return Path(str(name))
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(
            str(name), "config.json", revision=str(revision) if revision else None
        )
    except (errors.HFValidationError, OSError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def architecture(folder: Path | None) -> str:
    """The name of the model's class, or nothing if it is not known."""
    try:
        return str(json.loads((folder / "config.json").read_bytes())["architectures"][0]) if folder else ""
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def weights_bytes(model: Path, float_bytes: int) -> int:
    """What a checkpoint's weights take once its 16- and 32-bit floats have that width; 0 if unknown."""
    total = 0
    for file in model.glob("model*.safetensors"):
        try:
            with file.open("rb") as stream:
                header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), 2**27)))
            header.pop("__metadata__", None)
            for tensor in header.values():
                start, end = tensor["data_offsets"]
                is_float = tensor["dtype"] in ("F32", "F16", "BF16")
                total += math.prod(tensor["shape"]) * float_bytes if is_float else end - start
        except (OSError, ValueError, KeyError):
            return 0  # SGLang will say what is wrong with the file
    return total
