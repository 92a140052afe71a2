"""Target: the scheduler's `shortest-prefill-first` policy, `PrefillAdder`, and where requests come and go.

Reason: SGLang has no seam for another order. Its own knows neither tenants nor our stores, matches every
waiting request in every pass, and in 0.5.23 can starve a long prompt.
"""

from importlib.util import find_spec
from typing import Any

from radixkv_patches.resume_points import ADDER
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.scheduler.queue import QueueOrder

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
if find_spec("sglang.srt.managers.schedule_policies"):  # 1.0
    _POLICY = "sglang.srt.managers.schedule_policies.planner.SchedulePlanner"
    _CHUNK_LIMIT = f"{_POLICY}.chunked_req_limit"
else:
    _POLICY = "sglang.srt.managers.schedule_policy.SchedulePolicy"
    _CHUNK_LIMIT = f"{_POLICY}.shortest_prefill_chunk_limit"

_order: QueueOrder


@plugin_hook(f"{_SCHEDULER}.__init__", HookType.AFTER)
def _started(_: None, scheduler: Any, *args: object, **kwargs: object) -> None:
    global _order
    _order = QueueOrder(scheduler)


@plugin_hook(f"{_SCHEDULER}._add_request_to_queue", HookType.AFTER)
def _arrived(_: None, scheduler: object, req: object, *args: object, **kwargs: object) -> None:
    _order.arrived(req)


@plugin_hook(f"{_SCHEDULER}.run_batch", HookType.BEFORE)
def _running(scheduler: object, batch: Any, *args: object, **kwargs: object) -> None:
    if batch.forward_mode.is_extend():
        _order.prefilling(batch)


@plugin_hook("sglang.srt.mem_cache.common.release_kv_cache", HookType.BEFORE)
def _released(req: object, *args: object, **kwargs: object) -> None:
    _order.released(req)


@plugin_hook(f"{_POLICY}.calc_priority", HookType.REPLACE)
def _sort(policy: object, waiting: Any, *args: object, **kwargs: object) -> object:
    ordered = _order.ordered(waiting)
    if isinstance(waiting, list):  # 0.5 sorts in place
        waiting[:] = ordered
    return ordered


@plugin_hook(f"{ADDER}.__init__", HookType.AFTER)
def _size_batch(_: None, adder: Any, *args: object, **kwargs: object) -> None:
    if adder.rem_chunk_tokens:
        adder.rem_chunk_tokens = _order.batch_tokens(adder.rem_chunk_tokens)


@plugin_hook(_CHUNK_LIMIT, HookType.REPLACE)
def _limit(
    policy: object, req: object, waiting: object, budget: int, *args: object, **kwargs: object
) -> int | None:
    return _order.half_done_tokens(req, budget)
