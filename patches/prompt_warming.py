"""Target: `AnthropicServing._convert_to_chat_completion_request` and `_convert_response`.

Reason: `max_tokens: 0` asks the Messages API to cache a prompt and generate nothing, and SGLang's schema
refuses it. Our HTTP layer gets such a request past the schema as one for a single token; here it is put back.
"""

from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.server import context

_SERVING = "sglang.srt.entrypoints.anthropic.serving.AnthropicServing"


def _prefill_only() -> bool:
    request = context.current.get()
    return request is not None and request.prefill_only


@plugin_hook(f"{_SERVING}._convert_to_chat_completion_request", HookType.AFTER)
def _generate_nothing(chat: ChatCompletionRequest, *args: object, **kwargs: object) -> None:
    if _prefill_only():
        chat.max_tokens = 0


@plugin_hook(f"{_SERVING}._convert_response", HookType.AFTER)
def _answer_nothing(response: AnthropicMessagesResponse, *args: object, **kwargs: object) -> None:
    if _prefill_only():
        response.content = []
