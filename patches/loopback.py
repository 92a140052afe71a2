"""Target: `distributed.bootstrap._resolve_dist_init_method`.

Reason: torch's TCP rendezvous listens on every interface whatever host it is given, and Gloo and NCCL
listen on the host name's. On a loopback host the ranks meet through a private file and talk over `lo`.
Several nodes on one machine share no private folder, so they keep the TCP rendezvous.
"""

import ipaddress
import os

from sglang.srt.plugins.hook_registry import plugin_hook

from radixkv.config import runtime
from radixkv.config.parallel import Parallelism


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@plugin_hook("sglang.srt.distributed.bootstrap._resolve_dist_init_method")
def meet_through_a_file(address: str, **_: object) -> str:
    host, _colon, port = address.removeprefix("tcp://").rpartition(":")
    if not _is_loopback(host):
        return address
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if Parallelism.of(runtime.flags()).nodes > 1:
        os.environ.setdefault("SGLANG_HOST_IP", host.strip("[]"))  # where the ranks' message queue listens
        return address
    return f"file://{runtime.folder() / f'rendezvous-{port}'}"
