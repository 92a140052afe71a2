"""Keeps a stage's replicas running on one machine, and restarts them in turn."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import aiohttp

from radixkv.stage import hosts as following
from radixkv.stage.hosts import Host, is_healthy
from radixkv.stage.relay import new_session

logger = logging.getLogger(__name__)

FIRST_PAUSE_S = 1.0  # before a dead replica is started; it doubles while the replica keeps dying
_MOST_PAUSE_S = 60.0
_SETTLED_S = 300.0  # a replica that served for this long starts again from the first pause
_DRAIN_S = 600.0
_START_S = 3600.0


class NotStartedError(Exception):
    """A replica ended before it had served."""


class Process(Protocol):
    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def terminate(self) -> None: ...


@dataclass(eq=False)
class _Replica:
    number: int
    host: Host
    process: Process | None = None
    served_s: float | None = None  # since when its present process has been healthy
    has_served: bool = False
    told_to_stop: bool = False
    deaths: int = 0
    pause_s: float = 0.0
    start_at_s: float = 0.0

    @property
    def serves(self) -> bool:
        return self.served_s is not None and self.host.state == "ready" and self.host.caught_up


class Supervisor:
    def __init__(self, hosts: list[Host], spawn: Callable[[int], Process], check: Callable[[], None]) -> None:
        """`spawn` starts a replica by its number. `check` raises ValueError if the settings have gone bad."""
        self._replicas = [_Replica(number, host) for number, host in enumerate(hosts)]
        self._hosts, self._spawn, self._check = hosts, spawn, check
        self._restarting: asyncio.Task[list[str]] | None = None

    def runs(self, host: Host) -> bool:
        return any(replica.host is host for replica in self._replicas)

    async def run(self) -> None:
        """Starts the replicas, and again whenever they end. Raises NotStartedError if a first start fails."""
        async with new_session() as session:
            await asyncio.gather(*(self._keep(replica, session) for replica in self._replicas))

    def stop(self) -> None:
        processes = [replica.process for replica in self._replicas if replica.process]
        for replica in self._replicas:
            if replica.process and not replica.told_to_stop:  # a second signal would mean "at once"
                replica.process.terminate()
        for process in processes:
            process.wait()

    async def restart(self, hosts: Collection[Host]) -> list[str]:
        """Restarts these replicas in turn, or all, and returns their names. Raises ValueError.

        It goes on if the caller leaves, since a replica must not be left drained.
        """
        if self._restarting and not self._restarting.done():
            raise ValueError("a restart is in progress")
        if others := [host.name for host in hosts if not self.runs(host)]:
            raise ValueError(f"this stage did not start {others[0]}, so it cannot restart it")
        self._check()
        chosen = [replica for replica in self._replicas if replica.host in hosts or not hosts]
        self._restarting = asyncio.create_task(self._in_turn(sorted(chosen, key=lambda one: one.serves)))
        return await asyncio.shield(self._restarting)

    async def _keep(self, replica: _Replica, session: aiohttp.ClientSession) -> None:
        host = replica.host
        while True:
            replica.process = process = self._spawn(replica.number)
            while process.poll() is None:
                # A replica reports that it is ready while it computes its pins, which may yet fail.
                if replica.served_s is None and host.is_up and await is_healthy(host, session):
                    replica.served_s, replica.has_served = time.monotonic(), True
                await asyncio.sleep(following.RETRY_S)
            if not (replica.has_served or replica.told_to_stop):
                raise NotStartedError(f"{host.name} did not start")
            now_s = time.monotonic()
            if replica.told_to_stop or now_s - (replica.served_s or now_s) > _SETTLED_S:
                replica.pause_s = 0.0
            if not replica.told_to_stop:
                replica.deaths += 1
                replica.pause_s = min(2 * replica.pause_s or FIRST_PAUSE_S, _MOST_PAUSE_S)
                logger.warning("%s has ended; it starts again in %g s", host.name, replica.pause_s)
            host.lost("it is restarting")
            replica.process, replica.served_s, replica.start_at_s = None, None, now_s + replica.pause_s
            replica.told_to_stop = False
            await _until(lambda: time.monotonic() >= replica.start_at_s, _MOST_PAUSE_S)

    async def _in_turn(self, replicas: list[_Replica]) -> list[str]:
        for replica in replicas:
            await self._restart(replica)
        return [replica.host.name for replica in replicas]

    async def _restart(self, replica: _Replica) -> None:
        host = replica.host

        def is_needed() -> bool:
            others = [other for other in self._hosts if other is not host and not other.foreign]
            return host.is_up and not any(
                other.state == "ready" and other.status.role == host.status.role for other in others
            )

        if not is_needed():
            host.held_back = True
            await _until(lambda: not host.deadlines or is_needed(), _DRAIN_S)
        if is_needed():
            host.held_back = False
            raise ValueError(f"no other replica is ready, so requests would fail while {host.name} restarts")
        logger.info("%s restarts", host.name)
        if process := replica.process:
            replica.told_to_stop = True
            process.terminate()
            await _until(lambda: replica.process is not process, _START_S)
        replica.start_at_s, host.held_back, deaths = 0.0, False, replica.deaths
        await _until(lambda: replica.serves or replica.deaths > deaths, _START_S)
        if not replica.serves:
            raise ValueError(f"{host.name} did not come back, so no other was restarted; see the stage's log")


async def _until(done: Callable[[], bool], most_s: float) -> None:
    deadline_s = time.monotonic() + most_s
    while not done() and time.monotonic() < deadline_s:
        await asyncio.sleep(following.RETRY_S)
