"""The interfaces of the cache manager. Read this file first.

A prompt is cut into *blocks*, each with a key that hashes all tokens up to its end. The engine keeps blocks
in a radix `Tree`, whose nodes have copies on the GPU, in `HostMemory`, or both. Below host memory lies an
ordered list of `Tier`s: NVMe, then a remote store. `core.layout.KvLayout` says what a block holds, and
whether the model also needs a *resume point* (a sliding window or a recurrent state) to go on from a prefix.

`manager.CacheManager` makes every decision, and the `Engine` carries it out:

- `memory` chooses what leaves the GPU and host memory, and `points` which resume points to take and keep.
- `waiting` says what the queued requests will use, which leaves last.
- `copier` copies the GPU's next victims to host memory, so that the two add up and an eviction does not wait.
- `writeback` copies blocks down to the tiers while they are still in use.
- `planner` chooses between reading a prefix and recomputing it, and `restore` reads it into host memory.
- `expiry` deletes blocks at a TTL, above a quota, or on an admin's word.

Each rank runs its own manager, and their trees must never differ. So whatever one rank sees of its clock or
its disk reaches the tree only through `ranks.RankGroup`.

SGLang's nodes and requests satisfy `Node` and `Request` as they are, so nothing is wrapped at run time.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from radixkv.cache.tenants import TenantRules
from radixkv.core import keys as block_keys
from radixkv.core.commands import Checksums, Result, TokenPrefix
from radixkv.core.keys import NO_KEYS, Keys
from radixkv.core.layout import KvLayout
from radixkv.core.request import RequestMeta
from radixkv.core.scope import Scope, Selector
from radixkv.policy import Ids, Mark, Visit
from radixkv.policy.cost import RestoreCost
from radixkv.store import Meta, Pages, Transfer

# The local tiers, fastest first. A hold applies at one level and at all below it.
GPU, HOST, NVME = range(3)
LEVELS = {"gpu": GPU, "host-memory": HOST, "nvme": NVME}

NO_SCOPE = Scope()
# The scope of blocks that are to be deleted. Its quota is 0, so they go as soon as they are unlocked.
PENDING_DELETE = Scope(tenant=-1)

# Places in host memory, by the name of the pool. Every pool that shares that pool's indices is meant too.
Slots = dict[str, NDArray[np.int64]]


class Clock(Protocol):
    """This rank's own clock, such as the `time` module."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


# The tree.


@dataclass(slots=True)
class NodeState:
    """What the manager keeps about one node."""

    keys: Keys = field(default_factory=lambda: NO_KEYS)  # empty until a request has labelled the node
    mark: Mark | None = None  # the policy's view of its last use
    scope: Scope = NO_SCOPE
    expires_s: float = 0.0  # 0 for never
    storable: bool = False  # a request that may reach a disk has used it
    ends_request: bool = False  # a prompt or an answer ends here, and no later turn has gone on from it
    forks_below: bool = False  # a request left cached KV here; the other branch may be only on disk
    reloaded: bool = False  # its KV on the GPU came back from host memory
    sent_s: float = -math.inf  # when a shared tier was last given its KV
    wanted: int = 0  # how many waiting requests match it
    gpu_children: int = 0
    counted: bool = False  # its parent's `gpu_children` includes it
    levels: tuple[bool, bool] | None = None  # whether it was on each when it was last charged
    accounted: tuple[int, int, int] = (0, 0, 0)  # its tenant, and the blocks charged on the GPU and the host
    published: tuple[int | None, int | None] = (None, None)  # the levels that watchers know: KV, resume point


class Node(Protocol):
    """A run of blocks in the engine's radix tree."""

    id: int
    state: NodeState

    def __hash__(self) -> int: ...

    @property
    def parent(self) -> "Node | None":
        """None for the root, which holds no blocks."""

    @property
    def children(self) -> Mapping[object, "Node"]: ...

    @property
    def key(self) -> Sized:
        """Its tokens."""

    @property
    def evicted(self) -> bool:
        """Whether it has left the GPU."""

    @property
    def backuped(self) -> bool:
        """Whether it has a place in host memory. Its parent may lack one, if that is on the GPU."""

    @property
    def write_through_pending_id(self) -> int | None:
        """None unless the copy to that place is still under way."""


def path_to(node: Node) -> list[Node]:
    """The nodes from just below the root down to `node`."""
    nodes = []
    while (parent := node.parent) is not None:
        nodes.append(node)
        node = parent
    nodes.reverse()
    return nodes


