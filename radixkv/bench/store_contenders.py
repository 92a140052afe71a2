"""The earlier name of `store.contenders`, which the restore benchmark still imports."""

from radixkv.bench.store.contenders import finish, page_first, random_keys

__all__ = ["finish", "page_first", "random_keys"]
