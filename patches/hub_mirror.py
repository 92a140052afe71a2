"""Target: `huggingface_hub.HfApi.file_exists`, with which SGLang looks for an optional quantisation file.

Reason: a mirror of the hub may answer a bare 404, without the header that marks a missing file. SGLang then
retries in each of its processes, and prints a traceback for every try.
"""

from collections.abc import Callable

from huggingface_hub.errors import HfHubHTTPError
from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("huggingface_hub.hf_api.HfApi.file_exists", HookType.AROUND)
def _absent_on_404(file_exists: Callable[..., bool], *args: object, **kwargs: object) -> bool:
    try:
        return file_exists(*args, **kwargs)
    except HfHubHTTPError as error:
        if error.response is None or error.response.status_code != 404:
            raise
        return False
