"""What a trace, or a server's stats, say of the replica that served the requests."""

from typing import Annotated

import msgspec

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.core.layout import KV, KvLayout, Part

TYPICAL_TOKENS = 2048  # the length of the prompt for which the speed of prefill is stated
POOL_FLAG = "max-total-tokens"

_Positive = Annotated[int, msgspec.Meta(gt=0, le=1 << 50)]
_Small = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class EngineProfile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields up to `lookahead_tokens` have the names of `engine` in /radixkv/stats."""

    model: str
    bytes_per_token: _Positive
    block_size: _Positive = DEFAULT_BLOCK_TOKENS
    tp_size: _Positive = 1  # the ranks of one data-parallel group
    groups: _Positive = 1
    gpu_tokens: _Positive | None = None  # of all groups
    prefill_tokens_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    parts: tuple[Part, ...] = ()  # may be left out for a model without resume points
    point_grid_tokens: _Small = 0
    lookahead_tokens: _Small = 0
    # What each earlier token adds to the time that one token's prefill takes.
    attention_s: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    decode_tokens_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None  # of one request
    int8_parts: tuple[Part, ...] = ()  # below the GPU under int8, be that on or not; empty if it cannot be
    compression: str = "none"
    room_bytes: dict[str, Annotated[int, msgspec.Meta(gt=0)]] = {}  # what its machine could give a tier
    # The names of its SGLang flags that set the GPU pool's size, or that prod refuses.
    flags: tuple[Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9-]{1,100}\Z")], ...] = ()

    def __post_init__(self) -> None:
        sizes = [size for p in self.parts for size in (p.token_bytes, p.point_bytes, p.window_tokens)]
        if self.parts and (min(sizes) < 0 or sum(sizes[::3]) != self.bytes_per_token):
            raise ValueError("`parts` do not add up to `bytes_per_token`")
        packed = [size for part in self.int8_parts for size in (part.token_bytes, part.point_bytes)]
        if packed and (min(packed) < 0 or not sum(packed[::2])):
            raise ValueError("`int8_parts` must have sizes, and none below zero")

    @classmethod
    def of(
        cls,
        model: str,
        layout: KvLayout,
        *,
        tp_size: int = 1,
        groups: int = 1,
        gpu_tokens: int | None = None,
        prefill_tokens_per_s: float | None = None,
    ) -> "EngineProfile":
        return cls(
            model=model,
            bytes_per_token=layout.token_bytes,
            block_size=layout.block_tokens,
            tp_size=tp_size,
            groups=groups,
            gpu_tokens=gpu_tokens,
            prefill_tokens_per_s=prefill_tokens_per_s,
            parts=layout.parts if layout.point_bytes else (),
            point_grid_tokens=layout.point_grid_tokens,
            lookahead_tokens=layout.lookahead_tokens,
            int8_parts=layout.packed,
        )

    def layout(self, block_tokens: int, *, int8: bool = False) -> KvLayout:
        """The layout for a trace's blocks, which may be coarser than the engine's."""
        parts = self.parts or (Part(KV, self.bytes_per_token),)
        return KvLayout(
            block_tokens,
            parts,
            self.point_grid_tokens,
            self.lookahead_tokens,
            self.int8_parts if int8 else (),
        )
