"""The `remote` tier's server: Valkey or Redis by URL, or one of SGLang's storage back ends by name."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, JsonValue, SerializationInfo, field_serializer, field_validator, model_validator

from radixkv.config.section import HIDDEN, HIDING, Secret, Section, one_of

# SGLang's others cannot delete one block, so they could neither heal damage nor purge a tenant.
Backend = Literal["mooncake"]

_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_DEFAULT_PORT = 6379
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?")
_SECRET_NAME = re.compile(r"secret|password|token|key|credential")


class Address(NamedTuple):
    host: str
    port: int
    database: int
    tls: bool
    username: str | None
    password: str | None


def _parse(url: str) -> Address:
    """No message quotes the URL, since it may hold a password."""
    try:
        parts = urlsplit(url)
        port = _DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        raise ValueError("has a bad host or port; a password with / ? # [ or ] goes in 'password'") from None
    if parts.scheme not in _SCHEMES:
        raise ValueError("must start with valkey:// or redis://, or for TLS valkeys:// or rediss://")
    database = re.fullmatch(r"/?|/([0-9]{1,5})/?", parts.path)
    if not database or parts.query or parts.fragment:
        raise ValueError("may end only in a database number, as in valkey://host:6379/0")
    if not (port and re.fullmatch(r"[\w.:-]{1,253}", parts.hostname or "", re.ASCII)):
        raise ValueError("needs one host, as in valkey://host:6379; of a cluster, name any one node")
    username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
    if username and parts.password is None:
        raise ValueError("has a name but no password before the @; write :PASSWORD@ or USER:PASSWORD@")
    tls = parts.scheme in ("valkeys", "rediss")
    return Address(str(parts.hostname), port, int(database[1] or 0), tls, username, password)


class Remote(Section):
    url: str | None = Field(default=None, repr=False)
    cluster: bool = False
    username: str | None = None
    password: Secret | None = Field(default=None, repr=False)
    tls_ca: Path | None = None
    timeout_s: float = Field(default=2.0, ge=0.01, le=3600)
    backend: Annotated[Backend, one_of(Backend)] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict, repr=False)

    @field_validator("url", mode="before")
    @classmethod
    def _valid_url(cls, value: object) -> object:
        if value is not None:
            _parse(value if isinstance(value, str) else "")
        return value

    @field_validator("options", mode="before")
    @classmethod
    def _as_sglang_spells_them(cls, value: object) -> dict[str, object]:
        if not isinstance(value, dict):
            raise ValueError("expected the back end's options, as in {master-server-address: host:50051}")
        return {str(name).replace("-", "_"): _typed(str(name), item) for name, item in value.items()}

    @model_validator(mode="after")
    def _one_kind_of_server(self) -> Self:
        if (self.url is None) == (self.backend is None):
            raise ValueError("give either 'url', for Valkey or Redis, or 'backend', for one of SGLang's")
        if self.url is None:
            if self.cluster or self.username or self.password or self.tls_ca:
                raise ValueError("cluster, username, password and tls-ca go with 'url', not with 'backend'")
            if not self.options.get("master_server_address"):
                raise ValueError("Mooncake needs options: {master-server-address: HOST:PORT}")
            if self.options.get("standalone_storage"):
                raise ValueError("Mooncake's standalone-storage is not supported")
            return self
        address = _parse(self.url)
        if self.options:
            raise ValueError("'options' goes with 'backend', not with 'url'")
        if (address.password and self.password) or (address.username and self.username):
            raise ValueError("the user or the password is given twice, in 'url' and under its own key")
        if self.address.username and not self.address.password:
            raise ValueError("a user needs a password")
        if self.tls_ca and not address.tls:
            raise ValueError("'tls-ca' needs a TLS url, which starts with valkeys:// or rediss://")
        if self.cluster and address.database:
            raise ValueError("a cluster takes no database number in 'url'")
        return self

    @property
    def address(self) -> Address:
        """Of a `url`, with the credentials wherever they were given."""
        found = _parse(self.url or "")
        return found._replace(
            username=found.username or self.username, password=found.password or self.password
        )

    @property
    def name(self) -> str:
        """Safe to log."""
        if self.url is None:
            return f"SGLang's {self.backend} back end"
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @field_serializer("url")
    def _shown_url(self, url: str | None, info: SerializationInfo) -> str | None:
        return self.name if url and info.context == HIDING else url

    @field_serializer("options")
    def _shown_options(self, options: dict[str, JsonValue], info: SerializationInfo) -> JsonValue:
        return _without_secrets(options) if info.context == HIDING else options


def _typed(name: str, value: object) -> object:
    """The settings file's values arrive as text, and SGLang expects JSON."""
    plain = isinstance(value, str) and not _SECRET_NAME.search(name) and _JSON_SCALAR.fullmatch(value.lower())
    return json.loads(str(value).lower()) if plain else value


def _without_secrets(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {k: HIDDEN if _SECRET_NAME.search(k) else _without_secrets(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return re.sub(r"(?<=://).*@", "", value) if isinstance(value, str) else value
