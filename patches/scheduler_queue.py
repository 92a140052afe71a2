"""Target: `Scheduler._prefetch_kvcache`, which runs as a request joins the queue.

Reason: SGLang passes its cache only tokens there, and only with a storage backend of its own. Ours needs
the request: its time, its adapter, and whom to tell when a restore falls short.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("sglang.srt.managers.scheduler.Scheduler._prefetch_kvcache", HookType.REPLACE)
def _arrive(scheduler: Any, req: Any, *args: object, **kwargs: object) -> None:
    scheduler.tree_cache.arrive(req)
