"""Translates the flags of SGLang's HiCache into radixkv's tiers."""

import json
import os
from pathlib import Path

from pydantic import JsonValue

from radixkv.config import ConfigError
from radixkv.config.flags import Flags

_SWITCH = "enable-hierarchical-cache"


def is_hicache_flag(name: str) -> bool:
    return name == _SWITCH or name.startswith("hicache-")


def settings_for(flags: Flags, ranks: int, *, with_storage: bool) -> dict[str, JsonValue]:
    """The dotted keys that give the same tiers as HiCache's flags.

    `with_storage` is false if the operator has named the tiers. Flags that only tune HiCache, such as its
    write policy, have no counterpart.
    """
    if not flags.get(_SWITCH):
        return {}
    keys: dict[str, JsonValue] = {}
    tiers: list[JsonValue] = ["gpu"]
    if flags.get("hicache-host-memory-mode") != "buffer_only":
        tiers.append("host-memory")
        if gigabytes := int(flags.get("hicache-size") or 0):
            # HiCache's size is each rank's, and ours is the whole replica's.
            keys["kv-cache.host-memory.size"] = f"{gigabytes * ranks} GB"
        elif flags.get("hicache-ratio"):
            keys["kv-cache.host-memory.ratio"] = float(flags["hicache-ratio"])
    backend = flags.get("hicache-storage-backend") if with_storage else None
    if backend == "file":
        tiers.append("nvme")
        if folder := os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"):
            keys["kv-cache.nvme.path"] = str(Path(folder, "radixkv").absolute())
        if size := os.environ.get("SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE", "").strip():
            keys["kv-cache.nvme.size"] = f"{size} bytes" if size.isdecimal() else size
    elif backend == "mooncake":
        tiers.append("remote")
        keys["kv-cache.remote"] = {"backend": "mooncake", "options": _mooncake_options(flags)}
    elif backend:
        cause = "radixkv has no such store; choose its tiers, as in --tiers gpu,host-memory,nvme"
        raise ConfigError(cause, "sglang.hicache-storage-backend")
    return {"kv-cache.tiers": tiers} | keys


def _mooncake_options(flags: Flags) -> JsonValue:
    given = flags.get("hicache-storage-backend-extra-config") or {}
    try:
        options = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        cause = "expected Mooncake's settings as a JSON object"
        raise ConfigError(cause, "sglang.hicache-storage-backend-extra-config") from None
    master = os.environ.get("MOONCAKE_MASTER")
    return ({"master_server_address": master} if master else {}) | options
