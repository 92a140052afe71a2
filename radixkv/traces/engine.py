"""What a trace, or a server's stats, say of the replica that served the requests."""

from typing import Annotated

import msgspec

from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.core.layout import KV, KvLayout, Part

_Positive = Annotated[int, msgspec.Meta(gt=0, le=1 << 50)]
_Small = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class EngineProfile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields have the names of `engine` in /radixkv/stats."""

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

    def __post_init__(self) -> None:
        sizes = [size for p in self.parts for size in (p.token_bytes, p.point_bytes, p.window_tokens)]
        if self.parts and (min(sizes) < 0 or sum(sizes[::3]) != self.bytes_per_token):
            raise ValueError("`parts` do not add up to `bytes_per_token`")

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
        attention_s: float = 0.0,
        decode_tokens_per_s: float | None = None,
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
            attention_s=attention_s,
            decode_tokens_per_s=decode_tokens_per_s,
        )

    def layout(self, block_tokens: int) -> KvLayout:
        """The layout for a trace's blocks, which may be coarser than the engine's."""
        parts = self.parts or (Part(KV, self.bytes_per_token),)
        return KvLayout(block_tokens, parts, self.point_grid_tokens, self.lookahead_tokens)
