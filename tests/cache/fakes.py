"""An engine, a tier and a clock that a test steps by hand. A block is one token, and a node one block."""

import threading
from array import array
from dataclasses import dataclass, field

import numpy as np

from radixkv.cache import tenants
from radixkv.cache.base import HOST, Found, Match, NodeState, RestoreCounts, Written, keys_of, path_to
from radixkv.cache.manager import CacheManager
from radixkv.cache.memory import MemoryIndex
from radixkv.cache.ranks import RankGroup
from radixkv.core import keys as block_keys
from radixkv.core.layout import KvLayout, Part
from radixkv.core.request import RequestMeta
from radixkv.policy import History
from radixkv.policy.cost import RestoreCost
from radixkv.store import Pages
from radixkv.store.transfer import Promise

PLAIN = KvLayout.plain(1, 1 << 20)
WITH_STATES = KvLayout(1, (Part("kv", 1 << 20), Part("state", point_bytes=1 << 20)))


class FakeClock:
    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


@dataclass(eq=False)
class FakeNode:
    id: int
    key: tuple = ()
    parent: "FakeNode | None" = None
    slot: int = -1
    point: int | None = None
    locks: int = 0
    children: dict = field(default_factory=dict)
    state: NodeState = field(default_factory=NodeState)
    evicted = True
    backuped = True
    write_through_pending_id = None


class FakeRequest:
    extra_key = cache_salt = lora_id = None
    skip_radix_cache_insert = False
    output_ids = array("q")
    cached_tokens = cached_tokens_device = cached_tokens_host = cached_tokens_storage = 0

    def __init__(self, rid, tokens):
        self.rid = rid
        self.origin_input_ids = self.full_untruncated_fill_ids = array("q", tokens)

    def finished(self):
        return True


class FakeEngine:
    """The engine, its tree and its host memory in one. It has no GPU, and evicts nothing."""

    is_idle, request_count, block_bytes = False, 0, 1 << 20

    def __init__(self, capacity_blocks, has_points):
        self.capacity_blocks, self._has_points = capacity_blocks, has_points
        self.pools = {"kv": set(range(capacity_blocks)), "state": set(range(8))}  # the free slots
        self.root = FakeNode(0)
        self._nodes = {0: self.root}

    def find(self, node_id):
        return self._nodes.get(node_id)

    def nodes(self):
        return list(self._nodes.values())[1:]

    def lock_host(self, node, point=True):
        node.locks += 1
        return lambda: setattr(node, "locks", node.locks - 1)

    def detach(self, node):
        node.parent.children[object()] = node.parent.children.pop(node.key[0])

    def point_level(self, node):
        return None if node.point is None else HOST

    def lacks_point_copy(self, node):
        return False

    def point_bytes(self, node):
        return 0, 0

    @property
    def free_blocks(self):
        return len(self.pools["kv"])

    def allocate(self, blocks, pool="kv"):
        taken = sorted(self.pools[pool])[:blocks]
        self.pools[pool] -= set(taken)
        return {pool: np.array(taken, np.int64)}

    def allocate_point(self, depth):
        return self.allocate(1, "state")

    def free(self, slots):
        for pool, indices in slots.items():
            assert self.pools[pool].isdisjoint(indices.tolist()), "freed twice"
            self.pools[pool] |= set(indices.tolist())

    def reclaim(self, slots):
        for pool, indices in slots.items():
            self.pools[pool] -= set(indices.tolist())

    def slots_of(self, path):
        return {"kv": np.array([node.slot for node in path])}

    def point_of(self, node):
        return None if node.point is None else {"state": np.array([node.point])}

    def attach_point(self, node, slots):
        node.point = slots["state"].item()

    def cut(self, slots, start, stop=None):
        return {pool: indices[start:stop] for pool, indices in slots.items()}

    def pages(self, slots):
        (indices,) = slots.values()
        return Pages(indices.astype(np.uint64)[:, None], self.block_bytes)

    point_pages = pages

    def match(self, request):
        node, usable, kv = self.root, 0, 0
        for token in request.origin_input_ids[:-1]:
            if token not in node.children:
                break
            node, kv = node.children[token], kv + 1
            usable = kv if node.point is not None or not self._has_points else usable
        return Match(usable, kv, len(request.origin_input_ids) - 1, node)

    def inserter(self, request, start, stop):
        def insert(node, slots):
            keys = keys_of(request, start + len(slots["kv"]))
            for depth, slot in enumerate(slots["kv"].tolist(), start):
                token = request.origin_input_ids[depth]
                if token in node.children:
                    self.free({"kv": np.array([slot])})
                else:
                    child = node.children[token] = FakeNode(len(self._nodes), (token,), node, slot)
                    child.state.keys = keys[depth : depth + 1]
                    self._nodes[child.id] = child
                node = node.children[token]
            return node

        return insert

    def evict(self, level, blocks):
        return 0

    def started_requests(self):
        return []

    waiting_requests = started_requests

    def _nothing(self, *args, **kwargs):
        return None

    adapter_digest = assign_root = finish_back_ups = finish_copies = _nothing


class WithoutGpu:
    """The fake engine, with those members that an engine names as its tree or its host memory do."""

    evictable_blocks = loading_blocks = half_done_blocks = 0
    chunk_blocks = 64

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def capacity_blocks(self, level):
        return self._engine.capacity_blocks * (level == HOST)

    def free_blocks(self, level):
        return self._engine.free_blocks * (level == HOST)

    def find(self, request):
        node = self._engine.match(request).node
        return Found(node, node)

    def first_waiting(self):
        return None


@dataclass
class FakeLookup:
    kv: int
    points: list
    done: bool = True
    failed: bool = False


