"""The events that schedulers send to the HTTP process. `commands` has what goes the other way.

The first rank of each data-parallel group reports for the group. Times are `time.monotonic()`.
"""

import msgspec

from radixkv.core.commands import Result
from radixkv.core.layout import KvLayout, Part


class _Event(msgspec.Struct, tag=True, array_like=True, kw_only=True):
    group: int = 0  # the data-parallel group that sent it


class Started(_Event):
    """The scheduler is built. Only the first group sends this, and all its sizes are one group's."""

    layout: KvLayout
    gpu_tokens: int
    capacities: dict[str, int]  # tokens by tier; in shadow mode, what prod would have
    ranks: int = 1  # of one group
    groups: int = 1
    release: str = ""  # the same for replicas with the same model and cache settings
    points: dict[str, int] = {}  # how many resume points the GPU and host memory have room for
    notices: list[str] = []  # a sentence for each configured tier that is off, with the reason
    int8_parts: tuple[Part, ...] = ()  # the layout's parts as int8; none if they cannot be packed


class Identified(_Event):
    """What `keys.root` needs. Sent in prod, at start-up and on any change."""

    identity: bytes
    adapters: dict[str, bytes]  # by SGLang's id, for those that have served a request


class Residency(_Event):
    """Where blocks now lie, as uint64 ids, to be applied in the order of the fields. Sent while watched.

    A resume point is reported as one more block, under the id that `keys.point_ids` gives.
    """

    serial: int  # counts within the group; after a gap, the watcher asks again
    complete: bool  # whatever is not named here is gone
    gone: bytes = b""  # from both the GPU and host memory
    host: bytes = b""  # in host memory alone
    gpu: bytes = b""
    nvme_gone: bytes = b""
    nvme: bytes = b""


class Admitted(_Event):
    """A request's prefill has begun."""

    rid: str
    reusable_tokens: int  # the longest match that the request could have used
    cached_tokens: tuple[int, int, int]  # from the GPU, host memory and storage
    # Shadow mode: the request's extra key and salt, and its prompt as int64.
    namespace: tuple[str | None, str | None] = (None, None)
    tokens: bytes = b""
    # Prod: the prompt's block ids, and why the match ended.
    ids: bytes = b""
    miss_reason: str | None = None
    declined: bool = False
    disk_wait_s: float = 0.0
    remote_tokens: int = 0  # the part of the tokens from storage that came from the remote tier


class Prefilled(_Event):
    """A prefill batch has ended."""

    at_s: float
    seconds: float
    extents: list[tuple[int, int]]  # (cached, computed) tokens of each request
    first_tokens: list[str]  # the requests whose prompts are now complete
    copy_s: float = 0.0  # spent copying from host memory to the GPU
    waited_for_copy: bool = False  # if so, `seconds` says nothing about the speed of prefill


class Released(_Event):
    """A request has given up its KV: it ended, or was preempted."""

    rid: str
    finish_reason: str | None  # None when preempted
    output_tokens: int
    tail: bytes  # the generated part that was cached: tokens in shadow mode, block ids in prod
    compressed_tokens: int = 0  # of its context, those whose KV had been compressed


class Flushed(_Event):
    """The cache was emptied."""

    stores_kept: bool = False  # only the GPU and host memory were, as when the engine goes to sleep


class Reply(_Event):
    """One group's answer to a command."""

    serial: int
    results: list[Result]  # in order of rank


Event = Started | Identified | Residency | Admitted | Prefilled | Released | Flushed | Reply
