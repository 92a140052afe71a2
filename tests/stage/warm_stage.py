"""`radixkv stage`, with replicas that start warm. Each one's log and process id lie beside the settings."""

import os

from radixkv.cli import stage
from radixkv.harness import warm

cold = stage.spawn


def spawn(file, variables):
    stem = file.with_name(f"replica-{variables['RADIXKV_REPLICA']}")
    process = warm.launch(file, stem.with_suffix(".log"), os.environ | variables) or cold(file, variables)
    stem.with_suffix(".pid").write_text(str(process.pid))
    return process


if __name__ == "__main__":
    stage.spawn = spawn
    stage.command()
