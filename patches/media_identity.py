"""Target: the scheduler's intake of a request's images, sounds and videos.

Reason: the ids that stand for an item in the prompt are all that the cache knows of it, and SGLang derives
them from less than what shapes its KV. Release 0.5.23 hashes the pixels without their grid, so two grey
images of 140x560 and 560x140 share their KV, and it believes a hash that comes with preprocessed input.
Where it hashes the file instead, neither release counts the settings in the processor's own config.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import plugin_hook

from radixkv.core.keys import digest

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_PROCESSOR_PARTS = ("image_processor", "video_processor", "feature_extractor", "audio_processor")
_TRANSPORT = "_sglang_"  # the prefix of an item's fields that only say how it travelled


@plugin_hook(f"{SCHEDULER}._get_multimodal_inputs")
def rename_items(media: Any, scheduler: Any, *_: object) -> None:
    """Derives each item's ids anew, before they go into the prompt."""
    settings = _processor_settings(scheduler.processor)
    for item in media.mm_items:
        if "renamed" not in vars(item):  # requests that arrive together may share an item
            facts = (settings, _content(item), _layout(item, media.mrope_positions))
            item.set_identity(sha256(b"".join(_encode(facts))).digest())
            vars(item)["renamed"] = True
        if media.padded_input_ids is not None:
            for first, last in item.offsets:
                for position, token in enumerate(item.padding_sequence(last - first + 1), first):
                    media.padded_input_ids[position] = token


@plugin_hook(f"{SCHEDULER}._maybe_compute_mrope_positions")
def salt_with_hidden_items(_: None, _scheduler: object, req: Any) -> None:
    """Keeps a whole prompt apart if its model leaves an item's ids out of it."""
    prompt = np.frombuffer(req.origin_input_ids, np.int64)
    if hidden := [item.identity for item in req.multimodal_inputs.mm_items if item.pad_value not in prompt]:
        req.cache_salt = digest("media", req.cache_salt, *hidden).hex()


@cache
def _processor_settings(processor: object) -> bytes:
    parts = (getattr(processor, name) for name in _PROCESSOR_PARTS if hasattr(processor, name))
    return digest(*(part.to_json_string() for part in parts if hasattr(part, "to_json_string")))


def _content(item: Any) -> object:
    """The item's full identity or, if it has none, its hash with all that the hash leaves out."""
    if item.identity is not None:
        return item.identity
    fields = {
        name: value for name, value in item.model_specific_data.items() if not name.startswith(_TRANSPORT)
    }
    hash_may_be_the_clients = item.format.name != "NORMAL"
    feature = item.feature if hash_may_be_the_clients else _shapes(item.feature)
    return item.modality.name, item.hash, feature, fields


def _layout(item: Any, positions: torch.Tensor | None) -> list[torch.Tensor]:
    """The M-RoPE positions of the item's tokens, counted from its first. A video's follow its frame rate."""
    spans = [] if positions is None else [positions[..., a : b + 1] for a, b in item.offsets or ()]
    return [span - spans[0][..., :1] for span in spans]


def _shapes(feature: object) -> object:
    if isinstance(feature, list | tuple):
        return [_shapes(part) for part in feature]
    return tuple(feature.shape) if isinstance(feature, torch.Tensor | np.ndarray) else None


def _encode(value: object) -> Iterator[bytes]:
    """Bytes that no different value shares. An object that prints its address thus never hits."""
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        yield digest("tensor", str(value.dtype), str(value.shape), sha256(data).digest())
    elif isinstance(value, np.ndarray):
        yield digest("array", str(value.dtype), str(value.shape), value.tobytes())
    elif isinstance(value, Mapping):
        yield from _encode(sorted(value.items(), key=lambda entry: str(entry[0])))
    elif isinstance(value, list | tuple):
        yield digest("sequence", str(len(value)))
        for part in value:
            yield from _encode(part)
    else:
        yield digest("value", repr(value))
