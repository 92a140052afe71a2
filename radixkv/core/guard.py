"""Bookkeeping never fails a request."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Guard:
    """Calls a function, and gives None if it raises. The first error is logged, and all are counted."""

    def __init__(self, task: str) -> None:
        self._task = task
        self.errors = 0

    def __call__(self, function: Callable[..., _T], *args: Any) -> _T | None:
        try:
            return function(*args)
        except Exception:
            self.errors += 1
            if self.errors == 1:
                logger.exception("radixkv: could not %s; further errors are only counted", self._task)
            return None
