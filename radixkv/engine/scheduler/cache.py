"""The prod cache: SGLang's `UnifiedRadixCache` under our policy, with our stores below its host pool.

SGLang's storage threads are not used. The scheduler's storage calls are answered here, from memory.
"""

import logging
import math
import secrets
from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec
import numpy as np
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixkv.cache import tenants
from radixkv.cache.expiry import Lifetimes
from radixkv.cache.restore import Promotion
from radixkv.cache.tiers.disk import Disk
from radixkv.cache.tiers.remote import Remote
from radixkv.cache.writeback import Demotion
from radixkv.core import keys as block_keys
from radixkv.core.keys import NO_KEYS, digest
from radixkv.engine import hints
from radixkv.engine.scheduler import transfer
from radixkv.engine.scheduler.adapters import Adapters
from radixkv.engine.scheduler.host_pool import HostPool
from radixkv.engine.scheduler.ranks import Ranks
from radixkv.engine.scheduler.requests import Tracked
from radixkv.engine.scheduler.tree import LEVELS, Node, PolicyTree
from radixkv.policy import Signals, Visit
from radixkv.policy.cost import PrefillCost
from radixkv.store import StoreError

logger = logging.getLogger(__name__)

_MOST_OPEN_VISITS = 16_384


class Lower(NamedTuple):
    """The way to and from the stores."""

    host: HostPool
    promotion: Promotion
    demotion: Demotion


def _extra_key(client_key: str, namespace: bytes, lora_id: str | None) -> str:
    """SGLang reads both ends of this string, so the digest goes in the middle."""
    return f"{client_key}{namespace.hex()}{lora_id or ''}"


