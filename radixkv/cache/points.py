"""Which resume points to take during a prefill, and which to give up when their pool is full."""

from collections.abc import Callable, Iterable

from radixkv.cache.base import PENDING_DELETE, Node, Request
from radixkv.cache.memory import MemoryIndex
from radixkv.policy.ages import age_bin

# A point that serves no fork, hold or request's end pays only if a new fork happens to fall just below it.
_SPARE_WORTH = 0.02
_WANTED, _HELD = 1e300, float("inf")


def next_to_take(request: Request, done_blocks: int) -> int | None:
    """The next depth, past `done_blocks`, at which the request's prefill should pause to leave a point.

    Those are its holds, and the fork where it left what was cached. The engine leaves a point at the prompt's
    end by itself, but a state there is of no use if it has taken in the template's last tokens.
    """
    state = request.radixkv
    layout, prompt_tokens = state.layout, len(request.origin_input_ids)
    depths = [state.fork_blocks, *(hold.tokens // layout.block_tokens for hold in state.meta.holds)]
    end = layout.prompt_end_blocks(prompt_tokens)
    has_state = any(part.point_bytes and not part.window_tokens for part in layout.parts)
    if has_state and end < layout.resumable_blocks(layout.blocks_in(prompt_tokens)):
        depths.append(end)
    return min((depth for depth in map(layout.resumable_blocks, depths) if depth > done_blocks), default=None)


def is_shared(index: MemoryIndex, node: Node, level: int) -> bool:
    """Whether several conversations are expected to resume at the node's end: it is a fork, or is held."""
    return len(node.children) > 1 or node.state.forks_below or index.held(node, level)[0] > 0


def _is_landmark(index: MemoryIndex, node: Node, level: int) -> bool:
    """Whether requests are expected to resume at the node's end: a fork, a hold, a request's end, or where a
    waiting request's match ends."""
    ends = not node.children or node.state.ends_request
    return ends or node in index.resumed or is_shared(index, node, level)


class PointRanking:
    """Ranks the nodes that own one part of a resume point: the pages of a window, or a state.

    A node is worth the chance of its next use, times the tokens that would be recomputed without it, for each
    byte that it takes.
    """

    def __init__(self, index: MemoryIndex, window_tokens: int, owns: Callable[[Node], bool]) -> None:
        """`window_tokens` is 0 for a state. `owns` says whether a node has this part on any level."""
        self._index, self._window_tokens, self._owns = index, window_tokens, owns

    def cheapest(self, nodes: Iterable[Node], level: int) -> tuple[Node | None, list[Node]]:
        """Of nodes given oldest first: the one to evict from `level`, and those that should stay."""
        worth = {node: self._worth(node, level) for node in nodes}
        passed = [node for node, value in worth.items() if value >= _WANTED]
        for node in sorted(worth, key=worth.__getitem__):
            served = self._served(node, level)
            if served is None or not self._index.must_write_first(served, level):
                return node, passed
        return next(iter(worth), None), passed

    def _worth(self, node: Node, level: int) -> float:
        if node.state.scope == PENDING_DELETE:
            return -1.0
        served = self._served(node, level)
        if served is not None and self._index.held(served, level)[0]:
            return _HELD
        if served in self._index.resumed:
            return _WANTED
        history, mark = self._index.history, (served or node).state.mark
        chance = history.table.scores.item(mark.row, age_bin(history.now_s - mark.time_s)) if mark else 0.0
        # Every state has one size, and so has every whole window.
        return chance * self._tokens_saved(node) * (1.0 if served else _SPARE_WORTH)

    def _served(self, node: Node, level: int) -> Node | None:
        """The landmark at or below the node whose resume point depends on it, if there is one."""
        below_tokens = 0
        while not _is_landmark(self._index, node, level):
            (node,) = node.children.values()
            below_tokens += len(node.key)
            if below_tokens >= self._window_tokens if self._window_tokens else self._owns(node):
                return None
        return node

    def _tokens_saved(self, node: Node) -> int:
        """The tokens from the resume point above the node to the node's end."""
        tokens, above = len(node.key), node.parent
        while above is not None and above.parent is not None:
            if self._owns(above) and (not self._window_tokens or _is_landmark(self._index, above, 0)):
                break
            tokens, above = tokens + len(above.key), above.parent
        return tokens
