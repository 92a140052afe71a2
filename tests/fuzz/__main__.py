"""Runs one target of `targets.py` under atheris. Further arguments are libFuzzer's."""

import logging
import os
import sys

import atheris

with atheris.instrument_imports(include=["radixkv"]):
    from radixkv.store import queue
    from tests.fuzz import targets

logging.disable()
# Syncs and threads would leave the store's target a few runs a second.
os.fsync = os.fdatasync = lambda fd: None
queue.WORKERS = 2
atheris.Setup([sys.argv[0], "-max_len=300", "-len_control=0", *sys.argv[2:]], getattr(targets, sys.argv[1]))
atheris.Fuzz()
