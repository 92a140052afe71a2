"""The format on disk, version 1. docs/store.md describes it; changing it needs a new version."""

import json
import math
import re
import secrets
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from radixkv.store import native
from radixkv.store.types import StoreUnusable

VERSION = 1
MANIFEST = "radixkv-store.json"
MANIFEST_DRAFT = "manifest.rkv"
LOCK = "radixkv.lock"
INDEX = "index.rkv"
PROBE = "probe.rkv"
SEGMENT = re.compile(r"segment-([0-9]{5})\.rkv")

PAGE_BYTES = 4096
FIXED_BYTES = 64 << 10  # the folder, manifest, lock and probe, and the index's last page
MAX_BLOCKS = 2**28
MAX_BLOCK_BYTES = 1 << 30
MAX_SEGMENTS = 512  # each stays open
MIN_SEGMENT_BYTES = 256 << 20

RECORD = np.dtype(
    [
        ("id", "<u8"),
        ("key_tail", "<u8"),  # the key's second word
        ("parent", "<u8"),
        ("checksum", "<u8"),
        ("namespace", "<u8"),
        ("expires_s", "<u4"),
        ("unused", "<u4"),
        ("sequence", "<u4"),
        ("reserved", "<u4"),
        ("seal", "<u8"),
    ]
)


def segment_name(number: int) -> str:
    return f"segment-{number:05}.rkv"


def slot_bytes(block_bytes: int) -> int:
    return -(-block_bytes // PAGE_BYTES) * PAGE_BYTES


def capacity_blocks(size_bytes: int, block_bytes: int) -> int:
    """How many blocks fit in a store that may take `size_bytes` of disk, metadata included."""
    return min(MAX_BLOCKS, max(0, size_bytes - FIXED_BYTES) // (slot_bytes(block_bytes) + RECORD.itemsize))


def size_for(blocks: int, block_bytes: int) -> int:
    """The smallest size that holds `blocks`."""
    return FIXED_BYTES + blocks * (slot_bytes(block_bytes) + RECORD.itemsize)


@dataclass(frozen=True)
class Manifest:
    identity: str  # a digest of the caller's identity
    block_bytes: int
    segment_blocks: int
    capacity_blocks: int
    generation: int
    nonce: str

    @classmethod
    def new(cls, identity: bytes, block_bytes: int, blocks: int) -> "Manifest":
        # A quarter of the allowed segments, so that the store can later grow fourfold in place.
        per_segment = max(MIN_SEGMENT_BYTES // slot_bytes(block_bytes), -(-blocks * 4 // MAX_SEGMENTS))
        return cls(
            xxhash.xxh3_128_hexdigest(identity), block_bytes, per_segment, blocks, 1, secrets.token_hex(8)
        )

    @classmethod
    def parse(cls, data: bytes) -> "Manifest | None":
        """Returns None for a damaged manifest, and raises StoreUnusable for one of another version."""
        try:
            fields = json.loads(data)
            version = fields.pop("version")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        if version != VERSION:
            raise StoreUnusable(f"its format is version {version!r:.20}, and this release reads {VERSION}")
        try:
            seal = fields.pop("seal")
            manifest = cls(**fields)
        except (KeyError, TypeError):
            return None
        return manifest if seal == manifest._seal() else None

    def _seal(self) -> str:
        return xxhash.xxh3_64_hexdigest(" ".join(map(str, asdict(self).values())).encode(errors="replace"))

    def dump(self) -> bytes:
        return (
            json.dumps({"version": VERSION, **asdict(self), "seal": self._seal()}, indent=2).encode() + b"\n"
        )

    def next_generation(self) -> "Manifest":
        return replace(self, generation=self.generation + 1, nonce=secrets.token_hex(8))

    @cached_property
    def salt(self) -> int:
        """A word in every checksum, which binds a block to the identity and generation that wrote it."""
        return xxhash.xxh3_64_intdigest(f"{self.identity} {self.generation} {self.nonce}".encode())

    @cached_property
    def slot_bytes(self) -> int:
        return slot_bytes(self.block_bytes)

    @property
    def segments(self) -> int:
        return -(-self.capacity_blocks // self.segment_blocks)

    def segment_slots(self, number: int) -> range:
        first = number * self.segment_blocks
        return range(first, min(first + self.segment_blocks, self.capacity_blocks))

    def segment_bytes(self, number: int) -> int:
        return len(self.segment_slots(number)) * self.slot_bytes


def whole_seconds(time_s: float) -> int:
    return math.ceil(min(time_s, 2**32 - 1)) if time_s > 0 else 0


def seal(records: NDArray[np.void], salt: int) -> None:
    """Sets the last word of each of these adjacent records to a checksum of the others."""
    first = records.ctypes.data
    native.seal(first, first + records.nbytes, salt)


def sealed(records: NDArray[np.void], salt: int) -> NDArray[np.bool_]:
    """Which of these records are whole and of this generation."""
    expected = np.frombuffer(bytearray(records.tobytes()), RECORD)
    seal(expected, salt)
    return (expected["seal"] == records["seal"]) & (records["id"] != 0)
