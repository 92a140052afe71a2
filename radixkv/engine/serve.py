"""SGLang's `launch_server` with our hooks checked and our routes added."""

import os
import sys

import radixkv_patches

from radixkv.config import roles, runtime
from radixkv.config.parallel import Parallelism
from radixkv.semantic import EmbedderError


def main(flags: list[str]) -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    try:
        radixkv_patches.verify()
    except RuntimeError as error:
        raise runtime.refusal(str(error)) from error
    server_args = prepare_server_args(flags)

    if not Parallelism.of(runtime.flags()).is_follower:
        _install_http_layer()
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _install_http_layer() -> None:
    from radixkv.engine.http.install import install

    try:
        install()
    except EmbedderError as error:
        runtime.refusal(str(error))
        sys.exit(2)
    if roles.role(runtime.settings()):
        from sglang.srt.entrypoints.http_server import app

        from radixkv.engine.http import pairing

        pairing.install(app, runtime.settings())
