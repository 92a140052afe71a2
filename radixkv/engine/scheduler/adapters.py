"""LoRA adapters, known by their content."""

from typing import Any

from radixkv.core import keys
from radixkv.engine.scheduler import identity
from radixkv.engine.scheduler.ranks import Ranks


class Adapters:
    """Both tables are by SGLang's id, and keep unloaded adapters, whose blocks may still be cached."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.digests: dict[str, bytes] = {}
        self.names: dict[str, str] = {}

    def digest(self, scheduler: Any, lora_id: str | None) -> bytes | None:
        if lora_id is None:
            return None
        manager = _manager(scheduler)
        lora = manager.loras[lora_id]
        if not hasattr(lora, "radixkv_digest"):
            lora.radixkv_digest = keys.digest(*self._ranks.gather(identity.adapter(lora)))
            self.digests[lora_id] = lora.radixkv_digest
            self.names[lora_id] = manager.lora_refs[lora_id].lora_name
        return lora.radixkv_digest

    def named(self, scheduler: Any, name: str) -> list[bytes]:
        """The digest of each adapter that has, or had, this name."""
        for lora_id, ref in getattr(_manager(scheduler), "lora_refs", {}).items():
            if ref.lora_name == name:
                self.digest(scheduler, lora_id)
        return sorted({self.digests[lora_id] for lora_id, known in self.names.items() if known == name})


def _manager(scheduler: Any) -> Any:
    return getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
