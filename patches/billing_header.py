"""Target: `OpenAIServingChat._process_messages`, which templates chat, messages and responses requests.

Reason: some clients open the system prompt with a billing line that holds a fresh nonce, after which no
prefix can match. The line is meant for a vendor's gateway, not for the model.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.config import runtime
from radixkv.core.billing_line import drop_billing_line


@plugin_hook(
    "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat._process_messages", HookType.BEFORE
)
def _drop_line(serving: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    first = request.messages[0] if request.messages else None
    if first is None or first.role != "system" or runtime.settings().kv_cache.keep_billing_header:
        return
    if isinstance(first.content, str):
        first.content = drop_billing_line(first.content)
    elif first.content and first.content[0].type == "text":
        first.content[0].text = drop_billing_line(first.content[0].text)
