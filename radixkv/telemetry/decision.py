"""The decision log: one JSON line for each request."""

from dataclasses import dataclass, field
from pathlib import Path

import orjson

from radixkv.config.json_types import JsonObject
from radixkv.telemetry.spool import Spool

ACTIONS = ("reuse_prefix", "would_reuse_prefix", "recompute", "miss", "reuse_answer")
MISS_REASONS = (
    "new",
    "diverged",
    "evicted",
    "expired",
    "corrupt",
    "deadline",
    "no_room",
    "bypassed",
    "no_resume_point",
)


@dataclass(frozen=True, kw_only=True)
class Decision:
    stage: str = "prefix_kv_cache"
    action: str
    miss_reason: str | None = None
    request_id: str
    client_request_id: str | None = None
    time: float  # Unix seconds
    tenant: str | None = None
    worker: str | None = None
    prompt_tokens: int
    matched_tokens: int = 0
    engine_cached_tokens: int = 0
    tiers: dict[str, int] = field(default_factory=dict)  # matched tokens; they sum to matched_tokens
    compressed_tokens: int = 0  # of its context, those whose KV had been compressed, which is lossy
    bytes_restored: int = 0
    restore_ms: float = 0.0
    ttft_ms: float | None = None  # None when the request ended before its first token
    prefill_ms_saved: float | None = None  # None until the prefill speed has been measured
    semantic: JsonObject | None = None  # None unless the semantic cache saw the request


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How far an answer that came from compressed KV agrees with a cold prefill."""

    stage: str = "quality"
    request_id: str
    time: float
    tenant: str | None
    compressed_tokens: int
    scored_tokens: int
    agreed_tokens: int
    agreement: float


class DecisionLog:
    """Writes to a rotating file, or to the server's log. A line that cannot be written is counted."""

    def __init__(self, path: Path | None, *, file_bytes: int = 64 << 20) -> None:
        self._spool = Spool(path, file_bytes=file_bytes, old_files=4, queued_lines=10_000)

    @property
    def dropped(self) -> int:
        return self._spool.dropped

    def write(self, decision: Decision | Quality) -> None:
        options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
        self._spool.put(lambda: orjson.dumps(decision, option=options))

    def close(self, timeout_s: float = 2.0) -> None:
        self._spool.close(timeout_s)
