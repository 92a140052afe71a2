"""Prompt caching as clients ask for it: breakpoints, named caches, pins, and invalidation."""

import sqlite3
from typing import Any

from radixkv.config import Settings, runtime
from radixkv.server.context import PromptState, RequestContext

_current: Any = None


def install(app: Any, settings: Settings) -> None:
    from radixkv.server.prompt_cache.service import PromptCache  # it needs `front`, which needs `claim`

    global _current
    try:
        _current = PromptCache(app, settings)
    except (OSError, sqlite3.Error) as error:
        raise runtime.refusal(f"state: cannot read holds.sqlite in {settings.state}: {error}") from error


def claim(exchange: RequestContext, prompt: PromptState, request: Any) -> Any:
    """The holds that a tokenized request reads and writes, if there are any."""
    return _current.claim(exchange, request)
