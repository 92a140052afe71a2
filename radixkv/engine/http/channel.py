"""The HTTP process's end of the control channel: facts come in, commands go out."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import msgspec
import orjson
import zmq
from sglang.srt.managers.io_struct import RpcReqInput

from radixkv.core import messages


class Channel:
    def __init__(self, handle: Callable[[messages.Fact], None]) -> None:
        """`handle` must not raise."""
        self._handle = handle
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.bind(messages.address())
        self._decode = msgspec.msgpack.Decoder(list[messages.Fact]).decode
        self._serials = itertools.count(1)
        self._asked: dict[int, asyncio.Queue[messages.Reply]] = {}
        self._ranks = 1

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self.drain)
        self.drain()

    def drain(self) -> None:
        while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:  # this also re-arms the descriptor
            for fact in self._decode(self._socket.recv(zmq.NOBLOCK)):
                self._receive(fact)

    def tell(self, name: str, serial: int = 0, /, **arguments: Any) -> None:
        """SGLang broadcasts the command, so every rank runs it between the same two requests."""
        from sglang.srt.entrypoints.http_server import get_global_state

        parameters = {"name": name, "serial": serial, "arguments": orjson.dumps(arguments).decode()}
        command = RpcReqInput(method=messages.COMMAND_METHOD, parameters=parameters)
        get_global_state().tokenizer_manager._dispatch_to_scheduler(command)

    async def ask(self, name: str, timeout_s: float, /, **arguments: Any) -> list[dict[str, Any]]:
        """Every rank's result, in order of rank. Raises TimeoutError."""
        serial = next(self._serials)
        queue = self._asked[serial] = asyncio.Queue()
        try:
            self.tell(name, serial, **arguments)
            async with asyncio.timeout(timeout_s):
                replies = [await queue.get() for _ in range(self._ranks)]
        finally:
            del self._asked[serial]
        return [reply.result for reply in sorted(replies, key=lambda reply: reply.rank)]

    def _receive(self, fact: messages.Fact) -> None:
        if isinstance(fact, messages.Started):
            self._ranks = fact.ranks
        if not isinstance(fact, messages.Reply):
            self._handle(fact)
        elif fact.serial in self._asked:
            self._asked[fact.serial].put_nowait(fact)
