"""What the schedulers have said about the weights, from which every prompt's block keys start."""

from radixkv.core import keys, messages


class EngineIdentity:
    def __init__(self) -> None:
        self.model = b""  # empty outside prod, and until a scheduler has reported
        self._adapters: dict[int, dict[str, bytes]] = {}  # by group, then by the engine's id

    def handle(self, event: messages.Event) -> None:
        if isinstance(event, messages.Identified):
            self.model, self._adapters[event.group] = event.identity, event.adapters

    @property
    def keying(self) -> str:
        """A name that changes whenever some request's root key may have."""
        known = {lora_id for adapters in self._adapters.values() for lora_id in adapters}
        return keys.digest(self.model, *sorted(known)).hex() if self.model else ""

    def root(self, extra_key: str | None, cache_salt: str | None, lora_id: str | None) -> bytes:
        """The root key that the schedulers use for such a request.

        An adapter has no digest until its first request, and no blocks in memory either, so its id stands in.
        """
        adapter = None
        if lora_id:
            digests = (adapters[lora_id] for adapters in self._adapters.values() if lora_id in adapters)
            adapter = next(digests, lora_id.encode())
        return keys.root(self.model, extra_key or "", cache_salt or None, adapter)
