"""radixkv inside one scheduler process. The scheduler's patches call this."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import radixkv_patches

from radixkv.cache import commands as cache_commands
from radixkv.cache import history_file, sizes
from radixkv.cache.locator import Locator
from radixkv.cache.manager import CacheManager
from radixkv.cache.reporter import Admission, Reporter
from radixkv.config import runtime
from radixkv.core import commands, messages
from radixkv.core.guard import Guard
from radixkv.core.link import Sender
from radixkv.engine.scheduler import factory, identity

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, scheduler: Any, assembly: factory.Assembly) -> None:
        self._cache = scheduler.tree_cache
        self._settings, self._place = assembly.settings, assembly.place
        self.manager: CacheManager | None = None
        if self._settings.mode == "prod":
            self.manager = assembly.build_manager(scheduler)
            gpu, capacities = assembly.gpu, self.manager.capacities
        else:
            gpu = assembly.measure(factory.draft_pools(scheduler))
            modelled = sizes.as_configured(self._settings, gpu)
            capacities = sizes.planned_tokens(
                self._settings, modelled, sizes.host_pool_tokens(self._settings, modelled)
            )
        self._sender = Sender(self._place.ranks.group) if self._place.reports else None
        self._reporter = Reporter(self._sender, self.manager, time)
        self._locator = Locator(self.manager, time) if self.manager else None
        self._guard = Guard("observe a request")
        if self._sender is not None and self._place.ranks.group == 0:
            release = identity.release(
                self.manager.identity if self.manager else runtime.settings().model, self._settings
            )
            points = sizes.planned_points(gpu, capacities)
            self._sender.send(
                messages.Started(
                    gpu.layout,
                    gpu.tokens,
                    capacities,
                    gpu.ranks,
                    gpu.groups,
                    release,
                    points,
                    assembly.notices,
                    gpu.int8_parts,
                )
            )
        self._reporter.send_changes()

    def observe(self, report: Callable[..., None], *args: object) -> None:
        """Calls one of the methods below. Bookkeeping never fails a request."""
        self._guard(report, self, *args)

    def prefill_launched(self, batch: Any, started_s: float) -> None:
        copy_s = None
        controller = getattr(self._cache, "cache_controller", None)
        if controller is not None and batch.hicache_consumer_index >= 0 and controller.ack_load_queue:
            copy_s = partial(_copy_seconds, controller.ack_load_queue[-1])
        entries = list(map(self._admission, batch.reqs, batch.prefix_lens, batch.extend_lens))
        self._reporter.prefill_launched(entries, started_s, copy_s)

    def prefill_ended(self) -> None:
        self._reporter.prefill_ended()

    def received(self, batch: Any) -> None:
        self._reporter.received([self._admission(req, 0, 0) for req in batch.reqs])

    def released(self, req: Any) -> None:
        self._reporter.released(req, req.finished_reason.to_json()["type"] if req.finished() else None)

    def flushed(self) -> None:
        self._reporter.flushed(stores_kept=getattr(self._cache, "going_to_sleep", False))

    def run_command(self, command: str, serial: int) -> None:
        """A command that fails is answered with the error, and the scheduler goes on."""
        result: commands.Result = {}
        try:
            result = self._run(commands.decode(command))
        except ValueError as error:
            result = {"error": str(error), "status": 400}
        except Exception as error:
            logger.exception("radixkv: a command has failed")
            self._guard.errors += 1
            result = {
                "error": f"the scheduler failed with {type(error).__name__}; see its log",
                "status": 500,
            }
        self._guard(self._reporter.send_changes)
        if serial:
            results = self._place.ranks.all_gather(result)
            if self._sender is not None:
                self._sender.send(messages.Reply(serial, results))

    def shut_down(self) -> None:
        if self.manager is None:
            return
        self.manager.close(self._settings.shutdown_timeout_s)
        if self._place.reports and self._place.ranks.group == 0:
            room_bytes = sizes.history_room_bytes(self._settings)
            history_file.save(self.manager.index.history, self._settings.nvme.path, room_bytes)

    def _run(self, command: commands.Command) -> commands.Result:
        if isinstance(command, commands.Locate) and self._locator is not None:
            return self._locator.step(command)
        if isinstance(command, commands.Watch):
            self._reporter.watch(command.on)
        result = {} if self.manager is None else cache_commands.run(self.manager, command)
        if isinstance(command, commands.ReportTiers):
            return {
                "tiers": {},
                **result,
                "errors": self._guard.errors + (self._sender.dropped if self._sender else 0),
            }
        return result

    def _admission(self, req: Any, cached: int, computed: int) -> Admission:
        node = self.manager.index.tree.find(req.last_node) if self.manager else None
        return Admission(req, cached, computed, req._compute_max_prefix_len(len(req.origin_input_ids)), node)


def _copy_seconds(load: Any) -> float:
    """How long one of SGLang's copies from host memory took. It is over once its batch has ended."""
    if not load.timing_enabled:
        return 0.0
    load.finish_event.synchronize()
    return load.start_event.elapsed_time(load.finish_event) / 1000


current: Worker


def attach(scheduler: Any) -> None:
    global current
    try:
        radixkv_patches.verify()
    except RuntimeError as error:
        raise runtime.refusal(str(error)) from error
    assert factory.current is not None
    current = Worker(scheduler, factory.current)
