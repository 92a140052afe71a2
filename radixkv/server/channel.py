"""The HTTP process's end of the control channel: events come in, commands go out."""

import asyncio
import itertools
from collections.abc import Callable

from radixkv.core import commands, link, messages
from radixkv.core.commands import Command, Result
from radixkv.server.errors import RefusedError
from radixkv.server.port import SendCommand

_TIMEOUT_S = 60.0


class Channel:
    def __init__(self, handle: Callable[[messages.Event], None], send: SendCommand) -> None:
        """`handle` gets every event but the replies, and must not raise."""
        self._handle, self._send = handle, send
        self._receiver = link.Receiver()
        self._serials = itertools.count(1)
        self._asked: dict[int, asyncio.Queue[messages.Reply]] = {}
        self._groups = 1

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._receiver.fileno(), self.drain)
        self.drain()

    def drain(self) -> None:
        """Handles the events that have arrived."""
        for event in self._receiver.drain():
            if isinstance(event, messages.Started):
                self._groups = event.groups
            if not isinstance(event, messages.Reply):
                self._handle(event)
            elif event.serial in self._asked:
                self._asked[event.serial].put_nowait(event)

    def tell(self, command: Command, serial: int = 0) -> None:
        """Sends a command to every rank. All ranks of a group run it between the same two requests."""
        self._send(commands.encode(command), serial)

    async def run(self, command: Command, timeout_s: float = _TIMEOUT_S) -> list[list[Result]]:
        """As `ask`, but raises RefusedError if any rank fails, or does not answer in time."""
        try:
            groups = await self.ask(command, timeout_s)
        except TimeoutError:
            raise RefusedError(504, f"the scheduler did not answer within {timeout_s:.0f} s") from None
        for result in itertools.chain.from_iterable(groups):
            if "error" in result:
                raise RefusedError(result["status"], result["error"])
        return groups

    async def ask(self, command: Command, timeout_s: float) -> list[list[Result]]:
        """Runs a command, and returns the results by group, then by rank. Raises TimeoutError."""
        serial = next(self._serials)
        queue = self._asked[serial] = asyncio.Queue()
        try:
            self.tell(command, serial)
            async with asyncio.timeout(timeout_s):
                replies = [await queue.get() for _ in range(self._groups)]
        finally:
            del self._asked[serial]
        return [reply.results for reply in sorted(replies, key=lambda reply: reply.group)]
