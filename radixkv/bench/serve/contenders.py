"""The servers under test: one that is already running, or several started here at equal sizes."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from radixkv.bench.serve.client import Endpoint
from radixkv.bench.serve.workloads import Scale
from radixkv.bench.ttft import STOCK_FLAGS
from radixkv.config.json_types import JsonObject
from radixkv.engine.cpu import modelled
from radixkv.harness.server import Server, merged, running

NO_CACHE, HICACHE, OURS = "none", "hicache", "radixkv"
NAMES = (NO_CACHE, "sglang", HICACHE, OURS)
_EXTRA = "hicache-storage-backend-extra-config"
CAPPED_BACKENDS = ("file", "fast_file")


class UrlContender:
    """Someone else's server. It is never flushed, so every invocation sends text that it has not seen."""

    def __init__(self, urls: Sequence[str], model: str | None) -> None:
        self.endpoint, *self._others = (Endpoint(url, model) for url in urls)
        self.name = self.endpoint.url
        self.salt = secrets.randbits(64)

    def reset(self) -> None:
        pass

    def cpu_s(self) -> float | None:
        return None

    def finish_writes(self) -> None:
        pass

    def written_bytes(self) -> int | None:
        return None

    @contextmanager
    def other_replica(self) -> Iterator[Endpoint | None]:
        yield next(iter(self._others), None)


class LocalContender:
    salt = 0

    def __init__(self, name: str, settings: JsonObject, folder: Path, env: dict[str, str]) -> None:
        self.name = name
        self.settings = settings
        self._folder, self._env = folder, env
        self.server = self._replica("first")

    def _replica(self, name: str) -> Server:
        # HiCache's replicas can share a folder, and so they do.
        shared = str(self._folder / "shared")
        backend = self.settings["sglang"].get("hicache-storage-backend")
        place = {_EXTRA: {"file_storage_path": shared}} if backend in CAPPED_BACKENDS else {}
        env = {"SGLANG_HICACHE_NIXL_BACKEND_STORAGE_DIR": shared} if backend == "nixl" else {}
        return Server(merged(self.settings, {"sglang": place}), self._folder / name, env=self._env | env)

    def _endpoint(self, server: Server) -> Endpoint:
        key = self.settings["sglang"].get("admin-api-key" if "tenants" in self.settings else "api-key")
        speed = modelled.SPEED if modelled.VARIABLE in self._env else 1
        return Endpoint(server.url, key=str(key or ""), speed=speed)

    def connect(self) -> None:
        self.endpoint = self._endpoint(self.server)

    def reset(self) -> None:
        """Empties every tier, and leaves no other server's writes pending."""
        self.server.flush()
        if self.settings["sglang"].get("hicache-storage-backend"):
            self.server.post("/hicache/storage-backend/clear")
        os.sync()

    def cpu_s(self) -> float | None:
        total_s = 0.0
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                total_s += sum(process.cpu_times()[:2])
        return total_s

    def finish_writes(self) -> None:
        """Lets every write land that the server has queued or put off, so that none goes uncounted."""
        if "nvme" in self.settings["kv-cache"].get("tiers", ()):
            self.server.evict("host-memory")
        else:
            self.server.flush()  # which waits for HiCache's backups

    def written_bytes(self) -> int | None:
        """What the server's processes have written to files, by the kernel's count."""
        total = 0
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.io_counters().write_bytes
        return total

    @contextmanager
    def other_replica(self) -> Iterator[Endpoint | None]:
        with self._replica("second") as server:
            yield self._endpoint(server)


Contender = UrlContender | LocalContender


def settings_of(
    names: Sequence[str],
    scale: Scale,
    disk_mib: int,
    hicache_variants: Sequence[JsonObject],
    our_variants: Sequence[JsonObject],
) -> dict[str, JsonObject]:
    """What sets each contender apart. Several variants are numbered, though radixkv's first keeps its name.

    HiCache's sizes are those of each data-parallel group, and radixkv's are those of the whole replica.
    With a `disk_mib` of 0, neither has a disk.
    """
    common = {name: STOCK_FLAGS[name] for name in ("page-size", "enable-metrics")}
    common["max-total-tokens"] = scale.gpu_tokens
    stock = merged(STOCK_FLAGS, common, {"hicache-ratio": scale.host_tokens / scale.gpu_tokens})
    ours: JsonObject = {
        "mode": "prod",
        "tiers": ["gpu", "host-memory"],
        "host-memory": {"size": f"{scale.groups * scale.host_tokens} tokens"},
    }
    if disk_mib:
        ours["tiers"].append("nvme")
        # Stock has no write budget, and a day's traffic passes here in minutes.
        ours["nvme"] = {"size": f"{scale.groups * disk_mib}MiB", "drive-writes-per-day": "unlimited"}
    settings: dict[str, JsonObject] = {}
    for name in names:
        if name == HICACHE:
            for number, variant in enumerate(hicache_variants or [{}], 1):
                flags = merged(stock, variant, {} if disk_mib else {"hicache-storage-backend": None})
                if flags["hicache-storage-backend"] in CAPPED_BACKENDS:
                    flags = merged({_EXTRA: {"max_size": f"{disk_mib}Mi"}}, flags)
                label = f"{name}-{number}" if len(hicache_variants) > 1 else name
                settings[label] = {"kv-cache": {"mode": "stock"}, "sglang": flags}
        elif name == OURS:
            for number, variant in enumerate(our_variants or [{}], 1):
                label = f"{name}-{number}" if number > 1 else name
                cache, flags = merged(ours, variant), dict(common)
                if "compression" in variant:
                    del flags["page-size"]  # compression has a default of its own
                if "compression" in variant and "host-memory" not in variant:
                    # A size in tokens would count packed ones, and a ratio counts bytes.
                    cache["host-memory"] = {"ratio": stock["hicache-ratio"]}
                settings[label] = {"kv-cache": cache, "sglang": flags}
        else:
            settings[name] = {"kv-cache": {"mode": "off" if name == NO_CACHE else "stock"}, "sglang": common}
    return settings


@contextmanager
def start(
    settings: Mapping[str, JsonObject],
    base: JsonObject,
    folder: Path,
    *,
    at_once: bool,
    env: dict[str, str] | None = None,
) -> Iterator[list[LocalContender]]:
    """All stay up, so that they can take turns. An idle one uses no CPU."""
    contenders = [
        LocalContender(name, merged(own, base), folder / name, env or {}) for name, own in settings.items()
    ]
    with running([contender.server for contender in contenders], at_once=at_once):
        for contender in contenders:
            contender.connect()
        yield contenders
