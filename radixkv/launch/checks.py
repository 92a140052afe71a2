"""What is found out before the model loads, so that it costs the operator a second and not minutes."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from radixkv import semantic
from radixkv.config import ConfigError, Settings, disk, roles
from radixkv.config.document import Document
from radixkv.config.flags import Flags

TESTED_SGLANG = ("0.5.23", "1.0.1")
ALLOW_UNTESTED = "RADIXKV_ALLOW_UNTESTED_SGLANG"


def check_sglang_release() -> None:
    try:
        release = metadata.version("sglang").split("+")[0]
    except metadata.PackageNotFoundError:
        raise ConfigError(f"SGLang is not installed; install sglang=={TESTED_SGLANG[0]}") from None
    if release not in TESTED_SGLANG and os.environ.get(ALLOW_UNTESTED) != "1":
        tested = " or ".join(TESTED_SGLANG)
        raise ConfigError(f"SGLang {release} is untested; install {tested}, or set {ALLOW_UNTESTED}=1")


def check_extras(settings: Settings, flags: Flags) -> None:
    backend = str(flags.get("disaggregation-transfer-backend", "mooncake")).lower()
    if roles.role(settings) and backend.startswith("mooncake") and find_spec("mooncake") is None:
        cause = "install mooncake-transfer-engine, or on a CPU mooncake-transfer-engine-non-cuda"
        raise ConfigError(f"Mooncake carries the KV between replicas; {cause}", "sglang.disaggregation-mode")
    if settings.semantic_cache.mode != "off" and (problem := semantic.missing_extra()):
        raise ConfigError(problem, "semantic-cache.mode")


def check_ports(host: str, ports: Mapping[str, int]) -> None:
    taken: dict[int, str] = {}
    for key, port in ports.items():
        if taken.setdefault(port, key) != key:
            raise ConfigError(f"port {port} is also '{taken[port]}'", key)
        _check_port(host, port, key)


def _check_port(host: str, port: int, key: str) -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            # As the server will, so that connections lingering from its last run do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (socket.gaierror, UnicodeError):
        raise ConfigError(f"no address is known for {host}", "host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is already in use on {host}", key) from None
        key = key if error.errno == errno.EACCES else "host"
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}", key) from None


def check_paths(settings: Settings) -> None:
    """Creates nothing, so that `--check` leaves no trace."""
    if os.path.isabs(settings.model) and not os.path.exists(settings.model):
        raise ConfigError(f"there is no folder {settings.model}", "model")
    files = _files(settings)
    if len(set(files.values())) < len(files):
        raise ConfigError("the trace and the log need different files", "kv-cache.trace")
    for key, file in files.items():
        if os.path.isdir(file):
            raise ConfigError(f"{file} is a folder; name a file", key)
        if not os.path.exists(file):
            _check_folder(file.parent, key)
        elif not os.access(file, os.W_OK):
            raise ConfigError(f"{file} is not writable", key)
    if _uses_nvme(settings):
        _check_no_file_in_the_way(settings.kv_cache.nvme.path, "kv-cache.nvme.path")
    if settings.metered or settings.pins.prompts:
        _check_folder(settings.state, "state")


def make_folders(settings: Settings) -> list[Path]:
    """Creates the folders that the server writes to. Returns those that it must have to itself."""
    for key, file in _files(settings).items():
        with _writing(file, key):
            file.parent.mkdir(parents=True, exist_ok=True)
    folder = settings.kv_cache.nvme.path
    if settings.kv_cache.mode == "prod":
        # The server can do without both the store and the eviction policy's history.
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return [folder] if _uses_nvme(settings) and disk.is_writable(folder) and folder.is_dir() else []


@contextmanager
def folder_lock(folder: Path) -> Iterator[int]:
    """Locks the folder itself, which leaves no file behind and ends with the last process that holds it."""
    with _writing(folder, "kv-cache.nvme.path"):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = f"{folder} is in use by another server; give each server its own folder"
            raise ConfigError(cause, "kv-cache.nvme.path") from None
        except OSError:
            pass  # NFS cannot lock a folder. The store's own lock still refuses, after the model has loaded.
        yield descriptor
    finally:
        os.close(descriptor)


def notices(settings: Settings, on_cpu: bool) -> Iterator[str]:
    if on_cpu:
        yield "no GPU found: the model runs on the CPU, and the 'gpu' tier means the engine's own KV pool"
    if settings.kv_cache.events:
        yield "KV events are on: they carry every prompt's token ids, to anyone who can reach their port"


def warnings(settings: Settings, document: Document) -> Iterator[str]:
    """Settings that work, though probably not as the operator meant."""
    cache = settings.kv_cache
    if cache.mode == "off":
        yield "kv-cache.mode is off: nothing is cached, and every request pays for a full prefill"
    if _uses_nvme(settings) and not disk.is_writable(cache.nvme.path):
        yield f"{cache.nvme.path} is not writable, so the server runs without the nvme tier"
    if cache.mode in ("shadow", "prod"):
        for tier in ("host-memory", "nvme"):
            if tier not in cache.tiers and document.get(f"kv-cache.{tier}.size"):
                yield f"kv-cache.{tier} has a size, but {tier} is not in kv-cache.tiers"
        if cache.remote is not None and "remote" not in cache.tiers:
            yield "kv-cache.remote names a server, but remote is not in kv-cache.tiers"
    for name, tenant in settings.tenants.items():
        if cache.mode != "prod" and (tenant.quota or tenant.reserved or tenant.ttl_s):
            yield f"tenants.{name}: quota, reserved and ttl apply only in mode prod"
        elif absent := sorted({*tenant.quota, *tenant.reserved} - {*cache.tiers}):
            yield f"tenants.{name} has limits on {' and '.join(absent)}, not in kv-cache.tiers"


def _uses_nvme(settings: Settings) -> bool:
    return settings.kv_cache.mode == "prod" and "nvme" in settings.kv_cache.tiers


def _files(settings: Settings) -> dict[str, Path]:
    cache = settings.kv_cache
    files = {"kv-cache.log": cache.log, "kv-cache.trace": cache.trace}
    return {key: file for key, file in files.items() if file and cache.mode in ("shadow", "prod")}


def _check_no_file_in_the_way(folder: Path, key: str) -> None:
    if not (existing := disk.nearest_existing(folder)).is_dir():
        raise ConfigError(f"cannot write to {folder}: {existing} is not a folder", key)


def _check_folder(folder: Path, key: str) -> None:
    _check_no_file_in_the_way(folder, key)
    if not disk.is_writable(folder):
        raise ConfigError(f"cannot write to {folder}: {disk.nearest_existing(folder)} is not writable", key)


@contextmanager
def _writing(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}", key) from None
