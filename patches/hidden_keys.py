"""Target: `redact_watermark_secrets` and `redact_watermark_command_line`, in SGLang before 1.0.

Reason: those releases print the API keys in the log, and give the admin key to any client that asks for
`/server_info`. All that they show of their arguments passes through these two functions.
"""

from collections.abc import Callable
from importlib.metadata import version

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from radixkv.config.flags import HIDDEN, SECRETS

_MODULE = "sglang.srt.sampling.watermarking.core"
_FIELDS = {name.replace("-", "_") for name in SECRETS}


def _hide_fields(shown: object, *args: object, **kwargs: object) -> object:
    if not isinstance(shown, dict):
        return shown
    return shown | {name: HIDDEN for name in _FIELDS if shown.get(name) is not None}


def _hide_words(show: Callable[..., str], argv: list[str], *args: object, **kwargs: object) -> str:
    # The launcher always joins a flag to its single value with "=".
    flags = [word.partition("=")[0] for word in argv]
    words = [
        f"{flag}={HIDDEN}" if flag[2:] in SECRETS else word for flag, word in zip(flags, argv, strict=True)
    ]
    return show(words, *args, **kwargs)


if version("sglang").startswith("0."):
    plugin_hook(f"{_MODULE}.redact_watermark_secrets", HookType.AFTER)(_hide_fields)
    plugin_hook(f"{_MODULE}.redact_watermark_command_line", HookType.AROUND)(_hide_words)
