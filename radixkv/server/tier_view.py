"""The tiers of a replica as an operator sees them: at start-up, and in stats."""

from collections import Counter
from collections.abc import Mapping, Sequence

from radixkv.config.json_types import JsonObject
from radixkv.config.settings import KvCache
from radixkv.config.size import format_bytes
from radixkv.config.tenants import Tenant
from radixkv.core.messages import Started

# Figures that describe a store and count nothing.
_NOT_SUMMED = {"generation": max, "direct_io": min}


def table(engine: Started, cache: KvCache) -> str:
    """The lines that a server prints once it is built."""
    layout = engine.layout
    points = f" and {format_bytes(layout.point_bytes)} per resume point" if layout.point_bytes else ""
    groups = f", in each of {engine.groups} data-parallel groups" if engine.groups > 1 else ""
    would = " (shadow mode: modelled, not allocated)" if cache.mode == "shadow" else ""
    packed = f" ({layout.stored.token_bytes:,} as int8 below the GPU)" if layout.packed else ""
    lines = [f"radixkv tiers, at {layout.token_bytes:,} bytes per token{packed}{points}{groups}{would}:"]
    for tier, tokens in engine.capacities.items():
        if tier == "remote" and cache.remote is not None:
            lines.append(f"  {tier:<12}{cache.remote.name}")
            continue
        more = f" and {engine.points[tier]:,} resume points" if tier in engine.points else ""
        where = f"  {cache.nvme.path}" if tier == "nvme" else ""
        size = format_bytes(_capacity_bytes(engine, tier))
        lines.append(f"  {tier:<12}{size:>12}{tokens:>14,} tokens{more}{where}")
    if cache.mode == "prod" and len(engine.capacities) > 1 and "host-memory" not in engine.capacities:
        below = "the disk" if "nvme" in engine.capacities else "the remote tier"
        lines.append(f"  Blocks reach {below} through a host pool of 1.25 times the GPU pool's size.")
    return "\n".join([*lines, *(f"  {notice}" for notice in engine.notices)])


def figures(
    engine: Started, groups: Sequence[Sequence[JsonObject]], namespaces: Mapping[str, Tenant]
) -> dict[str, JsonObject]:
    """Each tier's figures for the whole replica, from those of each rank of each group."""
    tiers = {}
    for name, capacity_tokens in engine.capacities.items():
        layout = engine.layout.on(name)
        shares = [[rank.get(name, {}) for rank in ranks] for ranks in groups]
        tier: JsonObject = {"capacity_tokens": capacity_tokens * engine.groups, "used_tokens": 0}
        tier |= {"evicted_tokens_total": 0} | _combined(shares)
        if name in engine.points:
            tier["capacity_points"] = engine.points[name] * engine.groups
        tier["capacity_bytes"] = _capacity_bytes(engine, name) * engine.groups
        tier["used_bytes"] = tier["used_tokens"] * layout.token_bytes
        if name in engine.points:  # a store counts its points among its blocks
            tier["used_bytes"] += tier.get("used_points", 0) * layout.point_bytes
        by_group = [ranks[0]["partitions"] for ranks in shares if "partitions" in ranks[0]]
        if namespaces and by_group:
            used = sum(map(Counter, by_group), Counter[str]())
            tier["namespaces"] = {
                space: _share(name, used[space], limits, layout.token_bytes)
                for space, limits in namespaces.items()
            }
        tiers[name] = tier
    return tiers


def _combined(groups: list[list[JsonObject]]) -> JsonObject:
    """The ranks of a group hold the same tokens, and each does its own I/O. Groups share nothing."""
    ranks = [rank for group in groups for rank in group]
    combined: JsonObject = {}
    for key in dict.fromkeys(key for rank in ranks for key, value in rank.items() if type(value) is not dict):
        values = [rank[key] for rank in ranks if key in rank]
        if isinstance(values[0], str):
            combined[key] = values[0]
        elif key in _NOT_SUMMED:
            combined[key] = _NOT_SUMMED[key](values)
        elif _is_each_ranks_own(key):
            combined[key] = sum(values)
        else:
            combined[key] = sum(max(rank.get(key, 0) for rank in group) for group in groups)
    # Any rank's trouble is the tier's.
    return combined | {"state": next((r["state"] for r in ranks if r.get("state", "ok") != "ok"), "ok")}


def _is_each_ranks_own(key: str) -> bool:
    if key.endswith("_total"):
        return not ("tokens" in key or "points" in key or key.startswith("restores_"))
    return key.startswith("pending_") or key.endswith("_now")


def _capacity_bytes(engine: Started, tier: str) -> int:
    layout = engine.layout.on(tier)
    return engine.capacities[tier] * layout.token_bytes + engine.points.get(tier, 0) * layout.point_bytes


def _share(tier: str, used_tokens: int, limits: Tenant, bytes_per_token: int) -> dict[str, int]:
    sizes = {"quota_tokens": limits.quota.get(tier), "reserved_tokens": limits.reserved.get(tier)}
    return {"used_tokens": used_tokens} | {
        key: size.tokens(bytes_per_token) for key, size in sizes.items() if size
    }
