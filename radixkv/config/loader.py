"""From a document to settings: known keys only, absolute paths, every default filled in."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args, get_origin

from pydantic import JsonValue, ValidationError

from radixkv.config import disk, tenants
from radixkv.config.document import Document
from radixkv.config.errors import ConfigError, did_you_mean, quoted
from radixkv.config.json_types import JsonObject
from radixkv.config.section import Section
from radixkv.config.settings import Settings

_PATH_STARTS = ("./", "../", "~", "/")
_PATH_FLAG_ENDS = ("path", "paths", "dir", "file", "folder", "template", "config", "certs")
_NOT_PATH_FLAGS = ("fastapi-root-path", "export-metrics-to-file")
# Stand-ins that let the rest be validated: the real defaults depend on the validated port and path.
_PENDING_NVME = {"path": "/", "size": "1 byte"}
_PRICE_DEFAULTS = {"cached-input": "input", "cache-write": "input", "cache-write-1h": "cache-write"}
# A slip here can put a secret where a name or another value belongs, so no message quotes either.
_NEAR_SECRETS = ("tenants.", "kv-cache.remote.")
# When the first key is set aside, a fault under the second only follows from that.
_DEPENDENTS = {"kv-cache.remote": "kv-cache.tiers", "kv-cache.tiers": "pins", "tenants": "pins"}
# What replaces a faulty key whose default would cause faults of its own.
_STAND_INS = {"model": "unknown/model", "kv-cache.mode": "stock"}
MOST_FAULTS = 50

_Result = TypeVar("_Result")


class _Field(NamedTuple):
    section: type[Section] | None  # what it holds, if that has keys
    by_name: bool  # it holds several, under names that the user chooses
    is_path: bool


def load(path: str | os.PathLike[str], variables: Mapping[str, str] = os.environ) -> Settings:
    """Reads and validates a file. Raises ConfigError, which names the line, the key and the cause."""
    try:
        return checked(Document(Path(path), variables=variables), lambda settings: settings, most_faults=1)
    except ExceptionGroup as faults:
        raise faults.exceptions[0] from None


def checked(
    document: Document, check: Callable[[Settings], _Result], most_faults: int = MOST_FAULTS
) -> _Result:
    """Reads the settings and returns `check(settings)`, or raises an ExceptionGroup of every ConfigError.

    After each fault the key is set aside and the rest is checked again.
    """
    faults = document.faults
    while len(faults) < most_faults:
        try:
            result = check(_settings_from(document))
        except ConfigError as error:
            error.place = error.place or document.place(error.key)
            if not any(_follows_from(error, earlier) for earlier in faults):
                faults.append(error)
            if not _set_aside(document, error.key):
                break
        else:
            if not faults:
                return result
            break
    raise ExceptionGroup("the settings cannot be used", faults[:most_faults])


def _follows_from(error: ConfigError, earlier: ConfigError) -> bool:
    if error.key and f"{earlier.key}.".startswith(f"{error.key}."):
        return True
    return any(earlier.key.startswith(a) and error.key.startswith(b) for a, b in _DEPENDENTS.items())


def _set_aside(document: Document, key: str) -> bool:
    """Returns False if nothing changed, so that checking again would find the same fault."""
    if key in _STAND_INS and document.get(key) != _STAND_INS[key]:
        document.override(key, _STAND_INS[key], document.place(key))
        return True
    return key not in _STAND_INS and document.remove(key)


def _settings_from(document: Document) -> Settings:
    base = document.path.absolute().parent if document.path else Path.cwd()
    data = _known_keys(Settings, _without_release(document.data), "", base)
    _fill_in_tenancy(data, document)
    section = data.setdefault("kv-cache", {})
    nvme = section.get("nvme", {})
    section["nvme"] = _PENDING_NVME | nvme
    draft = _validate({"state": "/"} | data)

    data["model"] = path_or_name(draft.model, base)
    data.setdefault("semantic-cache", {})["model"] = path_or_name(draft.semantic_cache.model, base)
    data["sglang"] = {name: flag_paths(name, value, base) for name, value in draft.sglang.items()}
    data.setdefault("state", disk.default_state_folder(draft.port))
    folder = nvme.get("path") or disk.default_folder(draft.port)
    section["nvme"] = nvme | {"path": folder, "size": nvme.get("size") or disk.default_size(folder)}
    settings = _validate(data)
    check_across_sections(settings)
    return settings


def all_keys(section: type[Section] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in _fields(section).items():
        each = ".NAME." if field.by_name else "."
        yield from all_keys(field.section, prefix + name + each) if field.section else [prefix + name]


@functools.cache
def _fields(section: type[Section]) -> dict[str, _Field]:
    fields = {}
    for field in section.model_fields.values():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if kind in Section.__subclasses__()), None)
        fields[str(field.alias)] = _Field(inner, get_origin(field.annotation) is dict, Path in kinds)
    return fields


def _without_release(data: JsonObject) -> JsonObject:
    data = dict(data)
    release = data.pop("release", None) or {}
    if not isinstance(release, dict):
        raise ConfigError("expected {kv-cache: ...}", "release")
    for name in release:
        if name != "kv-cache":
            raise ConfigError("unknown key; only 'kv-cache' may stand here", f"release.{name}")
        if name in data:
            raise ConfigError("duplicate key: kv-cache is also set at the top level", "release.kv-cache")
    return data | release


def _known_keys(section: type[Section], data: object, prefix: str, base: Path) -> JsonObject:
    """Refuses unknown keys, and drops those with no value so that they take their defaults."""
    fields = _fields(section)
    if not isinstance(data, dict):
        raise ConfigError(f"expected keys under it, as in {{{next(iter(fields))}: ...}}", prefix[:-1])
    known = {}
    for name, value in data.items():
        if name not in fields:
            raise _unknown(name, list(fields), prefix)
        if value == "":
            raise ConfigError("is empty; give a value or remove the key", prefix + name)
        if value is not None:
            known[name] = _value(fields[name], value, prefix + name, base)
    return known


def _value(field: _Field, value: object, key: str, base: Path) -> object:
    section = field.section
    if field.is_path and isinstance(value, list):
        return [_value(field, item, key, base) for item in value]
    if section is None:
        return _absolute(value, base) if field.is_path and isinstance(value, str) else value
    if field.by_name:
        if not isinstance(value, dict):
            raise ConfigError(
                f"expected names under it, as in {{NAME: {{{next(all_keys(section))}: ...}}}}", key
            )
        return {
            name: _known_keys(section, item, f"{key}.{name[:100]}.", base) for name, item in value.items()
        }
    return _known_keys(section, value, f"{key}.", base)


def _unknown(name: str, siblings: list[str], prefix: str) -> ConfigError:
    hint, listed = did_you_mean(name, siblings), f"; the keys here are {', '.join(siblings)}"
    if prefix.startswith(_NEAR_SECRETS):
        return ConfigError(f"holds an unknown key{hint or listed}", prefix[:-1])
    for key in all_keys():
        parts = key.split(".")
        if name in parts and not hint:
            hint = f" here; did you mean '{'.'.join(parts[: parts.index(name) + 1])}'?"
    return ConfigError(f"unknown key{hint or listed}", prefix + name[:100])


def _fill_in_tenancy(data: JsonObject, document: Document) -> None:
    if "tenants" in document.data and not data.get("tenants"):
        raise ConfigError("names no tenant; remove the key if the server is to be open to all", "tenants")
    for name, tenant in data.get("tenants", {}).items():
        tenant.setdefault("namespace", name)
    prices = data.get("prices", {})
    for name, fallback in _PRICE_DEFAULTS.items():
        if fallback in prices:
            prices.setdefault(name, prices[fallback])


def check_across_sections(settings: Settings) -> None:
    cache = settings.kv_cache
    if cache.host_memory.size and cache.host_memory.ratio:
        raise ConfigError("give the size or the ratio, not both", "kv-cache.host-memory.ratio")
    if "remote" in cache.tiers and cache.remote is None:
        raise ConfigError("the remote tier needs a server, as in remote: {url: ...}", "kv-cache.tiers")
    sizes = {"gpu": cache.gpu.size, "host-memory": cache.host_memory.size, "nvme": cache.nvme.size}
    tenants.check(settings.tenants, settings.sglang, {tier: sizes.get(tier) for tier in cache.tiers})
    settings.pins.check(cache.tiers, settings.tenants)


def _validate(data: JsonObject) -> Settings:
    try:
        return Settings.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(str(part)[:100] for part in error["loc"] if part != "[key]")
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        cause = "required: a hub name or a folder" if key == "model" else "required"
    elif key.startswith("sglang"):
        cause = "expected flags and their values, as in {dtype: float32}"
    elif error["type"] == "path_type":
        cause = "expected a path"
    else:
        cause = error["msg"].split(", unable")[0].removeprefix("Input ")
        cause += "" if key.startswith(_NEAR_SECRETS) else f", not {quoted(error['input'])}"
    raise ConfigError(cause, key)


def _absolute(text: str, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(text)))


def path_or_name(text: str, base: Path) -> str:
    """`org/model` is a hub name unless it lies beside the file."""
    path = _absolute(text, base)
    return str(path) if text.startswith(_PATH_STARTS) or os.path.exists(path) else text


def flag_paths(name: str, value: JsonValue, base: Path) -> JsonValue:
    """A flag's value, with any relative paths in it made absolute."""
    if not name.endswith(_PATH_FLAG_ENDS) or name in _NOT_PATH_FLAGS:
        return value
    if isinstance(value, list):
        return [flag_paths(name, item, base) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if name == "lora-paths" and not value.startswith("{"):
        adapter, equals, path = value.rpartition("=")
        return adapter + equals + path_or_name(path, base)
    is_always_local = name.endswith(("dir", "file", "folder", "certs"))
    return str(_absolute(value, base)) if is_always_local else path_or_name(value, base)
