"""Whether the tiers' sizes fit each other and this machine."""

from radixkv.config import ConfigError, Settings, Size, disk
from radixkv.config.flags import Flags
from radixkv.config.geometry import STAGING_RATIO
from radixkv.config.size import format_bytes
from radixkv.launch.memory import memory_limit


def check(settings: Settings, flags: Flags, on_cpu: bool, token_bytes: int | None) -> None:
    """Without `token_bytes`, checks only what needs no conversion between bytes and tokens."""
    cache = settings.kv_cache
    if cache.mode not in ("shadow", "prod"):
        return
    given = {"gpu": cache.gpu.size, "host-memory": cache.host_memory.size, "nvme": cache.nvme.size}
    sizes = {tier: size for tier, size in given.items() if size is not None and tier in cache.tiers}
    if (
        cache.mode == "prod"
        and str(flags.get("max-total-tokens")).isdecimal()
        and int(flags["max-total-tokens"])
    ):
        sizes.setdefault("gpu", Size(amount=int(flags["max-total-tokens"]), unit="tokens"))

    for tier, size in sizes.items():
        if (size.unit == "tokens" or token_bytes) and size.tokens(token_bytes or 1) < cache.block_size:
            raise _error(tier, f"{size} is less than one block of {cache.block_size} tokens")
    if "gpu" in sizes and "host-memory" in sizes:
        _check_host_exceeds_gpu(sizes["gpu"], sizes["host-memory"], token_bytes)
    if token_bytes:
        _check_shares(settings, {tier: size.tokens(token_bytes) for tier, size in sizes.items()}, token_bytes)
    # Shadow allocates nothing, so it may ask about hardware that has not been bought yet.
    if cache.mode == "shadow":
        return

    known = {tier: size.bytes(token_bytes or 0) for tier, size in sizes.items()}
    in_memory = {
        tier: known.get(tier, 0) for tier in (("gpu", "host-memory") if on_cpu else ("host-memory",))
    }
    if len(cache.tiers) > 1 and "host-memory" not in cache.tiers:
        in_memory["gpu"] = in_memory.get("gpu", 0) + int(known.get("gpu", 0) * STAGING_RATIO)
    limit = memory_limit()
    if (needed_bytes := sum(in_memory.values())) >= limit.size_bytes:
        raise _error(
            max(in_memory, key=lambda tier: in_memory[tier]),
            f"the cache needs {format_bytes(needed_bytes)} of memory,"
            f" and {limit.holder} has {format_bytes(limit.size_bytes)} in all",
        )
    if "nvme" in known and known["nvme"] > (room_bytes := disk.room_bytes(cache.nvme.path)):
        raise _error(
            "nvme",
            f"{format_bytes(known['nvme'])} does not fit: the disk under {cache.nvme.path}"
            f" has room for {format_bytes(room_bytes)}",
        )


def _check_shares(settings: Settings, tier_tokens: dict[str, int], token_bytes: int) -> None:
    """Sizes in one unit were compared when the file was read."""
    left = dict(tier_tokens)
    block = settings.kv_cache.block_size
    rate = f"at {token_bytes:,} bytes per token"
    for namespace, limits in settings.namespaces.items():
        name = next(name for name, tenant in settings.tenants.items() if tenant.namespace == namespace)
        for tier, quota in limits.quota.items():
            if quota.tokens(token_bytes) < block:
                cause = f"{quota} is less than one block of {block} tokens, {rate}"
                raise ConfigError(cause, f"tenants.{name}.quota.{tier}")
        for tier, share in limits.reserved.items():
            tokens, key = share.tokens(token_bytes), f"tenants.{name}.reserved.{tier}"
            if tier in limits.quota and tokens > limits.quota[tier].tokens(token_bytes):
                raise ConfigError(f"{share} is more than the quota of {limits.quota[tier]}, {rate}", key)
            if tier in left:
                left[tier] -= tokens
                if left[tier] < 0:
                    cause = f"the reserved shares add up to more than the tier's {tier_tokens[tier]:,} tokens"
                    raise ConfigError(f"{cause}, {rate}", key)


def _check_host_exceeds_gpu(gpu: Size, host: Size, token_bytes: int | None) -> None:
    if (gpu.unit == host.unit or token_bytes) and host.bytes(token_bytes or 1) <= gpu.bytes(token_bytes or 1):
        rate = f" at {token_bytes:,} bytes per token" if gpu.unit != host.unit else ""
        raise _error(
            "host-memory", f"{host} must exceed the GPU pool's {gpu}{rate}, since it repeats that pool"
        )


def _error(tier: str, cause: str) -> ConfigError:
    return ConfigError(cause, f"kv-cache.{tier}.size")
