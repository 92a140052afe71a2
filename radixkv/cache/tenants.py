"""Tenants as the scheduler sees them: a tag on each block, and limits by tag.

A tag's high half is the block's partition, which stands for its tenant's namespace. The low half stands
for its adapter. Tags are stored with the blocks. They steer eviction and deletion; keys alone isolate.
"""

import math
from functools import cache
from typing import NamedTuple

from radixkv.config import Settings
from radixkv.core.keys import digest
from radixkv.policy import Limits

ADAPTER_MASK = 2**32 - 1
PARTITION_MASK = ADAPTER_MASK << 32


@cache
def partition(namespace: str) -> int:
    return _half(digest(namespace)) if namespace else 0


def tag(namespace: str, adapter: bytes | None = None) -> int:
    return partition(namespace) << 32 | (_half(adapter) if adapter else 0)


def _half(hashed: bytes) -> int:
    return int.from_bytes(hashed[:4], "little")


class Tenants(NamedTuple):
    """Each table is by partition."""

    names: dict[int, str]
    ttls_s: dict[int, float]
    memory_only: list[int]
    limits: dict[str, dict[int, Limits]]  # by tier, in blocks


NONE = Tenants({}, {}, [], {})


def configured(settings: Settings, bytes_per_token: int) -> Tenants:
    size = settings.kv_cache.block_size
    tenants = Tenants({}, {}, [], {"gpu": {}, "host-memory": {}, "nvme": {}})
    for name, tenant in settings.namespaces.items():
        number = partition(name)
        tenants.names[number] = name
        if tenant.ttl_s is not None:
            tenants.ttls_s[number] = tenant.ttl_s
        if tenant.memory_only:
            tenants.memory_only.append(number)
        quota, reserved = (
            {str(tier): amount.tokens(bytes_per_token) // size for tier, amount in sizes.items()}
            for sizes in (tenant.quota, tenant.reserved)
        )
        # Host memory repeats the GPU's blocks.
        if "host-memory" in quota:
            quota["gpu"] = min(quota.get("gpu", quota["host-memory"]), quota["host-memory"])
        reserved["host-memory"] = max(reserved.get("host-memory", 0), reserved.get("gpu", 0))
        for tier, limits in tenants.limits.items():
            limits[number] = Limits(reserved.get(tier, 0), quota.get(tier, math.inf))
    return tenants
