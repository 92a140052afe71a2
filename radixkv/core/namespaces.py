"""Tenants' namespaces: whether they can share a server, and their limits as the schedulers get them."""

import re
from collections.abc import Mapping

import msgspec

from radixkv.config import ConfigError, Settings
from radixkv.config.tenants import first_tenants
from radixkv.core.layout import KvLayout
from radixkv.core.scope import tenant_id


class NamespaceLimits(msgspec.Struct, frozen=True):
    """One namespace's limits on a whole replica. The sizes are by tier."""

    quota_tokens: dict[str, int] = {}
    reserved_tokens: dict[str, int] = {}
    ttl_s: float | None = None
    memory_only: bool = False


def limits_of(settings: Settings, layout: KvLayout) -> dict[str, NamespaceLimits]:
    return {
        name: NamespaceLimits(
            {tier: size.tokens(layout.on(tier).token_bytes) for tier, size in space.quota.items()},
            {tier: size.tokens(layout.on(tier).token_bytes) for tier, size in space.reserved.items()},
            space.ttl_s,
            space.memory_only,
        )
        for name, space in settings.namespaces.items()
    }


def unnamed(number: int) -> str:
    """What stands for a namespace that is known only by its id. No real name has a colon."""
    return f"id:{number:08x}"


def number_of(namespace: str) -> int:
    """The id of a namespace, given by its name or as `unnamed` writes it."""
    found = re.fullmatch("id:([0-9a-f]{8})", namespace)
    return int(found[1], 16) if found else tenant_id(namespace)


def check_ids(settings: Settings) -> None:
    """Refuses two namespaces with one id, since one's TTL and invalidations would hit the other's blocks."""
    owners = {0: "requests that have no tenant"}
    for namespace, name in sorted(first_tenants(settings.tenants).items()):
        if (owner := owners.setdefault(tenant_id(namespace), f"'{namespace}'")) != f"'{namespace}'":
            cause = f"its namespace has the same 32-bit id as {owner}; give it another 'namespace'"
            raise ConfigError(cause, f"tenants.{name}")


def check_shares(settings: Settings, tier_tokens: Mapping[str, int], layout: KvLayout) -> None:
    """Refuses quotas and reserves that do not fit. Those in one unit were compared as the file was read."""
    left, first_names = dict(tier_tokens), first_tenants(settings.tenants)
    block = settings.kv_cache.block_size
    for namespace, limits in settings.namespaces.items():
        name = first_names[namespace]
        for tier, quota in limits.quota.items():
            token_bytes = layout.on(tier).token_bytes
            if quota.tokens(token_bytes) < block:
                cause = f"{quota} is less than one block of {block} tokens, {_rate(token_bytes)}"
                raise ConfigError(cause, f"tenants.{name}.quota.{tier}")
        for tier, share in limits.reserved.items():
            token_bytes = layout.on(tier).token_bytes
            tokens, key = share.tokens(token_bytes), f"tenants.{name}.reserved.{tier}"
            if tier in limits.quota and tokens > limits.quota[tier].tokens(token_bytes):
                raise ConfigError(
                    f"{share} is more than the quota of {limits.quota[tier]}, {_rate(token_bytes)}", key
                )
            if tier in left:
                left[tier] -= tokens
                if left[tier] < 0:
                    cause = f"the reserved shares add up to more than the tier's {tier_tokens[tier]:,} tokens"
                    raise ConfigError(f"{cause}, {_rate(token_bytes)}", key)


def _rate(token_bytes: int) -> str:
    return f"at {token_bytes:,} bytes per token"
