"""Who owns a block: a tenant and an adapter, which the stores keep beside it as one 64-bit number.

Scopes steer eviction and deletion. Only keys keep tenants apart.
"""

from functools import cache
from typing import NamedTuple

from radixkv.core.keys import digest

_HALF = 2**32 - 1


def short_id(hashed: bytes | None) -> int:
    """The first 32 bits of a digest; 0 for none."""
    return int.from_bytes(hashed[:4], "little") if hashed else 0


@cache
def tenant_id(namespace: str) -> int:
    """The number of a tenant's namespace; 0 for requests that have no tenant."""
    return short_id(digest(namespace)) if namespace else 0


class Scope(NamedTuple):
    tenant: int = 0
    adapter: int = 0

    @classmethod
    def unpacked(cls, number: int) -> "Scope":
        return cls(number >> 32, number & _HALF)

    @property
    def packed(self) -> int:
        return self.tenant << 32 | self.adapter


class Selector(NamedTuple):
    """Picks scopes by tenant, by adapter or by both. None stands for any."""

    tenant: int | None = None
    adapter: int | None = None

    def matches(self, scope: Scope) -> bool:
        return self.tenant in (None, scope.tenant) and self.adapter in (None, scope.adapter)

    @property
    def packed(self) -> tuple[int, int]:
        """The bits and the mask by which a store selects blocks."""
        mask = Scope(_HALF * (self.tenant is not None), _HALF * (self.adapter is not None))
        return Scope(self.tenant or 0, self.adapter or 0).packed, mask.packed
