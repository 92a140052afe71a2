"""Target: `TokenizerManager._validate_one_request` and `_dispatch_to_scheduler`.

Reason: SGLang reads a request's partner from its body, where any client can name one, and some of its APIs
have no such fields.
"""

from collections.abc import Callable, Sequence

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.plugins.hook_registry import HookRegistry, HookType, plugin_hook

from radixkv.engine.http import dispatch, pairing

_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"


@plugin_hook(f"{_MANAGER}._validate_one_request", HookType.BEFORE)
def _validate(
    manager: TokenizerManager,
    obj: GenerateReqInput,
    input_ids: Sequence[int] | None,
    *args: object,
    **kwargs: object,
) -> None:
    pairing.current.check(obj, len(input_ids or ()))


@plugin_hook(f"{_MANAGER}._dispatch_to_scheduler", HookType.BEFORE)
def _dispatch(manager: TokenizerManager, message: object, *args: object, **kwargs: object) -> None:
    for request in dispatch.generate_requests(message):
        pairing.current.assign(request)


def _shares_a_room(original: Callable[..., bool], manager: TokenizerManager, obj: GenerateReqInput) -> bool:
    return original(manager, obj) and not pairing.current.gives_rooms()


# 1.0 refuses `n` above 1, because its samples would share a room. Ours do not.
if hasattr(TokenizerManager, "_shares_kv_handshake_room"):
    HookRegistry.register(f"{_MANAGER}._shares_kv_handshake_room", _shares_a_room, HookType.AROUND)
