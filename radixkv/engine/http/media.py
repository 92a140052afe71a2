"""The images, sounds and videos of a request, as far as the HTTP process has to know them."""

from collections.abc import Iterator

from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput

from radixkv.core.keys import digest

# Where one of these is given, SGLang may take it for the content's identity and not look at the content.
_ITEM_HASHES = ("content_hash", "hash", "pad_value", "pad_values", "identity")


def drop_client_hashes(obj: GenerateReqInput) -> None:
    """Removes every hash that a client gave for its media. A wrong one would reach another image's KV."""
    obj.mm_hashes = obj.mm_content_hashes = None
    for item in _items(obj):
        if hasattr(item, "content_hash"):
            item.content_hash = None
        elif isinstance(item, dict):
            for name in _ITEM_HASHES:
                item.pop(name, None)


def first_offset(request: TokenizedGenerateReqInput) -> int:
    """The index of the first token that stands for media; 0 if the processor does not say."""
    return min(min(start for start, _ in item.offsets or [(0, 0)]) for item in request.mm_inputs.mm_items)


def first_digest(obj: GenerateReqInput) -> bytes:
    """A digest of the first item, which every turn of a conversation repeats. Empty for a batch."""
    return digest(repr(next(_items(obj), None))) if obj.batch_size == 1 else b""


def _items(obj: GenerateReqInput) -> Iterator[object]:
    waiting = [obj.audio_data, obj.video_data, obj.image_data]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += reversed(item)
        elif item is not None:
            yield item
