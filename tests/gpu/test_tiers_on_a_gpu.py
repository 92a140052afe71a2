"""The tiers with SGLang's real streams, pinned memory, copy kernels and overlap scheduler.

Run `pytest tests/gpu`. Nothing is downloaded. RADIXKV_SGLANG_FLAGS may hold further SGLang flags as YAML.
"""

import os

import pytest

from radixkv.engine.cuda import has_gpu
from radixkv.harness import options, seeded, selftest
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import COLD, RESTART, TAIL_TOKENS, TIERS, served_by, tier_settings, walk

pytestmark = [pytest.mark.gpu, pytest.mark.server, pytest.mark.skipif(not has_gpu(), reason="needs a GPU")]

PREFIX_TOKENS = 2048
# SGLang's fused kernels take 16-bit types, and Triton's attention would round float32 to TF32.
FLOAT32 = (
    {"dtype": "float32", "attention-backend": "torch_native"},
    {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch"},
)
FLOAT16 = {"dtype": "float16"}, {}
FP8 = {"dtype": "float16", "kv-cache-dtype": "fp8_e4m3"}, {}


def settings_with(flags):
    extra = options.parse_flags(os.environ.get(options.FLAGS_VARIABLE, ""))
    return merged(seeded.settings(), {"sglang": extra | flags})


def test_traffic_pushes_a_prefix_down_and_a_match_brings_it_back(tmp_path):
    gpu_tokens = PREFIX_TOKENS + 96
    lru = {"kv-cache": {"eviction": "lru"}}
    settings = merged(settings_with(FLOAT16[0]), tier_settings(gpu_tokens), lru)
    strangers = (seeded.prompt(seed, gpu_tokens - 32) for seed in range(1, 100))

    def crowd_out(server, tier):
        for _ in range({"gpu": 0, "host-memory": 1, "nvme": 5}[tier]):
            server.generate(next(strangers))

    with Server(settings, tmp_path) as server:
        flags = server.get("/server_info")
        assert (flags["device"], flags["disable_overlap_schedule"]) == ("cuda", False)
        hits = {}
        for step in walk(
            server, seeded.prompt(0, PREFIX_TOKENS + TAIL_TOKENS), demote=crowd_out, restart=True
        ):
            if step.name != COLD:
                assert step.reply.cached_tokens == PREFIX_TOKENS
                assert served_by(server, step.reply)[step.tier] >= PREFIX_TOKENS - 96
                hits[step.name] = step.reply
        assert server.check()["ok"]

    # The same bytes through the same kernels, so even float16 agrees.
    assert list(hits) == [*TIERS, RESTART]
    for reply in hits.values():
        assert reply.tokens == hits["gpu"].tokens
        assert reply.logprobs == pytest.approx(hits["gpu"].logprobs, abs=1e-3)


@pytest.mark.parametrize(("flags", "env"), [FLOAT32, FLOAT16, FP8], ids=["float32", "float16", "fp8"])
def test_answers_and_bytes_survive_every_tier_load_and_a_restart(tmp_path, flags, env):
    checks = list(
        selftest.run(settings_with(flags), tmp_path, tiers=TIERS, prefix_tokens=PREFIX_TOKENS, env=env)
    )
    print(*checks, sep="\n")

    assert {check.name: check.problems for check in checks if check.problems} == {}
    assert {*TIERS, "nvme, under load", RESTART} <= {check.name for check in checks}
    assert all(check.answers_judged == (flags["dtype"] == "float32") for check in checks)
    assert "'disable_overlap_schedule': False" in (tmp_path / "prod" / "server.log").read_text()
