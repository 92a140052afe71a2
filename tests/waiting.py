"""Polling for what happens in the background. The deadline only keeps a broken test from hanging."""

import asyncio
import inspect
import time

PAUSE_S = 0.02
DEADLINE_S = 60


def eventually(find, within_s=DEADLINE_S, pause_s=PAUSE_S):
    """Calls `find` until its result is true, and returns that result."""
    __tracebackhide__ = True
    deadline_s = time.monotonic() + within_s
    while not (found := find()):
        assert time.monotonic() < deadline_s, f"still {found!r} after {within_s} s"
        time.sleep(pause_s)
    return found


async def eventually_async(find, within_s=DEADLINE_S, pause_s=PAUSE_S):
    """The same, but other tasks run between the calls. `find` may return an awaitable."""
    __tracebackhide__ = True
    deadline_s = time.monotonic() + within_s
    while True:
        found = find()
        if found := await found if inspect.isawaitable(found) else found:
            return found
        assert time.monotonic() < deadline_s, f"still {found!r} after {within_s} s"
        await asyncio.sleep(pause_s)
