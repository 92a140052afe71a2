"""`python -m tests.slow_disk_benchmark`: time to first token beside a slow or hung disk, and with no disk.

It lives with the tests because it needs their fault injector.
"""

import statistics
import tempfile
import time
from pathlib import Path

from radixkv.harness import seeded
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import tier_settings
from tests.store.faults import ServerDisk

ROUNDS = 15
FAULTS = {"throttled to 10 MB/s": {"bytes_per_s": 10e6}, "hung": {"hang": True}}


def first_token_ms(server, prompt):
    server.evict("host-memory")
    time.sleep(0.2)
    reply = server.generate(prompt, 1)
    return reply.first_token_s * 1000, server.decision(reply)["action"]


def main(folder):
    disk = ServerDisk(folder / "faults")
    settings = merged(seeded.settings(), tier_settings(2144), {"kv-cache": {"restore": "auto"}})
    diskless = merged(settings, {"kv-cache": {"tiers": ["gpu", "host-memory"]}})
    with Server(settings, folder / "a", env=disk.env) as faulty, Server(diskless, folder / "b") as plain:
        for seed, (name, fault) in enumerate(FAULTS.items()):
            prompt = seeded.prompt(seed, 2051)
            while first_token_ms(faulty, prompt)[1] != "reuse_prefix":
                first_token_ms(plain, prompt)
            disk.set("read", **fault)
            first_ms = first_token_ms(faulty, prompt)[0]  # the request that meets the fault
            pairs = [
                (*first_token_ms(faulty, prompt), first_token_ms(plain, prompt)[0]) for _ in range(ROUNDS)
            ]
            ours, actions, without = zip(*pairs, strict=True)
            ratio = statistics.median(a / b for a, b in zip(ours, without, strict=True))
            print(
                f"{name}: first {first_ms:.0f} ms, then {statistics.median(ours):.0f} ms against "
                f"{statistics.median(without):.0f} ms with no disk; ratio {ratio:.2f}; logged {set(actions)}"
            )
            disk.heal()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
