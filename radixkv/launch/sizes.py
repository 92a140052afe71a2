"""Whether the tiers' sizes fit each other and this machine.

A size covers the whole replica, and each node holds an equal share of it. The one exception is a GPU pool
in tokens, which is each data-parallel group's, as SGLang's `max-total-tokens` is.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from radixkv.config import ConfigError, Settings, Size, disk
from radixkv.config.flags import Flags
from radixkv.config.geometry import STAGING_RATIO
from radixkv.config.parallel import Parallelism
from radixkv.config.size import format_bytes
from radixkv.core.layout import KvLayout
from radixkv.core.namespaces import check_shares
from radixkv.engine import cuda
from radixkv.launch import checkpoint, memory


class Claim(NamedTuple):
    """Memory that the server needs on this node."""

    key: str  # the setting that changes it
    what: str
    size_bytes: int


def check(
    settings: Settings, flags: Flags, on_cpu: bool, layout: KvLayout | None, model: Path | None = None
) -> None:
    """Raises ConfigError for sizes that cannot work here.

    Without a `layout`, it checks only what needs no conversion between bytes and tokens. Without the
    `model`'s folder, it leaves the weights out.
    """
    cache, parallelism = settings.kv_cache, Parallelism.of(flags)
    sizes = _replica_sizes(settings, flags, parallelism.groups) if cache.mode in ("shadow", "prod") else {}
    each = f" for each of {parallelism.groups} groups" if parallelism.groups > 1 else ""
    token_bytes = {tier: layout.on(tier).token_bytes if layout else 0 for tier in sizes}
    known = {tier: size for tier, size in sizes.items() if layout or size.unit == "tokens"}
    tokens = {tier: size.tokens(token_bytes[tier] or 1) for tier, size in known.items()}
    for tier, size in known.items():
        if tokens[tier] < cache.block_size * parallelism.groups:
            raise _error(tier, f"{size} is less than one block of {cache.block_size} tokens{each}")
    if layout and sizes:
        check_shares(settings, tokens, layout)

    # Shadow allocates no tier, so it may ask about hardware that has not been bought yet.
    local_bytes = {
        tier: size.bytes(token_bytes[tier]) // parallelism.nodes
        for tier, size in sizes.items()
        if cache.mode == "prod"
    }
    if not disk.is_writable(cache.nvme.path):
        local_bytes.pop("nvme", None)  # the server runs without it
    if "nvme" in local_bytes and local_bytes["nvme"] > (room_bytes := disk.room_bytes(cache.nvme.path)):
        share = f", this node's share of {sizes['nvme']}," if parallelism.nodes > 1 else ""
        raise _error(
            "nvme",
            f"{format_bytes(local_bytes['nvme'])}{share} does not fit: the disk under {cache.nvme.path}"
            f" has room for {format_bytes(room_bytes)}",
        )
    pools = _pools(settings, local_bytes, on_cpu)
    _check_memory([pools, *_other_claims(settings, flags, local_bytes, model if on_cpu else None)])
    if not on_cpu:
        _check_numa_nodes(pools, flags)


def group_pool_tokens(size: Size, token_bytes: int, groups: int) -> int:
    """The tokens in each group's GPU pool."""
    return size.amount if size.unit == "tokens" else size.tokens(token_bytes) // groups


def _replica_sizes(settings: Settings, flags: Flags, groups: int) -> dict[str, Size]:
    """The sizes that are known, each for the whole replica."""
    cache = settings.kv_cache
    gpu, tokens = cache.gpu.size, str(flags.get("max-total-tokens"))
    if gpu is None and cache.mode == "prod" and tokens.isdecimal() and int(tokens):
        gpu = Size(amount=int(tokens), unit="tokens")
    if gpu and gpu.unit == "tokens":
        gpu = Size(amount=gpu.amount * groups, unit="tokens")
    given = {"gpu": gpu, "host-memory": cache.host_memory.size, "nvme": cache.nvme.size}
    return {tier: size for tier, size in given.items() if size is not None and tier in cache.tiers}


def _pools(settings: Settings, local_bytes: dict[str, int], on_cpu: bool) -> Claim:
    """The host pool, and on a CPU the engine's own pool too."""
    cache, gpu_bytes = settings.kv_cache, local_bytes.get("gpu", 0)
    if "host-memory" in cache.tiers:
        ratio = cache.host_memory.ratio or 0  # a pool of the default size shrinks to fit
    else:
        ratio = STAGING_RATIO if len(cache.tiers) > 1 else 0
    host_bytes = local_bytes.get("host-memory") or int(gpu_bytes * ratio)
    tier = "host-memory" if local_bytes.get("host-memory") else "gpu"
    return Claim(f"kv-cache.{tier}.size", "the cache", host_bytes + gpu_bytes * on_cpu)


def _other_claims(
    settings: Settings, flags: Flags, local_bytes: dict[str, int], cpu_model: Path | None
) -> list[Claim]:
    parallelism = Parallelism.of(flags)
    processes = parallelism.local_ranks + 2  # with the HTTP process and the detokenizer
    claims = [Claim("", "the engine's processes", processes * memory.PROCESS_BYTES)]
    if cpu_model:
        float_bytes = 4 if str(flags.get("dtype")).lower() in ("float32", "float") else 2
        weights_bytes = checkpoint.weights_bytes(cpu_model, float_bytes) * parallelism.model_copies
        claims.append(Claim("model", "the weights", weights_bytes // parallelism.nodes))
    if "nvme" in local_bytes and memory.is_in_memory(settings.kv_cache.nvme.path):
        claims.append(Claim("kv-cache.nvme.size", "the nvme tier, which is on tmpfs,", local_bytes["nvme"]))
    return claims


def _check_memory(claims: list[Claim]) -> None:
    limit = memory.memory_limit()
    if sum(claim.size_bytes for claim in claims) < limit.size_bytes:
        return
    first, *others = sorted(
        (claim for claim in claims if claim.size_bytes), key=lambda claim: -claim.size_bytes
    )
    verb = "need" if first.what.endswith("s") else "needs"
    needs = [f"{first.what} {verb} {format_bytes(first.size_bytes)} of memory"]
    needs += [f"{claim.what} {format_bytes(claim.size_bytes)}" for claim in others]
    raise ConfigError(
        f"{', '.join(needs)}, and {limit.holder} has {format_bytes(limit.size_bytes)} in all", first.key
    )


def _check_numa_nodes(pools: Claim, flags: Flags) -> None:
    """SGLang binds each rank to its GPU's NUMA node, and the kernel kills a rank that outgrows the node."""
    if "numa-node" in flags or not memory.binds_to_numa_nodes():
        return
    parallelism = Parallelism.of(flags)
    for node, ranks in Counter(map(cuda.numa_node, parallelism.local_gpus)).items():
        limit = None if node is None else memory.numa_limit(node)
        needed_bytes = ranks * (pools.size_bytes // parallelism.local_ranks + memory.PROCESS_BYTES)
        if limit and needed_bytes >= limit.size_bytes:
            raise ConfigError(
                f"SGLang binds {format_bytes(needed_bytes)} of the server's memory to {limit.holder}, which"
                f" has {format_bytes(limit.size_bytes)}; to use every node, set SGLANG_AUTO_NUMA_BIND=0",
                pools.key,
            )


def _error(tier: str, cause: str) -> ConfigError:
    return ConfigError(cause, f"kv-cache.{tier}.size")
