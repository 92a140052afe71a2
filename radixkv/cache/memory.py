"""Chooses what leaves the GPU and host memory, and counts what each tenant holds there.

Stock SGLang sorts all leaves at each eviction. Here the tree reports each change, and leaves enter and leave
the policy's queues as it does.
"""

import heapq
import math
from collections import Counter
from typing import NamedTuple

from radixkv.cache.base import GPU, HOST, LEVELS, PENDING_DELETE, Found, Node, Tree, subtree
from radixkv.cache.tenants import TenantRules
from radixkv.core.layout import KvLayout
from radixkv.core.scope import Scope
from radixkv.policy import History, Holds, Limits, Policy, Shares


class Claim(NamedTuple):
    """A copy that needs room in host memory. It yields to holds, and to other tenants' reserves."""

    tenant: int
    urgent: bool  # it does not yield to what waiting requests need


class Leaves(set[Node]):
    """One level's evictable leaves: a set, as the engine expects, with a policy's queue kept in step."""

    def __init__(self, history: History, rules: TenantRules, tier: str) -> None:
        super().__init__()
        self.level = LEVELS[tier]
        self.policy = Policy(history)
        self.wanted = Policy(history)  # leaves that were passed over because a waiting request needs them
        self.shares = Shares({})
        self.stranded: dict[Node, None] = {}  # leaves that had no resume point when they were last seen
        self._tier = tier
        self.set_rules(rules)

    def set_rules(self, rules: TenantRules) -> None:
        self.shares.set_limits({**rules.limits.get(self._tier, {}), PENDING_DELETE.tenant: Limits(quota=0)})

    def add(self, node: Node) -> None:
        if node not in self:
            super().add(node)
            self.policy.add(node, node.state.mark, partition=node.state.scope.tenant)

    def queue(self, node: Node, leased_until_s: float = 0.0) -> None:
        state = node.state
        self.wanted.discard(node)
        self.policy.add(node, state.mark, partition=state.scope.tenant, leased_until_s=leased_until_s)

    def discard(self, node: Node) -> None:  # type: ignore[override]
        if node in self:
            super().discard(node)
            self.policy.discard(node)
            if node.state.wanted:
                self.wanted.discard(node)
            self.stranded.pop(node, None)


