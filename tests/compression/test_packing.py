"""The int8 format: its error, its size, that packing again loses nothing, and the kernels."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from radixkv.cache import sizes
from radixkv.config import KvCache
from radixkv.core import packing
from radixkv.core.model_shape import layout_of
from radixkv.engine.packing import reference
from radixkv.harness.seeded_shapes import SHAPES

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
SMOLLM2 = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}
DEEPSEEK = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def round_trip(kv):
    return reference.unpack(reference.pack(kv), kv.shape[2], kv.dtype)


@st.composite
def kvs(draw):
    """Each channel has its own scale and offset, from the type's subnormals to near its largest values."""
    dtype, tokens = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([16, 64]))
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    low, high = (-26, 9) if dtype == torch.float16 else (-140, 100)
    size = 2 ** torch.empty(4, 1, 256).uniform_(low, high, generator=random)
    spread = 2 ** torch.empty(4, 1, 256).uniform_(-26, 2, generator=random)
    kv = size * (
        torch.randn(4, 1, 256, generator=random) + spread * torch.randn(4, tokens, 256, generator=random)
    )
    if draw(st.booleans()):  # whole numbers of a power of two, among which steps tie
        kv = torch.randint(-255, 256, kv.shape, generator=random) * 2 ** (size.log2().floor() - 4)
    return (kv * (torch.rand(kv.shape, generator=random) >= draw(st.sampled_from([0, 0.1, 1])))).to(dtype)


@settings(max_examples=150, deadline=None)
@given(kvs())
def test_packing_what_was_unpacked_gives_the_same_bytes(kv):
    assert torch.equal(reference.pack(round_trip(kv)), reference.pack(kv))


@settings(max_examples=50, deadline=None)
@given(kvs())
def test_the_first_token_is_exact_and_the_others_are_within_half_a_step_and_a_rounding(kv):
    back, rest = round_trip(kv), kv[:, 1:].double()
    step = (rest.amax(1, keepdim=True) - rest.amin(1, keepdim=True)) / 255
    rounding = (rest.abs() + step) * torch.finfo(kv.dtype).eps + max(torch.finfo(kv.dtype).tiny, 2.0**-100)
    assert torch.equal(back[:, 0], kv[:, 0])
    assert ((back[:, 1:] - rest).abs() <= 0.501 * step + rounding).all()


@pytest.mark.parametrize("config", [LLAMA_8B, SMOLLM2, DEEPSEEK])
@pytest.mark.parametrize("block_tokens", [64, 256])
@pytest.mark.parametrize("host_memory", [{}, {"ratio": 3}, {"size": "300GiB"}])
def test_the_same_bytes_hold_over_1_8_times_the_tokens(config, block_tokens, host_memory):
    nvme = {"path": "/kv", "size": "2TiB"}
    cache = KvCache.model_validate(
        {"tiers": "gpu,host-memory,nvme", "host-memory": host_memory, "nvme": nvme}
    )
    held = {}
    for compression in ("none", "int8"):
        gpu = sizes.GpuPools(layout_of(config, block_tokens=block_tokens, compression=compression), 1 << 18)
        held[compression] = sizes.planned_tokens(cache, gpu, sizes.host_pool_tokens(cache, gpu))
    gains = {tier: tokens / held["none"][tier] for tier, tokens in held["int8"].items()}
    assert gains == {"gpu": 1, **dict.fromkeys(("host-memory", "nvme"), pytest.approx(1.84, abs=0.02))}


@pytest.mark.parametrize(
    ("kind", "packed"), [("window", {"kv", "window"}), ("state", {"kv"}), ("sparse", {"kv"})]
)
def test_states_and_indexes_keep_their_size(kind, packed):
    config = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kind == "window" else {}
    config |= {"qk_rope_head_dim": 64, "index_head_dim": 128} | SHAPES[kind]
    layout = layout_of(
        config | {"linear_conv_kernel_dim": 4} if kind == "state" else config, compression="int8"
    )
    assert len(layout.parts) == 2
    assert {exact.name for exact in layout.parts if exact not in layout.packed} == packed


def test_kv_of_8_bits_and_short_blocks_have_no_packed_size():
    assert not layout_of(LLAMA_8B, kv_dtype="fp8_e4m3", compression="int8").packed
    assert not layout_of(LLAMA_8B, block_tokens=8, compression="int8").packed


def test_the_interpreted_kernels_give_the_references_bytes():
    script = (
        "from radixkv.engine.packing import check\n"
        "print([(s, found) for s in check.SHAPES for found in check.differences(s, 'cpu')])"
    )
    env = os.environ | {"TRITON_INTERPRET": "1"}
    ran = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False)
    assert ran.stdout.strip() == "[]", ran.stderr


def test_the_kernels_compile_for_an_h100_and_move_16_bytes_at_a_time(monkeypatch, tmp_path):
    """The interpreter accepts code that the compiler refuses, and single bytes would crawl over PCIe."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from radixkv.engine.packing import kernels
    from radixkv.engine.packing.planes import KernelPlanes

    target = GPUTarget("cuda", 90, 32)
    gpu = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(driver, "_active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled, run = [], kernels.copy.run
    monkeypatch.setattr(
        kernels.copy, "run", lambda *a, **kw: compiled.append(run(*a, **kw | {"warmup": True}))
    )
    host = torch.zeros(2, packing.token_bytes(2 * 576, 2, 64) * 64, dtype=torch.uint8)
    planes = KernelPlanes([torch.zeros(128, 576, dtype=torch.bfloat16)], host, 64)
    rows = torch.arange(-1, 64)[1:]
    planes.pack(range(1), rows, rows)
    assert len(compiled) == 3
    assert compiled[2] is compiled[0], "a request would wait for another compilation"
    for kernel in compiled:
        assert not re.search(r"(ld|st)\.global\.b8|fma\.", kernel.asm["ptx"])
