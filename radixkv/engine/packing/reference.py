"""The packing in plain torch. The kernels must give the same bytes, so they repeat its float32 steps."""

import torch

from radixkv.core.packing import EXACT_ROWS, STEPS

# A channel with a narrower range is taken to be constant, since its steps would underflow.
LEAST_RANGE = 2.0**-100


def pack(kv: torch.Tensor) -> torch.Tensor:
    """Turns KV of the shape (groups, tokens, channels) into a row of bytes for each group."""
    rest = kv[:, 1:].to(torch.float32, copy=True)
    # Adding zero turns -0 into 0. Either could otherwise be picked.
    least, most = rest.amin(1, keepdim=True) + 0.0, rest.amax(1, keepdim=True) + 0.0
    varies = most - least >= LEAST_RANGE
    scale = torch.where(varies, STEPS, 0.0) / torch.where(varies, most - least, 1.0)
    most = torch.where(varies, most, least)
    codes = rest.sub_(least).mul_(scale).add_(0.5).to(torch.uint8)
    exact = torch.cat([kv[:, :1], least.to(kv.dtype), most.to(kv.dtype)], 1)
    return torch.cat([exact.flatten(1).view(torch.uint8), codes.flatten(1)], 1)


def unpack(packed: torch.Tensor, channels: int, dtype: torch.dtype) -> torch.Tensor:
    """Turns rows of bytes into KV of the shape (groups, tokens, channels)."""
    exact_bytes = EXACT_ROWS * channels * dtype.itemsize
    exact = packed[:, :exact_bytes].view(dtype).unflatten(1, (EXACT_ROWS, channels))
    codes = packed[:, exact_bytes:].unflatten(1, (-1, channels))
    first, least, most = exact.float().split(1, 1)
    rest = codes.float().mul_((most - least) * (1 / STEPS)).add_(least)
    # The last step would land beside the greatest value.
    return torch.cat([first, torch.where(codes == STEPS, most, rest)], 1).to(dtype)