def is_copying(nodes: Iterable[Node]) -> bool:
    """Whether a copy of any of these nodes to host memory is under way."""
    return any(node.write_through_pending_id is not None for node in nodes)


def subtree(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack += node.children.values()


class Tree(Protocol):
    """The engine's radix tree. Only leaves are evicted, so a lock on a node keeps its ancestors too."""

    @property
    def root(self) -> Node: ...

    def find(self, node_id: int) -> Node | None:
        """None once the node has been deleted."""

    def nodes(self) -> list[Node]:
        """All but the root."""

    def split(self, node: Node, blocks: int) -> Node:
        """Gives the node's first `blocks` to a new parent, and returns that."""

    def detach(self, node: Node, *, to_root: bool = False) -> None:
        """Puts a subtree out of every request's reach, without freeing it.

        `to_root` also frees its parent of it, and is for a subtree that has left the GPU.
        """

    def in_use(self, node: Node) -> bool:
        """Whether a running request needs the node on the GPU."""

    def lock_host(self, node: Node, *, point: bool = True) -> Callable[[], None]:
        """Keeps the node's copy in host memory, if it has one, until the returned function is called.

        Its resume `point` is kept too, if each node that owns a part of that has a copy.
        """

    def can_drop_copy(self, node: Node) -> bool:
        """Whether the node is on both levels, and nothing reads, writes or locks its copy in host memory."""

    def lacks_point_copy(self, node: Node) -> bool:
        """Whether the GPU has a window or a state for the node that host memory lacks."""

    def point_level(self, node: Node) -> int | None:
        """GPU or HOST if a request could resume at the node's end from that level, and else None."""

    def point_bytes(self, node: Node) -> tuple[int, int]:
        """The bytes of window and state that the node owns on the GPU and in host memory."""


class HostMemory(Protocol):
    """The engine's host pools, as memory that the tiers read from and write into."""

    @property
    def capacity_blocks(self) -> int: ...

    @property
    def free_blocks(self) -> int: ...

    @property
    def block_bytes(self) -> int:
        """Of this rank's share of a block."""

    def allocate(self, blocks: int) -> Slots:
        """There must be that many free."""

    def allocate_point(self, depth: int) -> Slots | None:
        """Room for the resume point after `depth` blocks. It evicts other points if it must."""

    def free(self, slots: Slots) -> None: ...

    def reclaim(self, slots: Slots) -> None:
        """Takes these slots out of the pools again, after a flush has marked everything free."""

    def slots_of(self, path: Sequence[Node]) -> Slots: ...

    def point_of(self, node: Node) -> Slots | None:
        """The resume point at the node's end, if all of it is in host memory."""

    def attach_point(self, node: Node, slots: Slots) -> None:
        """Makes `slots` the resume point at the node's end, and frees whatever part it had already."""

    def cut(self, slots: Slots, start: int, stop: int | None = None) -> Slots:
        """The slots of some of the blocks."""

    def pages(self, slots: Slots) -> Pages:
        """The addresses of blocks."""

    def point_pages(self, slots: Slots) -> Pages:
        """The addresses of a resume point, cut into pieces of one block's size."""


# Requests.


@dataclass(slots=True)
class RequestState:
    """What the manager keeps about one scheduler request."""

    meta: RequestMeta
    layout: KvLayout
    client_key: str  # the request's own `extra_key`, before the cache added to it
    root_key: bytes = b""
    scope: Scope = NO_SCOPE
    keys: Keys = field(default_factory=lambda: NO_KEYS)  # of the leading blocks that were needed so far
    visit: Visit | None = None
    begun_holds: frozenset[str] = frozenset()
    # Where the model needs resume points: how far some tier has its KV, be that usable or not.
    fork_blocks: int = 0
    awaited_rounds: frozenset[int] = frozenset()  # of copies to host memory, which made room for it
    awaited_loads: int = 0  # how often it has let other requests' loads end before such a round
    # For the decision log.
    compressed_tokens: int = 0  # the most tokens of compressed KV that it has read
    miss_reason: str | None = None  # set only where a restore fell short
    declined: bool = False  # a tier held more, but prefill was faster
    disk_wait_s: float = 0.0
    remote_tokens: int = 0

    def adopt(self, path: Sequence[Node]) -> None:
        """Takes the keys of a matched path from its nodes, which spares hashing those tokens again."""
        runs = []
        for node in path:
            if not len(node.state.keys):
                break
            runs.append(node.state.keys)
        if sum(map(len, runs)) > len(self.keys):
            self.keys = np.concatenate(runs) if len(runs) > 1 else runs[0]


class Request(Protocol):
    """A request in the engine's scheduler."""

    rid: str
    radixkv: RequestState
    origin_input_ids: array  # the prompt
    output_ids: array
    full_untruncated_fill_ids: array  # the prompt and the output so far
    extra_key: str | None
    cache_salt: str | None
    lora_id: str | None
    skip_radix_cache_insert: bool  # its KV must not be cached
    cached_tokens: int
    cached_tokens_device: int
    cached_tokens_host: int
    cached_tokens_storage: int

    def finished(self) -> bool: ...


def keys_of(request: Request, blocks: int) -> Keys:
    """The keys of the request's first `blocks`. Each is hashed once, when it is first needed."""
    state = request.radixkv
    if len(state.keys) < blocks:
        tokens = request.full_untruncated_fill_ids
        state.keys = block_keys.of_prompt(state.root_key, tokens, state.layout, blocks, state.keys)
    return state.keys[:blocks]


class Match(NamedTuple):
    """How much of a request the GPU and host memory hold. Depths are in blocks, from the prompt's start."""

    usable: int  # it could resume here
    kv: int  # its KV goes on to here. This equals `usable` unless the model needs resume points.
    limit: int  # it could use no more than this, since its last token must be computed
    node: Node  # ends at `kv`


class Found(NamedTuple):
    """The nodes in which a prompt's match ends."""

    kv: Node
    usable: Node  # it could resume here


class Engine(Protocol):
    """The scheduler around the tree."""

    @property
    def is_idle(self) -> bool:
        """Whether no batch is running."""

    @property
    def request_count(self) -> int:
        """How many requests are waiting or running."""

    @property
    def evictable_blocks(self) -> int:
        """How many blocks on the GPU no running request needs."""

    @property
    def loading_blocks(self) -> int:
        """How many blocks are on their way from host memory to the GPU."""

    @property
    def chunk_blocks(self) -> float:
        """The most that one batch computes, which may be infinite."""

    @property
    def half_done_blocks(self) -> int:
        """How many blocks remain of the prompt whose prefill has begun."""

    def waiting_requests(self) -> list[Request]: ...

    def first_waiting(self) -> str | None:
        """The id of the request at the head of the queue."""

    def retry_admission(self) -> None:
        """Has the engine look at its queue again, though no request has ended since it found no room."""

    def started_requests(self) -> list[Request]:
        """Those that have computed or received KV."""

    def adapter_digest(self, lora_id: str | None) -> bytes | None:
        """A hash of the adapter's weights."""

    def adapters_named(self, name: str) -> list[bytes]:
        """The digest of each adapter that has, or had, this name."""

    def adapter_digests(self) -> dict[str, bytes]:
        """By the engine's id, for those that have served a request."""

    def assign_root(self, request: Request) -> None:
        """Makes the tree keep the request's blocks apart from those with any other root key."""

    def match(self, request: Request) -> Match: ...

    def find(self, request: Request) -> Found:
        """As `match`, but it leaves the request as it is."""

    def match_prefix(self, prefix: TokenPrefix, root_key: bytes) -> list[Node]:
        """The nodes that hold KV of such a prompt, whether or not it could resume there."""

    def inserter(self, request: Request, start: int, stop: int) -> Callable[[Node, Slots], Node | None]:
        """A function that hangs the request's blocks from `start` on, or the first few of them, below a node.

        It takes over the slots, and returns the last node, or None if the tree could not take them.
        """

    def back_up(self, node: Node, *, kv_only: bool = False) -> None:
        """Starts to copy what host memory lacks of the node. Its path is locked until the copy has ended."""

    def finish_back_ups(self) -> None:
        """Waits for those copies."""

    def finish_copies(self) -> None:
        """Waits for the copies between the GPU and host memory."""

    def evict(self, level: int, blocks: int) -> int:
        """Frees that many blocks of the GPU or of host memory, if it can. Returns how many it freed."""

    def capacity_blocks(self, level: int) -> int:
        """0 for host memory if there is none."""

    def free_blocks(self, level: int) -> int: ...

    def used_tokens(self, level: int) -> int: ...

    def used_points(self, level: int) -> int:
        """How many resume points' worth of windows or states the level holds."""

    def check(self) -> Result:
        """Counts locked and leaked tokens. Raises AssertionError if the engine's own invariants fail."""

    def checksums(self, path: Sequence[Node]) -> Checksums:
        """By tier, a checksum of the bytes that the GPU and host memory hold for each block."""


# The tiers below host memory.


class Lookup(Protocol):
    """What a tier holds of a prompt. Depths are in blocks, from the prompt's start."""

    @property
    def done(self) -> bool: ...

    @property
    def failed(self) -> bool:
        """Whether the tier is in trouble, and may hold more than it says."""

    @property
    def kv(self) -> int:
        """How far its KV goes on from where memory's ends."""

    @property
    def points(self) -> Sequence[int]:
        """Where it has resume points."""

    def wait(self, timeout_s: float) -> None: ...


class UsedPath(NamedTuple):
    """A path from the root, as a tier is offered it."""

    keys: Keys
    meta: Meta
    visit: Visit | None  # None at shutdown, when the write budget no longer applies
    held_blocks: int  # how many of them a hold keeps
    now_s: float


class Written(NamedTuple):
    """A write that a tier has begun."""

    transfer: Transfer | None = None
    blocks: int = 0  # how many the transfer may read
    depth: int = 0  # how many of the path's blocks the tier has, or will have


@dataclass
class RestoreCounts:
    declined: int = 0  # because prefill was faster
    timed_out: int = 0
    shared: int = 0  # with another request's read


class Tier(Protocol):
    """One rank's view of a store below host memory. No call waits for I/O, and none touches the tree."""

    name: str
    # A local tier answers lookups from memory, and only this replica reads it.
    is_local: bool
    timeout_s: float  # a read or a lookup that makes no progress for this long is given up
    speed: RestoreCost
    restores: RestoreCounts
    on_write: list[Callable[[Ids], None]]
    on_delete: list[Callable[[Ids | None], None]]  # None stands for blocks that it cannot name

    @property
    def lookup_s(self) -> float:
        """What a lookup can be expected to take."""

    @property
    def erasures(self) -> tuple[int, str | None]:
        """How many deletions the medium has yet to confirm, and why the last attempt failed."""

    def lookup(self, request: Request, match: Match) -> Lookup | None:
        """None if the tier cannot be asked now."""

    def peek(self, keys: Keys, scope: Scope) -> Transfer:
        """Its `present` says which of these blocks the tier has. Nothing is marked as used.

        A local tier reads only the ids.
        """

    def read(self, keys: Keys, pages: Pages, scope: Scope) -> Transfer: ...

    def on_short_read(self, unread: Keys, error: str | None) -> str:
        """Deals with a read that ended before these keys. Returns the request's `miss_reason`."""

    def probe(self, keys: Keys, scope: Scope) -> None:
        """Times a read that no request waits for, so that a tier judged slow is seen to recover."""

    def admit(self, path: UsedPath) -> range:
        """Notes the use of a path. Returns the blocks that it admits and may lack; it has those before."""

    def write(self, path: UsedPath, start: int, pages: Pages) -> Written:
        """Writes what it has admitted and lacks of the blocks from `start` on, which are in `pages`."""

    def write_point(self, path: UsedPath, mark: Mark | None, pages: Pages) -> Written:
        """Notes the use of the resume point at the path's end, and writes it if it is admitted and absent."""

    def note_arrival(self, tenant: int, now_s: float) -> None:
        """A request of this tenant has arrived."""

    def note_hit(self, visit: Visit, above_blocks: int, matched_blocks: int) -> None:
        """How much of a prompt the GPU and host memory held, and how much all tiers did."""

    def expire(self, now_s: float) -> None:
        """Deletes the blocks whose TTL has run out."""

    def set_rules(self, rules: TenantRules) -> None:
        """Applies the tenants' new quotas, reserves and TTLs."""

    def purge(self, targets: Sequence[tuple[Selector, Keys | None]]) -> None:
        """Deletes each selector's blocks, or only its prefix and what follows that. Raises StoreError if
        the deletion may not outlast a restart."""

    def clear(self) -> None:
        """Forgets every block. Raises StoreError as `purge` does."""

    def set_enabled(self, on: bool) -> None: ...

    def poll(self) -> None: ...

    def known_ids(self) -> Ids:
        """Every block that it can name without asking its medium."""

    def stats(self) -> Result: ...

    def check(self) -> None:
        """Raises AssertionError if its bookkeeping is inconsistent."""

    def close(self, timeout_s: float) -> None: ...
