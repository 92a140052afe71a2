"""The SGLang flags that cannot work in each mode, and why. Each table maps a flag's pattern to a reason."""

from fnmatch import fnmatchcase

from radixkv.config import Settings, roles
from radixkv.config.tenants import WRITING_FLAGS


def _because(reason: str, patterns: str) -> dict[str, str]:
    return dict.fromkeys(patterns.split(), reason)


_ALWAYS = {
    **_because("set 'model' at the top level instead", "model-path"),
    **_because("set it at the top level instead", "host port"),
    **_because("a second file's flags could not be checked; put them under 'sglang'", "config"),
    **_because("it starts no server", "help"),
}
_OFF = _because("it turns on a cache", "enable-hierarchical-cache enable-lmcache enable-flexkv")
_OTHER_FRONT_ENDS = {
    **_because("one HTTP process keeps the log, the stats and the ledger", "tokenizer-worker-num"),
    **_because(
        "its requests would skip radixkv's HTTP code",
        "grpc-mode smg-grpc-mode grpc-port sidecar use-ray encoder-only",
    ),
}
_TENANTS = {
    **_because("embedding requests cannot carry their tenant to the cache", "is-embedding"),
    **_because(
        "that cache is not known to keep tenants apart",
        "*lmcache* *flexkv* *external-linker* radix-cache-backend",
    ),
    **_because(
        "sessions are not kept apart by tenant", "enable-session-radix-cache enable-streaming-session"
    ),
    **_because("it runs a client's code beside every tenant's KV", "enable-custom-logit-processor"),
}
_MEMORY_ONLY = _because("it would write that tenant's KV or prompts to disk", " ".join(WRITING_FLAGS))
_OBSERVED = {
    **_OTHER_FRONT_ENDS,
    **_because("only the first of its draft pools reaches host memory", "enable-multi-layer-eagle"),
    **_because("its draft runs in another server, out of the cache's reach", "decoupled-spec-*"),
    **_because("its ranks run out of step, which the cache does not support", "dwdp-size"),
    **_because("a replica keeps one role", "enable-pd-role-switch enable-pdmux"),
}
_SHADOW = _OBSERVED | _because("disaggregation needs mode prod or stock", "disaggregation-*")
_PROD = {
    **_OBSERVED,
    **_because(
        "radixkv runs a decode replica's host memory",
        "disaggregation-decode-enable-offload-kvcache disaggregation-decode-host-receive-threshold"
        " disaggregation-decode-retraction-backup",
    ),
    **_because("radixkv runs the lower tiers; set 'kv-cache.tiers'", "enable-hierarchical-cache hicache-*"),
    **_because("radixkv decides what goes; set 'kv-cache.eviction'", "radix-* enable-session-radix-cache"),
    **_because("set 'kv-cache.mode: off' instead", "disable-radix-cache prefill-only-disable-kv-cache"),
    **_because(
        "it is another KV cache",
        "*lmcache* *flexkv* *external-linker* enable-linker-* *hisparse* hierarchical-sparse-*",
    ),
    **_because(
        "the tiers do not know that layout of the GPU pool",
        "enable-page-major-kv-layout enable-unified-memory enable-kv-cache-sharding",
    ),
    **_because("it keeps KV outside the cache's tree", "enable-streaming-session enable-mis"),
    **_because("a client's hash could name another image's KV", "trust-mm-content-hashes"),
    **_because("diffusion language models are not supported", "dllm-algorithm"),
}
_DISAGGREGATED = _because(
    "a prefill or decode replica must be one group of tensor-parallel ranks",
    "dp-size attn-dp-size enable-dp-attention pp-size attn-cp-size dcp-size enable-prefill-cp",
)
_DECODE = _because("a decode replica cannot preempt by priority", "enable-priority-scheduling")
_COMPRESSED = _because("such KV already takes 8 bits or fewer; keep one of the two", "kv-cache-dtype")
_SCORED = {
    **_because("no one replica has both the prompt's KV and the answer", "disaggregation-mode"),
    **_because("a cold prefill could run just as the engine is put to sleep", "enable-memory-saver"),
}
_COUNTS = "dp-size attn-dp-size dwdp-size pp-size attn-cp-size dcp-size tokenizer-worker-num"
# Values with which a flag asks for nothing, so that a deployment template may spell them out.
_IDLE = dict.fromkeys(_COUNTS.split(), "1") | {"disaggregation-mode": "null", "decoupled-spec-role": "null"}

BY_MODE = {"off": _OFF, "stock": {}, "shadow": _SHADOW, "prod": _PROD}
# Each of these starts another front end, as a flag would.
VARIABLES = ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT")


def reason(name: str, value: object, settings: Settings) -> str | None:
    """Why the flag is refused, starting with when."""
    mode = settings.kv_cache.mode
    if name in _ALWAYS:
        return f"in mode {mode}: {_ALWAYS[name]}"
    if value is False or str(value) == _IDLE.get(name):
        return None
    tables = {f"in mode {mode}": BY_MODE[mode]}
    if mode == "prod" and roles.role(settings):
        tables["with disaggregation"] = _DISAGGREGATED
    if mode == "prod" and roles.role(settings) == "decode":
        tables["on a decode replica"] = _DECODE
    if mode in ("shadow", "prod") and settings.kv_cache.compression != "none" and "fp" in str(value).lower():
        tables["with kv-cache.compression"] = _COMPRESSED
    if mode == "prod" and settings.kv_cache.compression != "none" and settings.kv_cache.quality_sample:
        tables["with kv-cache.quality-sample"] = _SCORED
    if settings.tenants:
        tables["with tenants"] = _OTHER_FRONT_ENDS | _TENANTS
    if settings.prices:
        tables["with prices"] = _OTHER_FRONT_ENDS
    if any(tenant.memory_only for tenant in settings.tenants.values()):
        tables["with a memory-only tenant"] = _MEMORY_ONLY
    if settings.semantic_cache.mode != "off":
        tables["with the semantic cache"] = _OTHER_FRONT_ENDS
    for when, table in tables.items():
        for pattern, why in table.items():
            if fnmatchcase(name, pattern):
                return f"{when}: {why}"
    return None
