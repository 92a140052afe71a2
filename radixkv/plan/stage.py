"""Reads a server's or a router's stats for what a plan needs: the replicas, and the engine that they run."""

import statistics

import msgspec

from radixkv.config.json_types import JsonObject
from radixkv.traces.engine import EngineProfile


class ReplicaStats(msgspec.Struct):
    mode: str = "off"
    requests: int = 0
    engine: JsonObject | None = None


class StageMember(msgspec.Struct):
    name: str
    kind: str = "radixkv"
    role: str | None = None
    stats: ReplicaStats | None = None  # None if it did not answer


def recording_replicas(stats: JsonObject) -> tuple[dict[str, ReplicaStats], list[str]]:
    """A router's replicas that record a trace, by name, and a note for each that is left out.

    A plain server has none. A decode replica's trace covers the work of its prefill replica.
    """
    members = [m for m in msgspec.convert(stats.get("hosts") or [], list[StageMember]) if m.role != "prefill"]
    replicas = {
        m.name: m.stats
        for m in members
        if m.kind == "radixkv" and m.stats and m.stats.mode in ("prod", "shadow")
    }
    left_out = [member.name for member in members if member.name not in replicas] if replicas else []
    return replicas, [f"{name} is left out: it did not answer, or records no trace." for name in left_out]


def with_recorded(engine: EngineProfile, recorded: list[EngineProfile]) -> EngineProfile:
    """Adds what the replicas' traces say of them, and their stats do not."""
    if not recorded:
        return engine
    first = recorded[0]
    return msgspec.structs.replace(
        engine,
        attention_s=first.attention_s,
        decode_tokens_per_s=first.decode_tokens_per_s,
        int8_parts=first.int8_parts,
        compression=first.compression,
        flags=first.flags,
        room_bytes={
            tier: min(other.room_bytes.get(tier, size) for other in recorded)
            for tier, size in first.room_bytes.items()
        },
    )


def common_engine(engines: list[EngineProfile]) -> EngineProfile:
    """One profile for replicas that are to get the same settings. Raises ValueError if they cannot."""
    first = engines[0]
    if len({(engine.layout(engine.block_size), engine.tp_size, engine.groups) for engine in engines}) > 1:
        raise ValueError("the replicas differ in their model, ranks or block size; plan each at its own URL")
    speeds = [engine.prefill_tokens_per_s for engine in engines if engine.prefill_tokens_per_s]
    pools = [engine.gpu_tokens for engine in engines if engine.gpu_tokens]
    return msgspec.structs.replace(
        first,
        gpu_tokens=min(pools, default=None),
        prefill_tokens_per_s=statistics.mean(speeds) if speeds else None,
    )
