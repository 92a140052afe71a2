"""Chooses the data-parallel group for each request in prod, as a router chooses among replicas."""

from collections.abc import Callable

from radixkv.core import keys, messages, wire
from radixkv.core.placement import KeyedPrompt, Placed, Replica, place
from radixkv.core.view import View
from radixkv.server.identity import EngineIdentity
from radixkv.server.port import TokenizedPrompt


class GroupPlacement:
    def __init__(
        self,
        engine: messages.Started,
        identity: EngineIdentity,
        speeds: Callable[[], wire.Speeds],
        share_remote: bool,
    ) -> None:
        """With `share_remote`, a group can restore from the remote tier what another has computed."""
        self._layout, self._identity, self._speeds = engine.layout, identity, speeds
        self.views = [View(needs_points=bool(engine.layout.point_bytes)) for _ in range(engine.groups)]
        self._groups = [Replica(view, remote="shared" if share_remote else "") for view in self.views]
        self._placed: dict[str, Placed[Replica]] = {}  # by scheduler request id

    def place(self, prompt: TokenizedPrompt, group: int | None = None) -> int:
        """Returns the request's group, and counts the request in its load. A given `group` is obeyed."""
        self.end(prompt.rid, computed=True)  # a client may use an id again
        keyed, speeds = self._keyed(prompt), self._speeds()
        for replica in self._groups:
            replica.speeds = speeds
        candidates = self._groups if group is None else [self._groups[group]]
        placed = self._placed[prompt.rid] = place([(replica, keyed) for replica in candidates])
        return self._groups.index(placed.replica)

    def end(self, rid: str, *, computed: bool) -> None:
        """Takes a request out of its group's load, if it is still in it."""
        if (placed := self._placed.pop(rid, None)) is not None:
            placed.end(computed=computed)

    def handle(self, event: messages.Event) -> None:
        if isinstance(event, messages.Prefilled):
            for placed in filter(None, map(self._placed.get, event.first_tokens)):
                placed.still_queued(0)
        elif isinstance(event, messages.Released) and event.finish_reason is not None:
            self.end(event.rid, computed=True)

    def stats(self) -> dict[str, dict[str, int]]:
        """Each group's load."""
        return {
            "running": {str(number): group.running for number, group in enumerate(self._groups)},
            "queued_tokens": {str(number): group.queued_tokens for number, group in enumerate(self._groups)},
        }

    def _keyed(self, prompt: TokenizedPrompt) -> KeyedPrompt:
        layout, tokens = self._layout, prompt.input_ids
        root = self._identity.root(prompt.extra_key, prompt.cache_salt, prompt.lora_id)
        text = keys.of_prompt(root, tokens, layout, layout.blocks_in(prompt.text_tokens))
        ids = text[:, 0].tolist()
        if prompt.media:
            # Only a scheduler knows the keys from here on. These match no report, but as guesses they bring
            # a conversation about an image back to its group.
            parent = keys.digest(text[-1].tobytes() if ids else root, prompt.media)
            rest = tokens[len(ids) * layout.block_tokens :]
            ids += keys.chain(parent, rest, layout.block_tokens)[:, 0].tolist()
        return KeyedPrompt(ids, len(tokens), layout.block_tokens)
