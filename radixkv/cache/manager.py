"""The cache manager: follows each request through the scheduler, and owns the parts that `base` lists."""

import logging
import math
from array import array
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from radixkv.cache.base import (
    GPU,
    HOST,
    LEVELS,
    NVME,
    Clock,
    Engine,
    HostMemory,
    Node,
    Request,
    RequestState,
    Tier,
    keys_of,
    path_to,
)
from radixkv.cache.copier import Copier
from radixkv.cache.expiry import Expiry
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.quarantine import Quarantine
from radixkv.cache.ranks import RankGroup
from radixkv.cache.restore import Restorer
from radixkv.cache.tenants import TenantRules
from radixkv.cache.waiting import Waiting
from radixkv.cache.writeback import Writeback
from radixkv.core import keys as block_keys
from radixkv.core.commands import TokenPrefix
from radixkv.core.keys import NO_KEYS, Keys
from radixkv.core.request import RequestMeta
from radixkv.core.scope import Scope, Selector, short_id, tenant_id
from radixkv.policy import Ids, Signals, Visit
from radixkv.policy.cost import PrefillCost
from radixkv.store import StoreError

logger = logging.getLogger(__name__)

_MOST_OPEN_VISITS = 16_384
_root_key = lru_cache(8)(block_keys.root)  # most requests have the root of a recent one


class Transfers(NamedTuple):
    """The traffic between host memory and the tiers below it."""

    restorer: Restorer
    writeback: Writeback
    quarantine: Quarantine


