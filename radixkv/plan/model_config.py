"""Finds a model's config.json: the file itself, its folder, or a hub name."""

from pathlib import Path
from typing import Any

from radixkv.traces.lines import read_object


def read_model_config(model: str) -> dict[str, Any]:
    """Raises ValueError. From the hub it fetches that one file, and no weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and not model.startswith(("/", ".", "~")) and path.suffix != ".json":
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(model, "config.json"))
        except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{model} is no file or folder, and the hub gave no config.json: {cause}"
            ) from None
    return read_object(path)