class FakeTier:
    """Its transfers end only when the test finishes them."""

    timeout_s, lookup_s = 2.0, 0.0

    def __init__(self, name="nvme"):
        self.name, self.is_local = name, name == "nvme"
        self.speed, self.restores = RestoreCost(), RestoreCounts()
        self.ids = set()
        self.reads, self.writes, self.lookups, self.probes = [], [], [], 0
        self.written_points = []

    def lookup(self, request, match):
        ids = keys_of(request, match.limit)[:, 0]
        kv = next((at for at in range(match.kv, len(ids)) if ids[at] not in self.ids), len(ids))
        points = [at for at, point in enumerate(block_keys.point_ids(ids), 1) if point in self.ids]
        self.lookups.append(FakeLookup(kv, points, done=self.is_local))
        return self.lookups[-1]

    def read(self, keys, pages, scope):
        self.reads.append(Promise())
        self.reads[-1].wanted = len(keys)
        return self.reads[-1]

    def finish_reads(self):
        for read in self.reads:
            if not read.done:
                read.blocks = read.wanted
                read.finish()

    def on_short_read(self, unread, error):
        return error

    def probe(self, keys, scope):
        self.probes += 1

    def admit(self, path):
        ids = path.keys[:, 0]
        return range(next((at for at, block in enumerate(ids) if block not in self.ids), len(ids)), len(ids))

    def write(self, path, start, pages):
        new = set(path.keys[start:, 0]) - self.ids
        self.ids |= new
        return self._written(len(new))

    def write_point(self, path, mark, pages):
        new = set(block_keys.point_ids(path.keys[-1:, 0])) - self.ids
        self.ids |= new
        self.written_points += [len(path.keys)] * len(new)
        return self._written(len(new))

    def _written(self, blocks):
        if not blocks:
            return Written()
        self.writes.append(Promise())
        return Written(self.writes[-1], blocks)

    def _nothing(self, *args):
        return None

    note_arrival = note_hit = expire = purge = clear = poll = _nothing


class Rank:
    """One manager with its fakes."""

    def __init__(self, layout=PLAIN, tiers=("nvme",), restore="always", host_blocks=64, ranks=None):
        self.clock, self.engine = FakeClock(), FakeEngine(host_blocks, layout.point_bytes > 0)
        self.tiers = [FakeTier(name) for name in tiers]
        self.tier = self.tiers[0]
        index = MemoryIndex(layout, History("lru", 1000), tenants.NONE, 0)
        index.tree = self.engine
        self.manager = CacheManager(
            index, WithoutGpu(self.engine), ranks or RankGroup(), self.clock, b"", bytes(16), {"gpu": 0}
        )
        self.manager.add_tiers(self.tiers, self.engine, restore, host_points=8)
        self.restorer, self.writeback, self.quarantine = self.manager.transfers
        self._count = 0

    def request(self, tokens, **meta):
        self._count += 1
        request = FakeRequest(str(self._count), tokens)
        self.manager.track(request, RequestMeta(request.rid, **meta))
        return request

    def arrive(self, tokens, **meta):
        request = self.request(tokens, **meta)
        self.manager.arrive(request)
        return request

    def store(self, tokens, points=(), tier=None):
        """Puts a prompt's blocks, and resume points at these depths, into a tier."""
        request = self.request(tokens)
        self.manager.arrive(request, restore=False)
        ids = keys_of(request, len(tokens))[:, 0]
        (tier or self.tier).ids |= {*ids, *block_keys.point_ids(ids[[depth - 1 for depth in points]])}

    def compute(self, tokens, points=(), **meta):
        """Runs a request to its end, and leaves its blocks, and points at these depths, in host memory."""
        request = self.request(tokens, **meta)
        self.manager.arrive(request, restore=False)
        last = self.engine.inserter(request, 0, len(tokens))(
            self.engine.root, self.engine.allocate(len(tokens))
        )
        for depth in points:
            self.engine.attach_point(path_to(last)[depth - 1], self.engine.allocate_point(depth))
        self.manager.computed(request, last, len(tokens))
        return last

    def ready(self, request):
        self.manager.poll()
        return self.restorer.ready(request.rid)

    def usable(self, request):
        return self.engine.match(request).usable

    def assert_nothing_is_lost(self):
        nodes = self.engine.nodes()
        assert self.engine.free_blocks + len(nodes) == self.engine.capacity_blocks
        assert len(self.engine.pools["state"]) + sum(node.point is not None for node in nodes) == 8
        assert not any(node.locks for node in [self.engine.root, *nodes])


class Threads:
    """A collective of threads. It fails if the ranks do not make the same calls."""

    def __init__(self, count):
        self._barrier, self._values = threading.Barrier(count, timeout=10), {}
        self.exchanges = 0

    def all_gather(self, value):
        self._values[threading.current_thread().name] = value
        self.exchanges += not self._barrier.wait()
        values = [self._values[name] for name in sorted(self._values)]
        self._barrier.wait()
        return values

    def all_reduce_min(self, values):
        return [min(column) for column in zip(*self.all_gather(values), strict=True)]


def on_two_ranks(script, **options):
    """Runs `script(rank, index)` on two ranks in step. Returns both results, and the number of exchanges."""
    collective, results = Threads(2), {}

    def run(index):
        try:
            results[index] = script(Rank(ranks=RankGroup(collective, index, 2), **options), index)
        except BaseException as error:
            results[index] = error

    threads = [threading.Thread(target=run, args=[index], name=str(index)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for result in sorted(results.values(), key=lambda r: isinstance(r, threading.BrokenBarrierError)):
        if isinstance(result, BaseException):
            raise result
    return [results[0], results[1]], collective.exchanges
