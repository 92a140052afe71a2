"""Which settings and weights change the digest from which every block's key starts."""

from types import SimpleNamespace

import pytest
import torch
import xxhash

from radixkv.core.keys import digest
from radixkv.engine.scheduler import identity

pytestmark = pytest.mark.smoke

# What version 0.1.0 gives for `runner()`. If this changes, every released store goes cold.
RELEASED = "cf1d2208d733bc41fd720da4ca9649b0"
RESOLVED = {"attention_backend": "fa3", "dtype": "auto", "page_size": 16, "tp_size": 8, "device": "cuda"}


@pytest.fixture(autouse=True)
def one_release(monkeypatch):
    monkeypatch.setattr(identity, "version", lambda _: "0.5.23")


def runner(weight=None, **given):
    from sglang.srt.server_args import ServerArgs

    weights = {
        "w": torch.arange(24.0).reshape(4, 6) if weight is None else weight,
        "transposed": torch.arange(12.0).reshape(3, 4).to(torch.float8_e4m3fn).t(),
        "scale": torch.tensor(0.5, dtype=torch.bfloat16),
    }
    return SimpleNamespace(
        server_args=ServerArgs(**{"model_path": "a/b"} | given),
        model=SimpleNamespace(named_parameters=weights.items),
        model_config=SimpleNamespace(
            hf_config=SimpleNamespace(to_dict=lambda: {"layers": 2}), context_len=99
        ),
        kv_cache_dtype=torch.bfloat16,
    )


def model(**given):
    return identity.model(runner(**given), RESOLVED, None).hex()


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"model_path": "/moved", "trust_remote_code": True, "revision": "x", "context_length": 8192},
        {"tp_size": 8, "ep_size": 8, "page_size": 32, "mem_fraction_static": 0.85, "max_total_tokens": 9},
        {"reasoning_parser": "qwen3", "tool_call_parser": "llama3", "api_key": "k", "port": 1, "host": "::"},
        {
            "device": "cpu",
            "lora_backend": "torch_native",
            "disable_overlap_schedule": True,
            "sleep_on_idle": True,
        },
        {"enable_hierarchical_cache": True, "hicache_io_backend": "direct", "radix_cache_backend": "radixkv"},
        {"enable_metrics": True, "enable_cache_report": True, "log_level": "debug", "random_seed": 1},
        {"nnodes": 2, "node_rank": 1, "dist_init_addr": "a:1", "dp_size": 2, "base_gpu_id": 4},
        {"disaggregation_mode": "decode", "disable_chunked_prefix_cache": True, "chunked_prefill_size": 64},
        {"enable_lora": True, "lora_paths": ["a=b"], "enable_memory_saver": True, "disable_cuda_graph": True},
        {"speculative_algorithm": "NGRAM", "grammar_backend": "none", "mamba_track_interval": 64},
    ],
)
def test_ordinary_settings_keep_the_released_digest(given):
    assert model(**given) == RELEASED


def test_each_setting_that_changes_kv_has_a_digest_of_its_own():
    changes = [
        {"enable_deterministic_inference": True},
        {"enable_tf32_matmul": True},
        {"mamba_ssm_dtype": "bfloat16"},
        {"mamba_ssm_dtype": "float16"},
        {"mm_process_config": {"image": {"max_pixels": 1024}}},
        {"moe_runner_backend": "triton"},
        {"enable_quant_communications": True},
    ]
    assert len({RELEASED, *(model(**given) for given in changes)}) == len(changes) + 1


@pytest.mark.parametrize(
    ("name", "usual", "unusual"),
    [
        ("SGLANG_USE_HND_KVCACHE", "0", "1"),
        ("SGLANG_AITER_KV_CACHE_LAYOUT", "nhd", "vectorized_5d"),
        ("SGLANG_MAMBA_CONV_DTYPE", "bfloat16", "float32"),
    ],
)
def test_an_unusual_layout_changes_the_digest(monkeypatch, name, usual, unusual):
    monkeypatch.setenv(name, usual)
    assert model() == RELEASED
    monkeypatch.setenv(name, unusual)
    assert model() != RELEASED


@pytest.mark.parametrize("slice_bytes", [8, 64, 1024])
def test_a_weight_is_hashed_by_its_values_whatever_its_strides(monkeypatch, slice_bytes):
    monkeypatch.setattr(identity, "_SLICE_BYTES", slice_bytes)
    x = torch.arange(60.0).reshape(3, 4, 5)
    for weight in (x, x.flatten()[::2], x[:, :1], x[0, 0, 1].expand(9), x.permute(2, 0, 1), x[:0], x > 7):
        header = digest("w", str(weight.dtype), str(tuple(weight.shape)))
        assert identity._tensors([("w", weight)]) == xxhash.xxh3_128_digest(header + weight.numpy().tobytes())


def test_weights_that_the_digest_cannot_see_are_named():
    assert identity.hidden_weights(runner(), RESOLVED) is None
    assert "paged-experts" in identity.hidden_weights(runner(), {"enable_paged_experts": True})
    assert "kt-weight-path" in identity.hidden_weights(runner(), {"kt_weight_path": "/experts"})
    assert "weight w is offloaded" in identity.hidden_weights(runner(torch.empty(2, device="meta")), {})


def test_a_draft_is_known_by_its_weights_and_by_what_shapes_its_kv():
    eagle = {
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": 3,
        "speculative_draft_model_path": "a",
    }
    usual = identity.draft(runner(), eagle)
    assert identity.draft(runner(), eagle | {"speculative_num_steps": 5, "port": 1}) == usual
    assert identity.draft(runner(), eagle | {"speculative_draft_model_path": "b"}) == usual
    assert identity.draft(runner(torch.zeros(4, 6)), eagle) != usual
    assert identity.draft(runner(), eagle | {"speculative_algorithm": "STANDALONE"}) != usual
    assert identity.draft(runner(), eagle | {"speculative_draft_window_size": 64}) != usual
