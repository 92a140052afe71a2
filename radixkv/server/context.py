"""One HTTP request, the prompts in it, and what became of each."""

import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from radixkv.core.messages import Admitted
from radixkv.policy import Signals
from radixkv.tenancy.ledger import Row
from radixkv.tenancy.shapes import Api
from radixkv.tenancy.usage import Claimed, Usage, divide, total

_NO_IDS = np.empty(0, np.uint64)


@dataclass(slots=True, eq=False)
class PromptState:
    """With `n` above 1 a prompt becomes several scheduler requests. Only the first, the lead, is counted."""

    request: "RequestContext"
    first_request_id: str
    tokens: int
    rids: list[str] = field(default_factory=list)
    claim: Claimed | None = None
    # From the engine's outputs, in every mode.
    cached_tokens: int | None = None  # None until the prompt is known to have run
    cached_details: Any = None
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
    finish_reason: str | None = None
    running: Any = None  # the shadow model's handle

    @property
    def usage(self) -> Usage:
        if self.cached_tokens is None:
            return Usage()
        return divide(self.tokens, self.cached_tokens, self.claim, sum(self.generated_tokens.values()))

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


@dataclass(eq=False)
class RequestContext:
    hints: Signals = field(default_factory=Signals)
    tenant: str | None = None
    namespace: str = ""
    memory_only: bool = False
    traffic: bool = True  # else it is the server's own, and neither logged nor billed
    api: Api = "native"
    path: str = ""
    raw: bytes = field(default=b"", repr=False)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    time_s: float = field(default_factory=time.time)
    started_s: float = field(default_factory=time.monotonic)
    extras: dict[str, Any] = field(default_factory=dict)  # for the layers further in
    prompts: list[PromptState] = field(default_factory=list)
    unfinished: int = 0  # scheduler requests whose last output has not come
    finish_reason: str | None = None  # the engine's; one abort makes it "abort"
    called_tool: bool = False
    semantic: dict[str, Any] | None = None  # what the semantic cache did, for the log
    reused: Usage | None = None  # of an answer that the semantic cache gave
    billed: Row | None = None
    committed: Future[None] | None = None  # of that row
    failed: bool = False  # the client was sent an error, and pays nothing
    closed: bool = False  # the response has ended; the scheduler's last events may still be on their way
    concluded: bool = False

    @cached_property
    def body(self) -> dict[str, Any] | None:
        """None unless it is a JSON object; SGLang words that refusal."""
        with suppress(orjson.JSONDecodeError):
            parsed = orjson.loads(self.raw)
            return parsed if isinstance(parsed, dict) else None
        return None

    def replace_body(self, body: dict[str, Any]) -> None:
        self.raw, self.body = orjson.dumps(body), body

    @property
    def usage(self) -> Usage:
        """So far."""
        return self.reused or total(prompt.usage for prompt in self.prompts)


current: ContextVar[RequestContext | None] = ContextVar("radixkv_exchange", default=None)
