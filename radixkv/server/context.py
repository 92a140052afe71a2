"""One HTTP request, the prompts in it, and what became of each."""

import time
import uuid
from array import array
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import orjson

from radixkv.config.json_types import JsonObject
from radixkv.config.roles import Pair
from radixkv.config.tenants import Prices
from radixkv.core.messages import Admitted
from radixkv.policy import Signals
from radixkv.tenancy.breakpoints import Outline
from radixkv.tenancy.holds import Hold
from radixkv.tenancy.ledger import Row
from radixkv.tenancy.limits import Work
from radixkv.tenancy.shapes import Api
from radixkv.tenancy.usage import Claimed, Usage, divide, total

_NO_IDS = np.empty(0, np.uint64)
_TYPICAL_TOKEN_BYTES = 4


@dataclass(slots=True, eq=False)
class PromptState:
    """One prompt of a request. With `n` above 1 it becomes several scheduler requests; the first counts."""

    request: "RequestContext"
    first_request_id: str
    tokens: int
    group: int | None = None  # the data-parallel group that its client named, or that prod chose
    rids: list[str] = field(default_factory=list)
    claim: Claimed | None = None
    read_promised: bool = True  # what was held is billed as read, even if the engine computes it again
    # From the engine's outputs, in every mode.
    cached_tokens: int | None = None  # None until the prompt is known to have run
    cached_details: object = None
    generated_tokens: dict[str, int] = field(default_factory=dict)  # by scheduler request
    # From the scheduler's events, in shadow mode and prod.
    unreleased: int = 0
    admitted: Admitted | None = None
    tiers: dict[str, int] = field(default_factory=dict)  # matched tokens; in shadow mode, prod's
    miss_reason: str | None = "bypassed"  # stays so for a request that never ran
    first_token_s: float | None = None
    copy_s: float = 0.0
    ids: np.ndarray = field(default_factory=lambda: _NO_IDS)
    output_ids: np.ndarray = field(default_factory=lambda: _NO_IDS)
    output_tokens: int = 0
    compressed_tokens: int = 0
    finish_reason: str | None = None

    @property
    def work(self) -> Work:
        """Unlike `usage`, it counts what the engine really did, whatever a hold has promised."""
        if self.cached_tokens is None and self.admitted is None:
            return Work(waiting_tokens=self.tokens)
        cached = self.engine_cached_tokens if self.cached_tokens is None else self.cached_tokens
        return Work(self.tokens - cached, cached, 0, sum(self.generated_tokens.values()))

    @property
    def usage(self) -> Usage:
        if self.cached_tokens is None:
            return Usage()
        output_tokens = sum(self.generated_tokens.values())
        return divide(self.tokens, self.cached_tokens, self.claim, output_tokens, self.read_promised)

    @property
    def matched_tokens(self) -> int:
        return sum(self.tiers.values())

    @property
    def engine_cached_tokens(self) -> int:
        return sum(self.admitted.cached_tokens) if self.admitted else 0

    @property
    def settled(self) -> bool:
        return not self.unreleased and self.first_token_s is not None

    @property
    def signals(self) -> Signals:
        stop = {"stop": "end_turn", "length": "length"}.get(self.finish_reason or "", "abort")
        stop = "tool_use" if self.request.called_tool else stop
        return self.request.hints._replace(stop=stop, output_tokens=self.output_tokens)


@dataclass(slots=True)
class PairingState:
    pair: Pair | None  # as its headers name it
    sent: Counter[bytes] = field(default_factory=Counter)  # how often each prompt has been dispatched


@dataclass(eq=False)
class RequestContext:
    """What the layers know of one HTTP request, from the gate until its last event has arrived."""

    hints: Signals = field(default_factory=Signals)
    tenant: str | None = None
    namespace: str = ""
    memory_only: bool = False
    traffic: bool = True  # else it is the server's own, and neither logged nor billed
    api: Api = "native"
    path: str = ""
    raw: bytes = field(default=b"", repr=False)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    client_id: str | None = None  # its `x-request-id`
    key_id: str = ""
    prices: Prices | None = None  # those in force when it arrived
    time_s: float = field(default_factory=time.time)
    started_s: float = field(default_factory=time.monotonic)
    outline: Outline | None = None  # if it has breakpoints that can be held
    warming: tuple[Hold, list[int]] | None = (
        None  # the hold, with its path, that its prompt is sent to compute
    )
    repaired_tokens: array | None = None  # in shadow mode, the prompt that prod's repairs would have made
    prefill_only: bool = False  # it asked the Messages API for no tokens
    pairing: PairingState | None = None  # on a prefill or decode replica, unless it is the server's own work
    prompts: list[PromptState] = field(default_factory=list)
    unfinished: int = 0  # scheduler requests whose last output has not come
    finish_reason: str | None = None  # the engine's; one abort makes it "abort"
    called_tool: bool = False
    semantic: JsonObject | None = None  # what the semantic cache did, for the log
    reused: Usage | None = None  # of an answer that the semantic cache gave
    billed: Row | None = None
    counted: Usage = field(default_factory=Usage)  # how much of that row is in the stats
    committed: Future[None] | None = None  # of that row
    failed: bool = False  # the client was sent an error, and pays nothing
    closed: bool = False  # the response has ended; the scheduler's last events may still be on their way
    concluded: bool = False

    @cached_property
    def body(self) -> JsonObject | None:
        """The parsed body; None unless it is a JSON object. Refusing any other is left to SGLang."""
        with suppress(orjson.JSONDecodeError):
            parsed = orjson.loads(self.raw)
            return parsed if isinstance(parsed, dict) else None
        return None

    def replace_body(self, body: JsonObject) -> None:
        self.raw, self.body = orjson.dumps(body), body

    @property
    def usage(self) -> Usage:
        """The tokens to bill so far."""
        return self.reused or total(prompt.usage for prompt in self.prompts)

    @property
    def work(self) -> Work:
        if not self.prompts:  # it has not been tokenised yet
            return Work(waiting_tokens=len(self.raw) // _TYPICAL_TOKEN_BYTES)
        return Work(*map(sum, zip(*(prompt.work for prompt in self.prompts), strict=True)))


current: ContextVar[RequestContext | None] = ContextVar("radixkv_request", default=None)
