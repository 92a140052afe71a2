"""LoRA adapters, known by their content."""

from typing import Any

from radixkv.cache.ranks import RankGroup
from radixkv.core import keys
from radixkv.engine.scheduler import identity


class Adapters:
    """Both tables are by SGLang's id, and keep unloaded adapters, whose blocks may still be cached."""

    def __init__(self, scheduler: Any, ranks: RankGroup) -> None:
        self._scheduler, self._ranks = scheduler, ranks
        self.digests: dict[str, bytes] = {}
        self.names: dict[str, str] = {}

    def digest(self, lora_id: str) -> bytes:
        manager = self._scheduler.tp_worker.model_runner.lora_manager
        lora = manager.loras[lora_id]
        if not hasattr(lora, "radixkv_digest"):  # on the adapter, since an id may be loaded anew
            lora.radixkv_digest = keys.digest(*self._ranks.all_gather(identity.adapter(lora)))
            self.digests[lora_id] = lora.radixkv_digest
            self.names[lora_id] = manager.lora_refs[lora_id].lora_name
        return lora.radixkv_digest

    def named(self, name: str) -> list[bytes]:
        """The digest of each adapter that has, or had, this name."""
        manager = getattr(self._scheduler.tp_worker.model_runner, "lora_manager", None)
        for lora_id, ref in getattr(manager, "lora_refs", {}).items():
            if ref.lora_name == name:
                self.digest(lora_id)
        return sorted({self.digests[lora_id] for lora_id, known in self.names.items() if known == name})
