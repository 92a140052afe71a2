"""Settings to `launch_server` flags, with conflicts refused by name.

Nothing here imports SGLang, which takes many seconds. `arguments` spells the result for SGLang's parser.
"""

import json
import os
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress

from radixkv.config import ConfigError, KvCache, Settings, conflicts, roles
from radixkv.config.json_types import JsonObject
from radixkv.config.parallel import Parallelism
from radixkv.config.section import HIDDEN

Flags = JsonObject  # by canonical name; SGLang decides each value's type

CPU_POOL_TOKENS = 8192
EVENTS_ENDPOINT = "tcp://*:5557"  # SGLang's own default
SECRETS = (
    "api-key",
    "admin-api-key",
    "ssl-keyfile-password",
    "watermark-config",
    "model-loader-extra-config",
    "hicache-storage-backend-extra-config",
    "unified-cache-external-linker-config",
)

_ALIASES = {
    "model": "model-path",
    "tp": "tp-size",
    "tensor-parallel-size": "tp-size",
    "dp": "dp-size",
    "data-parallel-size": "dp-size",
    "pp": "pp-size",
    "pipeline-parallel-size": "pp-size",
    "attention-data-parallel-size": "attn-dp-size",
    "attention-context-parallel-size": "attn-cp-size",
    "decode-context-parallel-size": "dcp-size",
    "enable-hicache": "enable-hierarchical-cache",
}
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}


def canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def as_switch(value: object) -> bool | None:
    """None if the value is neither on nor off."""
    return _SWITCH_WORDS.get(str(value).strip().lower())


def may_be_secret(name: str) -> bool:
    """Also true of a flag that only looks like a secret, since a misspelt `api-key` still holds a key."""
    return name in SECRETS or re.search("key|password|secret", name) is not None


def without_secrets(flags: Mapping[str, object]) -> Flags:
    return {name: HIDDEN if may_be_secret(name) else flags[name] for name in flags}


def server_flags(settings: Settings, cpu_defaults: Mapping[str, object] | None) -> Flags:
    """The flags for the mode. `cpu_defaults` is None on a GPU.

    `max-total-tokens` is missing while `pool_follows_size`: a size in bytes needs the model's shape.
    """
    cache = settings.kv_cache
    given = _given(settings)
    flags: Flags = {"model-path": settings.model, "host": settings.host, "port": settings.port}
    if cpu_defaults is not None:
        flags |= cpu_defaults
        if cache.gpu.size is None:
            flags["max-total-tokens"] = CPU_POOL_TOKENS
    _check_device(given.get("device"), on_cpu=cpu_defaults is not None)
    required = _required(cache)
    if role := roles.role(settings):
        _check_role(settings, role)
        if cpu_defaults is not None:
            flags["disaggregation-transfer-backend"] = "mooncake_tcp"
        if cache.mode == "prod" and role == "decode":
            required["disaggregation-decode-enable-radix-cache"] = True
            # It also prefills short prompts, and SGLang builds no MLA chunk runner on a decode replica.
            required["disable-chunked-prefix-cache"] = True
    for name, value in settings.sglang.items():
        if value is None:
            continue
        if reason := conflicts.reason(canonical(name), as_switch(value) is not False and value, settings):
            raise ConfigError(f"refused {reason}", f"sglang.{name}")
        if reason := _conflict(canonical(name), value, cache, required):
            raise ConfigError(f"refused in mode {cache.mode}: {reason}", f"sglang.{name}")
    if conflicts.reason("grpc-mode", True, settings):
        for variable in conflicts.VARIABLES:
            if as_switch(os.environ.get(variable) or False) is not False:
                raise ConfigError(f"unset {variable}: that server's requests would skip radixkv's HTTP code")
    if orders_queue(settings):
        required["schedule-policy"] = "shortest-prefill-first"  # which `patches/queue_order.py` takes over
    if settings.tenants:
        # No client knows it. Our gate swaps it in, so a request that skipped the gate is turned away.
        required["api-key"] = secrets.token_urlsafe(32)
    if cache.events:
        required["kv-events-config"] = _events(settings.host, given.get("kv-events-config") or {})
    Parallelism.of(given)  # refuses counts that are not numbers
    return flags | given | required


def pool_follows_size(settings: Settings, on_cpu: bool) -> bool:
    """Whether `gpu.size` sets the engine's pool. Outside prod that is SGLang's choice, but on a CPU it
    would choose most of the machine's memory."""
    cache = settings.kv_cache
    if cache.gpu.size is None or "max-total-tokens" in _given(settings):
        return False
    return cache.mode == "prod" or on_cpu


def orders_queue(settings: Settings) -> bool:
    """Whether radixkv orders the waiting requests. It does in prod, unless the operator chose an order.

    A decode replica has almost nothing to prefill, and a pipeline's stages learn of a request's end at
    different times, so their orders could differ.
    """
    given = _given(settings)
    chosen = "schedule-policy" in given or as_switch(given.get("enable-priority-scheduling"))
    unsuited = roles.role(settings) == "decode" or str(given.get("pp-size", 1)).strip() != "1"
    return settings.kv_cache.mode == "prod" and not (chosen or unsuited)


