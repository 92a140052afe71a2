"""Target: `PrefillAdder.add_one_req` and `add_chunked_req`, which decide how much of a prompt a batch
computes.

Reason: a model with windows or states leaves a resume point only where a chunk of its prefill ends. So that a
breakpoint or a fork hits at its first reuse, a chunk is made to end there.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.cache import points
from radixkv.engine.scheduler.port import resumed_blocks

_MOVED = "sglang.srt.managers.scheduler_components.prefill_admission"  # in 1.0
_ADMISSION = _MOVED if find_spec(_MOVED) else "sglang.srt.managers.schedule_policy"
ADDER = f"{_ADMISSION}.PrefillAdder"


def _add_up_to_next_point(add: Callable[[], object], adder: Any, req: Any, done_blocks: int) -> object:
    layout, budget = req.radixkv.layout, adder.rem_chunk_tokens
    depth = points.next_to_take(req, done_blocks)
    if depth is None or budget is None:
        return add()
    # With a lookahead, the tree takes a block only together with the token after it.
    end = (depth + layout.lookahead_tokens) * layout.block_tokens
    tokens = end - done_blocks * layout.block_tokens
    if tokens >= budget or end >= len(req.full_untruncated_fill_ids):
        return add()
    adder.rem_chunk_tokens, batch_size = tokens, len(adder.can_run_list)
    result = add()
    # A batch can hold only one unfinished prompt, so it ends with this one.
    adder.rem_chunk_tokens = 0 if len(adder.can_run_list) > batch_size else budget
    return result


def _has_points(adder: Any, req: Any) -> bool:
    return adder.tree_cache.manager.index.has_points and not req.skip_radix_cache_insert


@plugin_hook(f"{ADDER}.add_one_req", HookType.AROUND)
def _first_chunk(add: Callable[..., object], adder: Any, req: Any, *args: object, **kwargs: object) -> object:
    if not _has_points(adder, req):
        return add(adder, req, *args, **kwargs)
    done_blocks = resumed_blocks(adder.tree_cache.tree_core, req)
    if kwargs.get("has_chunked_req") or adder.new_chunked_req is not None:
        if points.next_to_take(req, done_blocks) is not None:  # it waits until it can pause there
            return import_module(_ADMISSION).AddReqResult.OTHER
        return add(adder, req, *args, **kwargs)
    return _add_up_to_next_point(lambda: add(adder, req, *args, **kwargs), adder, req, done_blocks)


@plugin_hook(f"{ADDER}.add_chunked_req", HookType.AROUND)
def _later_chunk(add: Callable[..., object], adder: Any, req: Any, *args: object, **kwargs: object) -> object:
    if not _has_points(adder, req):
        return add(adder, req, *args, **kwargs)
    done_blocks = req.prefix_len // req.radixkv.layout.block_tokens
    return _add_up_to_next_point(lambda: add(adder, req, *args, **kwargs), adder, req, done_blocks)
