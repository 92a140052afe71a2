"""Which flags SGLang gets in each mode, and how they are spelled for its parser."""

import json
import re
from pathlib import Path

import pytest

from radixkv.config import ConfigError, conflicts, load, runtime
from radixkv.config.flags import CPU_POOL_TOKENS, SECRETS, pool_follows_size, server_flags
from radixkv.engine import cpu
from radixkv.engine.arguments import command_line, prod_defaults

ADDRESS = {"model-path": "a/b", "host": "127.0.0.1", "port": 30000}


@pytest.fixture
def settings(tmp_path):
    def settings(sglang="", cache="", rest=""):
        (tmp_path / "s.yaml").write_text(f"model: a/b\nsglang: {{{sglang}}}\nkv-cache: {{{cache}}}\n{rest}")
        return load(tmp_path / "s.yaml")

    return settings


@pytest.mark.parametrize(
    ("mode", "added"),
    [("off", {"disable-radix-cache": True}), ("stock", {}), ("shadow", {"enable-metrics": True})],
)
def test_outside_prod_caching_is_left_to_sglang(settings, mode, added):
    loaded = settings("page-size: 64", f"mode: {mode}, tiers: [gpu, nvme], gpu: {{size: 1GiB}}")
    assert server_flags(loaded, None) == ADDRESS | {"page-size": 64, "enable-cache-report": True} | added
    assert not pool_follows_size(loaded, on_cpu=False)
    assert pool_follows_size(loaded, on_cpu=True)


def test_prod_turns_hicache_on_only_for_lower_tiers(settings):
    alone = server_flags(settings(cache="tiers: [gpu], block-size: 32"), None)
    assert (alone["page-size"], alone["radix-cache-backend"]) == (32, "radixkv")
    assert "enable-hierarchical-cache" not in alone
    assert server_flags(settings(cache="tiers: [gpu, nvme]"), None)["hicache-write-policy"] == "write_through"


@pytest.mark.parametrize(
    ("flag", "cache", "tokens", "is_set"),
    [("", "", 16, False), ("page-size: 64", "", 64, False), ("", "block-size: 16", 16, True)],
)
def test_an_unset_block_size_follows_the_page_size_in_every_process(
    settings, tmp_path, flag, cache, tokens, is_set
):
    loaded = settings(flag, cache)
    assert server_flags(loaded, None)["page-size"] == tokens
    runtime.write(tmp_path, loaded, {}, {})
    handed = type(loaded).model_validate_json((tmp_path / "settings.json").read_bytes()).kv_cache
    assert (handed.block_size, handed.block_size_is_set) == (tokens, is_set)
    if is_set:
        with pytest.raises(ValueError, match=r"is 16, but SGLang uses pages of 128 .* set it to 128"):
            handed.with_page_size(128)
    else:
        assert handed.with_page_size(128).block_size == 128


@pytest.mark.smoke
def test_prod_keeps_a_hybrid_models_state_at_the_end_of_a_prompt(parser):
    read = parser.parse_args(command_line(parser, ADDRESS | prod_defaults(parser)))
    assert getattr(read, "hybrid_cache_checkpoints_level", 3) == 3


def test_cpu_defaults_give_way_to_the_file(settings):
    flags = server_flags(settings("dtype: bfloat16"), cpu.FLAGS)
    assert (flags["device"], flags["dtype"], flags["max-total-tokens"]) == (
        "cpu",
        "bfloat16",
        CPU_POOL_TOKENS,
    )
    assert server_flags(settings("max-total-tokens: 512"), cpu.FLAGS)["max-total-tokens"] == 512


@pytest.mark.parametrize(
    ("flag", "cache", "cause"),
    [
        ("hicache-ratio: 2", "", "set 'kv-cache.tiers'"),
        ("enable-hicache: true", "", "set 'kv-cache.tiers'"),
        ("enable-hicache: false", "", "needs it on"),
        ("radix-eviction-policy: lfu", "", "set 'kv-cache.eviction'"),
        ("disable-radix-cache: true", "", "mode: off"),
        ("page-size: 64", "block-size: 16", "must equal 'kv-cache.block-size', which is 16"),
        ("page-size: big", "", "expected a number of tokens"),
        ("max-total-tokens: 99", "gpu: {size: 1GiB}", "keep one of them"),
        ("enable-lmcache: true", "", "another KV cache"),
        ("enable-multi-layer-eagle: true", "", "draft pools"),
        ("decoupled-spec-role: verifier", "mode: shadow", "another server"),
        ("disaggregation-mode: decode, data-parallel-size: 2", "", "one group of tensor-parallel ranks"),
        ("disaggregation-mode: prefill, pp-size: 2", "", "one group of tensor-parallel ranks"),
        ("disaggregation-mode: prefill", "mode: shadow", "disaggregation"),
        ("disaggregation-decode-enable-offload-kvcache: true", "", "host memory"),
        ("disaggregation-mode: decode, enable-priority-scheduling: true", "", "preempt"),
        ("disaggregation-mode: prefill, disaggregation-bootstrap-port: http", "", "expected a port"),
        ("kv-events-config: {topic: kv}", "", "events: true"),
        ("kv-events-config: {endpoint: 'tcp://0.0.0.0:5557'}", "events: true", "listens on 127.0.0.1"),
        ("kv-events-config: zmq", "events: true", "expected a mapping"),
        ("tokenizer-worker-num: 4", "mode: shadow", "one HTTP process"),
        ("grpc-port: 50051", "mode: shadow", "skip radixkv's HTTP code"),
        ("enable-metrics: false", "mode: shadow", "needs it on"),
        ("radix-cache-backend: radixkv", "mode: stock", "mode: prod"),
        ("enable-hierarchical-cache: true", "mode: off", "turns on a cache"),
        ("port: 1", "mode: stock", "at the top level"),
        ("config: more.yaml", "mode: stock", "could not be checked"),
        ("device: cpu", "", "CUDA_VISIBLE_DEVICES"),
        ("tp: 1, tp-size: 2", "", "another name for tp-size"),
    ],
)
def test_a_conflict_is_refused_by_name(settings, flag, cache, cause):
    with pytest.raises(ConfigError, match=cause) as refused:
        server_flags(settings(flag, cache), None)
    assert refused.value.key == "sglang." + flag.split(", ")[-1].split(":")[0]


