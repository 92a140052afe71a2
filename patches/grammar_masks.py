"""Target: `GrammarMask.apply`.

Reason: a grammar can leave no token to choose, alone or together with `min_new_tokens`. Sampling from such a
row raises an error that ends the scheduler.
"""

from collections.abc import Callable

import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_UNLIKELY = -1e30  # it stays finite when divided by the lowest temperature


@plugin_hook("sglang.srt.constrained.base_grammar_backend.GrammarMask.apply", HookType.AROUND)
def _leave_a_token(original: Callable[..., None], mask: GrammarMask, logits: torch.Tensor) -> None:
    # Where the grammar allows only the end, it now outranks `min_new_tokens`, which forbids the end.
    logits.clamp_(min=max(_UNLIKELY, torch.finfo(logits.dtype).min))
    original(mask, logits)
    # Where it allows nothing, it is given a token that it will refuse, which fails that request alone.
    logits[..., 0].masked_fill_(logits.amax(-1).isneginf(), 0)
