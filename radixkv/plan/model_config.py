"""Finds a model's config.json: the file itself, its folder, or a hub name."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from radixkv.config.json_types import JsonObject
from radixkv.config.settings import PACKED_BLOCK_TOKENS
from radixkv.core.model_shape import CONFIG_FILE, QUANTIZATION_FILE, layout_of, read_config
from radixkv.traces.engine import EngineProfile


def is_same_model(first: str, second: str) -> bool:
    """Whether two names, as people type them, stand for one folder or one model on the hub."""
    paths = [Path(name.strip()).expanduser() for name in (first, second)]
    folders = [(path.parent if path.name == CONFIG_FILE else path).resolve() for path in paths]
    return folders[0] == folders[1] or first.strip().casefold() == second.strip().casefold()


def engine_for(model: str, dtype: str = "auto", kv_dtype: str = "auto", ranks: int = 1) -> EngineProfile:
    """The sizes that a server would have for this model, exact and with int8. Raises ValueError."""
    layout = partial(layout_of, read_model_config(model), dtype=dtype, kv_dtype=kv_dtype, ranks=ranks)
    packed = layout(block_tokens=PACKED_BLOCK_TOKENS, compression="int8").packed
    return replace(EngineProfile.of(model, layout(), tp_size=ranks), int8_parts=packed)


def read_model_config(model: str) -> JsonObject:
    """Raises ValueError. From the hub it fetches the config and its quantization file, and no weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= CONFIG_FILE
    elif not path.exists() and not model.startswith(("/", ".", "~")) and path.suffix != ".json":
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(model, CONFIG_FILE))
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(model, QUANTIZATION_FILE)  # it lands beside the config
        except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{model} is no file or folder, and the hub gave no config.json: {cause}"
            ) from None
    return read_config(path)