class CacheManager:
    def __init__(
        self,
        index: MemoryIndex,
        engine: Engine,
        ranks: RankGroup,
        clock: Clock,
        identity: bytes,
        nonce: bytes,
        capacities: dict[str, int],
    ) -> None:
        """`identity` hashes all that shapes KV besides tokens. `nonce` is random, and alike on all ranks."""
        self.index, self.engine, self.ranks, self.layout = index, engine, ranks, index.layout
        self.identity = identity
        self.capacities = capacities  # tokens, by configured tier
        self.prefill_cost = PrefillCost()
        self.now_s = 0.0  # the latest time that the HTTP process has sent, so it is the same on every rank
        self.waiting = Waiting(index, engine)
        self.copier = Copier(index, engine, self.waiting) if engine.capacity_blocks(HOST) else None
        self.tiers: Sequence[Tier] = ()
        self.transfers: Transfers | None = None
        self.unrecorded_purge: str | None = None  # why the latest purge may not outlast a restart
        self._clock, self._nonce = clock, nonce
        self._expiry = Expiry(index, engine)
        self._open_visits: OrderedDict[str, Visit] = OrderedDict()

    def add_tiers(self, tiers: Sequence[Tier], host: HostMemory, restore: str, host_points: int = 0) -> None:
        index, ranks, clock = self.index, self.ranks, self._clock
        quarantine = Quarantine(host, ranks)
        assert self.copier is not None
        writeback = Writeback(
            tiers, index, self.engine, host, self.copier, quarantine, ranks, clock, host_points
        )
        prefill = self.prefill_cost if restore == "auto" else None
        # Restores leave room for the GPU's contents, or half of a smaller host memory.
        gpu_blocks = self.capacities["gpu"] // self.layout.block_tokens
        room_blocks = host.capacity_blocks - min(gpu_blocks, host.capacity_blocks // 2)
        restorer = Restorer(
            tiers, index, self.engine, host, writeback, quarantine, ranks, clock, prefill, room_blocks
        )
        self.tiers, self.transfers = tiers, Transfers(restorer, writeback, quarantine)

    # A request's life, in order.

    def track(self, request: Request, meta: RequestMeta) -> None:
        """The scheduler has received the request."""
        client_key = (request.extra_key or "").removesuffix(request.lora_id or "")
        request.radixkv = RequestState(meta, self.layout, client_key)

    def arrive(self, request: Request, *, restore: bool = True) -> None:
        """The request joins the queue, for the first time or after preemption.

        One whose KV will come from a prefill replica needs no `restore`.
        """
        state = request.radixkv
        self.now_s = max(self.now_s, state.meta.time_s)
        self._assign_root(request)
        if state.meta.uncached:
            return
        for leaves in self.index.levels:
            leaves.shares.asked(state.scope.tenant, self.now_s)
        for tier in self.tiers:
            tier.note_arrival(state.scope.tenant, self.now_s)
        self.advance(self.now_s)
        if not restore:
            return
        self.waiting.add(request)
        if self.transfers is not None:
            self.transfers.restorer.begin(request)
        if self.copier is not None:
            self.waiting.mark()  # a first match splits nodes, which must not happen while some are copied

    def may_run(self, rid: str) -> bool:
        """Whether a waiting request's prefix has arrived, and room for it can be had without waiting."""
        if self.transfers is not None and not self.transfers.restorer.ready(rid):
            return False
        return self.copier is None or self.copier.may_run(rid)

    def left_queue(self, rid: str) -> None:
        """The request runs, or was aborted."""
        self.waiting.remove(rid)
        if self.transfers is not None:
            self.transfers.restorer.end(rid)

    def note_compressed(self, request: Request, node: Node | None) -> None:
        """The request reads the KV on the GPU down to `node`. What came back from below was compressed."""
        if self.layout.packed and node is not None:
            tokens = sum(len(step.key) for step in path_to(node) if step.state.reloaded)
            request.radixkv.compressed_tokens = max(request.radixkv.compressed_tokens, tokens)

    def prompt_ids(self, request: Request, matched: Node | None = None) -> Ids:
        """The ids of the prompt's blocks. The keys of the path to `matched` spare hashing them."""
        state, blocks = request.radixkv, self.layout.blocks_in(len(request.origin_input_ids))
        if len(state.keys) < blocks and matched is not None:
            state.adopt(path_to(matched))
        return keys_of(request, blocks)[:, 0]

    def computed(self, request: Request, node: Node, tokens: int) -> None:
        """The engine has the KV of the request's first `tokens`, and has put it in the tree down to
        `node`."""
        state, blocks = request.radixkv, self.layout.blocks_in(tokens)
        self.waiting.remove(request.rid)
        if not blocks:
            return
        meta, finished = state.meta, request.finished()
        if state.visit is None:
            state.visit = self._open_visits.get(meta.first_request_id) or self._begin_visit(request, node)
        keys = keys_of(request, blocks)
        if finished and blocks > self.layout.blocks_in(len(request.origin_input_ids)):
            self.index.history.extend(state.visit, self._history_ids(request, keys[:, 0]))
        known_blocks = self._label(node, keys, state, state.visit)
        if self.index.has_points:
            self._note_ends(request, node, tokens)
        if meta.holds and request.rid == meta.first_request_id:
            self._begin_holds(state, keys)
        if self.copier is not None:
            self.copier.computed(self._nodes_after(known_blocks, node))
        if not finished:
            self.note_compressed(request, node)
        elif self.transfers is not None and not meta.memory_only:
            self.transfers.writeback.offer(node, state.visit)

    def answered(self, first_request_id: str, now_s: float, signals: Signals) -> None:
        """The HTTP response is complete, and with it what is known about the conversation."""
        self.advance(now_s)
        if (visit := self._open_visits.pop(first_request_id, None)) is not None:
            self.index.history.finish(visit, self.now_s, signals)

    def explain_miss(self, request: Request, ids: Ids, matched: int) -> str:
        """Why the match of a prompt with these block ids ended after `matched` blocks."""
        state, history = request.radixkv, self.index.history
        if state.fork_blocks > matched:
            return "no_resume_point"
        ids = self._history_ids(request, ids)
        if ttl_s := self.index.rules.ttls_s.get(state.scope.tenant):
            used_s = history.last_use_s(ids[: matched + 1])
            if used_s is not None and used_s + ttl_s <= self.now_s:
                return "expired"
        return history.explain(ids, matched)

    # Between requests.

    def advance(self, now_s: float) -> None:
        """Moves the shared clock on, and deletes what has expired or is above a quota."""
        self.now_s = max(self.now_s, now_s)
        self._expiry.enforce(self.now_s)
        for tier in self.tiers:
            tier.expire(self.now_s)

    def poll(self) -> None:
        """Moves transfers along. It runs once in each scheduler step, and makes at most one exchange."""
        if self.transfers is not None:
            for tier in self.tiers:
                tier.poll()
            self.transfers.quarantine.poll()
            self.transfers.writeback.poll(self.now_s)
            self.transfers.restorer.poll(self.now_s)
        self.ranks.exchange()
        if self.copier is not None:
            self.copier.poll()

    def settle(self, timeout_s: float) -> None:
        """Waits until the copies on their way down have arrived."""
        self.engine.finish_copies()
        if self.transfers is not None:
            self.transfers.writeback.settle(self.now_s, timeout_s)

    def hold(
        self, name: str, block_id: int, until_s: float, tier: str | None, memory_only: bool = False
    ) -> None:
        """Keeps a prefix on `tier` and below it, or on the lowest local tier that it may reach."""
        has_disk = any(lower.is_local for lower in self.tiers) and not memory_only
        lowest = NVME if has_disk else HOST if "host-memory" in self.capacities else GPU
        self.index.holds.put(name, block_id, until_s, min(LEVELS[tier or "nvme"], lowest))

    def root_key(self, client_key: str, salt: str | None, lora_id: str | None) -> bytes:
        return _root_key(self.identity, client_key, salt, self.engine.adapter_digest(lora_id))

    def matched_path(self, prefix: TokenPrefix) -> list[Node]:
        """The nodes that hold KV of such a prompt."""
        return self.engine.match_prefix(
            prefix, self.root_key(prefix.extra_key, prefix.cache_salt, prefix.lora_id)
        )

    def set_rules(self, rules: TenantRules, now_s: float) -> None:
        """Replaces the tenants' limits, and deletes what is above the new quotas."""
        self.index.set_rules(rules, max(self.now_s, now_s))
        for tier in self.tiers:
            tier.set_rules(rules)
        self.advance(now_s)

    def invalidate(self, selector: Selector) -> None:
        """Makes the selected blocks unreachable, and starts to erase them."""
        self._disown(selector)
        self._expiry.delete_selected(selector)
        self._delete_below(lambda tier: tier.purge([(selector, None)]))

    def invalidate_prefixes(self, prefixes: Mapping[Selector, TokenPrefix]) -> None:
        """As `invalidate`, for one prefix among each selector's blocks. Each tier is searched once."""
        targets = []
        for selector, prefix in prefixes.items():
            self._disown(selector)
            root = self.root_key(prefix.extra_key, prefix.cache_salt, prefix.lora_id)
            blocks = self.layout.blocks_in(len(prefix.input_ids))
            keys = block_keys.of_prompt(root, array("q", prefix.input_ids), self.layout, blocks)
            self._expiry.delete_prefix(self.matched_path(prefix), blocks)
            targets.append((selector, keys))
        self._delete_below(lambda tier: tier.purge(targets))

    def before_reset(self) -> None:
        """The engine is about to empty its tree and its pools."""
        self.ranks.exchange()
        if self.copier is not None:
            self.copier.abandon()
        if self.transfers is not None:
            self.transfers.restorer.abandon()
            self.transfers.writeback.abandon()

    def after_reset(self, *, keep_tiers: bool) -> None:
        """The engine has emptied them: for a flush, or with `keep_tiers` because it goes to sleep."""
        self.waiting.forget_matches()
        if self.transfers is not None:
            self.transfers.quarantine.reclaim()
        if keep_tiers:
            return
        self._open_visits.clear()
        self.index.history.clear()
        self.index.holds.expire(math.inf)
        self.clear_tiers()
        for request in self.engine.waiting_requests():  # a paused engine may be flushed with requests queued
            request.radixkv.visit = None

    def clear_tiers(self) -> bool:
        """Empties the tiers below host memory, and nothing else. Returns whether they stay empty for good."""
        if self._delete_below(lambda tier: tier.clear()):
            return True
        self.change_identity()  # whatever they still hold can then match nothing
        return False

    def change_identity(self) -> None:
        """Keeps every block computed so far from being matched again, as when the weights have changed.

        Updates come in hundreds of pieces, so the weights are not hashed anew. The nonce keeps what is
        stored from here on apart from what any other run stores.
        """
        self.identity = block_keys.digest(self.identity, self._nonce)
        for request in self.engine.started_requests():
            request.skip_radix_cache_insert = True  # its KV comes from both the old and the new weights
        for request in self.engine.waiting_requests():
            self._assign_root(request)

    def close(self, timeout_s: float) -> None:
        """Writes the hottest blocks that the disk lacks, whatever the budget had refused, and closes the
        tiers."""
        if self.transfers is not None:
            self.settle(timeout_s / 4)
            # Within half the disk, the colder paths written last cannot push out the hotter ones.
            room_blocks = self.capacities.get("nvme", 0) // self.layout.block_tokens // 2
            self.transfers.writeback.write_hottest(self.now_s, timeout_s / 2, room_blocks)
        for tier in self.tiers:
            tier.close(timeout_s / 8)

    def _disown(self, selector: Selector) -> None:
        """Keeps running requests and reads from bringing back blocks that are about to be deleted."""
        for request in self.engine.started_requests():
            if selector.matches(request.radixkv.scope):
                request.skip_radix_cache_insert = True  # what it computes may follow from a deleted block
        if self.transfers is not None:
            self.transfers.restorer.invalidate(selector)

    def _delete_below(self, delete: Callable[[Tier], None]) -> bool:
        """Returns whether every rank's deletions will outlast a restart."""
        self.unrecorded_purge = None
        for tier in self.tiers:
            try:
                delete(tier)
            except StoreError as error:
                logger.error("radixkv: could not record a deletion from the %s tier: %s", tier.name, error)
                self.unrecorded_purge = f"the {tier.name} tier may hold it again after a restart ({error})"
        return not self.tiers or self.ranks.all_agree(self.unrecorded_purge is None)

    def _history_ids(self, request: Request, ids: Ids) -> Ids:
        """The history is saved at shutdown, so it knows a memory-only request's blocks by other ids."""
        return ids ^ np.frombuffer(self._nonce, np.uint64)[0] if request.radixkv.meta.memory_only else ids

    def _begin_visit(self, request: Request, node: Node) -> Visit:
        ids, size = self.prompt_ids(request, node), self.layout.block_tokens
        visit = self.index.history.begin(self._history_ids(request, ids), self.now_s)
        self._open_visits[request.radixkv.meta.first_request_id] = visit
        if len(self._open_visits) > _MOST_OPEN_VISITS:  # of requests whose response ended before they ran
            self._open_visits.popitem(last=False)
        above = request.cached_tokens_device + request.cached_tokens_host
        for tier in self.tiers:
            tier.note_hit(visit, above // size, request.cached_tokens // size)
        return visit

    def _begin_holds(self, state: RequestState, keys: Keys) -> None:
        """Begins the request's holds that now have their blocks.

        Each is begun only once, so a hold that an admin releases while the request runs stays released.
        """
        for hold in state.meta.holds:
            blocks = hold.tokens // self.layout.block_tokens
            if 0 < blocks <= len(keys) and hold.name not in state.begun_holds:
                state.begun_holds |= {hold.name}
                self.hold(
                    hold.name, int(keys[blocks - 1, 0]), hold.until_s, hold.tier, state.meta.memory_only
                )

    def _assign_root(self, request: Request) -> None:
        state = request.radixkv
        root_key = self.root_key(state.client_key, request.cache_salt, request.lora_id)
        if root_key != state.root_key:
            state.root_key, state.keys, state.visit, state.fork_blocks = root_key, NO_KEYS, None, 0
            adapter = self.engine.adapter_digest(request.lora_id)
            state.scope = Scope(tenant_id(state.meta.namespace), short_id(adapter))
            self.engine.assign_root(request)

    def _label(self, last: Node, keys: Keys, state: RequestState, visit: Visit) -> int:
        """Gives each node on a locked path its keys and its mark, splitting a node that spans two marks.

        Returns how many of the path's blocks had their keys before.
        """
        index, size = self.index, self.layout.block_tokens
        spans = iter(visit.spans)
        known, start, (span_end, mark) = 0, 0, next(spans, (0, None))
        for node in path_to(last):
            end = start + (len(node.state.keys) or len(node.key) // size)
            if not len(node.state.keys):
                node.state.keys = keys[start:end].copy()
            elif known == start:
                known = end
            index.note_use(node, state.scope, not state.meta.memory_only, self.now_s)
            while span_end < end:
                if span_end > start:
                    index.tree.split(node, span_end - start).state.mark = mark
                    start = span_end
                span_end, mark = next(spans, (len(keys), mark))
            node.state.mark, start = mark, end
        return known

    def _nodes_after(self, blocks: int, last: Node) -> list[Node]:
        """The nodes past the first `blocks` of the path to `last`, or else `last` if it has gained a window
        or a state."""
        path = path_to(last)
        for position, node in enumerate(path):
            if (blocks := blocks - len(node.state.keys)) < 0:
                return path[position:]
        return [last] if path and self.index.tree.lacks_point_copy(last) else []

    def _note_ends(self, request: Request, last: Node, tokens: int) -> None:
        """Notes where the prompt forks and ends and where the answer ends, and forgets the ends that this
        prompt has gone past."""
        layout, tree, prompt_tokens = self.layout, self.index.tree, len(request.origin_input_ids)
        fork = layout.resumable_blocks(request.radixkv.fork_blocks)
        path = path_to(last)
        if request.cached_tokens // layout.block_tokens < fork == sum(len(node.state.keys) for node in path):
            last.state.forks_below = True
        if tokens < prompt_tokens:
            return
        start, wanted, prompt_end = 0, layout.prompt_end_blocks(prompt_tokens), last
        for node in path:
            end = start + len(node.key) // layout.block_tokens
            node.state.ends_request &= end >= wanted
            if start < wanted <= end:
                prompt_end = node if end == wanted else tree.split(node, wanted - start)
            start = end
        if tree.point_level(prompt_end) is not None:
            prompt_end.state.ends_request = True
        if not prompt_end.state.ends_request or start > layout.blocks_in(prompt_tokens):
            last.state.ends_request = True
