"""Triton kernels that pack KV into pinned host memory and unpack it from there, with no buffer between.

A *job* is one group of tokens of one plane, or a tile of its channels if the plane is wide. A few programs
share all jobs, so that a copy takes few multiprocessors from the model that runs beside it.
"""

import triton
import triton.language as tl

from radixkv.core import packing
from radixkv.engine.packing import reference

_EXACT_ROWS = tl.constexpr(packing.EXACT_ROWS)
_STEPS = tl.constexpr(packing.STEPS)
_LEAST_RANGE = tl.constexpr(reference.LEAST_RANGE)


@triton.jit
def _pack(
    kv: tl.tensor,
    exact: tl.tensor,
    codes: tl.tensor,
    is_first: tl.tensor,
    in_plane: tl.tensor,
    width: tl.constexpr,
) -> None:
    values = tl.load(kv, in_plane, other=0.0)
    wide = values.to(tl.float32)
    least = tl.min(tl.where(is_first, float("inf"), wide), 0, keep_dims=True) + 0.0
    most = tl.max(tl.where(is_first, float("-inf"), wide), 0, keep_dims=True) + 0.0
    varies = most - least >= _LEAST_RANGE
    scale = tl.div_rn(varies.to(tl.float32) * _STEPS, tl.where(varies, most - least, 1.0))
    most = tl.where(varies, most, least)
    steps = (tl.where(is_first, least, wide) - least) * scale + 0.5
    tl.store(codes, steps.to(tl.int32).to(tl.uint8), in_plane & ~is_first)
    tl.store(tl.broadcast_to(exact, values.shape), values, in_plane & is_first)
    tl.store(exact + width, least.to(values.dtype), in_plane)
    tl.store(exact + 2 * width, most.to(values.dtype), in_plane)


@triton.jit
def _unpack(
    kv: tl.tensor,
    exact: tl.tensor,
    codes: tl.tensor,
    is_first: tl.tensor,
    in_plane: tl.tensor,
    width: tl.constexpr,
) -> None:
    steps = tl.load(codes, in_plane & ~is_first, other=0).to(tl.float32)
    first = tl.load(exact, in_plane, other=0.0)
    least = tl.load(exact + width, in_plane, other=0.0).to(tl.float32)
    most = tl.load(exact + 2 * width, in_plane, other=0.0).to(tl.float32)
    rest = tl.where(steps == _STEPS, most, steps * ((most - least) * (1 / _STEPS)) + least)
    if first.dtype == tl.bfloat16:
        # Rounds to even by hand, because Triton's interpreter would truncate.
        bits = rest.to(tl.uint32, bitcast=True)
        rest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(kv, tl.where(is_first, first, rest.to(first.dtype)), in_plane)


# Counts and slices of indices differ from call to call, and must not cause a new compilation.
@triton.jit(do_not_specialize=["host_rows", "device_rows", "first_plane", "planes", "groups"])
def copy(
    host: tl.tensor,
    plane_addresses: tl.tensor,
    any_plane: tl.tensor,
    host_rows: tl.tensor,
    device_rows: tl.tensor,
    first_plane: int,
    planes: int,
    groups: int,
    packs: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    group_tokens: tl.constexpr,
    group_bytes: tl.constexpr,
    block_tokens: tl.constexpr,
    block_bytes: tl.constexpr,
) -> None:
    """Copies `groups` of tokens of some planes, to the host if it `packs`. `any_plane` only gives their type.

    Blocks lie `block_bytes` apart in `host`. Each has its planes in order, and each plane its
    groups.
    """
    kv_pointer: tl.constexpr = any_plane.dtype
    exact_bytes: tl.constexpr = _EXACT_ROWS * width * (kv_pointer.element_ty.primitive_bitwidth // 8)
    tiles: tl.constexpr = (width + tile - 1) // tile
    token = tl.arange(0, group_tokens)[:, None]
    job = tl.program_id(0)
    while job < groups * planes * tiles:
        group, plane = job // tiles // planes, first_plane + job // tiles % planes
        channel = (job % tiles * tile + tl.arange(0, tile))[None, :]
        row = tl.load(device_rows + group * group_tokens).to(tl.int64)
        origin = tl.multiple_of(tl.load(plane_addresses + plane).to(kv_pointer), 16) + row * width
        kv = origin + (token * width + channel)
        slot = tl.load(host_rows + group * group_tokens).to(tl.int64)
        place = (plane * block_tokens + slot % block_tokens) // group_tokens
        start = host + slot // block_tokens * block_bytes + place * group_bytes
        exact, codes = start.to(kv_pointer) + channel, start + (exact_bytes + (token - 1) * width + channel)
        if packs:
            _pack(kv, exact, codes, token == 0, channel < width, width)
        else:
            _unpack(kv, exact, codes, token == 0, channel < width, width)
        job += tl.num_programs(0)
