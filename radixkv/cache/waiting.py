"""Knows which cached blocks the waiting requests will use, so that those are evicted last."""

from dataclasses import dataclass

from radixkv.cache.base import Engine, Found, Request, path_to
from radixkv.cache.memory import MemoryIndex


@dataclass(slots=True)
class _Entry:
    request: Request
    found: Found | None = None  # its latest match
    marked: Found | None = None  # the match that the index knows of


class Waiting:
    """The requests in the engine's queue. Their matches reach the index only when `mark` is called, which
    spares the work for a request that runs before anything is evicted."""

    def __init__(self, index: MemoryIndex, engine: Engine) -> None:
        self._index, self._engine = index, engine
        self._entries: dict[str, _Entry] = {}
        self._unmarked: dict[str, _Entry] = {}

    def get(self, rid: str) -> Request | None:
        entry = self._entries.get(rid)
        return entry.request if entry else None

    def add(self, request: Request) -> None:
        self.remove(request.rid)
        self._entries[request.rid] = self._unmarked[request.rid] = _Entry(request)

    def matched(self, rid: str, found: Found) -> None:
        """The engine has matched the request's prompt again."""
        if (entry := self._entries.get(rid)) is not None and found != entry.found:
            entry.found, self._unmarked[rid] = found, entry

    def remove(self, rid: str) -> None:
        """The request runs, or was aborted."""
        if (entry := self._entries.pop(rid, None)) is not None:
            self._unmarked.pop(rid, None)
            if entry.marked is not None:
                self._index.want(entry.marked, -1)

    def mark(self) -> None:
        """Call this before an eviction."""
        while self._unmarked:
            _, entry = self._unmarked.popitem()
            found = entry.found = entry.found or self._engine.find(entry.request)
            self._index.want(found, 1)
            if entry.marked is not None:
                self._index.want(entry.marked, -1)
            entry.marked = found

    def forget_matches(self) -> None:
        """The tree has been emptied."""
        root = self._index.tree.root
        for entry in self._entries.values():
            entry.found, entry.marked = Found(root, root), None
        self._unmarked.clear()

    def lacks(self, rid: str | None) -> tuple[int, int]:
        """The blocks of a waiting request that have to be loaded to the GPU, and those to be computed."""
        if rid is None or (entry := self._entries.get(rid)) is None:
            return 0, 0
        self.mark()
        assert entry.found is not None
        tree, request, size = self._index.tree, entry.request, self._index.layout.block_tokens
        path = [node for node in path_to(entry.found.kv) if tree.find(node.id)]
        uncached = len(request.origin_input_ids) + len(request.output_ids) - sum(len(n.key) for n in path)
        return sum(len(node.key) for node in path if node.evicted) // size, -(-uncached // size)
