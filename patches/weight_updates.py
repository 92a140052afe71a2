"""Target: the methods of `SchedulerWeightUpdaterManager` that change the weights or put the engine to sleep.

Reason: an update may skip the flush, or fail halfway. Either way, KV from the old weights must not match. And
sleep flushes the cache only to free the GPU, which is no reason to empty a disk or a shared tier.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_SETTLE_TIMEOUT_S = 10.0


# Most updates enter the first. One that writes the weights from outside, as by RDMA, enters only the others.
@plugin_hook(f"{_MANAGER}._observe_weight_load", HookType.BEFORE)
@plugin_hook(f"{_MANAGER}.begin_weight_update", HookType.BEFORE)
@plugin_hook(f"{_MANAGER}.end_weight_update", HookType.BEFORE)
def _weights_change(updater: Any, *args: object, **kwargs: object) -> None:
    updater.scheduler.tree_cache.manager.change_identity()


@plugin_hook(f"{_MANAGER}.release_memory_occupation", HookType.AROUND)
def _sleep(release: Callable[..., object], updater: Any, *args: object, **kwargs: object) -> object:
    cache = updater.scheduler.tree_cache
    cache.manager.settle(_SETTLE_TIMEOUT_S)
    cache.going_to_sleep = True
    try:
        return release(updater, *args, **kwargs)
    finally:
        cache.going_to_sleep = False
