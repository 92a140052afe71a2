"""Describes a replica for its trace, so that `plan` needs nothing else."""

from msgspec.structs import replace

from radixkv.config import Settings, conflicts, disk
from radixkv.config.flags import as_switch, canonical
from radixkv.config.memory import memory_limit
from radixkv.config.parallel import Parallelism
from radixkv.core import messages, packing
from radixkv.core.layout import Part
from radixkv.policy.cost import PrefillCost
from radixkv.traces.engine import POOL_FLAG, TYPICAL_TOKENS, EngineProfile

# The rest is for the engine's processes, the page cache and other files.
_MEMORY_SHARE, _DISK_SHARE = 0.7, 0.9


def at_start(settings: Settings, engine: messages.Started) -> EngineProfile:
    """All but the speeds."""
    cache, flags = settings.kv_cache, {canonical(name): value for name, value in settings.sglang.items()}
    in_prod = settings.model_copy(update={"kv_cache": cache.model_copy(update={"mode": "prod"})})
    room = {
        "host-memory": memory_limit().size_bytes * _MEMORY_SHARE,
        "nvme": disk.room_bytes(cache.nvme.path) * _DISK_SHARE,
    }
    sizes = EngineProfile.of(
        settings.model,
        engine.layout,
        tp_size=engine.ranks,
        groups=engine.groups,
        gpu_tokens=engine.gpu_tokens * engine.groups,
    )
    return replace(
        sizes,
        int8_parts=int8_parts(engine),
        compression=cache.compression,
        room_bytes={tier: max(int(size * Parallelism.of(flags).nodes), 1) for tier, size in room.items()},
        flags=tuple(
            name
            for name, value in flags.items()
            if value is not None
            and (
                name == POOL_FLAG or conflicts.reason(name, as_switch(value) is not False and value, in_prod)
            )
        ),
    )


def int8_parts(engine: messages.Started) -> tuple[Part, ...]:
    """The parts as int8 would store them; none if the KV's type or the server's page size rules it out."""
    return engine.layout.packed or (
        () if packing.obstacle(2, engine.layout.block_tokens) else engine.int8_parts
    )


def with_speeds(
    profile: EngineProfile, prefill: PrefillCost, decode_tokens_per_s: float | None
) -> EngineProfile:
    seconds = prefill.seconds(TYPICAL_TOKENS)
    deeper_s = (prefill.seconds(1, after=1) or 0.0) - (prefill.seconds(1) or 0.0)
    return replace(
        profile,
        prefill_tokens_per_s=TYPICAL_TOKENS / seconds if seconds else None,
        attention_s=min(max(deeper_s, 0.0), 1.0),
        decode_tokens_per_s=decode_tokens_per_s,
    )
