"""Tenants' limits on open requests and on tokens a minute.

Tokens come out of a bucket that holds one minute's worth and refills steadily. A request is admitted while
anything is left, and then pays for what is really computed for it, even if that leaves a debt.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from radixkv.config.json_types import JsonObject
from radixkv.config.tenants import Tenant

# How much of a tenant's share of computed prompt tokens carries over at each request.
_KEPT = 0.8


class Work(NamedTuple):
    """A request's tokens so far."""

    computed_tokens: int = 0  # of prompts
    cached_tokens: int = 0
    waiting_tokens: int = 0  # of prompts that are not yet known to hit or miss
    output_tokens: int = 0


class Metered(Protocol):
    @property
    def work(self) -> Work: ...


class Refusal(NamedTuple):
    message: str
    retry_after_s: int


@dataclass(slots=True)
class _Account:
    open: dict[Metered, float] = field(default_factory=dict)  # with what each has paid so far
    spent_tokens: float = 0.0  # what the bucket lacks
    refilled_s: float = 0.0
    tokens_per_s: float = 0.0  # 0 for no limit
    computed_share: float = 1.0


class Limiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._too_many, self._too_fast = Counter[str](), Counter[str]()

    def refusal(self, name: str, tenant: Tenant) -> Refusal | None:
        """Why the tenant may not begin another request now, if it may not."""
        account, most, per_minute = self._accounts[name], tenant.concurrent_requests, tenant.tokens_per_minute
        self._refill(account)
        account.tokens_per_s = (per_minute or 0) / 60
        if most and len(account.open) >= most:
            self._too_many[name] += 1
            return Refusal(f"this tenant's limit of {most:,} concurrent requests is reached", 1)
        if not per_minute:
            return None
        for request in account.open:
            self._charge(account, request)
        if (debt := account.spent_tokens - per_minute) < 0:
            return None
        self._too_fast[name] += 1
        # Until its open requests have run, the debt is partly a guess, and may be gone much sooner.
        guessed = sum(request.work.waiting_tokens for request in account.open) * account.computed_share
        wait_s = int(max(debt - guessed, 0) / account.tokens_per_s) + 1
        return Refusal(f"this tenant's limit of {per_minute:,} tokens a minute is used up", wait_s)

    def begin(self, name: str, request: Metered) -> None:
        self._accounts[name].open[request] = 0.0

    def end(self, name: str, request: Metered) -> None:
        """Settles what the request owes, and frees its place. It may be called twice."""
        account = self._accounts[name]
        if request not in account.open:
            return
        self._refill(account)
        work = request.work
        owed = work.computed_tokens + work.output_tokens - account.open.pop(request)
        account.spent_tokens = max(account.spent_tokens + owed, 0.0)
        if prompt_tokens := work.computed_tokens + work.cached_tokens:
            share = work.computed_tokens / prompt_tokens
            account.computed_share = _KEPT * account.computed_share + (1 - _KEPT) * share

    def figures(self) -> JsonObject:
        return {
            "open_requests": {name: len(account.open) for name, account in self._accounts.items()},
            "concurrency_refusals_total": dict(self._too_many),
            "token_refusals_total": dict(self._too_fast),
        }

    def _refill(self, account: _Account) -> None:
        now_s = self._clock()
        refill = account.tokens_per_s * (now_s - account.refilled_s) if account.tokens_per_s else math.inf
        account.spent_tokens, account.refilled_s = max(account.spent_tokens - refill, 0.0), now_s

    def _charge(self, account: _Account, request: Metered) -> None:
        """A prompt that waits is taken to hit as the tenant's latest did, or a burst would all get in."""
        work = request.work
        due = work.computed_tokens + work.output_tokens + work.waiting_tokens * account.computed_share
        account.spent_tokens = max(account.spent_tokens + due - account.open[request], 0.0)
        account.open[request] = due
