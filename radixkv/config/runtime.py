"""What the launcher hands to every process of one server."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pydantic import JsonValue

from radixkv.config import Settings
from radixkv.config.origin import Origin
from radixkv.config.tenants import SHARED_LIMITS

VARIABLE = "RADIXKV_RUNTIME"


def folder() -> Path:
    return Path(os.environ[VARIABLE])


def write(
    to: Path,
    settings: Settings,
    flags: Mapping[str, JsonValue],
    places: Mapping[str, str],
    origin: Origin | None = None,
) -> None:
    """Fills a runtime folder. `places` tells where the operator set each flag."""
    unset = None if settings.kv_cache.block_size_is_set else {"kv_cache": {"block_size"}}
    (to / "settings.json").write_text(settings.model_dump_json(exclude=unset), encoding="utf-8")
    (to / "flags.json").write_text(json.dumps({"flags": flags, "places": places}), encoding="utf-8")
    (to / "origin.json").write_text((origin or Origin()).model_dump_json(), encoding="utf-8")


def origin() -> Origin:
    return Origin.model_validate_json((folder() / "origin.json").read_bytes())


@cache
def settings() -> Settings:
    """The settings at start-up. After a reload, the HTTP process has newer ones in `ServerState`."""
    return Settings.model_validate_json((folder() / "settings.json").read_bytes())


@cache
def flags() -> dict[str, JsonValue]:
    """SGLang's flags, by their canonical names."""
    return dict(json.loads((folder() / "flags.json").read_bytes())["flags"])


def shared_digest() -> bytes:
    """A digest of the settings on which all nodes of a replica must agree, or their caches would diverge.

    Addresses, folders, API keys and logs may differ from node to node.
    """
    cache = settings().kv_cache
    shared = {"mode", "tiers", "share", "block_size", "eviction", "restore", "gpu", "host_memory"}
    shared |= {"secret", "compression"}
    parts: list[object] = [cache.model_dump_json(include=shared), settings().pins.budget]
    if "nvme" in cache.tiers:
        parts.append(cache.nvme.model_dump_json(exclude={"path"}))
    if cache.remote and "remote" in cache.tiers:
        parts.append(cache.remote.timeout_s)
    spaces = settings().namespaces
    parts.append({name: spaces[name].model_dump(mode="json", include={*SHARED_LIMITS}) for name in spaces})
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def refusal(reason: str) -> RuntimeError:
    """The error that stops start-up. The launcher prints `reason` last, below SGLang's own output."""
    (folder() / "refusal").write_text(reason, encoding="utf-8")
    return RuntimeError(reason)
