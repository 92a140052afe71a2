"""Block keys: each is a 128-bit hash of a namespace and every token up to the block's end."""

from array import array
from hashlib import blake2b

import numpy as np

KEY_BYTES = 16
NO_KEYS = np.empty((0, 2), np.uint64)


def digest(*parts: bytes | str | None) -> bytes:
    """Parts are length-prefixed, so ("ab", "c") never meets ("a", "bc"), nor None an empty part."""
    state = blake2b(digest_size=KEY_BYTES)
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(b"\0" if data is None else b"\1" + len(data).to_bytes(8, "little") + data)
    return state.digest()


def root(
    identity: bytes, extra_key: str = "", salt: str | None = None, adapter: bytes | None = None
) -> bytes:
    """What a prompt's chain of keys starts from."""
    return digest(identity, extra_key, salt, adapter)


def chain(parent: bytes, tokens: array, block_tokens: int) -> np.ndarray:
    """Keys of the full blocks in `tokens`, which follow the block, or the namespace, keyed `parent`.

    The hash is cryptographic because clients choose the tokens, and a collision would be a wrong block.
    """
    whole = len(tokens) // block_tokens * block_tokens
    blocks = np.frombuffer(tokens, np.int64, whole).astype("<u4").view(f"V{4 * block_tokens}")
    keys = [parent := blake2b(parent + block).digest()[:KEY_BYTES] for block in blocks.tolist()]
    return np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)
