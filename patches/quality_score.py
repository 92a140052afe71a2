"""Target: `TokenizerManager._handle_batch_output`.

Reason: it drops the logprobs that a client did not ask for, and the quality score needs each likeliest token.
"""

from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.engine.http import quality


@plugin_hook("sglang.srt.managers.tokenizer_manager.TokenizerManager._handle_batch_output", HookType.BEFORE)
def _receive(manager: TokenizerManager, outputs: object, *args: object, **kwargs: object) -> None:
    if quality.current is not None:
        quality.current.received(outputs)
