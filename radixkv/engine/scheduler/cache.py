"""SGLang's `UnifiedRadixCache`, with its storage calls answered by the cache manager.

SGLang's own storage threads are not used.
"""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from typing_extensions import override

from radixkv.cache.base import Found, path_to
from radixkv.cache.manager import CacheManager
from radixkv.cache.restore import Restorer
from radixkv.engine import hints
from radixkv.engine.scheduler.tree import PolicyTree


class TieredCache(UnifiedRadixCache):
    tree_core: PolicyTree
    manager: CacheManager  # once the scheduler is built
    ranks_keep_step = True  # all that hold this tree can vote on it
    going_to_sleep = False  # a reset then leaves the tiers below host memory as they are
    # With this off, SGLang 1.0 keeps what identifies an image in the tokens and the salt, which keys cover.
    supports_media_prefix = False

    def arrive(self, req: Any, *, restore: bool = True) -> None:
        """The request joins the queue. See `CacheManager.arrive`."""
        if not hasattr(req, "radixkv"):
            self.manager.track(req, hints.meta_of(req))
            # Such a request's KV does not follow from its tokens.
            if req.input_embeds is not None or req.positional_embed_overrides is not None:
                req.skip_radix_cache_insert = True
            req.skip_radix_cache_insert |= req.radixkv.meta.uncached
        self.manager.arrive(req, restore=restore)

    def copy_ahead(self) -> None:
        """A prefill is about to be launched. Copies that start before it run beside it."""
        if (copier := self.manager.copier) is not None:
            copier.poll()
            self.flush_pending_backups()

    @property
    def _restorer(self) -> Restorer | None:
        return self.manager.transfers.restorer if self.manager.transfers else None

    def found(self, result: Any) -> Found:
        """Where one of SGLang's matches ends."""
        find, root = self.tree_core.find, self.tree_core.root
        return Found(find(result.last_visited_node_id) or root, find(result.best_match_node) or root)

    @override
    def init_hicache(self, *args: object, **kwargs: object) -> None:
        """In write-back mode the tree starts no copy by itself, and lets a node lose the one that it has.

        The controller stays in write-through mode, since in the other each eviction waits for every copy.
        """
        super().init_hicache(*args, **kwargs)
        self.is_write_back = self.cache_controller is not None

    @override
    def match_prefix(self, params: Any) -> object:
        result = super().match_prefix(params)
        if params.req is not None:
            self.manager.waiting.matched(params.req.rid, self.found(result))
        return result

    @override
    def check_prefetch_progress(self, request: Any, *_: object) -> bool:
        return self.manager.may_run(request.rid)

    @override
    def pop_prefetch_loaded_span(self, request: Any) -> tuple[int, int | None]:
        if (restorer := self._restorer) is None or (depths := restorer.restored(request.rid)) is None:
            return 0, None
        return (depths[1] - depths[0]) * self.page_size, depths[0] * self.page_size

    @override
    def finish_storage_prefetch_admission(self, request: Any, *args: object, **kwargs: object) -> None:
        self.manager.left_queue(request.rid)

    @override
    def finish(self, request: Any, *args: object, **kwargs: object) -> None:
        """Ends a request, also one that is aborted in the queue."""
        self.manager.left_queue(request.rid)
        super().finish(request, *args, **kwargs)

    @override
    def checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: object) -> None:
        if self._adds_to_tree(req, up_to):
            super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        if hasattr(req, "radixkv"):
            self.manager.computed(req, self.tree_core.node_by_id(req.last_node), up_to)

    def _adds_to_tree(self, req: Any, tokens: int) -> bool:
        """False if the path that the request has locked already holds every whole block of its `tokens`."""
        tree = self.tree_core
        whole_tokens = tree.index.layout.blocks_in(tokens) * self.page_size
        if tree.extras or self.enable_session_radix_cache or whole_tokens != req.kv.cache_protected_len:
            return True
        last = tree.find(req.last_node)
        return last is None or sum(len(node.key) for node in path_to(last)) != whole_tokens

    @override
    def _evict(self, params: Any, *args: object, **kwargs: object) -> object:
        self.manager.waiting.mark()
        if (copier := self.manager.copier) is not None:
            copier.before_eviction(-(-params.num_tokens // self.page_size))
        self.tree_core.gpu_shortfall = params.num_tokens
        return super()._evict(params, *args, **kwargs)

    @override
    def _evict_device_leaf(self, node_id: int, *args: object, **kwargs: object) -> object:
        if (copier := self.manager.copier) is not None:
            copier.evicting(self.tree_core.node_by_id(node_id))
        return super()._evict_device_leaf(node_id, *args, **kwargs)

    @override
    def evict_host(self, *args: object, **kwargs: object) -> int:
        self.manager.waiting.mark()
        return super().evict_host(*args, **kwargs)

    @override
    def check_hicache_events(self) -> None:
        """Runs in each step. SGLang would make an exchange of its own for the copies that have ended, even
        with none under way. Here they are one more vote."""
        controller = self.cache_controller
        if controller is None or not self.ranks_keep_step:
            super().check_hicache_events()
        else:
            self.flush_pending_backups()
            if controller.ack_write_queue or controller.ack_load_queue:
                ended = map(self._count_ready_acks, (controller.ack_write_queue, controller.ack_load_queue))
                digest = self.tree_core.write_back_duplicate_reclaim_digest
                self.manager.ranks.vote([*ended, digest, -digest], self._end_copies)
        self.manager.poll()
        self.flush_pending_backups()

    def _end_copies(self, agreed: Sequence[int]) -> None:
        writes, loads, least_digest, negated_greatest = agreed
        assert least_digest == -negated_greatest, "the ranks have dropped different copies from host memory"
        self.writing_check(finish_count=writes)
        self.loading_check(finish_count=loads)

    @override
    def reset(self) -> None:
        if not hasattr(self, "manager"):
            super().reset()
            return
        self.manager.before_reset()
        super().reset()
        self.manager.after_reset(keep_tiers=self.going_to_sleep)

    @override
    def clear_storage_backend(self) -> bool:
        return bool(self.manager.tiers) and self.manager.clear_tiers()

    @override
    def attach_storage_backend(self, *args: object, **kwargs: object) -> tuple[bool, str]:
        return False, "radixkv owns the storage tiers: set kv-cache.tiers"

    @override
    def detach_storage_backend(self, *args: object, **kwargs: object) -> tuple[bool, str]:
        return False, "radixkv owns the storage tiers: use POST /radixkv/tiers/nvme"
