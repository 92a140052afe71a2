"""Target: `TokenizerManager.generate_request`, `_dispatch_to_scheduler` and `_wait_one_response`.

Reason: every generating route passes through them, and only there can an HTTP request be tied to the
scheduler requests that it becomes, and to their outputs.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.http import dispatch

_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"


@plugin_hook(f"{_MANAGER}.generate_request", HookType.AROUND)
def _generate(
    original: Callable[..., AsyncGenerator],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    *args: object,
    **kwargs: object,
) -> AsyncIterator[object]:
    return dispatch.current.generating(original(manager, obj, *args, **kwargs), manager, obj)


@plugin_hook(f"{_MANAGER}._dispatch_to_scheduler", HookType.BEFORE)
def _dispatch(manager: TokenizerManager, message: object, *args: object, **kwargs: object) -> None:
    dispatch.current.dispatching(message)


@plugin_hook(f"{_MANAGER}._wait_one_response", HookType.AFTER)
def _wait(
    outputs: dispatch.Outputs,
    manager: TokenizerManager,
    obj: GenerateReqInput,
    *args: object,
    **kwargs: object,
) -> dispatch.Outputs:
    return dispatch.current.counted(outputs, obj.rid)
