"""Fixtures that every folder shares. A server takes seconds to start, so share it through `serve_module`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

import pytest
from click.testing import CliRunner

from radixkv.cli import main
from radixkv.engine.cuda import has_gpu
from radixkv.harness import seeded, warm
from radixkv.harness.server import Server, merged
from tests import programs
from tests.waiting import eventually

SMALL_TIERS = {
    "tiers": ["gpu", "host-memory", "nvme"],
    "restore": "always",
    "gpu": {"size": "2048 tokens"},
    "host-memory": {"size": "4096 tokens"},
    "nvme": {"size": "16384 tokens", "drive-writes-per-day": "unlimited"},
}


@pytest.fixture(scope="session")
def warm_start():
    """Imports SGLang once for all servers, those that a command under test starts included."""
    if warm.VARIABLE in os.environ or has_gpu():
        yield
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        address = f"{folder}/warm"
        with subprocess.Popen([sys.executable, "-m", warm.__name__, address], cwd=folder) as process:
            eventually(lambda: os.path.exists(address) or process.poll() is not None, within_s=600)
            patch.setenv(warm.VARIABLE, address)
            yield
            process.kill()


def pytest_configure():
    programs.activate()
    # `nohup` and a script's `&` ignore these, which children would inherit. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests that need no server go first, since they are quick."""
    items.sort(key=lambda item: item.get_closest_marker("server") is not None)
    for item in items:
        if item.get_closest_marker("server"):
            item.fixturenames.insert(0, "warm_start")


@contextmanager
def _servers(tmp_path_factory):
    with ExitStack() as running:

        def serve(cache=None, *, sglang=None, model="llama", folder=None, env=None, wait=True, **top_level):
            """Starts a server with small tiers. `model` is a seeded model's kind, a folder or a hub name.

            With `wait=False` several load at once; call `wait_until_ready` on each.
            """
            base = seeded.settings(model) if model in seeded.CONFIGS else {"model": str(model)}
            settings = merged(base, {"kv-cache": merged(SMALL_TIERS, cache or {}), "sglang": sglang or {}})
            settings |= {name.replace("_", "-"): value for name, value in top_level.items()}
            for tier in ("host-memory", "nvme"):
                if tier not in settings["kv-cache"]["tiers"]:
                    del settings["kv-cache"][tier]
            folder = folder or tmp_path_factory.mktemp("server")
            if model in seeded.CONFIGS:
                # So small a model gains little from a second thread, and waits for it if the cores are busy.
                env = {"OMP_NUM_THREADS": "1"} | (env or {})
            server = running.push(Server(settings, folder, env=env))
            server.spawn()
            return server.wait_until_ready() if wait else server

        yield serve


@pytest.fixture
def serve(tmp_path_factory):
    with _servers(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def serve_module(tmp_path_factory):
    with _servers(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def chat_flags(tmp_path_factory):
    """The SGLang flags that give a seeded model a tokenizer and a chat template."""
    from tests.prompts.chat_model import tokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer().save_pretrained(folder)
    return {"skip-tokenizer-init": False, "tokenizer-path": str(folder)}


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, exit_code=0, env=None):
        """Runs `radixkv` in this process. Gives the JSON if it was asked for, else what was printed."""
        result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments and not exit_code else result.output

    return run
