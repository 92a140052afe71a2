"""Target: `TokenizerManager.sigterm_watchdog`.

Reason: it looks for the signal only every five seconds. After the drain it gives the schedulers a fixed time
to exit, and ours first write their hottest blocks.
"""

import asyncio
from collections.abc import Awaitable, Callable

from sglang.srt.managers import tokenizer_manager
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.config import runtime


@plugin_hook("sglang.srt.managers.tokenizer_manager.TokenizerManager.sigterm_watchdog", HookType.AROUND)
async def _stop_promptly(
    original: Callable[..., Awaitable[None]], manager: tokenizer_manager.TokenizerManager
) -> None:
    tokenizer_manager._SCHEDULER_EXIT_TIMEOUT_SECS += runtime.settings().kv_cache.shutdown_timeout_s
    while not manager.gracefully_exit:
        await asyncio.sleep(0.2)
    await original(manager)