class MemoryIndex:
    """The manager's records of the tree. The tree sets `tree`, and calls the methods of the first group."""

    tree: Tree

    def __init__(self, layout: KvLayout, history: History, rules: TenantRules, gpu_blocks: int) -> None:
        self.history, self.rules = history, rules
        self.holds = Holds()
        self.trimming = False  # evictions take only what is above a quota
        self.claim: Claim | None = None  # what an eviction from host memory makes room for
        self.changed: dict[int, Node] | None = None  # while watched: the nodes that may have moved
        self.evicted_tokens = [0, 0]  # by level
        # Decoding frees a block at a time. Cutting that finely would leave long chains of tiny nodes.
        self._least_cut_blocks = max(1, gpu_blocks // 256)
        self.set_layout(layout)
        self.clear()

    def set_layout(self, layout: KvLayout) -> None:
        self.layout = layout
        self._block_tokens = layout.block_tokens
        self._block_bytes = layout.block_bytes, layout.stored.block_bytes  # by level
        self.has_points = layout.point_bytes > 0

    # What the tree calls.

    def clear(self) -> None:
        self.levels = tuple(Leaves(self.history, self.rules, tier) for tier in ("gpu", "host-memory"))
        self.expiries: list[tuple[float, int]] = []  # a heap, with the id of each node that has an expiry
        self._most_expiries = 64
        # Nodes whose resume point waits to be written. True once host memory has wanted its room.
        self.unwritten: dict[Node, bool] = {}
        self.resumed: Counter[Node] = Counter()  # where the waiting requests will resume
        self.duplicates: dict[Node, None] = {}  # the nodes that are on both levels, oldest first
        # The GPU's next victims, in order, with their blocks. Their duplicates are kept.
        self.outgoing: dict[Node, int] = {}
        self.outgoing_blocks = 0

    def update(
        self, node: Node, parent: Node, on_gpu: bool, in_host: bool, locked: bool, host_locked: bool
    ) -> None:
        """The node's copies, locks or children may have changed."""
        state = node.state
        if state.levels != (on_gpu, in_host) or self.has_points:
            self._charge(node, on_gpu, in_host)
        if on_gpu != state.counted:
            parent.state.gpu_children += 1 if on_gpu else -1
            state.counted = on_gpu
            state.reloaded &= on_gpu
        gpu, host = self.levels
        if on_gpu and not (locked or state.gpu_children):
            if self.has_points or node not in gpu:
                self._add_leaf(gpu, node)
        elif node in gpu:
            gpu.discard(node)
        if in_host and not (on_gpu or locked or host_locked or node.children):
            self._add_leaf(host, node)
        elif node in host:
            host.discard(node)

    def removed(self, node: Node, parent: Node) -> None:
        parent.state.gpu_children -= node.state.counted
        node.state.counted = False
        self._charge(node, False, False)

    def was_split(self, head: Node, tail: Node) -> None:
        """`head` is new, and has taken the first blocks of `tail`."""
        new, old = head.state, tail.state
        new.mark, new.scope, new.storable = old.mark, old.scope, old.storable
        old.levels = None  # it is charged again, for fewer blocks
        new.reloaded, new.sent_s, new.wanted = old.reloaded, old.sent_s, old.wanted
        blocks = len(head.key) // self._block_tokens
        if tail in self.outgoing:
            self.outgoing[tail] -= blocks
            self.outgoing[head] = blocks
        new.published = old.published[0], None
        new.counted, new.gpu_children = old.counted, int(old.counted)
        if old.expires_s:
            self.set_expiry(head, old.expires_s)
        if len(old.keys):
            # Copies, so that a short node does not keep a long prompt's array alive.
            new.keys, old.keys = old.keys[:blocks].copy(), old.keys[blocks:].copy()

    def account(self, node: Node) -> None:
        """Brings up to date what the node adds to its tenant's use. Windows and states count in bytes."""
        self._charge(node, not node.evicted, node.backuped)

    def _charge(self, node: Node, on_gpu: bool, in_host: bool) -> None:
        state = node.state
        state.levels = on_gpu, in_host
        gpu = host = blocks = len(state.keys) or len(node.key) // self._block_tokens
        if self.has_points:
            gpu_bytes, host_bytes = self.tree.point_bytes(node)
            gpu -= -gpu_bytes // self._block_bytes[GPU]
            host -= -host_bytes // self._block_bytes[HOST]
        gpu, host = gpu * on_gpu, host * in_host
        tenant, before = state.scope.tenant, state.accounted
        if (tenant, gpu, host) != before:
            state.accounted = tenant, gpu, host
            for level, was, now in ((GPU, before[1], gpu), (HOST, before[2], host)):
                if not (was or now):
                    continue
                used = self.levels[level].shares.used
                used[before[0]] -= was
                used[tenant] += now
                if was and not (now or gpu):
                    self.evicted_tokens[level] += blocks * self._block_tokens
            if gpu and host:
                self.duplicates[node] = None
            else:
                self.duplicates.pop(node, None)
            if not gpu and node in self.outgoing:
                self._stays(node)
        if self.changed is not None:
            self.changed[node.id] = node

    def point_changed(self, node: Node, window_tokens: int) -> None:
        """The node has gained or lost a state, or window pages that the nodes below it may depend on."""
        self.account(node)
        below = [(child, len(child.key)) for child in node.children.values()] if window_tokens else []
        while below and self.changed is not None:
            child, tokens = below.pop()
            if tokens < window_tokens:
                self.changed[child.id] = child
                below += [(lower, tokens + len(lower.key)) for lower in child.children.values()]

    def victim(self, level: int, wanted_tokens: int) -> Node | None:
        """The leaf to evict next, cut down to its tail if it is longer than what is wanted.

        From host memory it may also be a node that is still on the GPU, which then loses only its copy.
        """
        leaves, trimming = self.levels[level], self.trimming and self.claim is None
        if not trimming:
            if leaves.stranded and (stranded := self._stranded_leaf(leaves)):
                return stranded
            if level == HOST and (duplicate := self._duplicate(outgoing=False)):
                return duplicate
        short = 0 if trimming else max(-(-wanted_tokens // self._block_tokens), self._least_cut_blocks)
        node, kept = self._choose(leaves, short)
        if level == GPU and node and short and not node.backuped and (copied := self._copied_leaf(node)):
            leaves.queue(node)  # it has become the cheapest since the last copies were made
            due = leaves.shares.due(copied.state.scope.tenant, short)
            node, kept = copied, self.outgoing[copied] - due
        if node and kept > 0:
            self.tree.split(node, kept)
        return node

    # What the manager calls.

    def choose_outgoing(self, blocks: int, slack: int) -> list[Node]:
        """Makes `outgoing` the nodes that the GPU would give up if it had to free that many blocks now.

        Those that were copied for it before stay first, so that the next eviction need not wait for new
        copies. The last is left whole if it has its copy, or is no more than `slack` too long.
        """
        gpu, chosen = self.levels[GPU], {}
        earlier = () if gpu.shares.excess() else self.outgoing
        copied = (node for node in earlier if node in gpu.policy and self._can_leave_at_once(node))
        self.outgoing, parents = {}, []
        children_gone: Counter[Node] = Counter()
        while blocks > 0:
            if node := next(copied, None):
                gpu.policy.discard(node)
            else:
                node, kept = self._choose(gpu, max(blocks, self._least_cut_blocks))
            if node is None:
                break
            if not node.backuped and kept > slack:
                self.tree.split(node, kept)
            chosen[node] = len(node.key) // self._block_tokens
            blocks -= chosen[node]
            gpu.shares.used[node.state.scope.tenant] -= chosen[node]
            parent = node.parent
            assert parent is not None
            children_gone[parent] += 1
            if children_gone[parent] == parent.state.gpu_children and not self.tree.in_use(parent):
                gpu.queue(parent)
                parents.append(parent)
        # Nothing has left, so the queues and the counts are put back.
        for node in parents:
            gpu.policy.discard(node)
            gpu.wanted.discard(node)
        for node, size in reversed(chosen.items()):
            gpu.shares.used[node.state.scope.tenant] += size
            if node in gpu:
                gpu.queue(node)
        self.outgoing, self.outgoing_blocks = chosen, sum(chosen.values())
        return list(chosen)

    def want(self, found: Found, requests: int) -> None:
        """That many more waiting requests have this match, or that many fewer."""
        self._count_wanted(found.kv, requests)
        self.resumed[found.usable] += requests
        if not self.resumed[found.usable]:
            del self.resumed[found.usable]

    def condemn(self, top: Node) -> None:
        """Has a subtree deleted as soon as it is unlocked."""
        for node in subtree(top):
            node.state.storable = False
            self.set_scope(node, PENDING_DELETE)

    def cut_off_children(self, node: Node) -> None:
        """The node leaves the GPU without a copy, so nothing can use what lies below it in host memory.

        That may be locked for a transfer, which an eviction must not wait for.
        """
        for child in list(node.children.values()):
            self.condemn(child)
            self._count_wanted(node, -child.state.wanted)
            self.tree.detach(child, to_root=True)

    def is_stranded(self, node: Node) -> bool:
        """Whether no request could use the node's last block, for want of a resume point at or below it."""
        return not node.children and self.tree.point_level(node) is None

    def held(self, node: Node, level: int) -> tuple[int, float]:
        """How many of the node's blocks are kept on `level` by a hold that ends in it, and until when."""
        state = node.state
        if not self.holds or state.scope == PENDING_DELETE:
            return 0, 0.0
        return self.holds.deepest(state.keys[:, 0], level)

    def must_write_first(self, node: Node, level: int) -> bool:
        """Whether an eviction should pass the node over until its resume point, now due, has been written."""
        if level == HOST and node in self.unwritten:
            self.unwritten[node] = True
            return True
        return False

    def written(self, node: Node) -> None:
        """The node's resume point has gone to the disk, or no longer needs to."""
        if self.unwritten.pop(node, False) and node in self.levels[HOST]:
            self.levels[HOST].queue(node)

    def end_leases(self) -> None:
        """Call this when holds change. A leaf that is still held is leased again when its turn comes."""
        for leaves in self.levels:
            leaves.policy.end_leases(math.inf)

    def note_use(self, node: Node, scope: Scope, storable: bool, now_s: float) -> None:
        state = node.state
        state.storable |= storable
        if node in self.outgoing:
            self._stays(node)
        if state.scope != scope:
            self.set_scope(node, scope)
        elif self.has_points or self.changed is not None:
            self.account(node)  # it may just have got its keys, or a resume point
        if ttl_s := self.rules.ttls_s.get(scope.tenant):
            self.set_expiry(node, now_s + ttl_s)

    def set_expiry(self, node: Node, expires_s: float) -> None:
        if not node.state.expires_s:
            if len(self.expiries) > self._most_expiries:  # most entries may be of evicted nodes
                self.expiries = sorted(entry for entry in self.expiries if self.tree.find(entry[1]))
                self._most_expiries = 2 * len(self.expiries) + 64
            heapq.heappush(self.expiries, (expires_s, node.id))
        node.state.expires_s = expires_s

    def set_rules(self, rules: TenantRules, now_s: float) -> None:
        """A new or shorter TTL counts from now. The blocks of a tenant that has left expire as before."""
        before, self.rules = self.rules, rules
        for leaves in self.levels:
            leaves.set_rules(rules)
        if rules.ttls_s == before.ttls_s:
            return
        self.expiries = []
        for node in self.tree.nodes():
            state = node.state
            if ttl_s := rules.ttls_s.get(state.scope.tenant):
                state.expires_s = min(state.expires_s or math.inf, now_s + ttl_s)
            elif state.scope.tenant in rules.names:
                state.expires_s = 0.0
            if state.expires_s:
                heapq.heappush(self.expiries, (state.expires_s, node.id))

    def set_scope(self, node: Node, scope: Scope) -> None:
        node.state.scope = scope
        self.account(node)
        for leaves in self.levels:
            if node in leaves:
                leaves.queue(node)

    def check(self) -> None:
        """Raises AssertionError unless counts, keys and queues agree with the tree."""
        used: tuple[Counter[int], Counter[int]] = (Counter(), Counter())
        for node in self.tree.nodes():
            state, blocks = node.state, len(node.key) // self._block_tokens
            on_gpu = sum(not child.evicted for child in node.children.values())
            assert state.gpu_children == on_gpu, f"node {node.id} miscounts its children on the GPU"
            assert len(state.keys) in (0, blocks), f"node {node.id} has the wrong number of keys"
            for counts, present, charged in zip(
                used, (not node.evicted, node.backuped), state.accounted[1:], strict=True
            ):
                for_points = charged - present * blocks
                assert for_points == 0 or (for_points > 0 and present and self.has_points), (
                    f"node {node.id} is charged wrongly"
                )
                counts[state.scope.tenant] += charged
        for leaves, counts in zip(self.levels, used, strict=True):
            policy, wanted = leaves.policy, leaves.wanted
            assert len(policy) + len(wanted) == len(leaves), "a queue holds a node that is not a leaf"
            assert all(node in policy or (node in wanted and node.state.wanted) for node in leaves), (
                "a leaf is missing from its queue"
            )
            assert leaves.shares.used == counts, "a tenant's blocks are miscounted"
        on_both = {node for node in self.tree.nodes() if node.backuped and not node.evicted}
        assert self.duplicates.keys() == on_both, "the duplicates are listed wrongly"
        assert self.outgoing_blocks == sum(self.outgoing.values()), "the next victims are miscounted"
        for node, blocks in self.outgoing.items():
            assert self.tree.find(node.id), f"node {node.id} is among the next victims, and is deleted"
            assert not node.evicted, f"node {node.id} is among the next victims, and has left"
            assert len(node.key) == blocks * self._block_tokens, f"victim {node.id} has another size"

    def _choose(self, leaves: Leaves, short: int) -> tuple[Node | None, int]:
        """Takes the next victim out of its queue. Returns it, and how many of its first blocks stay."""
        level, leased, passed = leaves.level, set(), set()
        while (node := self._pop(leaves, short)) is not None:
            if level == HOST and not node.evicted:
                return node, 0
            state, blocks = node.state, len(node.key) // self._block_tokens
            kept = blocks - leaves.shares.due(state.scope.tenant, short)
            if node in leased:
                return node, kept
            # Holds are looked up only here, so they cost a request nothing.
            held, until_s = self.held(node, level)
            if not held and short and self.must_write_first(node, level):
                held, until_s = blocks, math.inf
            if held == blocks:
                leaves.queue(node, until_s)
                leased.add(node)  # it comes up again only if nothing else is left
            elif state.wanted and state.scope != PENDING_DELETE and node not in passed:
                leaves.wanted.add(node, state.mark, partition=state.scope.tenant)
                passed.add(node)
            else:
                return node, max(kept, held)
        return None, 0

    def _pop(self, leaves: Leaves, short: int) -> Node | None:
        """Spare leaves go first, then those that waiting requests need, then reserves, and holds last."""
        shares, claim = leaves.shares, self.claim if leaves.level == HOST else None
        tenant = claim.tenant if claim else None
        node: Node | None = shares.pop_spare(leaves.policy, short, tenant)
        if node or not short:
            return node
        if claim:
            return shares.pop_spare(leaves.wanted, short, tenant) if claim.urgent else None
        return (
            (self._duplicate(outgoing=True) if leaves.level == HOST else None)
            or shares.pop_spare(leaves.wanted, short)
            or leaves.policy.pop_among(shares.used)
            or leaves.wanted.pop()
            or leaves.policy.pop()
        )

    def _duplicate(self, *, outgoing: bool) -> Node | None:
        """The newest duplicate, which is likely to stay on the GPU the longest."""
        for node in reversed(self.duplicates):
            if (node in self.outgoing) == outgoing and self.tree.can_drop_copy(node):
                return node
        return None

    def _copied_leaf(self, rival: Node) -> Node | None:
        """The first of the next victims that can leave at once, in place of one that has no copy."""
        gpu, tenant = self.levels[GPU], rival.state.scope.tenant
        if tenant == PENDING_DELETE.tenant:
            return None
        for node in self.outgoing:
            if (
                node in gpu
                and node.state.wanted <= rival.state.wanted
                and self._can_leave_at_once(node, tenant)
            ):
                return node
        return None

    def _can_leave_at_once(self, node: Node, payer: int | None = None) -> bool:
        """Whether the node has its copy, and is kept by no hold and by no reserve but the `payer`'s."""
        tenant = node.state.scope.tenant
        is_spare = tenant == payer or self.levels[GPU].shares.is_spare(tenant)
        return node.backuped and is_spare and not self.held(node, GPU)[0]

    def _stays(self, node: Node) -> None:
        """The node is no longer among the next victims."""
        self.outgoing_blocks -= self.outgoing.pop(node, 0)

    def _count_wanted(self, node: Node, requests: int) -> None:
        while (parent := node.parent) is not None:
            node.state.wanted += requests
            if requests > 0:
                self._stays(node)
            elif not node.state.wanted:
                for leaves in self.levels:
                    if node in leaves.wanted:
                        leaves.queue(node)
            node = parent

    def _add_leaf(self, leaves: Leaves, node: Node) -> None:
        leaves.add(node)
        if self.has_points and self.is_stranded(node):
            leaves.stranded[node] = None

    def _stranded_leaf(self, leaves: Leaves) -> Node | None:
        while leaves.stranded:
            node, _ = leaves.stranded.popitem()
            if self.is_stranded(node) and not (node.state.wanted or self.held(node, leaves.level)[0]):
                return node
        return None
