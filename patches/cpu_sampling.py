"""Target: `murmur_hash32`, as SGLang's sampler has imported it.

Reason: a request with a seed is sampled from this hash, whose CPU kernel is not published. Without it, one
such request ends the server. The stand-in is as repeatable, and gives other numbers than a GPU would.
"""

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("sglang.srt.layers.sampler.murmur_hash32", HookType.REPLACE)
def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    hashes = [np.random.default_rng(row).integers(2**32, size=len(columns)) for row in rows]
    return torch.from_numpy(np.stack(hashes))
