"""Block keys: each is a 128-bit hash of a root key and every token up to the block's end."""

from array import array
from functools import cache
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from radixkv.core.layout import KvLayout

Keys = NDArray[np.uint64]  # shape (blocks, 2). The first column is each block's id.

KEY_BYTES = 16
NO_KEYS: Keys = np.empty((0, 2), np.uint64)


def digest(*parts: bytes | str | None) -> bytes:
    """Hashes a list of parts. ("ab", "c") differs from ("a", "bc"), and None from an empty part."""
    state = blake2b(digest_size=KEY_BYTES)
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(b"\0" if data is None else b"\1" + len(data).to_bytes(8, "little") + data)
    return state.digest()


def root(
    identity: bytes, extra_key: str = "", salt: str | None = None, adapter: bytes | None = None
) -> bytes:
    """The root key, from which a prompt's chain of keys starts."""
    return digest(identity, extra_key, salt, adapter)


def chain(parent: bytes, tokens: array, block_tokens: int) -> Keys:
    """Keys of the whole blocks in `tokens`, which follow the block or the root whose key is `parent`.

    The hash is cryptographic because clients choose the tokens, and a collision would be a wrong block.
    A token takes 4 bytes of its input, except in a block with media, whose ids need all 8.
    """
    whole = len(tokens) // block_tokens * block_tokens
    ids = np.frombuffer(tokens, "<u8", whole)
    blocks: list[bytes] = ids.astype("<u4").view(f"V{4 * block_tokens}").tolist()
    if whole and ids.max() >> 32:
        rows = ids.reshape(-1, block_tokens)
        for index in np.flatnonzero((rows >> 32).any(axis=1)).tolist():
            blocks[index] = rows[index].tobytes()
    keys = [parent := blake2b(parent + block).digest()[:KEY_BYTES] for block in blocks]
    return np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)


def of_prompt(root_key: bytes, tokens: array, layout: KvLayout, blocks: int, known: Keys = NO_KEYS) -> Keys:
    """Keys of a prompt's first `blocks`, or of as many as it has. `known` spares hashing its leading ones."""
    if len(known) >= blocks:
        return known[:blocks]
    size, ahead = layout.block_tokens, layout.lookahead_tokens
    if len(known):
        parent = known[-1].tobytes()
    else:
        parent = digest(root_key, tokens[:ahead].tobytes()) if ahead else root_key
    rest = chain(parent, tokens[len(known) * size + ahead : blocks * size + ahead], size)
    return np.concatenate([known, rest]) if len(known) else rest


@cache
def _piece_masks(pieces: int) -> Keys:
    """Numbered from the end, so that the last piece's key does not depend on how many there are."""
    masks = b"".join(digest("resume point", str(number)) for number in reversed(range(pieces)))
    return np.frombuffer(masks, np.uint64).reshape(-1, 2)


def point_pieces(block_key: Keys, pieces: int) -> Keys:
    """Keys of the pieces in which a store keeps the resume point that follows one block."""
    return block_key ^ _piece_masks(pieces)


def points(block_keys: Keys) -> Keys:
    """For each block, the key of its resume point's last piece. That is written last and evicted first."""
    return block_keys ^ _piece_masks(1)


def point_ids(block_ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """As `points`, for ids. A replica reports these among its blocks, to say where its resume points are."""
    return block_ids ^ _piece_masks(1)[0, 0]
