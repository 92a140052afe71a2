"""Runs the launcher in this process, up to the point where it would start the engine."""

import argparse
import json
import os

import pytest
from click.testing import CliRunner

from radixkv.engine import cuda, flag_review
from radixkv.harness.server import free_port
from radixkv.launch import supervisor
from radixkv.launch.__main__ import main

# 1,024 bytes per token in float32.
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}


@pytest.fixture(scope="session")
def parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


@pytest.fixture
def launch(tmp_path, monkeypatch, request):
    """Launches a file with this `kv-cache` section. `launch.typed(...)` launches a command line.

    `launch.settings` and `launch.flags` are what the engine would have been given.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cuda, "has_gpu", lambda: False)
    # The same parser, without a new process and its import of SGLang for each call.
    monkeypatch.setattr(
        flag_review,
        "review",
        lambda *asked: flag_review.review_with(request.getfixturevalue("parser"), *asked),
    )
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(SHAPE))

    def launch(cache, *options, port=None, model="./model", rest=""):
        text = f"model: {model}\nport: {port or free_port()}\nkv-cache: {{{cache}}}\n{rest}"
        (tmp_path / "s.yaml").write_text(text)
        return launch.typed(str(tmp_path / "s.yaml"), *options)

    def serve(settings, flags, places, locks, start, origin):
        launch.settings, launch.flags = settings, flags
        launch.home_was_writable = os.access(os.path.expanduser("~"), os.W_OK)
        return supervisor.Outcome(0)

    launch.typed = lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)
    monkeypatch.setattr(supervisor, "serve", serve)
    return launch


def refusal(result):
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    return line