def _given(settings: Settings) -> Flags:
    given: Flags = {}
    for name, value in settings.sglang.items():
        if value is None:
            continue
        if canonical(name) in given:
            raise ConfigError(f"duplicate key: it is another name for {canonical(name)}", f"sglang.{name}")
        given[canonical(name)] = value
    return given


def _check_device(device: object, on_cpu: bool) -> None:
    if device is not None and on_cpu != (str(device).lower() == "cpu"):
        cause = "no CUDA device was found" if on_cpu else "to run on the CPU, set CUDA_VISIBLE_DEVICES to ''"
        raise ConfigError(f"{cause}; leave this flag out", "sglang.device")


def _required(cache: KvCache) -> Flags:
    flags: Flags = {"enable-cache-report": True}
    if cache.mode == "off":
        flags["disable-radix-cache"] = True
    if cache.mode in ("shadow", "prod"):
        flags["enable-metrics"] = True
    if cache.mode == "prod":
        flags |= {"page-size": cache.block_size, "radix-cache-backend": "radixkv"}
    if cache.mode == "prod" and len(cache.tiers) > 1:
        flags |= {
            "enable-hierarchical-cache": True,
            "hicache-write-policy": "write_through",  # of the controller; the manager decides what is copied
            "hicache-io-backend": "kernel",
            "hicache-mem-layout": "page_first",
        }
        if cache.host_memory.ratio:
            flags["hicache-ratio"] = cache.host_memory.ratio
    return flags


def _check_role(settings: Settings, role: str) -> None:
    port = str(settings.sglang.get("disaggregation-bootstrap-port") or roles.DEFAULT_BOOTSTRAP_PORT)
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ConfigError("expected a port from 1 to 65535", "sglang.disaggregation-bootstrap-port")
    if settings.tenants and not settings.sglang.get("admin-api-key"):
        cause = "with tenants, set 'sglang.admin-api-key' too: the router pairs replicas with it"
        raise ConfigError(cause, "sglang.disaggregation-mode")
    if role == "prefill" and settings.semantic_cache.mode != "off":
        cause = "a prefill replica gives no answers; set this on the decode replicas"
        raise ConfigError(cause, "semantic-cache.mode")


def _events(host: str, given: object) -> JsonObject:
    """Events carry token ids and ask for no key, so a wildcard address means `host` alone."""
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise ConfigError(f"SGLang publishes on IPv4 only, and {host} has no such address", "host") from None
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise ConfigError('expected a mapping, as in {endpoint: "tcp://*:5558"}', "sglang.kv-events-config")
    events = {"publisher": "zmq", "endpoint": EVENTS_ENDPOINT} | given | {"bind": True}
    for key in ("endpoint", "replay_endpoint"):
        if key == "endpoint" or events.get(key) is not None:
            found = re.fullmatch(r"tcp://(.+):([1-9][0-9]{0,4})", str(events[key]))
            if not found or found[1] not in ("*", host, address) or int(found[2]) > 65535:
                cause = f"write {key} as tcp://*:PORT; it listens on {host}"
                raise ConfigError(cause, "sglang.kv-events-config")
            events[key] = f"tcp://{address}:{found[2]}"
    return events


def other_ports(settings: Settings, flags: Flags) -> dict[str, int]:
    """By the key that changes it: each fixed port on `host` besides the HTTP one."""
    if Parallelism.of(flags).is_follower:
        return {}
    ports = {}
    if settings.kv_cache.events:
        ports["sglang.kv-events-config.endpoint"] = int(flags["kv-events-config"]["endpoint"].split(":")[-1])
    if bootstrap_port := roles.describe(settings)["bootstrap_port"]:
        ports["sglang.disaggregation-bootstrap-port"] = bootstrap_port
    return ports


def _conflict(name: str, value: object, cache: KvCache, required: Flags) -> str | None:
    if name == "kv-events-config" and cache.mode == "prod" and not cache.events:
        return "also set 'kv-cache.events: true'"
    if name == "page-size" and name in required and str(value) != str(cache.block_size):
        if not cache.block_size_is_set:
            return "expected a number of tokens"
        return f"it must equal 'kv-cache.block-size', which is {cache.block_size}"
    if name == "max-total-tokens" and cache.mode == "prod" and cache.gpu.size is not None:
        agree = cache.gpu.size.unit == "tokens" and str(value) == str(cache.gpu.size.amount)
        return None if agree else "'kv-cache.gpu.size' sets the same pool; keep one of them"
    if name == "radix-cache-backend" and value == "radixkv":
        return "set 'kv-cache.mode: prod' instead"
    if name in required and as_switch(value) is False:
        return "radixkv needs it on"
    return None
