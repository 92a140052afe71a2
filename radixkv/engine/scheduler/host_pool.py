"""SGLang's host pool, as memory that the store reads from and writes into."""

from typing import Any

import numpy as np
import torch

from radixkv.engine.scheduler.ranks import Ranks
from radixkv.store import Pages, Transfer


class HostPool:
    def __init__(self, pool: Any, ranks: Ranks) -> None:
        self.pool = pool
        self._ranks = ranks
        self._quarantine: list[tuple[list[Transfer], torch.Tensor]] = []
        # Under page_first a token's address is linear in its index, in each of a block's spans.
        bases, sizes = pool.get_page_buffer_meta(torch.arange(pool.page_size))
        self._bases = np.array(bases, np.uint64)
        self.span_bytes: int = sizes[0]
        self.spans = len(bases)

    @property
    def quarantined_tokens(self) -> int:
        return sum(len(indices) for _, indices in self._quarantine)

    def pages(self, indices: torch.Tensor) -> Pages:
        firsts = indices.numpy()[:: self.pool.page_size].astype(np.uint64)
        offsets = firsts * np.uint64(self.span_bytes // self.pool.page_size)
        return Pages(offsets[:, None] + self._bases, self.span_bytes)

    def free_after(self, transfers: list[Transfer], indices: torch.Tensor) -> None:
        """Frees pages once no rank's system call can touch them, lest a late read land in a reused page."""
        self._quarantine.append((transfers, indices))

    def poll(self) -> None:
        if not self._quarantine:
            return
        done = self._ranks.least([all(t.done for t in transfers) for transfers, _ in self._quarantine])
        held, self._quarantine = self._quarantine, []
        for entry, is_done in zip(held, done, strict=True):
            if is_done:
                self.pool.free(entry[1])
            else:
                self._quarantine.append(entry)

    def retake_quarantine(self) -> None:
        """After a flush has marked the whole pool free, takes the quarantined pages out again."""
        if not self._quarantine:
            return
        # Writes may share pages, so all are held as one until the last transfer ends.
        transfers = [transfer for entry, _ in self._quarantine for transfer in entry]
        everything = self.pool.alloc(self.pool.available_size())
        taken = torch.isin(everything, torch.cat([indices for _, indices in self._quarantine]))
        self._quarantine = [(transfers, everything[taken])]
        self.pool.free(everything[~taken])
