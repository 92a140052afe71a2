"""Target: `Scheduler` and `release_kv_cache`.

Reason: the scheduler has no callbacks for start-up, prefill, the end of a request, a flush or commands.
Watching it from outside also lets shadow mode leave the engine's cache exactly as it is.
"""

import time
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.core.commands import RPC_METHOD
from radixkv.engine.scheduler import worker
from radixkv.engine.scheduler.worker import Worker

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


@plugin_hook(f"{_SCHEDULER}.__init__", HookType.AFTER)
def _started(_: None, scheduler: Any, *args: object, **kwargs: object) -> None:
    worker.attach(scheduler)


@plugin_hook(f"{_SCHEDULER}.run_batch", HookType.AROUND)
def _run_batch(
    original: Callable[..., object], scheduler: Any, batch: Any, *args: object, **kwargs: object
) -> Any:
    started_s = time.monotonic()
    result = original(scheduler, batch, *args, **kwargs)
    if batch.forward_mode.is_extend():
        worker.current.observe(Worker.prefill_launched, batch, started_s)  # a GPU is busy by now
    return result


@plugin_hook(f"{_SCHEDULER}.process_batch_result", HookType.AFTER)
def _batch_ended(_: None, scheduler: Any, batch: Any, *args: object, **kwargs: object) -> None:
    if batch.forward_mode.is_extend():
        worker.current.observe(Worker.prefill_ended)


@plugin_hook("sglang.srt.mem_cache.common.release_kv_cache", HookType.AROUND)
def _release(original: Callable[..., None], req: Any, *args: object, **kwargs: object) -> None:
    original(req, *args, **kwargs)
    worker.current.observe(Worker.released, req)


@plugin_hook(f"{_SCHEDULER}.flush_cache", HookType.AFTER)
def _flushed(succeeded: bool, *args: object, **kwargs: object) -> None:
    if succeeded:
        worker.current.observe(Worker.flushed)


@plugin_hook(f"{_SCHEDULER}.handle_rpc_request", HookType.AROUND)
def _command(original: Callable[..., object], scheduler: Any, request: Any) -> Any:
    if request.method != RPC_METHOD:
        return original(scheduler, request)
    worker.current.run_command(**request.parameters)
    return None


@plugin_hook(f"{_SCHEDULER}.release_host_resources", HookType.BEFORE)
def _stopping(scheduler: Any) -> None:
    worker.current.shut_down()
