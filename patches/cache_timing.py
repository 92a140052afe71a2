"""Target: every way from the scheduler into the cache. Applied only for `radixkv bench overhead`.

Reason: the cache's share of the scheduler's CPU time is too small to see from outside. As each request
arrives, a line with the microseconds spent since the last one is added to RADIXKV_TIMING_FILE.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_CACHE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_PARTS = {
    "match": [f"{_SCHEDULER}._prefetch_kvcache", f"{_CACHE}.match_prefix"],
    "evict": [f"{_CACHE}._evict", f"{_CACHE}.evict_host"],
    "insert": [f"{_CACHE}.checkpoint"],
    "poll": [f"{_SCHEDULER}._process_hicache_events"],
    "report": [
        "radixkv.engine.scheduler.worker.Worker.observe",
        "radixkv.engine.scheduler.worker.Worker.run_command",
    ],
    "copy": [
        "sglang.srt.managers.cache_controller.HiCacheController.start_writing",
        "radixkv.engine.cpu.streams.Stream.run_until",
    ],
}

_spent_us: Counter[str] = Counter()
_open: list[str] = []


def _timed(part: str, original: Callable[..., object], *args: object, **kwargs: object) -> Any:
    _open.append(part)
    started_ns = time.thread_time_ns()
    try:
        return original(*args, **kwargs)
    finally:
        spent_us = (time.thread_time_ns() - started_ns) // 1000
        _spent_us[_open.pop()] += spent_us
        if _open:
            _spent_us[_open[-1]] -= spent_us


for _part, _targets in _PARTS.items():
    for _target in _targets:
        plugin_hook(_target, HookType.AROUND)(partial(_timed, _part))


@plugin_hook(f"{_SCHEDULER}.handle_generate_request", HookType.BEFORE)
def _note(*args: object, **kwargs: object) -> None:
    with open(os.environ["RADIXKV_TIMING_FILE"], "ab") as file:
        file.write(orjson.dumps(_spent_us, option=orjson.OPT_APPEND_NEWLINE))
    _spent_us.clear()
