"""`radixkv usage`: tokens, charges and savings from the ledgers of a server or a stage."""

import csv
import os
import re
import sqlite3
import sys
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import get_args
from urllib.parse import urlencode

import click
from pydantic import ValidationError

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all
from radixkv.cli._terminal import BadInput, console, echo_json, say, table
from radixkv.config import ConfigError, disk, load
from radixkv.config.errors import printable
from radixkv.config.json_types import JsonObject
from radixkv.config.settings import DEFAULT_PORT
from radixkv.server.errors import explained
from radixkv.tenancy import ledger, report

_DAY = click.DateTime(["%Y-%m-%d"])
_ADDRESS = re.compile(r"\w+://.*|[^/]+:[0-9]+(/.*)?")
_USUAL_REPLICAS = 2
_MOST_REPLICAS = 64
_TIMEOUT_S = 600
# A spreadsheet runs a cell that starts with one of these, in their full-width forms too.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


@click.command("usage")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--tenant", metavar="NAME", help="Only this tenant.")
@click.option("--month", metavar="YYYY-MM", help="Only this month, in UTC.")
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last day, in UTC.")
@click.option(
    "--by",
    type=click.Choice(get_args(report.By), case_sensitive=False),
    default="day",
    show_default=True,
    help="What each tenant's totals are divided by.",
)
@click.option(
    "--replicas", type=click.IntRange(1, _MOST_REPLICAS), help="With a stage's file: how many it ran."
)
@click.option(
    "--port", type=click.IntRange(1, 65_000), default=DEFAULT_PORT, help="With a stage's file: its router's."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Money is in strings, which stay exact.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def command(
    sources: tuple[str, ...],
    tenant: str | None,
    month: str | None,
    since: datetime | None,
    until: datetime | None,
    by: report.By,
    replicas: int | None,
    port: int,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Report tokens, charges and savings. Safe while the server runs.

    SOURCE is the URL of a server or a router, the settings file of a server or a stage, a state folder, or
    a ledger (*.sqlite). Several are added up. With none, it is the state folder of a server on the default
    port. A URL takes the admin key from RADIXKV_API_KEY.
    """
    if as_json and as_csv:
        raise BadInput("choose one of --json and --csv")
    if since and until and since > until:
        raise BadInput("--since is after --until")
    try:
        query = report.Query(
            by=by, tenant=tenant, month=month, since=since and since.date(), until=until and until.date()
        )
    except ValidationError as error:
        raise BadInput(explained(error)) from None
    bills: dict[str, JsonObject] = {}
    for source in sources or [str(disk.default_state_folder(DEFAULT_PORT))]:
        if _ADDRESS.fullmatch(source.strip()) and not os.path.exists(source):
            bills |= _ask(ServerClient(source), query)
        else:
            bills |= {str(path): _read(path, query) for path in _ledgers(Path(source), replicas, port)}
    bill, part = report.merge(bills), f"{by}s"
    for name, times in bill.get("losses", {}).items():
        warning = f"warning: {name} was found damaged at {', '.join(times)}, so earlier rows may be missing"
        click.echo(printable(warning), err=True)
    if as_json:
        echo_json(bill)
    elif as_csv:
        # Every text is quoted, or a spreadsheet that divides at semicolons could start a cell inside a name.
        writer = csv.DictWriter(sys.stdout, [*report.COLUMNS[part], *bill["total"]], quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(line | {"tenant": _inert(line["tenant"])} for line in bill[part])
    elif bill[part]:
        _print_table(bill[part], bill["total"], report.COLUMNS[part])
        if len(bills) > 1:
            say(f"Added up from {', '.join(bills)}.")
    else:
        say("No usage is on record" + (f" for a tenant named '{tenant}'." if tenant else "."))


def _ask(server: ServerClient, query: report.Query) -> dict[str, JsonObject]:
    route = f"/radixkv/usage?{urlencode(query.model_dump(exclude_none=True))}"
    bills = ask_all(server, "GET", route, timeout_s=_TIMEOUT_S).complete()
    if not all({"ledger", "total", "losses", f"{query.by}s"} <= bill.keys() for bill in bills.values()):
        raise BadInput(f"{server} did not answer with a bill; is it radixkv?")
    return {f"{name} at {server}": bill for name, bill in bills.items()}


def _read(path: Path, query: report.Query) -> JsonObject:
    try:
        return report.bill(path, query)
    except (OSError, sqlite3.Error, ValueError) as error:
        raise BadInput(f"cannot read {path} as a ledger: {error}") from None


def _ledgers(source: Path, replicas: int | None, port: int) -> list[Path]:
    try:
        if source.is_file() and source.suffix != ".sqlite":
            return _ledgers_in_settings(source, replicas, port)
        return [_existing(source if source.is_file() else source / ledger.FILE_NAME)]
    except (ConfigError, OSError) as error:
        raise BadInput(error) from None


def _ledgers_in_settings(file: Path, replicas: int | None, port: int) -> list[Path]:
    """One server's ledger, or each replica's if the file is a stage's.

    Unless it is told how many replicas there are, it goes on until two in a row have no ledger.
    """

    def of(replica: int) -> Path:
        variables = {"RADIXKV_REPLICA": str(replica), "RADIXKV_PORT": str(port + 1 + replica)}
        # A caller that sets these itself means that one replica.
        return load(file, variables | os.environ).state / ledger.FILE_NAME

    paths = [of(0), of(1)]
    if paths[0] == paths[1]:
        return [_existing(paths[0])]
    while len(paths) < (replicas or _MOST_REPLICAS) and (replicas or any(p.exists() for p in paths[-2:])):
        paths.append(of(len(paths)))
    found = [number + 1 for number, path in enumerate(paths) if path.exists()]
    count = replicas or max([_USUAL_REPLICAS, *found])
    for number, path in enumerate(paths[:count]):
        if not path.is_file():
            advice = "give the stage's --replicas and --port, or its router's URL"
            raise BadInput(f"replica-{number} has no ledger at {path}; {advice}")
    return paths[:count]


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise BadInput(f"there is no ledger at {path}; a server keeps one if it has tenants or prices")
    return path.resolve()


def _inert(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _print_table(lines: list[JsonObject], total: JsonObject, columns: tuple[str, ...]) -> None:
    """Leaves out the figures that are zero throughout."""
    figures = [name for name in total if name == "charge" or any(Decimal(line[name]) for line in lines)]
    headings = [name.removesuffix("_tokens").replace("_", " ").capitalize() for name in (*columns, *figures)]
    rows = [
        [*(line.get(name, "") for name in columns), *(_figure(line[name]) for name in figures)]
        for line in (*lines, {columns[0]: "Total"} | total)
    ]
    console().print(table(headings, rows, text_columns=len(columns)))


def _figure(value: str | int) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{Decimal(value):,.6f}"
