"""A prompt's block ids, without hashing again what an earlier prompt began with."""

import itertools
import struct
from array import array

import numpy as np
import xxhash

from radixkv.core import keys
from radixkv.core.layout import KvLayout

_RUN_BLOCKS = 32
_MOST_RUNS = 16_384  # about 11 MB


def packed(ids: list[int]) -> array:
    """Token ids as an array, in a third of the time that `array` itself takes. Raises ValueError."""
    try:
        return array("q", struct.pack(f"{len(ids)}q", *ids))
    except struct.error as error:
        raise ValueError(error) from None


class BlockIds:
    """Remembers the keys of runs of blocks, under a fast hash of the root and all tokens up to their end.

    A client could make that hash collide, but would only misplace its own namespace's requests.
    """

    def __init__(self) -> None:
        self._runs: dict[bytes, bytes] = {}

    def of(self, root: bytes, tokens: array, layout: KvLayout) -> list[int]:
        size, ahead, blocks = layout.block_tokens, layout.lookahead_tokens, layout.blocks_in(len(tokens))
        state, names, start = xxhash.xxh3_128(b"%b %d %d" % (root, size, ahead)), [], 0
        for end in range(_RUN_BLOCKS * size + ahead, blocks * size + ahead + 1, _RUN_BLOCKS * size):
            state.update(tokens[start:end])
            names.append(state.digest())
            start = end
        runs = list(itertools.takewhile(bool, (self._runs.get(name, b"") for name in names)))
        known = np.frombuffer(b"".join(runs), np.uint64).reshape(-1, 2)
        chain = keys.of_prompt(root, tokens, layout, blocks, known)
        if len(self._runs) > _MOST_RUNS:
            self._runs.clear()
        for number in range(len(runs), len(names)):
            self._runs[names[number]] = chain[number * _RUN_BLOCKS : (number + 1) * _RUN_BLOCKS].tobytes()
        return chain[:, 0].tolist()
