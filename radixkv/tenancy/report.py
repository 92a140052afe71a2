"""A ledger's totals as a bill, and several ledgers' bills as one. Money is in strings, which stay exact."""

import calendar
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from radixkv.config.json_types import JsonObject
from radixkv.tenancy import ledger
from radixkv.tenancy.ledger import Group
from radixkv.tenancy.usage import DIGITS, total

By = Literal["day", "tenant", "key"]

# The name of a bill's list of lines, with the columns that tell its lines apart.
COLUMNS = {"days": ("day", "tenant"), "tenants": ("tenant",), "keys": ("tenant", "key")}


class Query(BaseModel):
    """Which rows a bill covers, and what it has a line for. Days and months are in UTC."""

    model_config = ConfigDict(extra="forbid")

    by: By = "day"
    tenant: str | None = Field(default=None, max_length=64)
    month: str | None = None
    since: date | None = None
    until: date | None = None

    @field_validator("month")
    @classmethod
    def _year_and_month(cls, month: str | None) -> str | None:
        try:
            return month and datetime.strptime(month.strip(), "%Y-%m").date().isoformat()[:7]
        except ValueError:
            raise ValueError("write it as YYYY-MM, such as 2026-03") from None

    @model_validator(mode="after")
    def _one_period(self) -> Self:
        if self.month and (self.since or self.until):
            raise ValueError("give a month, or since and until, but not both")
        if self.days[0] > self.days[1]:
            raise ValueError("since is after until")
        return self

    @property
    def days(self) -> tuple[date, date]:
        """The first day and the last."""
        if not self.month:
            return self.since or date.min, self.until or date.max
        first = date.fromisoformat(f"{self.month}-01")
        return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])


def bill(path: Path, query: Query) -> JsonObject:
    """One ledger's bill. Raises OSError, sqlite3.Error or ValueError."""
    groups, part = list(ledger.read(path, *query.days, query.tenant)), f"{query.by}s"
    by_line = defaultdict(list)
    for group in groups:
        names = {"day": group.day, "tenant": group.tenant, "key": group.key_id}
        by_line[tuple((column, names[column]) for column in COLUMNS[part])].append(group)
    losses_s = ledger.losses(path, query.days[0])
    return {
        part: [dict(names) | _figures(by_line[names]) for names in sorted(by_line)],
        "total": _figures(groups),
        "ledger": ledger.identity(path),
        "losses": [datetime.fromtimestamp(int(time_s), UTC).isoformat() for time_s in losses_s],
    }


def merge(bills: Mapping[str, JsonObject]) -> JsonObject:
    """Adds up the bills of several sources, by name. A ledger that two of them share counts once."""
    distinct = {one["ledger"]: name for name, one in bills.items()}.values()
    part = next(part for part in COLUMNS if all(part in one for one in bills.values()))
    by_line = defaultdict(list)
    for name in distinct:
        for line in bills[name][part]:
            by_line[tuple((column, line[column]) for column in COLUMNS[part])].append(line)
    merged = {
        part: [dict(names) | _added(by_line[names]) for names in sorted(by_line)],
        "total": _added([bills[name]["total"] for name in distinct]),
    }
    losses = {name: bills[name]["losses"] for name in distinct if bills[name]["losses"]}
    return merged | ({"losses": losses} if losses else {})


def _figures(groups: Sequence[Group]) -> JsonObject:
    usage = total(group.usage for group in groups)
    with localcontext(prec=DIGITS):
        return {
            "requests": sum(group.rows for group in groups if group.kind != "storage"),
            "aborted": sum(group.rows for group in groups if group.kind == "aborted"),
            "semantic_hits": sum(group.rows for group in groups if group.kind == "reused"),
            **{f"{name}_tokens": tokens for name, tokens in usage.by_price().items()},
            "token_hours": _exact([round(Decimal(usage.stored_token_seconds) / 3600, 3)]),
            "charge": _exact([group.usage.charge(group.prices) for group in groups]),
            "savings": _exact([group.usage.savings(group.prices) for group in groups]),
        }


def _added(lines: Sequence[JsonObject]) -> JsonObject:
    return {
        name: _exact([Decimal(line[name]) for line in lines])
        if isinstance(zero, str)
        else sum(line[name] for line in lines)
        for name, zero in _figures([]).items()
    }


def _exact(amounts: Sequence[Decimal]) -> str:
    """Their sum, with no exponent and no trailing zeros."""
    with localcontext(prec=DIGITS):
        return f"{sum(amounts, Decimal(0)).normalize():f}"
