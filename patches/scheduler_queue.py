"""Target: `Scheduler._prefetch_kvcache`, which runs as a request joins the queue, and `run_batch`.

Reason: SGLang passes its cache only tokens there, and only with a storage backend of its own. Ours needs
the request: its time, its adapter, and whom to tell when a restore falls short. Nor does it tell
its cache when a batch has taken its room, which is when the copies for the next batch should start.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("sglang.srt.managers.scheduler.Scheduler._prefetch_kvcache", HookType.REPLACE)
def _arrive(scheduler: Any, req: Any, *args: object, **kwargs: object) -> None:
    scheduler.tree_cache.arrive(req)


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.run_batch", HookType.BEFORE)
def _prefilling(scheduler: Any, batch: Any, *args: object, **kwargs: object) -> None:
    if batch.forward_mode.is_extend():
        scheduler.tree_cache.copy_ahead()
