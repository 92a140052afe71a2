"""Runs the store on a real Mooncake master, over TCP on loopback, and prints what happened as JSON.

A process of its own, since Mooncake's client takes over signals and cannot be unloaded.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import mooncake
import sglang.srt.mem_cache.storage.mooncake_store.mooncake_store  # noqa: F401 (slow, so before any deadline)

from radixkv.config.remote import Remote
from radixkv.engine.scheduler.sglang_store import open_store
from radixkv.harness.remote_server import free_ports
from tests.store.blocks import BLOCK_BYTES, chain, impatient, outcome, until
from tests.store.remote import find, get, heals, holds, names, put, start_get

KEYS, OTHER = chain(1, 100), chain(2, 10)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def pause(master):
    master.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, master.pid, os.WSTOPPED | os.WNOWAIT)


def play(master, port):
    options = {
        "master-server-address": f"127.0.0.1:{port}",
        "local-hostname": "127.0.0.1",
        "metadata-server": "P2PHANDSHAKE",
        "protocol": "tcp",
    }
    pause(master)
    # Only the writer lends memory, so the reader's bytes must cross a socket.
    writer, reader = (
        open_store(
            Remote(backend="Mooncake", timeout_s=120, options=options | {"global-segment-size": size}),
            identity=b"model",
            block_bytes=BLOCK_BYTES,
        )
        for size in (str(64 << 20), "0")
    )
    with impatient(writer):  # were the GIL held meanwhile, nothing here could run
        until(lambda: not writer.available)
    master.send_signal(signal.SIGCONT)
    until(lambda: writer.available and outcome(reader.find(KEYS, 0)) == (0, None))
    seen = {"put": [put(writer, KEYS[:80]), put(writer, OTHER, 7 << 32)]}
    seen["shared"] = [find(reader, KEYS), get(reader, KEYS), find(reader, OTHER)]
    seen["holds"] = holds(reader, KEYS[[90, 3, 80, 79]])
    client, seen["damaged"] = writer._lanes.server._backend.store, []
    for size in (BLOCK_BYTES + 24, 10, 2 * BLOCK_BYTES):
        name = names(KEYS)[5].decode()
        client.remove(name, force=True)
        client.put(name, bytes(size))
        seen["damaged"].append([get(reader, KEYS), heals(reader, KEYS)])
    seen["ttl"] = [put(writer, OTHER, 0, time.time() + 99), find(reader, OTHER)]
    seen["purged"] = [outcome(reader.purge(0, 0xFFFFFFFF << 32, KEYS[:9])), find(writer, KEYS)]
    seen["purged"].append(get(reader, OTHER, 7 << 32))
    pause(master)
    with impatient(reader):
        seen["hung"] = [outcome(start_get(reader, OTHER, 7 << 32))]
        until(lambda: not reader.available)
    master.send_signal(signal.SIGCONT)
    until(lambda: heals(reader, KEYS))
    return seen


if __name__ == "__main__":
    port, metrics_port = free_ports(2)
    flags = (
        f"--rpc_address=127.0.0.1 --rpc_port={port} --metrics_host=127.0.0.1 --metrics_port={metrics_port}"
    )
    master = subprocess.Popen([Path(mooncake.__file__).with_name("mooncake_master"), *flags.split()])
    try:
        until(lambda: listens(port))
        Path(sys.argv[1]).write_text(json.dumps(play(master, port)))
    finally:
        master.kill()
    os._exit(0)  # without its master, the client takes 20 s to let go
