"""The launcher around a real engine: the quick start as shipped, keys, refusals and a clean exit."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from radixkv.harness import seeded, warm
from radixkv.harness.server import Server, ServerError, free_port, merged
from radixkv.launch import guard
from tests.waiting import eventually

pytestmark = pytest.mark.server

QUICKSTART = Path(__file__).parents[2] / "configs/quickstart.yaml"


def test_the_quick_start_serves_keeps_its_keys_and_leaves_nothing(tmp_path):
    keys = {"api-key": "hunter2-client", "admin-api-key": "${ADMIN_KEY}"}
    settings = merged(yaml.safe_load(QUICKSTART.read_text()), {"sglang": keys})
    with Server(settings, tmp_path, env={"ADMIN_KEY": "hunter2-admin", warm.VARIABLE: ""}) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=keys["api-key"])
        messages = [{"role": "user", "content": "Name a colour. " * 20}]
        ask = {"model": settings["model"], "messages": messages, "max_tokens": 4, "temperature": 0}
        first, second = (client.chat.completions.create(**ask) for _ in range(2))
        assert first.choices[0].message.content == second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens >= second.usage.prompt_tokens - 16
        assert server.stats()["tiers"]["gpu"]["capacity_tokens"] == 4096

        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
        assert "hunter2" not in str(server.get("/server_info"))
        family = server.processes()
        assert "hunter2" not in str([process.cmdline() for process in family])
        sockets = [found for process in family for found in process.net_connections("inet")]
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        sessions = {os.getsid(process.pid) for process in family}
        assert server.stop() == 0
        assert [pid for session in sessions for pid in guard.members(session)] == []
        assert "hunter2" not in server.log()
        assert "Traceback" not in server.log()


def test_a_flag_that_sglang_does_not_know_gets_one_line(tmp_path):
    server = Server(merged(seeded.settings("llama"), {"sglang": {"chunked_prefil_size": 64}}), tmp_path)
    with pytest.raises(ServerError):
        server.start()
    lines = (tmp_path / "config.yaml").read_text().splitlines()
    assert server.process.returncode == 2
    assert server.log().splitlines()[-1] == (
        f"radixkv: error: {tmp_path}/config.yaml: line {lines.index('  chunked_prefil_size: 64') + 1}:"
        " sglang.chunked-prefil-size: SGLang has no such flag; did you mean 'chunked-prefill-size'?"
    )
    assert "Traceback" not in server.log()


def test_sglangs_command_line_serves_even_with_no_writable_home(tmp_path):
    settings, port = seeded.settings("llama"), free_port()
    words = ["--model", settings["model"], "--port", str(port), "--tp=1", "--api-key", "hunter2"]
    words += ["--skip-tokenizer", "--enable-hicache", "--hicache-ratio", "3", "--gpu-size", "1024 tokens"]
    env = os.environ | {"HOME": "/proc/nobody", "XDG_CACHE_HOME": "", "XDG_STATE_HOME": ""}
    log = tmp_path / "log"
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer hunter2"}, trust_env=False
    )
    with client, log.open("w") as output:
        command = [sys.executable, "-m", "radixkv.launch", *words]
        launcher = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            eventually(lambda: launcher.poll() is not None or "fired up" in log.read_text(), within_s=600)
            assert launcher.poll() is None, log.read_text()
            tiers = client.get("/radixkv/stats").json()["tiers"]
        finally:
            launcher.terminate()
            status = launcher.wait()
    assert (tiers["gpu"]["capacity_tokens"], tiers["host-memory"]["capacity_tokens"], status) == (
        1024,
        3072,
        0,
    )
    assert "hunter2" not in log.read_text()
