"""The link that carries KV from a prefill replica to a decode replica."""

import ipaddress
import os
import socket
from typing import Any
from weakref import WeakSet

import psutil

# The last of 16 counters that travel with a prompt's KV. SGLang uses the first few.
REMOTE_TOKENS_SLOT = 15
# A paired request waits in queues of its own, with KV that an invalidation must keep out of the cache.
paired: WeakSet[Any] = WeakSet()


def single_address(host: str) -> str | None:
    """None if `host` means every address."""
    address = str(socket.getaddrinfo(host, None)[0][4][0])
    return None if ipaddress.ip_address(address).is_unspecified else address


def confine_listeners(address: str) -> None:
    """Ties this process's wildcard listeners to the interface that has `address`. Raises OSError.

    They belong to a library with no setting for it, and a socket cannot be bound a second time.
    """
    interfaces = [
        name.partition(":")[0]
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.address == address for entry in entries)
    ]
    if ipaddress.ip_address(address).is_loopback:
        interfaces = ["lo"]
    if not interfaces:
        raise OSError("no interface has that address")
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and ipaddress.ip_address(found.laddr[0]).is_unspecified:
            with socket.socket(fileno=os.dup(found.fd)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interfaces[0].encode())
