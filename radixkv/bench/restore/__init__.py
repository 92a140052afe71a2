"""`radixkv bench restore`: from what prefix length does the disk beat the GPU?"""

from radixkv.bench.restore.cli import break_even_tokens, command

__all__ = ["break_even_tokens", "command"]
