from radixkv.bench.restore.model import SHAPES, Model

__all__ = ["SHAPES", "Model"]
