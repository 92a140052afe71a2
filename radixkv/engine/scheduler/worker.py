"""radixkv inside one scheduler process. The scheduler patches call this."""

from collections.abc import Callable
from typing import Any

import msgspec
import radixkv_patches

from radixkv.cache import commands, history_file, sizes
from radixkv.cache.reporter import Reporter
from radixkv.config import runtime
from radixkv.core import messages
from radixkv.core.commands import decode
from radixkv.core.guard import Guard
from radixkv.core.layout import KvLayout
from radixkv.core.link import Sender
from radixkv.engine.scheduler import identity
from radixkv.engine.scheduler.cache import TieredCache
from radixkv.engine.scheduler.ranks import Ranks


class Worker:
    def __init__(self, scheduler: Any) -> None:
        self._settings = settings = runtime.settings().kv_cache
        self.cache: TieredCache | None = scheduler.tree_cache if settings.mode == "prod" else None
        self._ranks = ranks = Ranks(scheduler.tp_cpu_group)
        self._sender = Sender(0)
        self.reporter = Reporter(self._sender if ranks.index == 0 else None, self.cache, settings.block_size)
        self._guard = Guard("observe a request")

        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        if type(pool) not in sizes.POOL_TYPES:
            raise runtime.refusal(
                f"mode: shadow cannot model KV pools of type {type(pool).__name__}; use mode: stock"
            )
        bytes_per_token = sizes.rank_bytes_per_token(pool) * ranks.count
        if self.cache is not None:
            self.cache.scheduler = scheduler
            # With this set, the scheduler asks the cache whether a waiting request's prefix has arrived.
            scheduler.enable_hicache_storage = self.cache.lower is not None
            capacities = self.cache.capacities
        else:
            size = settings.gpu.size
            gpu_tokens = pool.size if size is None else size.tokens(bytes_per_token)
            capacities = sizes.planned_tokens(settings, gpu_tokens, bytes_per_token, ranks.count)
        if ranks.index == 0:
            model = self.cache.identity if self.cache else runtime.settings().model
            release = identity.release(model, settings)
            self._sender.send(
                messages.Started(
                    KvLayout.plain(settings.block_size, bytes_per_token),
                    pool.size,
                    capacities,
                    ranks.count,
                    1,
                    release,
                )
            )
            self.reporter.send_changes()

    def observe(self, report: Callable[..., None], *args: Any) -> None:
        self._guard(report, self.reporter, *args)

    def run_command(self, command: str, serial: int) -> None:
        arguments = msgspec.to_builtins(decode(command))
        name = arguments.pop("type")
        result: commands.Result = {}
        if name == "Watch":
            self.observe(Reporter.watch, arguments["on"])
        elif self.cache is not None:
            try:
                result = commands.BY_NAME[name](self.cache, **arguments)
            except ValueError as error:
                result = {"error": str(error), "status": 400}
        self.observe(Reporter.send_changes)
        if name == "ReportTiers":
            result = {"tiers": result, "errors": self._guard.errors + self._sender.dropped}
        if serial:
            results = self._ranks.gather(result)
            if self._ranks.index == 0:
                self._sender.send(messages.Reply(serial, results))

    def shut_down(self) -> None:
        cache = self.cache
        if cache is None:
            return
        timeout_s = self._settings.shutdown_timeout_s
        if cache.lower is not None:
            cache.settle(timeout_s / 4)
            cache.lower.demotion.write_hottest(cache.now_s, timeout_s / 2)
        for tier in (cache.disk, cache.remote):
            if tier is not None:
                tier.store.close(timeout_s / 8)
        if self._ranks.index == 0:
            history_file.save(
                cache.tree_core.history, self._settings.nvme.path, sizes.history_room_bytes(self._settings)
            )


current: Worker


def attach(scheduler: Any) -> None:
    global current
    try:
        radixkv_patches.verify()
    except RuntimeError as error:
        raise runtime.refusal(str(error)) from error
    current = Worker(scheduler)
