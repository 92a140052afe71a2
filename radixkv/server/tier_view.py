"""The tiers of a replica as an operator sees them: at start-up, and in stats."""

from collections.abc import Mapping
from typing import Any

from radixkv.config.settings import KvCache
from radixkv.config.size import format_bytes
from radixkv.config.tenants import Tenant
from radixkv.core.messages import Started


def table(engine: Started, cache: KvCache) -> str:
    would = " (shadow mode: modelled, not allocated)" if cache.mode == "shadow" else ""
    lines = [f"radixkv tiers, at {engine.layout.token_bytes:,} bytes per token{would}:"]
    for tier, tokens in engine.capacities.items():
        if tier == "remote" and cache.remote is not None:
            lines.append(f"  {tier:<12}{cache.remote.name}")
            continue
        where = f"  {cache.nvme.path}" if tier == "nvme" else ""
        lines.append(
            f"  {tier:<12}{format_bytes(tokens * engine.layout.token_bytes):>12}{tokens:>14,} tokens{where}"
        )
    if cache.mode == "prod" and len(engine.capacities) > 1 and "host-memory" not in engine.capacities:
        below = "the disk" if "nvme" in engine.capacities else "the remote tier"
        lines.append(f"  Blocks reach {below} through a host pool of 1.25 times the GPU pool's size.")
    return "\n".join([*lines, *(f"  {notice}" for notice in engine.notices)])


def figures(
    engine: Started, ranks: list[dict[str, dict[str, Any]]], namespaces: Mapping[str, Tenant]
) -> dict[str, dict[str, Any]]:
    """All ranks hold the same tokens. Bytes and faults add up, and any rank's trouble is the tier's."""
    tiers = {}
    for name, capacity_tokens in engine.capacities.items():
        shares = [rank.get(name, {}) for rank in ranks]
        tier = {"capacity_tokens": capacity_tokens, "used_tokens": 0, "evicted_tokens_total": 0, **shares[0]}
        for key in shares[0]:
            if key.endswith("_total") and "tokens" not in key and not key.startswith("restores_"):
                tier[key] = sum(share[key] for share in shares)
        tier["state"] = next((s["state"] for s in shares if s.get("state", "ok") != "ok"), "ok")
        tier["capacity_bytes"] = capacity_tokens * engine.layout.token_bytes
        tier["used_bytes"] = tier["used_tokens"] * engine.layout.token_bytes
        used = tier.pop("partitions", None)
        if namespaces and used is not None:
            tier["namespaces"] = {
                space: _share(name, used.get(space, 0), limits, engine.layout.token_bytes)
                for space, limits in namespaces.items()
            }
        tiers[name] = tier
    return tiers


def _share(tier: str, used_tokens: int, limits: Tenant, bytes_per_token: int) -> dict[str, int]:
    sizes = {"quota_tokens": limits.quota.get(tier), "reserved_tokens": limits.reserved.get(tier)}
    return {"used_tokens": used_tokens} | {
        key: size.tokens(bytes_per_token) for key, size in sizes.items() if size
    }
