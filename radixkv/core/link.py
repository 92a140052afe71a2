"""The socket that carries events from the schedulers to the HTTP process."""

import msgspec
import zmq

from radixkv.config import runtime
from radixkv.core.messages import Event

# Under data-parallel attention SGLang listens on the ports just above that of `dist-init-addr`.
_PORT_OFFSET = 100


def address() -> str:
    """A Unix socket, unless some group's first rank is on another node."""
    flags = runtime.flags()
    has_groups = any(int(str(flags.get(name, 1))) > 1 for name in ("dp-size", "attn-dp-size"))
    if int(str(flags.get("nnodes", 1))) == 1 or not has_groups:
        return f"ipc://{runtime.folder()}/events"
    host, _, port = str(flags["dist-init-addr"]).rpartition(":")
    return f"tcp://{host}:{int(port) + _PORT_OFFSET}"


class Sender:
    """Sends one group's events. It never blocks: if the reader falls far behind, it drops and counts them."""

    _MOST_QUEUED = 10_000

    def __init__(self, group: int) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.SNDHWM, self._MOST_QUEUED)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.IPV6, "[" in address())
        self._socket.connect(address())
        self._encode = msgspec.msgpack.Encoder().encode
        self._group = group
        self._buffered: list[Event] = []
        self.dropped = 0

    def buffer(self, event: Event) -> None:
        """Keeps an event for the next message, since waking the socket costs more than any event."""
        self._buffered.append(event)

    def send(self, *events: Event) -> None:
        message, self._buffered = [*self._buffered, *events], []
        for event in message:
            event.group = self._group
        try:
            self._socket.send(self._encode(message), zmq.NOBLOCK)
        except zmq.Again:
            self.dropped += len(message)


class Receiver:
    def __init__(self) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.setsockopt(zmq.IPV6, "[" in address())
        self._socket.bind(address())
        self._decode = msgspec.msgpack.Decoder(list[Event]).decode

    def fileno(self) -> int:
        """A descriptor that turns readable when `drain` may have something."""
        return self._socket.fileno()

    def drain(self) -> list[Event]:
        events = []
        while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:  # this also re-arms the descriptor
            events += self._decode(self._socket.recv(zmq.NOBLOCK))
        return events
