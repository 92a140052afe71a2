"""Block ids for a cache that is only modelled. A collision costs a statistic, so the hash may be cheap."""

from functools import cache

import numpy as np

from radixkv.traces.request import chain


@cache
def _weights(block_tokens: int) -> np.ndarray:
    return chain(np.zeros(block_tokens, np.uint64)) | np.uint64(1)


def block_ids(tokens: np.ndarray, block_tokens: int, namespace: int) -> np.ndarray:
    """Ids of the full blocks. `namespace` is a 64-bit hash of whatever keeps equal tokens apart."""
    blocks = tokens[: len(tokens) // block_tokens * block_tokens].reshape(-1, block_tokens)
    return chain(blocks.astype(np.uint64) @ _weights(block_tokens) + np.uint64(namespace))
