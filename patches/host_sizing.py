"""Target: `auto_size_hicache`, within which SGLang builds its cache.

Reason: it keeps 10 GiB of memory free and a fifth of the rest, even from a size that the operator has set. It
is also the one place that is shown the pools, the draft model's included, before the tree is built.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.scheduler import factory


@plugin_hook("sglang.srt.mem_cache.hicache_auto_size.auto_size_hicache", HookType.AROUND)
def _size(
    stock: Callable[..., AbstractContextManager[None]], params: Any, draft_plan: Any, *, enabled: bool
) -> AbstractContextManager[None]:
    assembly = factory.current = factory.Assembly(params)
    if assembly.settings.mode != "prod":
        return stock(params, draft_plan, enabled=enabled)
    return assembly.sizing_host_pools(draft_plan.device_pools if draft_plan else (), enabled)
