"""Target: the forward pass, the host copies and the disk reads. Only for `bench serve --modelled-gpu`.

Reason: on a CPU the model dwarfs every copy. Here each takes the time that it would on a modelled GPU, by the
same rules under HiCache and radixkv. Attention is skipped, so the answers mean nothing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.cpu import modelled
from radixkv.engine.cpu.modelled import clock
from radixkv.policy.cost import RestoreCost

if TYPE_CHECKING:
    from prometheus_client import Counter

_COPIES = "sglang.srt.mem_cache.l2_transfer.L2TransferEngine"
_POLL_S = 0.0005

_gpu = modelled.Gpu(float(os.environ[modelled.VARIABLE]))
_disk_lock = threading.Lock()
_disk_free_s = 0.0

# The stand-in's longest read would otherwise pass for a small one, which shows only latency.
RestoreCost.SMALL_READ_BYTES = round(RestoreCost.SMALL_READ_BYTES / _gpu.bytes_each)


@cache
def _spent_ms() -> "Counter":
    """Imported late, since SGLang must first point the library at its processes' shared folder."""
    from prometheus_client import Counter

    return Counter(modelled.METRIC, "The modelled GPU's time.", ["mode"])


@plugin_hook("radixkv.engine.cpu.attention.attend", HookType.REPLACE)
def _skip_attention(query: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return query


@plugin_hook("torch.nn.functional.linear", HookType.AROUND)
def _linear(
    original: Callable[..., torch.Tensor], rows: torch.Tensor, weight: torch.Tensor, bias: None = None
) -> torch.Tensor:
    """Most CPUs multiply in bfloat16 so slowly that even this model would outlast the modelled one."""
    return original(rows.float(), weight.float(), bias).to(rows.dtype)


@plugin_hook("sglang.srt.model_executor.model_runner.ModelRunner.forward", HookType.AROUND)
def _forward(original: Callable[..., object], runner: object, batch: Any, *args: object, **kw: object) -> Any:
    """A load from host memory goes layer by layer beside the pass, so the longer of the two counts."""
    if batch.forward_mode.is_extend():
        extents = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
        work = clock.working(_gpu.prefill_s(extents), "prefill")
    else:
        work = clock.working(_gpu.decode_s(batch.seq_lens.tolist()), "decode")
    with work:
        result = original(runner, batch, *args, **kw)
    while clock.spent_s:
        cause, seconds = clock.spent_s.popitem()
        _spent_ms().labels(cause).inc(1000 * seconds * modelled.SPEED)
    return result


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.on_idle", HookType.AFTER)
def _idle(*args: object, **kwargs: object) -> None:
    time.sleep(_POLL_S)  # a scheduler that waits for the disk would otherwise spin
    clock.end_idleness()


def _copy(direction: str, engine: object, transfers: list[Any], *args: object, **kwargs: object) -> None:
    """Books the link. The streams of one direction share it."""
    size_bytes = sum(len(each.host_indices) * each.host_pool.size_per_token for each in transfers)
    streams = [stream for name, stream in vars(engine).items() if name.endswith(f"{direction}_stream")]
    free_s = max(clock.now_s(), *(stream.due_s for stream in streams))
    for stream in streams:
        stream.due_s = free_s + _gpu.transfer_s(size_bytes, modelled.PCIE_BYTES_PER_S)


for _direction in ("device_to_host", "host_to_device"):
    plugin_hook(f"{_COPIES}.submit_{_direction}", HookType.BEFORE)(partial(_copy, _direction))


@contextmanager
def _reading(size_bytes: int) -> Iterator[None]:
    """Lasts until the disk, which all threads share, would have read these bytes."""
    global _disk_free_s
    with _disk_lock:
        seconds = _gpu.transfer_s(size_bytes, modelled.DISK_BYTES_PER_S)
        _disk_free_s = done_s = max(_disk_free_s, time.monotonic()) + seconds
    yield
    time.sleep(max(0.0, done_s - time.monotonic()))


@plugin_hook("radixkv.store.calls.Calls.run", HookType.AROUND)
def _our_read(original: Callable[..., None], calls: Any) -> None:
    if calls.kind != "read":
        return original(calls)
    with _reading(calls.size_bytes):
        return original(calls)


@plugin_hook("sglang.srt.mem_cache.hicache_storage.HiCacheFile.batch_get", HookType.AROUND)
def _stock_read(
    original: Callable[..., object], store: object, keys: list[str], pages: list[torch.Tensor]
) -> object:
    with _reading(sum(page.nbytes for page in pages)):
        return original(store, keys, pages)
