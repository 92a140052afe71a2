"""Tenants as the scheduler sees them: lifetimes and limits, by tenant id."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from radixkv.config import Settings
from radixkv.core.layout import KvLayout
from radixkv.core.namespaces import NamespaceLimits, limits_of, unnamed
from radixkv.core.scope import tenant_id
from radixkv.policy import Limits


class TenantRules(NamedTuple):
    names: dict[int, str]
    ttls_s: dict[int, float]
    memory_only: list[int]
    limits: dict[str, dict[int, Limits]]  # by tier, in blocks

    def partitions(self, used_blocks: Mapping[int, int], block_tokens: int) -> dict[str, int]:
        """The tokens of each namespace that has any. One that is not configured is named by its id."""
        return {
            self.names.get(number) or unnamed(number): blocks * block_tokens
            for number, blocks in used_blocks.items()
            if number > 0 and blocks
        }


NONE = TenantRules({}, {}, [], {})


def configured(settings: Settings, layout: KvLayout, groups: int = 1) -> TenantRules:
    return rules_for(limits_of(settings, layout), layout.block_tokens, groups)


def rules_for(namespaces: Mapping[str, NamespaceLimits], block_tokens: int, groups: int) -> TenantRules:
    """The rules for one data-parallel group, which gets an equal share of each quota and reserve."""
    rules = TenantRules({}, {}, [], {"gpu": {}, "host-memory": {}, "nvme": {}})
    for name, tenant in namespaces.items():
        number = tenant_id(name)
        rules.names[number] = name
        if tenant.ttl_s is not None:
            rules.ttls_s[number] = tenant.ttl_s
        if tenant.memory_only:
            rules.memory_only.append(number)
        quota, reserved = (
            {tier: tokens // block_tokens // groups for tier, tokens in sizes.items()}
            for sizes in (tenant.quota_tokens, tenant.reserved_tokens)
        )
        # Whatever a tenant has on the GPU may have to move to host memory.
        if "host-memory" in quota:
            quota["gpu"] = min(quota.get("gpu", quota["host-memory"]), quota["host-memory"])
        reserved["host-memory"] = max(reserved.get("host-memory", 0), reserved.get("gpu", 0))
        for tier, limits in rules.limits.items():
            limits[number] = Limits(reserved.get(tier, 0), quota.get(tier, math.inf))
    return rules
