"""The default sizes of blocks and pools."""

DEFAULT_BLOCK_TOKENS = 16
# `[gpu, nvme]` and `[gpu, remote]` still pass through host memory. That pool is this many times the GPU's,
# so that the longest prefix can be read back while other pages are on their way down.
STAGING_RATIO = 1.25
_FEWEST_AHEAD_BLOCKS = 8


def ahead_blocks(gpu_blocks: int, host_blocks: int) -> int:
    """How many of the GPU's next victims are kept copied to host memory.

    The two pools together hold that much less than their sum, so it is only enough for decoding to go on.
    The room that a prefill needs is copied for that prefill.
    """
    return min(max(gpu_blocks // 32, _FEWEST_AHEAD_BLOCKS), gpu_blocks // 8, host_blocks // 4)
