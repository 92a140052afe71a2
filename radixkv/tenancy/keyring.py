"""From the key in a request's headers to who sent it."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple

from radixkv.config.tenants import Tenant, namespaces

# As Anthropic's and Google's clients send a key. OpenAI's is a bearer token.
KEY_HEADERS = ("x-api-key", "x-goog-api-key")


class Caller(NamedTuple):
    tenant: str | None = None
    namespace: str = ""
    memory_only: bool = False
    key_id: str = ""


# The holder of the admin key, or anyone at all on a server without tenants.
OPERATOR = Caller()


class Keyring:
    """Looks keys up by digest, so the time taken says nothing about how much of a guess was right."""

    def __init__(self, tenants: Mapping[str, Tenant], admin_keys: Iterable[str | None]) -> None:
        spaces = namespaces(tenants)
        self._callers = {_digest(key): OPERATOR for key in admin_keys if key}
        for name, tenant in tenants.items():
            for digest in map(_digest, tenant.api_keys):
                # So short a part of its digest tells a tenant's keys apart, and cannot stand in for one.
                key_id = digest[:4].hex()
                self._callers[digest] = Caller(
                    name, tenant.namespace, spaces[tenant.namespace].memory_only, key_id
                )
        self._by_id = {(caller.tenant, caller.key_id): caller for caller in self._callers.values()}

    def caller(self, headers: Mapping[str, str]) -> Caller | None:
        """Who sent a request; None if no header has a known key, or two name different callers."""
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        keys = (token if scheme.lower() == "bearer" else "", *(headers.get(name, "") for name in KEY_HEADERS))
        known = [caller for key in keys if (caller := self._callers.get(_digest(key.strip())))]
        return known[0] if len({caller.tenant for caller in known}) == 1 else None

    def current(self, caller: Caller) -> Caller | None:
        """What became of a caller that an earlier keyring gave; None if its key has been revoked."""
        return self._by_id.get((caller.tenant, caller.key_id))


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogatepass")).digest()
