"""Watches the scheduler, in shadow mode and in prod, and sends its events to the HTTP process.

In shadow mode this is all that runs on the scheduler's thread: the engine's cache is not touched.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakSet

from radixkv.cache.base import Clock, Node, Request
from radixkv.cache.manager import CacheManager
from radixkv.cache.residency import ResidencyFeed
from radixkv.core import messages


class EventSink(Protocol):
    def buffer(self, event: messages.Event) -> None: ...

    def send(self, *events: messages.Event) -> None: ...


class Admission(NamedTuple):
    """A request in a prefill batch. Lengths are in tokens."""

    request: Request
    cached: int
    computed: int
    reusable: int  # the longest match that it could have used
    node: Node | None  # in prod, where its match ends


class _PrefillBatch(NamedTuple):
    started_s: float
    extents: list[tuple[int, int]]
    first_tokens: list[str]
    copy_s: Callable[[], float] | None


class Reporter:
    def __init__(self, sink: EventSink | None, manager: CacheManager | None, clock: Clock) -> None:
        """Only a group's first rank has a `sink`, and only prod a `manager`."""
        self._sink, self._manager, self._clock = sink, manager, clock
        # The overlap scheduler launches one batch before the last has ended.
        self._batches: deque[_PrefillBatch] = deque()
        self._last_ended_s = 0.0
        self._reported: WeakSet[Request] = WeakSet()
        self._residency = ResidencyFeed(manager.index, manager.tiers) if manager and sink else None
        self._identified: tuple[bytes, int] | None = None

    def prefill_launched(
        self, batch: Sequence[Admission], started_s: float, copy_s: Callable[[], float] | None
    ) -> None:
        """`copy_s` is given if the batch waits for a copy from host memory, and later says how long that
        took."""
        extents = [(entry.cached, entry.computed) for entry in batch]
        first_tokens = [
            e.request.rid for e in batch if e.cached + e.computed >= len(e.request.origin_input_ids)
        ]
        self._batches.append(_PrefillBatch(started_s, extents, first_tokens, copy_s))
        self._admit(batch)

    def prefill_ended(self) -> None:
        batch, now_s = self._batches.popleft(), self._clock.monotonic()
        seconds = now_s - max(batch.started_s, self._last_ended_s)
        self._last_ended_s = now_s
        # A batch that waited for a copy would make prefill look slow, and so a slow disk look fast.
        if self._manager is not None and batch.copy_s is None:
            self._manager.prefill_cost.observe(batch.extents, seconds)
        if self._sink is not None:
            copy_s, waited = batch.copy_s() if batch.copy_s else 0.0, batch.copy_s is not None
            self._buffer_changes()
            self._sink.send(
                messages.Prefilled(now_s, seconds, batch.extents, batch.first_tokens, copy_s, waited)
            )

    def received(self, batch: Sequence[Admission]) -> None:
        """On a decode replica: these prompts were computed by a prefill replica."""
        if self._sink is not None and (new := self._admit(batch)):
            self._sink.send(messages.Prefilled(self._clock.monotonic(), 0.0, [], new))

    def released(self, request: Request, finish_reason: str | None) -> None:
        if self._sink is None:
            return
        if self._manager is None:
            tail = request.output_ids[:-1].tobytes()  # the last token was never fed back, so it has no KV
        else:
            prompt_blocks = self._manager.layout.blocks_in(len(request.origin_input_ids))
            tail = request.radixkv.keys[prompt_blocks:, 0].tobytes()
        compressed = request.radixkv.compressed_tokens if self._manager else 0
        ends_in_prefill = self._batches and request.rid in self._batches[0].first_tokens
        post = self._sink.buffer if ends_in_prefill else self._sink.send
        self._buffer_changes()
        post(messages.Released(request.rid, finish_reason, len(request.output_ids), tail, compressed))

    def flushed(self, stores_kept: bool) -> None:
        if self._sink is not None:
            self._sink.send(messages.Flushed(stores_kept))
        if self._residency is not None and self._residency.watched:
            self.watch(True)

    def watch(self, on: bool) -> None:
        if self._sink is None or self._residency is None:
            return
        if on:
            self._sink.send(self._residency.everything())
        else:
            self._residency.stop()

    def send_changes(self) -> None:
        if self._sink is not None and self._buffer_changes():
            self._sink.send()

    def _buffer_changes(self) -> bool:
        manager, sink = self._manager, self._sink
        if manager is None or sink is None or self._residency is None:
            return False
        adapters = manager.engine.adapter_digests()
        identified = manager.identity, len(adapters)
        is_new, self._identified = identified != self._identified, identified
        if is_new:
            sink.buffer(messages.Identified(manager.identity, adapters))
        if moved := self._residency.changes():
            sink.buffer(moved)
        return is_new or moved is not None

    def _admit(self, batch: Sequence[Admission]) -> list[str]:
        """Reports the requests that are in their first batch, and returns their ids."""
        if self._manager is not None:
            for entry in batch:
                self._manager.note_compressed(entry.request, entry.node)
        new = [entry for entry in batch if self._sink is not None and entry.request not in self._reported]
        for entry in new:
            assert self._sink is not None
            self._reported.add(entry.request)
            self._sink.buffer(self._admitted(entry))
        return [entry.request.rid for entry in new]

    def _admitted(self, entry: Admission) -> messages.Admitted:
        request, manager = entry.request, self._manager
        cached = request.cached_tokens_device, request.cached_tokens_host, request.cached_tokens_storage
        event = messages.Admitted(request.rid, entry.reusable, cached)
        if manager is None:
            event.namespace = request.extra_key, request.cache_salt
            event.tokens = request.origin_input_ids.tobytes()
            return event
        state, ids = request.radixkv, manager.prompt_ids(request, entry.node)
        event.ids, event.declined, event.disk_wait_s = ids.tobytes(), state.declined, state.disk_wait_s
        event.miss_reason = "bypassed" if request.skip_radix_cache_insert else state.miss_reason
        matched = sum(cached) // manager.layout.block_tokens
        if event.miss_reason is None and matched < len(ids):
            event.miss_reason = manager.explain_miss(request, ids, matched)
        event.remote_tokens = min(state.remote_tokens, request.cached_tokens_storage)
        return event
