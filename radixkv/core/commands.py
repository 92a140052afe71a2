"""What the HTTP process can ask of the schedulers. All ranks of a group run a command at the same step."""

import msgspec

from radixkv.config.json_types import JsonObject
from radixkv.core.namespaces import NamespaceLimits

# A rank's answer. One that failed has "error", a sentence, and "status", the HTTP status that suits it.
Result = JsonObject
# By tier, one for each block of a prompt, up to the last that the tier holds. A block that it lacks has None.
Checksums = dict[str, list[str | None]]
RPC_METHOD = "radixkv"  # the `RpcReqInput.method` that carries commands


class _Command(msgspec.Struct, tag=True):
    pass


class Tick(_Command):
    """Advances the schedulers' clock, so that lifetimes run out on an idle server too."""

    time_s: float


class Answered(_Command):
    """The HTTP response is complete. The other fields are those of `policy.Signals`."""

    first_request_id: str
    time_s: float
    stop: str | None = None
    ended: bool = False
    returns_in_s: float | None = None
    output_tokens: int | None = None


class PutHold(_Command):
    """Starts or extends a hold on the prefix that ends in this block."""

    name: str
    block_id: int
    until_s: float
    tier: str | None = None


class ReleaseHold(_Command):
    name: str


class TokenPrefix(msgspec.Struct, frozen=True):
    """A prefix, with all that decides which requests share it."""

    input_ids: list[int]
    extra_key: str = ""
    cache_salt: str | None = None
    lora_id: str | None = None


class Invalidate(_Command):
    """Makes blocks unreachable at once, and starts to erase them. With no field set, it takes all."""

    namespace: str | None = None
    adapter: str | None = None
    prefix: TokenPrefix | None = None
    extra_keys: dict[str, str] = {}  # takes `prefix` from these namespaces instead, each with its extra key


class SetTenants(_Command):
    """Replaces the limits of all namespaces."""

    time_s: float
    namespaces: dict[str, NamespaceLimits]


class CountErasures(_Command):
    """Answers with "pending", the deletions that the stores have yet to confirm, and any "problem"."""


class ReportTiers(_Command):
    """Answers with "tiers", each tier's fill and counters, and "errors", a count of failed bookkeeping."""


class SwitchNvme(_Command):
    enabled: bool


class Evict(_Command):
    """Drops every copy that is not in use from `tier` and the tiers above it."""

    tier: str


class Check(_Command):
    """Runs the invariant checkers."""


class Digest(_Command):
    """Answers with checksums of what the GPU and host memory hold for a prompt's leading blocks."""

    input_ids: list[int]


class Locate(_Command):
    """Asks where prefixes lie, and changes nothing. Answers with "places", a `Place` for each path.

    Until it does, send the same ticket again with no paths.
    """

    ticket: int
    paths: list[bytes] = []  # the keys of each prefix's blocks
    # Without a namespace only the keys' ids are known, so the remote tier is not asked.
    namespace: str | None = None
    lora_id: str | None = None


class Place(msgspec.Struct):
    """Where one prefix lies."""

    tiers: dict[str, int]  # its usable blocks, each credited to the highest tier that holds it
    no_resume_point: int = 0  # further blocks that are cached, and lie beyond the last resume point
    silent_tiers: list[str] = []  # those that did not answer


class Watch(_Command):
    """Starts `Residency` events, with a complete one, or stops them."""

    on: bool


Command = (
    Tick
    | Answered
    | PutHold
    | ReleaseHold
    | Invalidate
    | SetTenants
    | CountErasures
    | ReportTiers
    | SwitchNvme
    | Evict
    | Check
    | Digest
    | Locate
    | Watch
)


def encode(command: Command) -> str:
    return msgspec.json.encode(command).decode()


def decode(text: str) -> Command:
    command: Command = _decoder.decode(text)
    return command


_decoder = msgspec.json.Decoder(Command)
