"""Several servers' stats as one."""

from radixkv.config.json_types import JsonObject

_SUMMED_APART = ("mode", "uptime_s", "engine", "ttft_ms", "tenant_ttft_ms", "comparison")


def stage(hosts: list[JsonObject]) -> JsonObject:
    """Sums the hosts' `stats`, in all and by release. Modelled hits are never added to real ones."""
    # A decode replica's figures include the hits of its prefill replica.
    known = [host for host in hosts if host.get("stats") and host.get("role") != "prefill"]
    modes = {host["stats"]["mode"] for host in known}
    mode = next((mode for mode in ("prod", "shadow", "stock") if mode in modes), "off")
    releases: dict[str, list[JsonObject]] = {}
    for host in known:
        if host["stats"]["mode"] in ("prod", "shadow"):
            releases.setdefault(host.get("release") or host["name"], []).append(host["stats"])
    return {
        **total([host["stats"] for host in known if host["stats"]["mode"] == mode]),
        "releases": {release: total(parts) for release, parts in releases.items()},
        "hosts": hosts,
    }


def total(parts: list[JsonObject]) -> JsonObject:
    if len(parts) <= 1:
        return (parts[0] if parts else {"mode": "off"}) | {"replicas": len(parts)}
    stats = _summed([{key: part[key] for key in part if key not in _SUMMED_APART} for part in parts])
    prompt_tokens = stats["prompt_tokens"] or 1
    rates = {"hit_rate": "matched_tokens", "engine_hit_rate": "engine_cached_tokens", "gain": "gain_tokens"}
    for figures in (stats, *stats["tiers"].values()):
        figures |= {rate: figures[count] / prompt_tokens for rate, count in rates.items() if count in figures}
    for figures in stats.get("tenants", {}).values():
        figures["hit_rate"] = figures.get("matched_tokens", 0) / (figures.get("prompt_tokens") or 1)
    engine = parts[0]["engine"]
    by_tenant = [part.get("tenant_ttft_ms", {}) for part in parts]
    if tenants := dict.fromkeys(name for own in by_tenant for name in own):
        stats["tenant_ttft_ms"] = {
            name: latency([own[name] for own in by_tenant if name in own]) for name in tenants
        }
    return stats | {
        "mode": parts[0]["mode"],
        "replicas": len(parts),
        "uptime_s": max(part["uptime_s"] for part in parts),
        "engine": {
            key: engine[key] for key in engine if all(p["engine"].get(key) == engine[key] for p in parts)
        },
        "ttft_ms": {kind: latency([part["ttft_ms"][kind] for part in parts]) for kind in parts[0]["ttft_ms"]},
    }


def latency(parts: list[JsonObject]) -> JsonObject:
    """Merges latencies. Percentiles do not add up, so they are read off the summed histogram."""
    parts = [part for part in parts if part["count"]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    summed = _summed([{key: part[key] for key in ("count", "sum", "at_most")} for part in parts])
    for percent in (50, 90, 99):
        wanted, low_ms, below = summed["count"] * percent / 100, 0.0, 0
        for bound, count in summed["at_most"].items():
            if count >= wanted:
                low_ms += (float(bound) - low_ms) * (wanted - below) / (count - below)
                break
            low_ms, below = float(bound), count
        summed[f"p{percent}"] = low_ms
    return summed


def _summed(parts: list[JsonObject]) -> JsonObject:
    """Adds up the numbers under each key, at any depth. Of other values, any replica's trouble wins."""
    summed: JsonObject = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        values = [part[key] for part in parts if part.get(key) is not None]
        if not values:
            summed[key] = None
        elif all(isinstance(value, dict) for value in values):
            summed[key] = _summed(values)
        elif all(type(value) in (int, float) for value in values):
            summed[key] = sum(values)
        else:
            summed[key] = next((value for value in values if value != "ok"), "ok")
    return summed
