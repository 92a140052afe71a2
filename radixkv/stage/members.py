"""Which replicas a router has: those that it was told of, and those that DNS lists."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine

from radixkv.config.errors import did_you_mean, quoted
from radixkv.stage import hosts as following
from radixkv.stage.hosts import Host

logger = logging.getLogger(__name__)

MOST_HOSTS = 256
LOOKUP_EVERY_S = 2.0


async def addresses_of(name: str) -> list[str]:
    """A name's IPv4 addresses, or else its IPv6 ones: a replica with both counts once. Raises OSError."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    first = min(family for family, *_ in found)
    return sorted({str(address[0]) for family, *_, address in found if family == first})


class Members:
    def __init__(
        self, hosts: list[Host], services: list[Host], follow: Callable[[Host], Coroutine[None, None, None]]
    ) -> None:
        """Changes `hosts` in place. Each of `services` is a name in DNS, with the replicas' port."""
        self._hosts, self._services, self._follow = hosts, services, follow
        self._following = {host: asyncio.create_task(follow(host)) for host in hosts}
        self._found: dict[Host, Host] = {}  # the service that lists each
        self._leaving: set[Host] = set()

    async def run(self) -> None:
        try:
            await asyncio.gather(self._see_off(), *map(self._watch, self._services))
        finally:
            for task in self._following.values():
                task.cancel()
            await asyncio.gather(*self._following.values(), return_exceptions=True)

    def add(self, host: Host) -> None:
        """Adds a replica, unless it is there. Raises ValueError."""
        for known in self._hosts:
            if (known.name, known.url, known.foreign) == (host.name, host.url, False):
                if known in self._leaving:
                    self._leaving.remove(known)
                    known.held_back = False
                return
            if known.name == host.name or known.url == host.url:
                raise ValueError(f"{known.name} is at {known.url} already")
        if len(self._hosts) >= MOST_HOSTS:
            raise ValueError(f"the limit of {MOST_HOSTS} replicas is reached")
        logger.info("%s joins", host.name)
        self._hosts.append(host)
        self._following[host] = asyncio.create_task(self._follow(host))

    async def remove(self, name: str) -> None:
        """Sends a host nothing new, and returns when it has left. Raises ValueError."""
        host = self.named(name)
        if host in self._found:
            raise ValueError(f"DNS lists {name}, so it would join again; drain it instead")
        self._dismiss(host)
        while host in self._leaving:
            await asyncio.sleep(following.RETRY_S)

    def named(self, name: str) -> Host:
        """Raises ValueError."""
        hosts = {host.name: host for host in self._hosts}
        if name not in hosts:
            raise ValueError(f"there is no replica {quoted(name)}{did_you_mean(name, hosts)}")
        return hosts[name]

    def _dismiss(self, host: Host) -> None:
        host.held_back = True
        self._leaving.add(host)

    async def _see_off(self) -> None:
        """Drops each leaving host once its requests have ended, and the others have had its records."""
        while True:
            await asyncio.sleep(following.RETRY_S)
            if all(host.caught_up for host in self._hosts if host.is_up):
                for host in [host for host in self._leaving if not host.deadlines]:
                    logger.info("%s has left", host.name)
                    self._leaving.remove(host)
                    self._hosts.remove(host)
                    self._found.pop(host, None)
                    self._following.pop(host).cancel()

    async def _watch(self, service: Host) -> None:
        """Follows a name in DNS. While lookups fail, the replicas that it listed last stay."""
        failing = False
        while True:
            try:
                self._take(service, await addresses_of(service.url.raw_host or ""))
                failing = False
            except (OSError, ValueError) as error:
                if not failing:
                    logger.warning("cannot follow %s in DNS: %s", service.name, error)
                failing = True
            await asyncio.sleep(LOOKUP_EVERY_S)

    def _take(self, service: Host, addresses: list[str]) -> None:
        urls = [service.url.with_host(address) for address in addresses]
        for host, lister in self._found.items():
            if lister is service and host.url not in urls:
                self._dismiss(host)
        staying = {host.url for host in self._hosts if host not in self._leaving}
        for url in urls:
            if url not in staying:
                self.add(Host(name=url.raw_authority, url=url))
                self._found[self.named(url.raw_authority)] = service
