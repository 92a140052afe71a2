"""What the layers of the HTTP process share, and what tells them of the server's life."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from radixkv.config import Settings
from radixkv.core import commands, messages
from radixkv.core.guard import Guard
from radixkv.policy.cost import PrefillCost
from radixkv.server import tier_view
from radixkv.server.billing import Billing
from radixkv.server.channel import Channel
from radixkv.server.context import RequestContext
from radixkv.server.gate import AuthGate
from radixkv.server.observer import Observer
from radixkv.telemetry import Stats
from radixkv.tenancy.usage import Usage

logger = logging.getLogger(__name__)

# A scheduler in a long prefill answers late. Stats then keep the tiers' previous figures.
_TIERS_TIMEOUT_S = 2.0
_TICK_S = 1.0


class ServerState:
    channel: Channel  # only where there is an observer
    gate: AuthGate  # once the server runs

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.guard = Guard("account for a request")
        self.billing = Billing(settings)
        self.prefill = PrefillCost()
        self.engine: messages.Started | None = None
        self.observer: Observer | None = None
        mode = settings.kv_cache.mode
        self.stats = Stats(mode, lambda: self.observer.log.dropped if self.observer else 0, settings.tenants)
        self._on_event: list[Callable[[messages.Event], None]] = []
        self._on_ready: list[Callable[[], Awaitable[None]]] = []
        self._on_close: list[Callable[[], None]] = []
        self._on_invalidate: list[Callable[[str | None], None]] = []
        self._running: asyncio.Task[None] | None = None
        if settings.metered:
            self.stats.add_section("ledger", self.billing.figures)
        if settings.tenants:
            self.stats.add_section("gate", lambda: {"refusals_total": dict(self.gate.refusals)}, "status")
        if mode in ("shadow", "prod"):
            self.channel = Channel(self._handle)
            self.observer = Observer(
                settings, self.stats, self.channel, self.guard, self.prefill, self.billing.note
            )
            self.on_event(self.observer.handle)
            self.on_close(self.observer.close)
        if mode == "prod":
            self.on_ready(self._tick)

    def on_event(self, callback: Callable[[messages.Event], None]) -> None:
        self._on_event.append(callback)

    def on_ready(self, job: Callable[[], Awaitable[None]]) -> None:
        """The job starts once the server can generate, and is cancelled when it stops."""
        self._on_ready.append(job)

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close.append(callback)

    def on_invalidate(self, callback: Callable[[str | None], None]) -> None:
        self._on_invalidate.append(callback)

    def invalidated(self, namespace: str | None) -> None:
        """None stands for every namespace."""
        for callback in self._on_invalidate:
            callback(namespace)

    def start(self, is_ready: Callable[[], bool]) -> None:
        if self.observer is not None:
            self.channel.listen()
        self._running = asyncio.create_task(self._run(is_ready))

    def close(self) -> None:
        if self._running is not None:
            self._running.cancel()
        for callback in self._on_close:
            self.guard(callback)
        self.billing.close()

    def reused_answer(self, exchange: RequestContext, prompt_tokens: int, output_tokens: int) -> None:
        exchange.reused = Usage(read_tokens=prompt_tokens, output_tokens=output_tokens)

    def responded(self, ended: RequestContext) -> None:
        if ended.closed:
            return
        self.billing.note(ended)
        if self.observer is not None:
            self.channel.drain()
        ended.closed = True
        if self.observer is not None:
            self.guard(self.observer.responded, ended)
            if ended.billed is not None:
                self.stats.record_usage(ended.tenant, ended.billed.usage.by_price())

    async def finish(self, exchange: RequestContext) -> None:
        """Ends an exchange that no HTTP response will."""
        await self.billing.commit(exchange)
        self.responded(exchange)

    async def refresh(self) -> None:
        """Brings the tiers' figures in `stats` up to date."""
        if self.observer is None or self.engine is None:
            return
        try:
            groups = await self.channel.ask(commands.ReportTiers(), _TIERS_TIMEOUT_S)
        except TimeoutError:
            return
        shadow = self.observer.shadow
        replies = groups[0]
        usage = [shadow.usage()] if shadow else [reply["tiers"] for reply in replies]
        self.stats.set_tiers(tier_view.figures(self.engine, usage, self.settings.namespaces))
        seconds = self.prefill.seconds(2048)
        errors = self.guard.errors + sum(reply["errors"] for reply in replies)
        self.stats.set_engine(
            {"prefill_tokens_per_s": 2048 / seconds if seconds else None, "observer_errors": errors}
        )

    def _handle(self, event: messages.Event) -> None:
        if isinstance(event, messages.Started):
            self.guard(self._started, event)
        for callback in self._on_event:
            self.guard(callback, event)

    def _started(self, event: messages.Started) -> None:
        self.engine, layout, cache = event, event.layout, self.settings.kv_cache
        described: dict[str, Any] = {
            "model": self.settings.model,
            "release": event.release,
            "block_size": layout.block_tokens,
            "bytes_per_token": layout.token_bytes,
            "point_bytes": layout.point_bytes,
            "point_grid_tokens": layout.point_grid_tokens,
            "lookahead_tokens": layout.lookahead_tokens,
            "parts": msgspec.to_builtins(layout.parts),
            "groups": event.groups,
            "notices": event.notices,
            "tp_size": event.ranks,
            "gpu_tokens": event.gpu_tokens,
            "eviction": cache.eviction,
            "restore": cache.restore,
        }
        self.stats.set_engine(described)
        print(tier_view.table(event, cache), flush=True)

    async def _run(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            await asyncio.sleep(0.02)
        await asyncio.gather(*map(_reporting, self._on_ready))

    async def _tick(self) -> None:
        """The schedulers have no clock of their own, and lifetimes must run out on an idle server too."""
        while True:
            self.guard(lambda: self.channel.tell(commands.Tick(time.time())))
            await asyncio.sleep(_TICK_S)


async def _reporting(job: Callable[[], Awaitable[None]]) -> None:
    try:
        await job()
    except Exception:
        logger.exception("radixkv: a background job has failed")


current: ServerState
