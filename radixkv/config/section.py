"""What every section of the settings file has in common."""

import re
from decimal import Decimal
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, SerializationInfo

from radixkv.config.errors import did_you_mean, quoted

HIDDEN = "<hidden>"
# The serialisation context for settings that someone will read.
HIDING = {"secrets": HIDDEN}

_UNITS_S = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86_400}
_LONGEST_S = 3650 * 86_400


def spelling(name: str) -> str:
    """`Host_Memory`, `host memory` and `host-memory` are one name."""
    return "-".join(name.lower().replace("_", " ").split())


def choose(value: object, choices: tuple[str, ...]) -> str:
    name = spelling(str(value))
    # A YAML 1.1 tool that rewrites `mode: off` saves it as `false`.
    if name in ("false", "no") and "off" in choices:
        return "off"
    if name not in choices:
        raise ValueError(f"{quoted(value)} is not one of {', '.join(choices)}{did_you_mean(name, choices)}")
    return name


def one_of(choices: object) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, get_args(choices)))


def _seconds(value: object) -> object:
    if isinstance(value, int | float):  # already resolved: the file's scalars arrive as text
        return value
    for unit, unit_s in _UNITS_S.items():
        if found := re.fullmatch(rf"([0-9]+(?:\.[0-9]+)?)\s*(?:{unit})", str(value).lower()):
            if not 0 < float(found[1]) * unit_s <= _LONGEST_S:
                raise ValueError(f"{quoted(value)} is out of range: above zero, and up to 3650d")
            return float(found[1]) * unit_s
    raise ValueError(f"{quoted(value)} is not a time with a unit, such as 90s, 5m, 12h or 7d")


def _in_seconds(value_s: float) -> str:
    return f"{Decimal(repr(value_s)).normalize():f}s"


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("expected text")  # pydantic's own error would be worded with the value
    return value


def _shown(value: str, info: SerializationInfo) -> str:
    return HIDDEN if info.context == HIDING else value


Duration = Annotated[float, BeforeValidator(_seconds), PlainSerializer(_in_seconds, when_used="json")]
Secret = Annotated[str, BeforeValidator(_text), PlainSerializer(_shown)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=spelling, populate_by_name=True, allow_inf_nan=False
    )
