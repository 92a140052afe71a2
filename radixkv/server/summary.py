"""A concluded request, as the log, the metrics and the trace have it."""

from collections import Counter

from radixkv.policy.cost import PrefillCost
from radixkv.server.context import PromptState, RequestContext
from radixkv.telemetry import Decision
from radixkv.traces.request import TraceRequest

# Past the tokens that a chat template puts before every prompt, and within most system prompts.
_FAMILY_TOKENS = 64


def decision(
    ended: RequestContext, shadow: bool, worker: str, bytes_per_token: int, prefill: PrefillCost
) -> Decision:
    tiers: Counter[str] = Counter()
    saved_s: float | None = 0.0
    restore_s, declined = 0.0, False
    for prompt in ended.prompts:
        tiers.update(prompt.tiers)
        seconds = prefill.seconds(prompt.matched_tokens) if prompt.matched_tokens else 0.0
        saved_s = None if seconds is None or saved_s is None else saved_s + seconds
        if prompt.admitted and not shadow:
            restore_s += prompt.admitted.disk_wait_s + prompt.copy_s
            declined |= prompt.admitted.declined
    matched = tiers.total()
    reuse = "would_reuse_prefix" if shadow else "reuse_prefix"
    first_token_s = min((p.first_token_s for p in ended.prompts if p.first_token_s), default=None)
    return Decision(
        stage="semantic_cache" if ended.reused else "prefix_kv_cache",
        action="reuse_answer" if ended.reused else "recompute" if declined else reuse if matched else "miss",
        miss_reason=next((prompt.miss_reason for prompt in ended.prompts if prompt.miss_reason), None),
        request_id=ended.id,
        client_request_id=ended.client_id,
        time=ended.time_s,
        tenant=ended.tenant,
        worker=worker,
        prompt_tokens=ended.reused.prompt_tokens if ended.reused else sum(p.tokens for p in ended.prompts),
        matched_tokens=matched,
        engine_cached_tokens=sum(prompt.engine_cached_tokens for prompt in ended.prompts),
        tiers=dict(+tiers),
        compressed_tokens=sum(prompt.compressed_tokens for prompt in ended.prompts),
        bytes_restored=0 if shadow else (matched - tiers["gpu"]) * bytes_per_token,
        restore_ms=_ms(restore_s),
        ttft_ms=None if first_token_s is None else _ms(first_token_s - ended.started_s),
        prefill_ms_saved=None if saved_s is None else _ms(saved_s),
        semantic=ended.semantic,
    )


def family(ended: RequestContext, block_tokens: int) -> str | None:
    """Names the first prompt's opening. Metrics end up on a disk, so a memory-only request has none."""
    blocks = -(-_FAMILY_TOKENS // block_tokens)
    if ended.memory_only or not ended.prompts or len(ended.prompts[0].ids) < blocks:
        return None
    return f"{int(ended.prompts[0].ids[blocks - 1]) >> 32:08x}"


def traced(prompt: PromptState, now_s: float) -> TraceRequest:
    return TraceRequest(
        time_s=prompt.request.time_s,
        ids=prompt.ids,
        input_tokens=prompt.tokens,
        output_tokens=prompt.output_tokens,
        partial=False,
        output_ids=prompt.output_ids,
        duration_s=now_s - prompt.request.time_s,
        signals=prompt.signals,
        engine_cached_tokens=prompt.engine_cached_tokens,
    )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
