"""Target: a decode replica's queues, and its choice of the next batch.

Reason: SGLang's decode loop runs no prefill at all, so even a prompt that the replica holds would need a
prefill replica for its last tokens. Here a request with no partner takes the ordinary path, restores
included. A paired request bypasses that path, so the cache and the log are told of it here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType, plugin_hook

from radixkv.engine.scheduler import transfer, worker
from radixkv.engine.scheduler.worker import Worker

_PACKAGE = "sglang.srt.disaggregation"
_LOOP = f"{_PACKAGE}.decode.SchedulerDisaggregationDecodeMixin"
# In 1.0 a request belongs to one list and must be moved. 0.5 has plain lists.
_LISTS = "sglang.srt.managers.scheduler_components.request_list"
_lists: Any = import_module(_LISTS) if find_spec(_LISTS) else None


def _enqueue(scheduler: Any, reqs: list[Any]) -> None:
    if _lists:
        _lists.move(reqs, scheduler.waiting_queue)
    else:
        scheduler.waiting_queue.extend(reqs)


@contextmanager
def _set_aside(scheduler: Any, reqs: list[Any]) -> Iterator[None]:
    if _lists:
        _lists.move(reqs, _lists.IndexedReqList(scheduler.waiting_queue.kind))
    elif aside := set(reqs):
        scheduler.waiting_queue = [req for req in scheduler.waiting_queue if req not in aside]
    yield
    _enqueue(scheduler, reqs)


@plugin_hook(f"{_PACKAGE}.decode.DecodePreallocQueue.add", HookType.AROUND)
def _arrive(
    add: Callable[..., object], queue: Any, req: Any, is_retracted: bool = False, **options: Any
) -> Any:
    # SGLang keeps a copy of a preempted request's KV, however it was first computed.
    alone = req.bootstrap_host is None and not is_retracted
    queue.scheduler.tree_cache.arrive(req, restore=alone)
    if not alone:
        transfer.paired.add(req)
        return add(queue, req, is_retracted=is_retracted, **options)
    req.time_stats.set_wait_queue_entry_time()
    return _enqueue(queue.scheduler, [req])


@plugin_hook(f"{_LOOP}.process_decode_queue", HookType.AROUND)
def _admit(process: Callable[..., object], scheduler: Any, *args: object, **kwargs: object) -> Any:
    """A pair must not take the pages that a prompt's next chunk needs: each would wait for the other."""
    return scheduler.chunked_req is None and process(scheduler, *args, **kwargs)


@plugin_hook(f"{_LOOP}.get_next_disagg_decode_batch_to_run", HookType.AROUND)
def _next_batch(decode_step: Callable[..., object], scheduler: Any, running_batch: Any) -> Any:
    """Each of the two steps sees only its own kind of request. Those already under way go first."""
    ready = [req for req in scheduler.waiting_queue if req.kv.holds_kv]
    alone = [req for req in scheduler.waiting_queue if not req.kv.holds_kv]
    last = scheduler.last_batch
    mid_prefill = scheduler.chunked_req is not None or (last is not None and last.forward_mode.is_extend())
    # SGLang has only a few slots for copies from host memory, and paired requests take them too.
    cache = scheduler.tree_cache
    no_slot = cache.cache_controller is not None and not cache.has_free_load_back_slot()
    others_first = ready or scheduler.disagg_decode_prealloc_queue.retracted_queue or no_slot
    if mid_prefill or (alone and not others_first):
        with _set_aside(scheduler, alone + ready if others_first else []):
            return scheduler.get_next_batch_to_run(running_batch, last)
    with _set_aside(scheduler, alone):
        return decode_step(scheduler, running_batch)


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.run_batch", HookType.BEFORE)
def wait_for_paired_loads(scheduler: Any, batch: Any, *args: object, **kwargs: object) -> None:
    """Makes a prefill wait for every copy from host memory that is under way.

    A paired request's pages count as on the GPU before their copy has ended, so an unpaired one may match
    them.
    """
    controller = scheduler.tree_cache.cache_controller
    loading = controller is not None and controller.ack_load_queue
    if loading and batch.forward_mode.is_extend() and batch.hicache_consumer_index < 0:
        batch.hicache_consumer_index = controller.layer_done_counter.producer_index


def _release_if_held(release: Callable[..., None], req: Any, *args: object, **kwargs: object) -> None:
    if req.kv.holds_kv:
        release(req, *args, **kwargs)


def _checkpoint_if_held(retirer: Any, req: Any, *, checkpoint: bool) -> Any:
    return (retirer, req), {"checkpoint": checkpoint and req.kv.holds_kv}


# Both releases take any request that is aborted in a decode replica's queue to hold KV.
if _lists:
    _RETIRER = "sglang.srt.managers.scheduler_components.request_retirer.RequestRetirer"
    HookRegistry.register(f"{_RETIRER}.release", _checkpoint_if_held, HookType.BEFORE)
else:
    HookRegistry.register("sglang.srt.managers.scheduler.release_kv_cache", _release_if_held, HookType.AROUND)


@plugin_hook(f"{_PACKAGE}.decode.DecodeTransferQueue._commit_transfer_to_req", HookType.BEFORE)
def _note_tier(queue: Any, entry: Any) -> None:
    counters = queue.metadata_buffers.cached_tokens[entry.metadata_buffer_index]
    entry.req.radixkv.remote_tokens = int(counters[transfer.REMOTE_TOKENS_SLOT])


@plugin_hook(
    f"{_PACKAGE}.decode_schedule_batch_mixin.ScheduleBatchDisaggregationDecodeMixin.process_prebuilt",
    HookType.BEFORE,
)
def _received(batch: Any, *args: object, **kwargs: object) -> None:
    worker.current.observe(Worker.received, batch)