class TieredCache(UnifiedRadixCache):
    tree_core: PolicyTree

    def __init__(self, params: Any) -> None:
        self.ranks = Ranks(params.tp_cache_group)
        self.prefill_cost = PrefillCost()
        self.identity = b""
        self.capacities: dict[str, int] = {}  # tokens, by configured tier
        self.now_s = 0.0  # the latest time that the HTTP process has sent: the same on every rank
        self.scheduler: Any = None
        self.disk: Disk | None = None
        self.remote: Remote | None = None
        self.lower: Lower | None = None
        self.adapters = Adapters(self.ranks)
        self._open_visits: OrderedDict[str, Visit] = OrderedDict()
        self._nonce = self.ranks.gather(secrets.token_bytes(16))[0]
        super().__init__(params)
        self.lifetimes = Lifetimes(self)

    def add_stores(self, host: HostPool, disk: Disk | None, remote: Remote | None, restore: str) -> None:
        self.disk, self.remote = disk, remote
        self.tree_core.holds.lowest = disk.wanted if disk else None
        demotion = Demotion(self.tree_core, host, disk, remote, self.ranks)
        self.lower = Lower(host, Promotion(self, host, demotion, restore), demotion)

    # A request's life, in order.

    def arrive(self, req: Any, *, restore: bool = True) -> None:
        """The request joins the queue: for the first time, or after preemption.

        One whose KV will come from a prefill replica needs no `restore`.
        """
        if not hasattr(req, "radixkv"):
            given = hints.meta_of(req)
            self.now_s = max(self.now_s, given.time_s)
            client_key = (req.extra_key or "").removesuffix(req.lora_id or "")
            req.radixkv = Tracked(given, client_key, self.page_size)
            # Such a request's KV does not follow from its tokens.
            if req.input_embeds is not None or req.positional_embed_overrides is not None:
                req.skip_radix_cache_insert = True
        self._assign_namespace(req)
        for leaves in self.tree_core.tiers:
            leaves.shares.asked(req.radixkv.tag >> 32, self.now_s)
        if self.disk is not None:
            self.disk.wanted.shares.asked(req.radixkv.tag >> 32, self.now_s)
        self.lifetimes.enforce(self.now_s)
        if restore and self.lower is not None:
            queues = self.scheduler.waiting_queue, self.scheduler.running_batch.reqs
            self.lower.promotion.chooser.others_delayed = sum(map(len, queues))
            self.lower.promotion.begin(req)

    def check_prefetch_progress(self, request: Any) -> bool:
        return self.lower is None or self.lower.promotion.ready(request.rid)

    def pop_prefetch_loaded_span(self, request: Any) -> tuple[int, int | None]:
        return self.lower.promotion.restored(request.rid) if self.lower is not None else (0, None)

    def finish_storage_prefetch_admission(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if self.lower is not None:
            self.lower.promotion.end(request.rid)

    def finish(self, request: Any, *args: Any, **kwargs: Any) -> None:
        """Also how a request that is aborted in the queue ends."""
        if self.lower is not None:
            self.lower.promotion.end(request.rid)
        super().finish(request, *args, **kwargs)

    def prompt_ids(self, req: Any) -> np.ndarray:
        tracked: Tracked = req.radixkv
        blocks = len(req.origin_input_ids) // self.page_size
        if len(tracked.keys) < blocks and isinstance(req.last_node, int):
            tracked.adopt(self.tree_core.path(self.tree_core.node_by_id(req.last_node)))
        return np.ascontiguousarray(tracked.first_keys(req.full_untruncated_fill_ids, blocks)[:, 0])

    def history_ids(self, req: Any, ids: np.ndarray) -> np.ndarray:
        """The history is saved at shutdown, so it knows a memory-only request's blocks by other names."""
        return ids ^ np.frombuffer(self._nonce, np.uint64)[0] if req.radixkv.stamp.memory_only else ids

    def checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        tracked: Tracked | None = getattr(req, "radixkv", None)
        blocks = up_to // self.page_size
        if tracked is None or not blocks:
            return
        history = self.tree_core.history
        if tracked.visit is None:
            tracked.visit = self._open_visits.get(tracked.stamp.first_request_id) or self._begin_visit(req)
        keys = tracked.first_keys(req.full_untruncated_fill_ids, blocks)
        if req.finished() and blocks > len(req.origin_input_ids) // self.page_size:
            history.extend(tracked.visit, self.history_ids(req, keys[:, 0]))
        self._label(req.last_node, keys, tracked, tracked.visit)
        if req.rid == tracked.stamp.first_request_id:
            self._begin_holds(tracked, keys)
        if not req.finished() or self.cache_controller is None:
            return
        node = self.tree_core.node_by_id(req.last_node)
        if not node.backuped:  # the host pool was full when the prompt was computed
            self._apply_cache_actions([self.tree_core._build_backup_kv_action(node)])
        if self.lower is not None and not tracked.stamp.memory_only:
            self.lower.demotion.offer(node, tracked.visit)

    def answered(self, lead: str, now_s: float, signals: Signals) -> None:
        """The HTTP response is complete, and with it what is known about the conversation."""
        self.now_s = max(self.now_s, now_s)
        visit = self._open_visits.pop(lead, None)
        if visit is not None:
            self.tree_core.history.finish(visit, self.now_s, signals)
        self.lifetimes.enforce(self.now_s)

    def hold(
        self, name: str, block_id: int, until_s: float, tier: str | None, memory_only: bool = False
    ) -> None:
        usable = [
            t for t in LEVELS if t in self.capacities and (t != "nvme" or (self.disk and not memory_only))
        ]
        level = min(LEVELS[tier or "nvme"], LEVELS[usable[-1]] if usable else 0)
        self.tree_core.holds.put(name, block_id, until_s, level)

    def started_requests(self) -> list[Any]:
        scheduler = self.scheduler
        batches = [batch for batch in (scheduler.running_batch, scheduler.last_batch) if batch is not None]
        reqs = [*(req for batch in batches for req in batch.reqs), scheduler.chunked_req, *transfer.paired]
        return [req for req in reqs if hasattr(req, "radixkv")]

    def matched_path(
        self, input_ids: list[int], client_key: str = "", salt: str | None = None, lora_id: str | None = None
    ) -> list[Node]:
        """The nodes that such a request would match."""
        extra_key = _extra_key(client_key, self.namespace(client_key, salt, lora_id), lora_id)
        key = RadixKey(array("q", input_ids), extra_key, cache_salt=salt)
        found = self.match_prefix(MatchPrefixParams(key=key))
        return self.tree_core.path(self.tree_core.node_by_id(found.best_match_node))

    def namespace(self, client_key: str, salt: str | None, lora_id: str | None) -> bytes:
        return block_keys.root(self.identity, client_key, salt, self.adapters.digest(self.scheduler, lora_id))

    def _begin_visit(self, req: Any) -> Visit:
        visit = self.tree_core.history.begin(self.history_ids(req, self.prompt_ids(req)), self.now_s)
        self._open_visits[req.radixkv.stamp.first_request_id] = visit
        if len(self._open_visits) > _MOST_OPEN_VISITS:  # of requests whose response ended before they ran
            self._open_visits.popitem(last=False)
        if self.disk is not None:
            above = req.cached_tokens_device + req.cached_tokens_host
            self.disk.budget.served(visit, above // self.page_size, req.cached_tokens // self.page_size)
        return visit

    def _begin_holds(self, tracked: Tracked, keys: np.ndarray) -> None:
        """Each begins once, so that one which is released while its request runs stays so."""
        waiting = []
        for hold in tracked.stamp.holds:
            blocks = hold.tokens // self.page_size
            if blocks > len(keys):
                waiting.append(hold)
            elif blocks:
                self.hold(
                    hold.name, int(keys[blocks - 1, 0]), hold.until_s, hold.tier, tracked.stamp.memory_only
                )
        if tracked.stamp.holds:
            tracked.stamp = msgspec.structs.replace(tracked.stamp, holds=tuple(waiting))

    def _assign_namespace(self, req: Any) -> None:
        tracked: Tracked = req.radixkv
        namespace = self.namespace(tracked.client_key, req.cache_salt, req.lora_id)
        if namespace == tracked.namespace:
            return
        tracked.namespace, tracked.keys, tracked.visit = namespace, NO_KEYS, None
        tracked.tag = tenants.tag(tracked.stamp.namespace, self.adapters.digest(self.scheduler, req.lora_id))
        req.extra_key = _extra_key(tracked.client_key, namespace, req.lora_id)
        if self.tree_core.kv_events.enabled and req.lora_id:  # events find an adapter's name by this key
            self.tree_core.kv_events.lora_names.register(req, self.adapters.names[req.lora_id])

    def _label(self, node_id: int, keys: np.ndarray, tracked: Tracked, visit: Visit) -> None:
        """Gives each node on a locked path its keys and its mark, splitting a node that spans two marks."""
        tree, size = self.tree_core, self.page_size
        spans = iter(visit.spans)
        start, (span_end, mark) = 0, next(spans, (0, None))
        for node in tree.path(tree.node_by_id(node_id)):
            end = start + len(node.key) // size
            if node.keys is None:
                node.keys = keys[start:end].copy()
            tree.note_use(node, tracked.tag, not tracked.stamp.memory_only, self.now_s)
            while span_end < end:
                if span_end > start:
                    head, action = tree._split_node(node.key, node, (span_end - start) * size)
                    self._apply_cache_actions([action] if action else [])
                    head.mark, start = mark, span_end
                span_end, mark = next(spans, (len(keys), mark))
            node.mark, start = mark, end

    # Between requests.

    def _evict(self, params: Any, *args: Any, **kwargs: Any) -> Any:
        self.tree_core.gpu_shortfall = params.num_tokens
        return super()._evict(params, *args, **kwargs)

    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        self.poll_stores()

    def poll_stores(self) -> None:
        if self.lower is None:
            return
        self.lower.host.poll()
        for source in filter(None, (self.disk, self.remote)):
            source.poll()
        self.lower.demotion.poll(self.now_s)
        self.lower.promotion.poll(idle=self.scheduler.last_batch is None)

    def settle(self, timeout_s: float) -> None:
        """Waits until the copies on their way down have landed."""
        if self.cache_controller is not None:
            self.flush_pending_backups()
            self.writing_check(write_back=True)
        if self.lower is not None:
            self.lower.demotion.settle(self.now_s, timeout_s)

    def reset(self) -> None:
        if self.lower is not None:
            self.lower.promotion.abandon()
            self.lower.demotion.abandon()
        super().reset()
        if self.scheduler is None:
            return  # still being built
        if self.lower is not None:
            self.lower.host.retake_quarantine()
        self._open_visits.clear()
        self.tree_core.history.clear()
        self.clear_storage_backend()
        for req in self.scheduler.waiting_queue:  # a paused engine may be flushed with requests queued
            req.radixkv.visit = None

    def clear_storage_backend(self) -> bool:
        self.tree_core.holds.expire(math.inf)
        if self.remote is not None:
            self.remote.purge(0, 0)
        if self.disk is None:
            return self.remote is not None
        cleared = True
        try:
            self.disk.clear()
        except StoreError as error:
            logger.error("radixkv: could not clear the nvme tier (%s); its blocks are left unused", error)
            cleared = False
        if not self.ranks.least([cleared])[0]:
            self.change_identity()
        return cleared

    def change_identity(self) -> None:
        """The weights changed, so no block computed so far may be matched again, flushed or not.

        Updates come in hundreds of pieces, so the weights are not hashed anew. The nonce keeps what is
        stored from here on apart from what any other run stores.
        """
        self.identity = digest(self.identity, self._nonce)
        for req in self.started_requests():
            req.skip_radix_cache_insert = True  # its KV comes from both the old and the new weights
        for req in self.scheduler.waiting_queue:
            self._assign_namespace(req)

    def attach_storage_backend(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        return False, "radixkv owns the storage tiers: set kv-cache.tiers"

    def detach_storage_backend(self) -> tuple[bool, str]:
        return False, "radixkv owns the storage tiers: use POST /radixkv/tiers/nvme"
