"""`radixkv bench policy`: hit rates, the write budget's price, and what the policy itself costs."""

from radixkv.bench.policy.cli import FirstCome, command

__all__ = ["FirstCome", "command"]
