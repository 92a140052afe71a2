"""A tier's size, in bytes or in tokens."""

import re
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

from radixkv.config.errors import quoted

_SIZE = re.compile(r"(?P<number>[0-9.][0-9.,_ ]{0,30}?) ?(?P<prefix>[kmgtp]i?)? ?(?P<unit>b|bytes?|tokens?)?")
_GROUPED = re.compile(r"[0-9]{1,3}([,_ ][0-9]{3})+")
_PLAIN = re.compile(r"[0-9]+|[0-9]*\.[0-9]+")
_EXAMPLES = "such as 512MiB, 20 GB or 4096 tokens"


class Size(BaseModel):
    """Written as text: `Size.model_validate("20 GB")`. Always per replica, across its ranks."""

    model_config = ConfigDict(frozen=True)

    amount: int = Field(gt=0)
    unit: Literal["bytes", "tokens"]

    def tokens(self, bytes_per_token: int) -> int:
        return self.amount if self.unit == "tokens" else self.amount // bytes_per_token

    def bytes(self, bytes_per_token: int) -> int:
        return self.amount * bytes_per_token if self.unit == "tokens" else self.amount

    def __str__(self) -> str:
        return f"{self.amount:,} tokens" if self.unit == "tokens" else format_bytes(self.amount)

    @model_serializer
    def _exact_text(self) -> str:
        return f"{self.amount} {self.unit}"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return value if isinstance(value, dict) and "amount" in value else _parse(str(value))


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} PiB"


def _parse(text: str) -> dict[str, int | str]:
    found = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not found:
        raise ValueError(f"{quoted(text)} is not a size; write one {_EXAMPLES}")
    number, prefix, unit = found.group("number", "prefix", "unit")
    if not prefix and not unit:
        raise ValueError(f"{quoted(text)} needs a unit, {_EXAMPLES}")
    # "2,048 tokens" can only be a whole number, but "1,500 GB" is 1.5 GB in much of the world.
    if _GROUPED.fullmatch(number) and not (prefix and number.count(",") == 1):
        number = re.sub("[,_ ]", "", number)
    if not _PLAIN.fullmatch(number) or ("." in number and not prefix):
        raise ValueError(f"{quoted(text)} is ambiguous; write a plain number, as in 1.5GiB or 1500 tokens")
    scale = (1024 if prefix.endswith("i") else 1000) ** ("kmgtp".index(prefix[0]) + 1) if prefix else 1
    amount = int(Decimal(number) * scale)
    if not 0 < amount < 2**63:
        raise ValueError(f"{quoted(text)} is out of range; to go without a tier, leave it out of 'tiers'")
    return {"amount": amount, "unit": "tokens" if unit and unit.startswith("token") else "bytes"}
