"""Target: the kernels of speculative decoding."""
