"""What the layers of the HTTP process share, and the hooks by which they follow the server's life."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec

from radixkv.config import Settings, roles
from radixkv.config.json_types import JsonObject
from radixkv.core import commands, messages
from radixkv.core.guard import Guard
from radixkv.core.layout import KvLayout
from radixkv.policy.cost import PrefillCost
from radixkv.server import tier_view
from radixkv.server.billing import Billing
from radixkv.server.channel import Channel
from radixkv.server.context import RequestContext
from radixkv.server.gate import AuthGate
from radixkv.server.groups import GroupPlacement
from radixkv.server.identity import EngineIdentity
from radixkv.server.load import Load
from radixkv.server.observer import Observer
from radixkv.server.port import SendCommand
from radixkv.server.residency import ResidencyFeed
from radixkv.telemetry import Stats
from radixkv.tenancy.usage import Usage

logger = logging.getLogger(__name__)

# A scheduler in a long prefill answers late. Stats then keep the tiers' previous figures.
_TIERS_TIMEOUT_S = 2.0
_TICK_S = 1.0


class ServerState:
    channel: Channel  # in shadow mode and prod
    residency: ResidencyFeed  # in prod
    gate: AuthGate  # once the server runs

    def __init__(self, settings: Settings, send_command: SendCommand | None = None) -> None:
        """Shadow mode and prod need `send_command`."""
        self.settings = settings
        self.guard = Guard("account for a request")
        self.prefill = PrefillCost()
        self.load = Load(self.prefill)
        self.identity = EngineIdentity()
        self.placement: GroupPlacement | None = None  # in prod, with several data-parallel groups
        self.engine: messages.Started | None = None
        self.observer: Observer | None = None
        self.record_digests: Callable[[], dict[str, str]] = dict  # of pins and named caches, for routers
        mode = settings.kv_cache.mode
        self.stats = Stats(mode, lambda: self.observer.log.dropped if self.observer else 0, settings.tenants)
        self.billing = Billing(settings, self.stats.record_usage)
        self._on_settings: list[Callable[[Settings], None]] = []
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
            assert send_command is not None
            self.channel = Channel(self._handle, send_command)
            self.observer = Observer(
                settings, self.stats, self.channel, self.guard, self.prefill, self.billing.note
            )
            self.on_event(self.observer.handle)
            self.on_event(self.load.measure)
            self.on_close(self.observer.close)
        if mode == "prod":
            self.residency = ResidencyFeed(self.channel.tell)
            self.on_event(self.residency.handle)
            self.on_event(self.identity.handle)
            self.on_ready(self._tick)

    @property
    def layout(self) -> KvLayout:
        """The engine's layout. Where no scheduler reports one, a plain one with the configured block size."""
        return self.engine.layout if self.engine else KvLayout.plain(self.settings.kv_cache.block_size, 0)

    @property
    def drops_billing_line(self) -> bool:
        return self.settings.kv_cache.mode == "prod" and not self.settings.kv_cache.keep_billing_header

    @property
    def shares_remote(self) -> bool:
        """Whether other replicas and groups can restore this one's blocks from the remote tier."""
        tiers = self.engine.capacities if self.engine else self.settings.kv_cache.tiers
        return "remote" in tiers and self.settings.kv_cache.share == "stage"

    def on_event(self, callback: Callable[[messages.Event], None]) -> None:
        self._on_event.append(callback)

    def on_ready(self, job: Callable[[], Awaitable[None]]) -> None:
        """Runs the job once the server can generate, and cancels it when the server stops."""
        self._on_ready.append(job)

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close.append(callback)

    def on_invalidate(self, callback: Callable[[str | None], None]) -> None:
        self._on_invalidate.append(callback)

    def on_settings(self, callback: Callable[[Settings], None]) -> None:
        self._on_settings.append(callback)

    def replace_settings(self, settings: Settings) -> None:
        """Takes on new tenants, prices and pins. No request sees only a part of the change."""
        self.settings = settings
        self.gate.set_tenants(settings.tenants)
        self.billing.set_prices(settings.prices)
        self.stats.set_tenants(settings.tenants)
        for callback in self._on_settings:
            callback(settings)

    def invalidated(self, namespace: str | None) -> None:
        """Tells the layers that a namespace was invalidated; None stands for every namespace."""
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

    def reused_answer(self, request: RequestContext, prompt_tokens: int, output_tokens: int) -> None:
        request.reused = Usage(read_tokens=prompt_tokens, output_tokens=output_tokens)

    def responded(self, ended: RequestContext) -> None:
        if ended.closed:
            return
        if self.observer is not None:
            self.channel.drain()
        ended.closed = True
        self.billing.note(ended)
        if self.observer is not None:
            self.guard(self.observer.responded, ended)

    async def refresh(self) -> None:
        """Brings the tiers' figures in `stats` up to date."""
        if self.observer is None or self.engine is None:
            return
        try:
            groups = await self.channel.ask(commands.ReportTiers(), _TIERS_TIMEOUT_S)
        except TimeoutError:
            return
        shadow = self.observer.shadow
        usage = (
            [[shadow.usage()]] if shadow else [[rank.get("tiers", {}) for rank in ranks] for ranks in groups]
        )
        self.stats.set_tiers(tier_view.figures(self.engine, usage, self.settings.namespaces))
        speed = self.observer.profile().prefill_tokens_per_s
        errors = self.guard.errors + sum(rank.get("errors", 1) for ranks in groups for rank in ranks)
        self.stats.set_engine({"prefill_tokens_per_s": speed, "observer_errors": errors})

    def _handle(self, event: messages.Event) -> None:
        if isinstance(event, messages.Started):
            self.guard(self._started, event)
        for callback in self._on_event:
            self.guard(callback, event)

    def _started(self, event: messages.Started) -> None:
        self.engine, layout, cache = event, event.layout, self.settings.kv_cache
        described: JsonObject = {
            "model": self.settings.model,
            "release": event.release,
            "role": roles.role(self.settings),
            "block_size": layout.block_tokens,
            "bytes_per_token": layout.token_bytes,
            "stored_bytes_per_token": layout.stored.token_bytes,
            "compression": cache.compression if layout.packed else "none",
            "int8_parts": msgspec.to_builtins(event.int8_parts),
            "point_bytes": layout.point_bytes,
            "point_grid_tokens": layout.point_grid_tokens,
            "lookahead_tokens": layout.lookahead_tokens,
            "parts": msgspec.to_builtins(layout.parts),
            "groups": event.groups,
            "notices": event.notices,
            "tp_size": event.ranks,
            "gpu_tokens": event.gpu_tokens * event.groups,
            "eviction": cache.eviction,
            "restore": cache.restore,
        }
        self.stats.set_engine(described)
        print(tier_view.table(event, cache), flush=True)
        if cache.mode == "prod" and event.groups > 1:
            placement = GroupPlacement(event, self.identity, self.load.speeds, self.shares_remote)
            self.residency.follow(placement.views)
            # A decode replica infers its partner's group from their room, so a prefill one cannot choose.
            if roles.role(self.settings) != "prefill":
                self.placement = placement
                self.on_event(placement.handle)
                self.stats.add_section("groups", placement.stats, "group")

    async def _run(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            await asyncio.sleep(0.02)
        await asyncio.gather(*map(_reporting, self._on_ready))

    async def _tick(self) -> None:
        """Sends the schedulers the time, so that lifetimes run out on an idle server too."""
        while True:
            self.guard(lambda: self.channel.tell(commands.Tick(time.time())))
            await asyncio.sleep(_TICK_S)


async def _reporting(job: Callable[[], Awaitable[None]]) -> None:
    try:
        await job()
    except Exception:
        logger.exception("radixkv: a background job has failed")
