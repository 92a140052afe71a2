"""The requests in a replica, and how fast it has been prefilling and restoring."""

import re
from collections import Counter
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixkv.core import messages, wire
from radixkv.policy.cost import PrefillCost
from radixkv.server import context

_TICKET = re.compile(r"([0-9]{1,18})(?: ([0-9]{1,9}))?")
_ALL = 2**31
_TYPICAL_TOKENS = 2048
_KEPT = 0.9  # of the restores measured so far, at each new one


@dataclass(slots=True, eq=False)
class _Request:
    request: context.RequestContext
    ticket: int = 0
    expected_tokens: int = _ALL  # by its router's reckoning, which knows what is cached
    answering: bool = False

    def queued_tokens(self) -> int:
        tokens = 0
        for prompt in () if self.answering else self.request.prompts:
            if prompt.admitted is None:
                tokens += min(prompt.tokens, self.expected_tokens)
            elif prompt.first_token_s is None:
                tokens += prompt.tokens - prompt.engine_cached_tokens
        return tokens


class Load:
    def __init__(self, prefill: PrefillCost) -> None:
        self._prefill = prefill
        self.open: set[_Request] = set()
        self._restores: dict[str, tuple[float, float]] = {}  # seconds and tokens
        self._copying_tokens = Counter[int]()  # to the GPU, in the batch that each group has begun

    def requests(self) -> list[tuple[int, int]]:
        """The ticket and queued tokens of each request that has reached the scheduler."""
        return [(request.ticket, request.queued_tokens()) for request in self.open if request.request.prompts]

    def speeds(self) -> wire.Speeds:
        prefill_s = (self._prefill.seconds(_TYPICAL_TOKENS) or 0.0) / _TYPICAL_TOKENS
        token_s = {name: seconds / tokens for name, (seconds, tokens) in self._restores.items()}
        host_s = token_s.pop("host_s", 0.0)  # what is read from below goes on through host memory
        return wire.Speeds(prefill_s, host_s, **{name: host_s + read_s for name, read_s in token_s.items()})

    def measure(self, event: messages.Event) -> None:
        if isinstance(event, messages.Admitted):
            _, host, stored = event.cached_tokens
            self._copying_tokens[event.group] += host + stored
            if stored:
                self._restored("remote_s" if event.remote_tokens else "nvme_s", event.disk_wait_s, stored)
        elif isinstance(event, messages.Prefilled) and (tokens := self._copying_tokens.pop(event.group, 0)):
            self._restored("host_s", event.copy_s, tokens)

    def _restored(self, name: str, seconds: float, tokens: int) -> None:
        old_s, old_tokens = self._restores.get(name, (0.0, 0.0))
        self._restores[name] = _KEPT * old_s + seconds, _KEPT * old_tokens + tokens


class LoadMiddleware:
    def __init__(self, app: ASGIApp, load: Load) -> None:
        self._app, self._load = app, load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        opened = context.current.get()
        if opened is None or scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        found = _TICKET.fullmatch(Headers(scope=scope).get(wire.TICKET_HEADER, ""))
        request = _Request(opened, int(found[1]), int(found[2] or _ALL)) if found else _Request(opened)

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.body":
                request.answering = True
                if not message.get("more_body"):  # SGLang's call outlasts its stream by seconds
                    self._load.open.discard(request)
            await send(message)

        self._load.open.add(request)
        try:
            await self._app(scope, receive, watch)
        finally:
            self._load.open.discard(request)