def test_a_flag_that_asks_for_nothing_is_no_conflict(settings):
    idle = "dp-size: 1, enable-lmcache: no, page-size: 16, speculative-algorithm: null, enable-metrics: true"
    flags = server_flags(settings(idle), None)
    assert (flags["dp-size"], flags["enable-lmcache"]) == (1, False)
    assert "speculative-algorithm" not in flags


@pytest.mark.parametrize("mode", ["off", "stock", "shadow", "prod"])
def test_with_tenants_no_mode_has_a_way_round_our_http_code(settings, mode, monkeypatch):
    tenants = "tenants: {a: {api-keys: [k], memory-only: true}}"
    for flag in ("tokenizer-worker-num: 2", "grpc-port: 50051", "enable-lmcache: true", "log-requests: true"):
        with pytest.raises(ConfigError, match="refused"):
            server_flags(settings(flag, f"mode: {mode}", tenants), None)
    loaded = settings("", f"mode: {mode}", tenants)
    assert server_flags(loaded, None)["api-key"] != server_flags(loaded, None)["api-key"]
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(ConfigError, match="unset SGLANG_RUST_SERVER"):
        server_flags(loaded, None)


def test_the_documented_roles_get_their_flags(tmp_path):
    page = (Path(__file__).parents[2] / "docs/disaggregation.md").read_text(encoding="utf-8")
    flags = []
    for example in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        (tmp_path / "s.yaml").write_text(example)
        flags.append(server_flags(load(tmp_path / "s.yaml"), cpu.FLAGS))
    assert [role["disaggregation-transfer-backend"] for role in flags] == ["mooncake_tcp"] * 2
    assert ["disaggregation-decode-enable-radix-cache" in role for role in flags] == [False, True]
    assert ["disable-chunked-prefix-cache" in role for role in flags] == [False, True]


def test_the_rust_server_is_refused_only_where_we_observe(settings, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(ConfigError, match="unset SGLANG_RUST_SERVER"):
        server_flags(settings(cache="mode: shadow"), None)
    assert server_flags(settings("dp-size: 2", "mode: stock"), None)["dp-size"] == 2


@pytest.mark.smoke
def test_sglang_reads_each_kind_of_value_as_it_was_written(settings, parser):
    written = (
        "tp: 2, trust_remote_code: yes, log-requests: false, enable-tf32-matmul: false, api-key: -abc,"
        "bucket-e2e-request-latency: [0.5, 2], json-model-override-args: {rope_theta: 1e6, Tied: true},"
        "forward-hooks: [{name: x}], weight-cache-mode: off, dtype: BFloat16, context-length: 32k"
    )
    read = parser.parse_args(command_line(parser, server_flags(settings(written), None)))
    assert (read.tp_size, read.trust_remote_code, read.log_requests) == (2, True, False)
    assert (read.enable_tf32_matmul, read.api_key, read.context_length) == (False, "-abc", 32_000)
    assert (read.bucket_e2e_request_latency, read.forward_hooks) == ([0.5, 2], [{"name": "x"}])
    assert json.loads(read.json_model_override_args) == {"rope_theta": 1e6, "Tied": True}
    assert (read.weight_cache_mode, read.dtype, read.page_size) == ("off", "bfloat16", 16)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mem-fraction-statc": 1}, "sglang.mem-fraction-statc: .* did you mean 'mem-fraction-static'"),
        ({"disable-radix": True}, "SGLang has no such flag"),
        ({"tp-size": "two"}, "sglang.tp-size: SGLang cannot read 'two' as int"),
        ({"dtype": "flaot32"}, "did you mean 'float32'"),
        ({"trust-remote-code": "maybe"}, "write true or false"),
    ],
)
def test_what_sglang_would_not_take_gets_one_line(parser, flags, message):
    with pytest.raises(ConfigError, match=message):
        command_line(parser, flags)


@pytest.mark.smoke
def test_no_other_name_of_a_refused_flag_gets_through(settings, parser):
    prod = settings()
    for action in parser._actions:
        names = [option[2:] for option in action.option_strings if not option.startswith("--no-")]
        if action.dest != "help" and any(conflicts.reason(name, "2", prod) for name in names):
            for name in names:
                with pytest.raises(ConfigError, match="refused"):
                    server_flags(settings(f"{name}: 2"), None)
    assert {f"--{name}" for name in SECRETS} <= parser._option_string_actions.keys()
