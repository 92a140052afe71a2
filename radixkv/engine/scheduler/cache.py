"""SGLang's `UnifiedRadixCache`, with its storage calls answered by the cache manager.

SGLang's own storage threads are not used.
"""

from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from typing_extensions import override

from radixkv.cache.manager import CacheManager
from radixkv.cache.restore import Restorer
from radixkv.engine import hints
from radixkv.engine.scheduler.tree import PolicyTree


class TieredCache(UnifiedRadixCache):
    tree_core: PolicyTree
    manager: CacheManager  # once the scheduler is built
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
        self.manager.arrive(req, restore=restore)

    @property
    def _restorer(self) -> Restorer | None:
        return self.manager.transfers.restorer if self.manager.transfers else None

    @override
    def check_prefetch_progress(self, request: Any, *_: object) -> bool:
        return (restorer := self._restorer) is None or restorer.ready(request.rid)

    @override
    def pop_prefetch_loaded_span(self, request: Any) -> tuple[int, int | None]:
        if (restorer := self._restorer) is None or (depths := restorer.restored(request.rid)) is None:
            return 0, None
        return (depths[1] - depths[0]) * self.page_size, depths[0] * self.page_size

    @override
    def finish_storage_prefetch_admission(self, request: Any, *args: object, **kwargs: object) -> None:
        if (restorer := self._restorer) is not None:
            restorer.end(request.rid)

    @override
    def finish(self, request: Any, *args: object, **kwargs: object) -> None:
        """Ends a request, also one that is aborted in the queue."""
        if (restorer := self._restorer) is not None:
            restorer.end(request.rid)
        super().finish(request, *args, **kwargs)

    @override
    def checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: object) -> None:
        super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        if hasattr(req, "radixkv"):
            self.manager.computed(req, self.tree_core.node_by_id(req.last_node), up_to)

    @override
    def _evict(self, params: Any, *args: object, **kwargs: object) -> object:
        self.tree_core.gpu_shortfall = params.num_tokens
        return super()._evict(params, *args, **kwargs)

    @override
    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        self.manager.poll()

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
