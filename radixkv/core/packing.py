"""The int8 format of KV below the GPU, and its sizes.

Tokens are packed in groups of 64, or of one block if that is shorter. A *plane* is one layer's keys, values
or latents, with a row for each token and a column for each channel. A group of one plane is stored as:

- three rows in the KV's own type: the first token, then each channel's least and greatest later value;
- a row of bytes for each later token, which counts 255 equal steps from the least value to the greatest.

The first token stays exact because a prompt's first token draws much of the attention, so that its error
would outweigh all others. The least and greatest values are stored as they are, so unpacked KV has the same
range, and packing it again gives the same bytes.
"""

from radixkv.config.settings import KvCache

# Part of every packed block's key. Any change to the format needs a new name.
FORMAT = "int8/1"
EXACT_ROWS = 3
STEPS = 255
MOST_GROUP_TOKENS = 64
_LEAST_GROUP_TOKENS = 16


def is_on(cache: KvCache) -> bool:
    """Whether the settings ask for compression, and have a tier for it."""
    return cache.compression == "int8" and len(cache.tiers) > 1


def is_scored(cache: KvCache) -> bool:
    """Whether some answers from compressed KV are scored again from a cold prefill."""
    return cache.mode == "prod" and is_on(cache) and cache.quality_sample > 0


def obstacle(element_bytes: int, block_tokens: int) -> str | None:
    """Why packing such KV would save too little, if it would."""
    if element_bytes < 2:
        return "its KV already takes 8 bits or fewer"
    if block_tokens < _LEAST_GROUP_TOKENS:
        return f"its blocks are shorter than {_LEAST_GROUP_TOKENS} tokens"
    return None


def group_tokens(block_tokens: int) -> int:
    return min(block_tokens, MOST_GROUP_TOKENS)


def channel_bytes(element_bytes: int, tokens: int) -> int:
    """What one channel takes in a group of this many tokens."""
    return EXACT_ROWS * element_bytes + tokens - 1


def token_bytes(exact_bytes: int, element_bytes: int, block_tokens: int) -> int:
    """The packed size of a token that takes `exact_bytes` in one pool of one rank.

    It includes the padding that aligns each block for direct I/O: to 4 KiB if that costs under 1%.
    """
    group = group_tokens(block_tokens)
    size = exact_bytes // element_bytes * channel_bytes(element_bytes, group) * (block_tokens // group)
    unit = max(4096 if size >= 512 << 10 else 512, block_tokens)
    return -(-size // unit) * unit // block_tokens
