"""What schedulers tell the HTTP process. Rank 0 reports on requests; every rank answers commands.

Times are `time.monotonic()`, which all processes of one host share.
"""

from typing import Any

import msgspec
import zmq

from radixkv.config import runtime

COMMAND_METHOD = "radixkv"  # the `RpcReqInput.method` that carries our commands the other way


class _Fact(msgspec.Struct, tag=True, array_like=True):
    pass


class Started(_Fact):
    bytes_per_token: int
    gpu_tokens: int
    capacities: dict[str, int]  # tokens by tier; in shadow mode, what prod would have
    ranks: int
    release: str = ""  # the same for replicas with the same model and cache settings


class Identified(_Fact):
    """What `keys.root` needs. Sent in prod, at start-up and on any change."""

    identity: bytes
    adapters: dict[str, bytes]  # by SGLang's id, for those that have served a request


class Holdings(_Fact):
    """Block ids as uint64, to be applied in the order of the fields. Sent only while they are watched."""

    serial: int  # after a gap, the watcher asks again
    complete: bool  # whatever is not named here is gone
    gone: bytes = b""  # from both the GPU and host memory
    host: bytes = b""  # in host memory alone
    gpu: bytes = b""
    nvme_gone: bytes = b""
    nvme: bytes = b""


class Admitted(_Fact):
    """A request's prefill has begun."""

    rid: str
    reusable_tokens: int  # the longest match that the request could have used
    cached_tokens: tuple[int, int, int]  # from the GPU, host memory and storage
    # Shadow mode: the namespace, and the prompt as int64.
    namespace: tuple[str | None, str | None] = (None, None)
    tokens: bytes = b""
    # Prod: the prompt's block ids, and why the match ended.
    ids: bytes = b""
    miss_reason: str | None = None
    declined: bool = False
    disk_wait_s: float = 0.0
    remote_tokens: int = 0  # the part of the tokens from storage that came from the remote tier


class Prefilled(_Fact):
    """A prefill batch has ended."""

    at_s: float
    seconds: float
    extents: list[tuple[int, int]]  # (cached, computed) tokens of each request
    first_tokens: list[str]  # the requests whose prompts are now complete
    copy_s: float  # spent copying from host memory to the GPU


class Released(_Fact):
    """A request has given up its KV: it ended, or was preempted."""

    rid: str
    finish_reason: str | None  # None when preempted
    output_tokens: int
    tail: bytes  # the generated part that was cached: tokens in shadow mode, block ids in prod


class Flushed(_Fact):
    """The cache was emptied."""


class Reply(_Fact):
    serial: int
    rank: int
    result: dict[str, Any]


Fact = Started | Identified | Holdings | Admitted | Prefilled | Released | Flushed | Reply


def address() -> str:
    return f"ipc://{runtime.folder()}/facts"


class Sender:
    """Never blocks: when the HTTP process falls this far behind, facts are dropped and counted."""

    _MOST_QUEUED = 10_000

    def __init__(self) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.SNDHWM, self._MOST_QUEUED)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.connect(address())
        self._encode = msgspec.msgpack.Encoder().encode
        self._held: list[Fact] = []
        self.dropped = 0

    def hold(self, fact: Fact) -> None:
        """Keeps a fact for the next message. Waking the socket costs more than anything in one."""
        self._held.append(fact)

    def send(self, *facts: Fact) -> None:
        message, self._held = [*self._held, *facts], []
        try:
            self._socket.send(self._encode(message), zmq.NOBLOCK)
        except zmq.Again:
            self.dropped += len(message)
