"""What a replica tells its routers: a stream of MessagePack frames, each after its length.

Fields go by name and have defaults, so that routers and replicas can be upgraded apart.
"""

import msgspec

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject

RESIDENCY_ROUTE = "/radixkv/holdings"
ROOT_ROUTE = f"{RESIDENCY_ROUTE}/root"
STATS_ROUTE = f"{RESIDENCY_ROUTE}/stats"
RENDER_ROUTE = f"{RESIDENCY_ROUTE}/render"
TOKENIZER_ROUTE = f"{RESIDENCY_ROUTE}/tokenizer"  # for the routers of 0.1.0, which tokenise by themselves
VERSIONS_ROUTE = f"{RESIDENCY_ROUTE}/versions"
RECORD_ROUTE = f"{RESIDENCY_ROUTE}/record"
# "NUMBER [TOKENS TO COMPUTE]". The replica lists the number in its load, so no router counts a request twice.
TICKET_HEADER = "x-radixkv-ticket"
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
LENGTH_BYTES = 4
HEARTBEAT_S = 1.0


class Speeds(msgspec.Struct, frozen=True):
    """Seconds per token; 0 until measured."""

    prefill_s: float = 0.0
    host_s: float = 0.0
    nvme_s: float = 0.0
    remote_s: float = 0.0


class Status(msgspec.Struct, tag=True):
    state: str = "starting"  # then "ready" or "draining"
    model: str = ""
    release: str = ""
    keying: str = ""  # replicas with the same one give a request the same block ids; empty if it has none
    block_tokens: int = DEFAULT_BLOCK_TOKENS
    lookahead_tokens: int = 0  # as in `KvLayout`
    needs_points: bool = False  # a prefix is usable only up to a resume point; they are reported as blocks
    rendering: str = ""  # replicas with the same one make the same tokens of a text; empty if it makes none
    # These two go with TOKENIZER_ROUTE.
    drops_billing_line: bool = False
    blank_tool: JsonObject = {}
    identity: str = ""  # the same for replicas whose KV is compatible
    remote: bool = False  # it shares its blocks through the remote tier
    role: str | None = None
    bootstrap_port: int | None = None
    speeds: Speeds = Speeds()
    requests: list[tuple[int, int]] = []  # the ticket, or 0, and the tokens still to prefill
    records: dict[str, str] = {}  # for each kind of `Record` that it keeps, a digest of their versions


class Change(msgspec.Struct, tag=True):
    """Block ids as uint64, applied in this order. A complete one replaces all that came before."""

    complete: bool = False
    gone: bytes = b""
    host: bytes = b""
    gpu: bytes = b""
    nvme_gone: bytes = b""
    nvme: bytes = b""


class RootQuery(msgspec.Struct, frozen=True):
    """All that decides, besides its tokens, which blocks a request may share."""

    keys: tuple[tuple[str, str], ...] = ()  # the client's KEY_HEADERS
    extra_key: str | None = None
    cache_salt: str | None = None
    model: str | None = None
    lora_path: str | None = None


class Record(msgspec.Struct, frozen=True):
    """A pin or a named cache on its way to another replica, as JSON. The highest version wins."""

    version_s: float  # when it was last changed
    until_s: float  # after this no version of it is valid, so it may be forgotten
    content: JsonObject | None  # None once it has been deleted


decode = msgspec.msgpack.Decoder(Status | Change).decode


def frame(message: Status | Change) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES, "big") + data
