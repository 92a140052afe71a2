"""The names that keep one tenant's blocks, requests and stored responses from another's."""

import uuid
from hashlib import sha256


def extra_key_for(namespace: str, client_key: str | None = None) -> str:
    """SGLang's `extra_key` for a request. It has a fixed width, because SGLang appends an adapter's id."""
    return _tag(namespace, client_key or "") if namespace else client_key or ""


def request_id_prefix(tenant: str) -> str:
    """What goes before a tenant's request ids, so that it cannot abort or block another's requests.

    SGLang aborts every request whose id starts with the one given, and refuses an id that is in use.
    No tenant's name holds a colon, nor does any id that SGLang makes up.
    """
    return f"{tenant}:"


def new_response_id(tenant: str) -> str:
    return f"resp_{uuid.uuid4().hex}{_tag(tenant, 'response')}"


def owns_response(tenant: str, response_id: str) -> bool:
    """Whether a response is this tenant's, given that every id comes from `new_response_id`."""
    return response_id.endswith(_tag(tenant, "response"))


def _tag(name: str, text: str) -> str:
    # A name is printable, so the NUL cannot be part of it.
    return sha256(f"{name}\0{text}".encode(errors="surrogatepass")).hexdigest()[:32]
