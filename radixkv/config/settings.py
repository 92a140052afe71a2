"""The settings and their defaults. docs/configuration.md is tested against this file."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator

from radixkv.config.errors import quoted
from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.pins import Pins
from radixkv.config.remote import Remote
from radixkv.config.section import Secret, Section, choose, one_of, spelling
from radixkv.config.semantic import SemanticCache
from radixkv.config.size import Size
from radixkv.config.tenants import Name, Prices, Tenant, namespaces

Mode = Literal["off", "stock", "shadow", "prod"]
Tier = Literal["gpu", "host-memory", "nvme", "remote"]
Share = Literal["stage", "replica"]
Eviction = Literal["lru-frequency", "lru"]
Restore = Literal["auto", "always"]
Compression = Literal["none", "int8"]

DEFAULT_PORT = 30000
DEFAULT_TIERS: tuple[Tier, ...] = ("gpu", "host-memory")
PACKED_BLOCK_TOKENS = 64  # larger than the default, since each compressed block stores its own ranges


def _in_bytes(size: Size) -> Size:
    if size.unit != "bytes":
        raise ValueError("give it in bytes, such as 32MiB")
    return size


Bytes = Annotated[Size, AfterValidator(_in_bytes)]


class Pool(Section):
    size: Size | None = None


class HostMemory(Section):
    size: Size | None = None
    # The size as a multiple of the GPU pool, as HiCache's flag gives it.
    ratio: float | None = Field(default=None, gt=0, le=10_000, exclude_if=lambda ratio: ratio is None)


class Nvme(Section):
    # `load` fills in both of these: they depend on the port and on the disk.
    path: Path
    size: Size
    drive_writes_per_day: float | None = Field(default=1.0, gt=0)
    read_timeout_s: float = Field(default=2.0, gt=0, le=3600)

    @field_validator("drive_writes_per_day", mode="before")
    @classmethod
    def _unlimited(cls, value: object) -> object:
        return None if spelling(str(value)) == "unlimited" else value


class KvCache(Section):
    mode: Annotated[Mode, one_of(Mode)] = "prod"
    tiers: tuple[Tier, ...] = DEFAULT_TIERS
    share: Annotated[Share, one_of(Share)] = "stage"
    block_size: int = Field(default=DEFAULT_BLOCK_TOKENS, ge=1, le=1024)
    eviction: Annotated[Eviction, one_of(Eviction)] = "lru-frequency"
    restore: Annotated[Restore, one_of(Restore)] = "auto"
    compression: Annotated[Compression, one_of(Compression)] = "none"
    quality_sample: float = Field(default=0.0, ge=0, le=1)
    gpu: Pool = Pool()
    host_memory: HostMemory = HostMemory()
    nvme: Nvme
    remote: Remote | None = None
    secret: Secret | None = Field(default=None, repr=False)
    events: bool = False
    log: Path | None = None
    trace: Path | None = None
    keep_billing_header: bool = False
    repair_late_system: bool = True
    repair_tool_choice: bool = True
    explain_sample: Bytes | None = None
    shutdown_timeout_s: float = Field(default=10.0, ge=0, le=3600)

    @property
    def block_size_is_set(self) -> bool:
        """Whether the operator chose the block size. If not, it follows the engine's page size."""
        return "block_size" in self.model_fields_set

    def with_page_size(self, page_size: int) -> Self:
        """These settings for an engine with that page size. Raises ValueError if another size was set."""
        if self.block_size_is_set and page_size != self.block_size:
            raise ValueError(
                f"kv-cache.block-size is {self.block_size}, but SGLang uses pages of {page_size} tokens for"
                f" this model and attention back end; remove the key, or set it to {page_size}"
            )
        return self.model_construct(set(self.model_fields_set), **dict(self) | {"block_size": page_size})

    @field_validator("tiers", mode="before")
    @classmethod
    def _fastest_first(cls, value: object) -> list[str]:
        names = value if isinstance(value, list | tuple) else str(value).split(",")
        tiers = [choose(name, get_args(Tier)) for name in names]
        ordered = [tier for tier in get_args(Tier) if tier in tiers or tier == "gpu"]
        if tiers != ordered:
            raise ValueError(f"list each tier once, fastest first, from gpu down: [{', '.join(ordered)}]")
        return tiers

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, value: int) -> int:
        if value & (value - 1):
            raise ValueError(f"{value} is not a power of two, which SGLang's attention kernels need")
        return value


class Settings(Section):
    model: str = Field(min_length=1)
    host: str = "127.0.0.1"
    port: int = Field(default=DEFAULT_PORT, ge=1, le=65535)
    # Left out of repr because it may hold API keys.
    sglang: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    kv_cache: KvCache
    tenants: dict[Name, Tenant] = Field(default_factory=dict)
    prices: Prices | None = None
    pins: Pins = Pins()
    semantic_cache: SemanticCache = SemanticCache()
    state: Path  # `load` fills it in: the default depends on the port
    max_body_size: Bytes = Size(amount=32 * 2**20, unit="bytes")

    @property
    def namespaces(self) -> dict[str, Tenant]:
        return namespaces(self.tenants)

    @property
    def metered(self) -> bool:
        """Whether the server keeps a ledger."""
        return bool(self.tenants) or self.prices is not None

    @field_validator("kv_cache")
    @classmethod
    def _follows_page_size(cls, cache: KvCache, info: ValidationInfo) -> KvCache:
        page_size = str(info.data.get("sglang", {}).get("page-size"))
        if cache.block_size_is_set:
            return cache
        if re.fullmatch("[1-9][0-9]{0,4}", page_size):
            return cache.with_page_size(int(page_size))
        return cache if cache.compression == "none" else cache.with_page_size(PACKED_BLOCK_TOKENS)

    @field_validator("host")
    @classmethod
    def _address_or_name(cls, value: str) -> str:
        if re.fullmatch(r"[\w.-]{1,253}", value, re.ASCII):
            return value.lower()
        try:
            return str(ipaddress.ip_address(value.strip("[]")))
        except ValueError:
            raise ValueError(
                f"{quoted(value)} is not an address or host name; the port has its own key"
            ) from None
