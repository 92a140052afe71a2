"""Names and values on the server, version 1. docs/remote.md describes them; a change needs a new version."""

import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash

from radixkv.store import native
from radixkv.store.memory import Buffer, ChecksumTable, SpanTable
from radixkv.store.types import Keys, Pages

MAGIC = b"radixkv\x01"
_MAGIC_WORD = int.from_bytes(MAGIC, "little")
HEADER = struct.Struct("<8sQQ")  # magic, parent id, checksum
# Every piece of a side chain has for its parent the id of the block that the chain hangs from, XOR this.
_SIDE_CHAIN = int.from_bytes(b"sidechn\x01", "little")
_CHECKED_BYTES = 16  # of the header
_NAME_BYTES = len("radixkv:1:") + 32 + 1 + 16 + 1 + 32
_LINE_BYTES = 64
_BEFORE_BYTES = 2 * _LINE_BYTES  # room before a staged block for its name, header and alignment


class Names:
    def __init__(self, identity: bytes) -> None:
        self.identity = xxhash.xxh3_128_hexdigest(identity)

    def of(self, keys: Keys, namespace: int) -> list[bytes]:
        start = f"radixkv:1:{self.identity}:{namespace:016x}:".encode()
        return [start + key for key in keys.tobytes().hex(" ", 16).encode().split()]


def name_pattern(identity: str, namespace: int, mask: int) -> str:
    """Matches the start of the names whose namespace has these bits. It is both a glob and a regex."""
    digits = []
    for shift in range(60, -4, -4):
        allowed = "".join(f"{d:x}" for d in range(16) if not (d ^ namespace >> shift) & mask >> shift & 15)
        digits.append(allowed if len(allowed) == 1 else f"[{allowed}]")
    return f"radixkv:1:{identity}:{''.join(digits)}:"


def namespace_of(name: bytes) -> int:
    return int(name.split(b":")[3], 16)


def _id_of(name: bytes) -> int:
    return int.from_bytes(bytes.fromhex(name[-32:-16].decode()), "little")


def parent_in(header: bytes) -> int | None:
    """None if the header is damaged."""
    return HEADER.unpack(header)[1] if len(header) == HEADER.size and header.startswith(MAGIC) else None


def parents_of(keys: Keys, parent: int) -> list[int]:
    """What the headers say of a path from the root, or of a side chain that hangs from `parent`."""
    return [int(parent) ^ _SIDE_CHAIN] * len(keys) if parent else [0, *keys[:-1, 0].tolist()]


def purged_with(prefixes: list[tuple[int, ...]], tree: dict[bytes, int | None]) -> list[bytes]:
    """Of one namespace's names, each given with its parent, those that go with these prefixes."""
    parents = {_id_of(name): parent for name, parent in tree.items()}
    for prefix in prefixes:
        parents = {id_: parents[id_] for id_ in _kept_without(prefix, parents)}
    return [name for name in tree if _id_of(name) not in parents]


def _kept_without(prefix: Sequence[int], parents: dict[int, int | None]) -> set[int]:
    """Of the blocks in `parents`, those that stay when a prefix goes.

    A block that no longer hangs from the root goes too: the server may have evicted the link that
    tied it to the prefix, and a later put would restore that link. A side chain stays if and only if
    its block does, and is no reason for that block to stay.
    """
    children = defaultdict(list)
    for id_, parent in parents.items():
        children[parent].append(id_)

    def reach(starts: list[int], link: int) -> set[int]:
        reached: set[int] = set()
        while starts:
            found = [id_ for id_ in children.pop(starts.pop() ^ link, []) if id_ != prefix[-1]]
            reached.update(found)
            starts += found
        return reached

    kept = reach([0], 0)
    forks = {parents[id_] for id_ in kept.difference(prefix)}
    for id_ in reversed(prefix):
        if id_ in forks and id_ in kept:
            break
        kept.discard(id_)
    return kept | reach(list(kept), _SIDE_CHAIN)


class Staging:
    """One thread's values on their way to or from the server.

    The network never touches the caller's pages, so a call that hangs holds none of them. A value's
    name lies just before it, so that one run of bytes starts its checksum.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.value_bytes = HEADER.size + block_bytes
        stride = _BEFORE_BYTES + -(-block_bytes // _LINE_BYTES) * _LINE_BYTES
        self.buffer = Buffer(blocks * stride)
        rows, header = self.buffer.array.reshape(blocks, stride), _BEFORE_BYTES - HEADER.size
        self.values = [row[header : header + self.value_bytes].data for row in rows]
        self._names = rows[:, header - _NAME_BYTES : header].view(f"S{_NAME_BYTES}")[:, 0]
        self._magics, self._parents, self._stored = rows[:, header:_BEFORE_BYTES].view(np.uint64).T
        payloads = self.buffer.address + np.arange(blocks) * stride + _BEFORE_BYTES
        self._spans = SpanTable(Pages(payloads.astype(np.uint64)[:, None], block_bytes))
        bounds, names = self._spans.bounds, payloads - HEADER.size - _NAME_BYTES
        self._checksums = ChecksumTable(names, _NAME_BYTES + _CHECKED_BYTES, bounds[:-1], bounds[1:])
        # For each block a copy and then its checksum, which so finds the block in the CPU's cache.
        self._calls = np.zeros((blocks, 2, native.CALL_WORDS), np.uint64)
        self._calls[:, 0, 3] = payloads
        self._calls[:, 1, :4] = [self._checksums.call(place, place + 1) for place in range(blocks)]
        self._calls_address: int = self._calls.ctypes.data

    def pack(self, names: list[bytes], parents: list[int], pages: SpanTable, rows: Sequence[int]) -> None:
        """Makes the leading values from these rows of the pages."""
        count = len(names)
        self._magics[:count], self._parents[:count] = _MAGIC_WORD, np.array(parents, np.uint64)
        self._move(native.GATHER, names, pages, rows)
        self._stored[:count] = self._checksums.results[:count]

    def unpack(self, names: list[bytes], pages: SpanTable, rows: Sequence[int]) -> int:
        """Copies the leading values to these rows of the pages, and returns how many in a row are sound."""
        count = len(names)
        self._move(native.SCATTER, names, pages, rows)
        sound = (self._magics[:count] == _MAGIC_WORD) & (self._stored == self._checksums.results)[:count]
        return (sound.tobytes() + b"\0").find(0)

    def _move(self, function: int, names: list[bytes], pages: SpanTable, rows: Sequence[int]) -> None:
        self._names[: len(names)] = names
        calls, at = self._calls[: len(names)], np.array(rows, np.intp)
        calls[:, 0, 0], calls[:, 0, 1], calls[:, 0, 2] = function, pages.bounds[at], pages.bounds[at + 1]
        native.run(self._calls_address, self._calls_address + calls.nbytes)
