"""The entry point that SGLang calls in each of its processes."""

import os

_ALWAYS = ("loopback", "hidden_keys", "hub_mirror", "shutdown_wait")
_OBSERVING = ("scheduler_events", "host_sizing", "request_dispatch")
_CACHING = (
    "scheduler_queue",
    "resume_points",
    "weight_updates",
    "media_identity",
    "prompt_warming",
)
_PATCHES = {"shadow": _ALWAYS + _OBSERVING, "prod": _ALWAYS + _OBSERVING + _CACHING}


def register() -> None:
    # Installing radixkv must not change a server that was started without our launcher.
    if "RADIXKV_RUNTIME" not in os.environ:
        return
    import radixkv_patches

    from radixkv.config import roles, runtime
    from radixkv.config.flags import orders_queue
    from radixkv.core import packing
    from radixkv.engine import cpu, cuda

    settings = runtime.settings()
    mode = settings.kv_cache.mode
    cpu.install()
    if not cuda.has_gpu():
        radixkv_patches.apply("cpu_sampling", "cpu_synchronize")
        flags = runtime.flags()
        if flags.get("speculative-algorithm"):
            radixkv_patches.apply("cpu_speculation")
        if flags.get("enable-dp-attention") or flags.get("attn-dp-size"):
            radixkv_patches.apply("cpu_data_parallel")
    radixkv_patches.apply(*_PATCHES.get(mode, _ALWAYS))
    if mode in _PATCHES or settings.tenants:
        radixkv_patches.apply("grammar_masks")
    if orders_queue(settings):
        radixkv_patches.apply("queue_order")
    if settings.metered or settings.semantic_cache.mode != "off":
        radixkv_patches.apply("request_dispatch")
    if role := roles.role(settings):
        radixkv_patches.apply("disagg_pairing", *([] if cuda.has_gpu() else ["cpu_transfer"]))
        if mode == "prod":
            radixkv_patches.apply("disagg_transfer", *(["disagg_decode"] if role == "decode" else []))
    if mode == "prod" and packing.is_on(settings.kv_cache):
        radixkv_patches.apply("packed_pools")
    if packing.is_scored(settings.kv_cache):
        radixkv_patches.apply("quality_score")
    if "RADIXKV_TIMING_FILE" in os.environ:
        radixkv_patches.apply("cache_timing")
    if mode == "prod":
        from sglang.srt.mem_cache.registry import register_radix_cache_backend

        from radixkv.engine.scheduler import factory

        register_radix_cache_backend("radixkv", factory.build)
