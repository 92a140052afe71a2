"""The default sizes of blocks and pools."""

DEFAULT_BLOCK_TOKENS = 16
# `[gpu, nvme]` and `[gpu, remote]` still pass through host memory. That pool repeats the GPU's, and is this
# many times its size, to cover pages on their way down.
STAGING_RATIO = 1.25
