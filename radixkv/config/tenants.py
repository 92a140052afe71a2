"""Who may use the server, within which limits, and at what prices."""

import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from radixkv.config.errors import ConfigError
from radixkv.config.section import Duration, Secret, Section, choose
from radixkv.config.size import Size

LOCAL_TIERS = ("gpu", "host-memory", "nvme")
# With these, SGLang itself writes a request's KV or its text to a disk.
WRITING_FLAGS = ("hicache-storage-backend", "log-requests", "crash-dump-folder", "export-metrics-to-file")
KEY = re.compile(r"[!-+\--~]{1,512}")
KEY_RULE = "a key is up to 512 ASCII characters, with no space or comma"
# What the tenants of one namespace have in common: each field, with its key.
SHARED_LIMITS = {"quota": "quota", "reserved": "reserved", "ttl_s": "ttl", "memory_only": "memory-only"}


def _name(text: str) -> str:
    # A colon ends the tenant's name in a request id.
    if not 0 < len(text) <= 64 or not text.isprintable() or ":" in text:
        raise ValueError("a name has 1 to 64 printable characters, and no colon")
    return text


Name = Annotated[str, AfterValidator(_name)]
Price = Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=9)]


class Tenant(Section):
    api_keys: tuple[Secret, ...] = Field(default=(), repr=False)  # `key_files.with_keys` adds the files' keys
    api_key_files: tuple[Path, ...] = Field(default=(), exclude_if=lambda files: not files)
    namespace: Name  # `load` fills in the tenant's own name
    quota: dict[str, Size] = Field(default_factory=dict)
    reserved: dict[str, Size] = Field(default_factory=dict)
    ttl_s: Duration | None = Field(default=None, alias="ttl")
    memory_only: bool = False
    # These three are each tenant's own, even in a shared namespace.
    weight: float = Field(default=1.0, ge=0.001, le=1000)
    concurrent_requests: int | None = Field(default=None, ge=1, le=10**6)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**12)

    @field_validator("api_keys", mode="before")
    @classmethod
    def _header_values(cls, value: object) -> object:
        keys = value if isinstance(value, list | tuple) else [value]
        if not keys or not all(isinstance(key, str) and KEY.fullmatch(key) for key in keys):
            raise ValueError(f"write [KEY, ...]; {KEY_RULE}")
        return keys

    @field_validator("api_key_files", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("quota", "reserved", mode="before")
    @classmethod
    def _by_tier(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("expected sizes by tier, as in {nvme: 2GiB}")
        return {choose(tier, LOCAL_TIERS): size for tier, size in value.items() if size is not None}


class Prices(Section):
    """Per million tokens; `storage` is per million token-hours."""

    input: Price = Decimal(0)
    # `load` fills in these three, each from the one that it would otherwise be a discount or a premium on.
    cached_input: Price = Decimal(0)
    cache_write: Price = Decimal(0)
    cache_write_1h: Price = Decimal(0)
    output: Price = Decimal(0)
    storage: Price = Decimal(0)


def namespaces(tenants: Mapping[str, Tenant]) -> dict[str, Tenant]:
    """Each namespace's limits. Any of its tenants may set one, but two may not disagree."""
    spaces: dict[str, Tenant] = {}
    for name, tenant in tenants.items():
        if (space := spaces.setdefault(tenant.namespace, tenant)) is tenant:
            continue
        given = {field: getattr(tenant, field) for field in SHARED_LIMITS if getattr(tenant, field)}
        for field, value in given.items():
            if getattr(space, field) and getattr(space, field) != value:
                cause = f"differs from another tenant's in the namespace '{tenant.namespace}'; set it once"
                raise ConfigError(cause, f"tenants.{name}.{SHARED_LIMITS[field]}")
        spaces[tenant.namespace] = space.model_copy(update=given)
    return spaces


def first_tenants(tenants: Mapping[str, Tenant]) -> dict[str, str]:
    """By namespace, the name of its first tenant, under which its faults are reported."""
    return {tenants[name].namespace: name for name in reversed([*tenants])}


def check(
    tenants: Mapping[str, Tenant], flags: Mapping[str, object], sizes: Mapping[str, Size | None]
) -> None:
    """What no single tenant's section shows. Sizes in different units wait for the model."""
    if tenants and flags.get("api-key") is not None:
        raise ConfigError("with tenants, list this key under one of them", "sglang.api-key")
    owners = {str(flags["admin-api-key"]): "the admin key"} if flags.get("admin-api-key") else {}
    spellings: dict[str, str] = {}
    for name, tenant in tenants.items():
        if not (tenant.api_keys or tenant.api_key_files):
            raise ConfigError("required, or else api-key-files", f"tenants.{name}.api-keys")
        owner = f"a key of '{name}'"
        for key in tenant.api_keys:
            if owners.setdefault(key, owner) != owner:
                raise ConfigError(f"one of these is also {owners[key]}", f"tenants.{name}.api-keys")
        for word in (name, tenant.namespace):
            if (first := spellings.setdefault(word.casefold(), word)) != word:
                raise ConfigError(f"'{word}' and '{first}' differ only in case", f"tenants.{name}")
    reserved = dict.fromkeys(LOCAL_TIERS, 0)
    first_names = first_tenants(tenants)
    for namespace, space in namespaces(tenants).items():
        name = first_names[namespace]
        for tier, share in space.reserved.items():
            quota, size, key = space.quota.get(tier), sizes.get(tier), f"tenants.{name}.reserved.{tier}"
            if quota and quota.unit == share.unit and share.amount > quota.amount:
                raise ConfigError(f"{share} is more than the quota of {quota}", key)
            if size and size.unit == share.unit:
                reserved[tier] += share.amount
                if reserved[tier] > size.amount:
                    raise ConfigError(f"the reserved shares add up to more than the tier's {size}", key)
