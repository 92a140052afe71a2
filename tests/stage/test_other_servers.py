"""Stock SGLang and llama.cpp's server: probed, and shadowed behind a router. And `radixkv stage`."""

import json
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml

from radixkv.config import load, runtime
from radixkv.engine import cpu, cuda
from radixkv.harness import seeded, warm
from radixkv.harness.route_rig import routed, running
from radixkv.harness.server import free_port, merged
from tests.programs import how_to_get
from tests.prompts.chat_model import tokenizer, words
from tests.waiting import eventually

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(seeded.model(), tmp_path_factory.mktemp("model") / "seeded")
    tokenizer().save_pretrained(folder)
    return folder


def stock_sglang(model, folder):
    """SGLang's own entry point and routes. Only our stand-ins for CUDA are loaded."""
    (folder / "stock.yaml").write_text(f"model: {model}\nkv-cache: {{mode: stock}}")
    (folder / "settings.json").write_text(load(folder / "stock.yaml").model_dump_json())
    flags = {"model-path": model, "max-total-tokens": 4096, "enable-cache-report": True}
    env = dict(warm.ENVIRONMENT)
    if not cuda.has_gpu():
        flags |= cpu.FLAGS
        env |= cpu.ENVIRONMENT | {runtime.VARIABLE: str(folder)}
    arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
    return running([sys.executable, "-m", "sglang.launch_server", *arguments], env)


def llama_cpp(model, folder):
    program = shutil.which("llama-server") or pytest.skip(how_to_get("llama-server"))
    write_gguf(folder / "tiny.gguf")
    return running([program, "-m", str(folder / "tiny.gguf"), "-t", "1", "--chat-template", "chatml"])


def write_gguf(path):
    """One layer of random weights, whose tokens are bytes."""
    import gguf

    writer, width = gguf.GGUFWriter(path, "llama"), 64
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    random = np.random.default_rng(0)
    writer.add_tensor("token_embd.weight", random.normal(0, 1, (len(tokens), width)).astype("f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.normal(0, 0.05, (width, width)).astype("f4"))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("start", "name", "salts"), [(stock_sglang, "SGLang", True), (llama_cpp, "llama.cpp", False)]
)
def test_a_server_is_probed_and_then_shadowed(cli, start, name, salts, model, tmp_path):
    cache = {
        "tiers": ["gpu", "nvme"],
        "gpu": {"size": "256 tokens"},
        "nvme": {"size": "1GiB"},
        "log": "d/log",
    }
    (tmp_path / "shadow.yaml").write_text(yaml.safe_dump({"model": str(model), "kv-cache": cache}))
    with ExitStack() as stack:
        url = stack.enter_context(start(model, tmp_path)).url
        found = cli("probe", url, "--json")
        assert (found["server"], found["mode"], bool(found["version"])) == (name, None, True)
        assert all(found["supports"][api] for api in ("chat", "completions", "messages", "streaming"))
        prefix = found["prefix"]
        assert (prefix["reused"], prefix["evidence"], prefix["cache_salt_isolates"]) == (True, "usage", salts)

        router = stack.enter_context(
            routed(["--server", f"old={url}", "--shadow", str(tmp_path / "shadow.yaml")])
        )
        body = {"model": found["model"], "max_tokens": 2, "temperature": 0}
        replies = []
        for seed, address in ((1, router.url), (1, router.url), (2, router.url), (1, router.url), (1, url)):
            messages = [{"role": "user", "content": words(seed, 200)}]
            reply = httpx.post(
                f"{address}/v1/chat/completions", json=body | {"messages": messages}, timeout=120
            )
            replies.append(reply.json())
        assert replies[3]["choices"] == replies[4]["choices"]
        stats = cli("metrics", router.url, "--json")
        assert (stats["mode"], stats["requests"]) == ("shadow", 4)
        assert 0.4 < stats["hit_rate"] < 0.5
        assert stats["tiers"]["nvme"]["matched_tokens"] > 0 < stats["engine_cached_tokens"]
        assert httpx.get(f"{router.url}/radixkv/trace").text.count("radixkv_trace") == 4
    log = [json.loads(line) for line in (tmp_path / "d/log").read_text().splitlines()]
    assert [line["action"] for line in log] == ["miss", "would_reuse_prefix"] * 2


def test_the_shipped_stage_starts_with_one_command_and_leaves_nothing_behind(tmp_path):
    shipped = yaml.safe_load((Path(__file__).parents[2] / "configs/stage.yaml").read_text())
    own = {
        "kv-cache": {"nvme": {"path": "./kv-${RADIXKV_REPLICA}", "size": "64MiB"}},
        "state": "./${RADIXKV_PORT}",
    }
    keys = {"sglang": {"api-key": "user", "admin-api-key": "admin"}}
    (tmp_path / "stage.yaml").write_text(yaml.safe_dump(merged(shipped, seeded.settings(), own, keys)))
    command = [sys.executable, "-m", "radixkv", "stage", str(tmp_path / "stage.yaml")]
    with (
        running(command, warm.ENVIRONMENT, port=eventually(three_free_ports)) as stage,
        httpx.Client(timeout=120) as http,
    ):

        def hosts():
            return http.get(f"{stage.url}/radixkv/stats", headers={"x-api-key": "admin"}).json()["hosts"]

        eventually(lambda: [host["state"] for host in hosts()] == ["ready"] * 2, 300)
        body = {"input_ids": seeded.prompt(1, 257), "sampling_params": {"max_new_tokens": 1}}
        assert http.post(f"{stage.url}/generate", json=body).status_code == 401
        replies = [http.post(f"{stage.url}/generate", json=body, headers={"x-api-key": "user"}) for _ in "12"]
        assert [reply.json()["meta_info"]["cached_tokens"] for reply in replies] == [0, 256]
        assert all(host["stats"] for host in hosts())
        family = psutil.Process(stage.process.pid).children()
    assert stage.process.returncode == 0
    assert not any(process.is_running() for process in family)


def three_free_ports():
    port = free_port() % 10_000 + 20_000  # below those that the system hands out
    try:
        for offset in range(3):
            socket.create_server(("127.0.0.1", port + offset)).close()
    except OSError:
        return None
    return port
