"""SGLang's standard KV events for the tiers below host memory, in the stream that it publishes."""

from typing import Any

from sglang.srt.disaggregation.kv_events import BlockRemoved, StorageMedium

from radixkv.cache.base import Node, Tier
from radixkv.cache.manager import CacheManager
from radixkv.policy import Ids

# A remote server does not say what it evicts. Beyond this many blocks, the oldest is called removed.
_MOST_REMOTE_BLOCKS = 1 << 20


def announce(recorder: Any, manager: CacheManager) -> None:
    """Has the manager's tiers report to SGLang's event recorder, if that is on."""
    if recorder.enabled and manager.transfers is not None:
        announcers = {tier.name: _Announcer(recorder, tier) for tier in manager.tiers}
        manager.transfers.writeback.on_written.append(lambda tier, *path: announcers[tier.name].stored(*path))


class _Announcer:
    """One tier's events. An event needs a block's tokens, so what a restart finds on disk is announced at its
    next use."""

    def __init__(self, recorder: Any, tier: Tier) -> None:
        tier.on_delete.append(self._removed)
        self._recorder = recorder
        self._medium = StorageMedium.DISK if tier.is_local else StorageMedium.EXTERNAL
        self._hashes: dict[int, int] = {}  # SGLang's, by our block id
        self._draft = type(recorder)(enabled=True, page_size=recorder.page_size)
        vars(self._draft).update(vars(recorder), _queue=[])

    def stored(self, path: list[Node], blocks: int) -> None:
        """The tier has the path's first `blocks`."""
        size = self._recorder.page_size
        for node in path:
            ids = node.state.keys[: max(blocks, 0), 0].tolist()
            blocks -= len(node.state.keys)
            start = next((at for at, block in enumerate(ids) if block not in self._hashes), None)
            if start is None:
                continue
            self._draft.record_store(node, self._medium)
            (event,) = self._draft.take()
            if start:
                event.parent_block_hash = event.block_hashes[start - 1]
            event.block_hashes = event.block_hashes[start : len(ids)]
            event.token_ids = event.token_ids[start * size : len(ids) * size]
            self._hashes.update(zip(ids[start:], event.block_hashes, strict=True))
            self._recorder.enqueue(event)
        if self._medium == StorageMedium.EXTERNAL and len(self._hashes) > _MOST_REMOTE_BLOCKS:
            self._remove(list(self._hashes)[: _MOST_REMOTE_BLOCKS // 8])

    def _removed(self, ids: Ids | None) -> None:
        self._remove(list(self._hashes) if ids is None else ids.tolist())

    def _remove(self, ids: list[int]) -> None:
        if hashes := [self._hashes.pop(block) for block in ids if block in self._hashes]:
            self._recorder.enqueue(BlockRemoved(block_hashes=hashes, medium=self._medium))
