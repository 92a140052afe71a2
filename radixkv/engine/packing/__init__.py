"""Packs KV into the format of `core.packing` and back: with Triton on a GPU, and with torch on a CPU."""
