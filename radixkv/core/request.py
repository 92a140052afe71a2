"""What the HTTP process tells the scheduler about each request."""

import msgspec

FOREVER_S = 2.0**40


class HoldRequest(msgspec.Struct, frozen=True, array_like=True):
    """Keeps the prompt's first `tokens` on `tier` and below it; with no tier, on the lowest local one.

    `tokens` is a whole number of blocks. For a model that needs resume points, the cache takes one there.
    """

    name: str
    tokens: int
    until_s: float
    tier: str | None = None


class RequestMeta(msgspec.Struct, frozen=True):
    """With `n` above 1, one prompt becomes several scheduler requests. Only the first is counted."""

    first_request_id: str
    time_s: float = 0.0
    namespace: str = ""  # its tenant's
    memory_only: bool = False
    holds: tuple[HoldRequest, ...] = ()
    uncached: bool = False  # it neither reads the cache nor adds to it
    tenant: str = ""
    weight: float = 1.0  # the tenant's, for its turns in the queue
