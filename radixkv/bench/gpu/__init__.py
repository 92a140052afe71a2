"""`radixkv bench gpu`: the checks and timings that only a GPU can give, within a fixed time."""

from radixkv.bench.gpu.cli import command

__all__ = ["command"]
