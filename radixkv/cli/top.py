"""`radixkv top`: what the cache of a server or a stage holds, for whom, and where."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial

import click
from rich.console import Group, RenderableType

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all, expecting_our_format
from radixkv.cli._terminal import console, echo_json, plain, table
from radixkv.cli.metrics import tier_table, watch
from radixkv.config.json_types import JsonObject
from radixkv.stage import totals

DEFAULT_URL = "http://127.0.0.1:30000"
_SHOWN_OWNERS = 3
# How each list is ordered when several replicas' rows are put together.
_ORDERS: dict[str, Callable[[JsonObject], float | tuple[bool, int]]] = {
    "hottest": lambda row: (row["requests"] - 1) * row["tokens"],
    "largest": lambda row: row["cached_tokens"],
    "holds": lambda row: (row["kind"] == "pin", row["tokens"]),
    "named_caches": lambda row: row["tokens"],
}


@click.command("top")
@click.argument("url", default=DEFAULT_URL)
@click.option("--rows", type=click.IntRange(1, 100), default=5, show_default=True, help="Of each list.")
@click.option("--once", is_flag=True, help="Print once and exit, as it does when the output is piped.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(url: str, rows: int, once: bool, as_json: bool) -> None:
    """Watch the hit rate, tiers, tenants, prefixes, holds and named caches of a server or a router.

    It shows no prompt text. The admin key, if any, goes in RADIXKV_API_KEY.
    """
    fetch = partial(_report, ServerClient(url), rows)
    report, screen = fetch(), console()
    if as_json:
        echo_json(report)
    elif once or not screen.is_terminal:
        screen.print(_view(report, rows))
    else:
        watch(_view(report, rows), lambda: _view(fetch(), rows))


def where(row: JsonObject) -> str:
    """The tiers in which a prefix lies, with the tokens of each."""
    if row["tiers"] is None:
        return "-"
    return ", ".join(f"{tier} {tokens:,}" for tier, tokens in row["tiers"].items()) or "not cached"


def _report(server: ServerClient, rows: int) -> JsonObject:
    answers, missing = ask_all(server, "GET", f"/radixkv/top?rows={rows}")
    with expecting_our_format():
        hosts = [
            {"name": name, "role": top["stats"]["engine"].get("role"), "stats": top["stats"]}
            for name, top in answers.items()
        ]
        # A prefill replica's hits are in its decode replica's figures, unless it is asked alone.
        counted = [host for host in hosts if host["role"] != "prefill"] or hosts
        mode = min(host["stats"]["mode"] for host in counted)  # modelled hits are not added to prod's
        counted = [host for host in counted if host["stats"]["mode"] == mode]
        stats = totals.total([host["stats"] for host in counted])
        minute = {
            key: sum(answers[host["name"]]["last_minute"][key] for host in counted)
            for key in ("requests", "prompt_tokens", "matched_tokens")
        }
        namespaces = {
            tenant: space for top in answers.values() for tenant, space in top["namespaces"].items()
        }
        lists = {
            kind: _merged({"replica": name, **row} for name, top in answers.items() for row in top[kind])
            for kind in _ORDERS
        }
        return {
            "model": stats["engine"].get("model"),
            **{key: stats[key] for key in ("mode", "requests", "hit_rate", "tiers")},
            "last_minute": minute | {"hit_rate": minute["matched_tokens"] / (minute["prompt_tokens"] or 1)},
            "tenants": _tenants(stats, namespaces),
            **{kind: sorted(lists[kind], key=order, reverse=True)[:rows] for kind, order in _ORDERS.items()},
            "replicas": list(answers),
            "missing": missing,
        }


def _merged(rows: Iterable[JsonObject]) -> list[JsonObject]:
    """Every replica lists a stage's pins and named caches. Each is shown once, where most of it is cached."""
    kept: dict[object, JsonObject] = {}
    for number, row in enumerate(sorted(rows, key=lambda row: -(row["cached_tokens"] or 0))):
        kept.setdefault(row.get("name") or number, row)
    return list(kept.values())


def _tenants(stats: JsonObject, namespaces: dict[str, str]) -> list[JsonObject]:
    """The busiest first. Tenants that share a namespace each show all that it holds."""

    def held(tenant: str) -> Iterator[tuple[str, int]]:
        for name, tier in stats["tiers"].items():
            if tokens := tier.get("namespaces", {}).get(namespaces.get(tenant), {}).get("used_tokens"):
                yield name, tokens

    rows = [
        {"tenant": tenant, "namespace": namespaces.get(tenant)}
        | {key: figures[key] for key in ("requests", "prompt_tokens", "hit_rate")}
        | {"tiers": dict(held(tenant)) if stats["mode"] == "prod" else None}
        for tenant, figures in stats["tenants"].items()
    ]
    return sorted(rows, key=lambda row: -row["prompt_tokens"])


def _view(report: JsonObject, rows: int) -> RenderableType:
    with expecting_our_format():
        tables = [tier_table(report), *_tables(report, rows)]
        return Group(*map(plain, _summary(report)), *(part for shown in tables for part in ("", shown)))


def _summary(report: JsonObject) -> list[str]:
    minute, replicas = report["last_minute"], len(report["replicas"])
    modelled = " (hits and tiers are modelled)" if report["mode"] == "shadow" else ""
    lately = f"{minute['hit_rate']:.1%} of {minute['requests']:,} requests" if minute["requests"] else "idle"
    return [
        f"{report['model'] or 'radixkv'}, mode {report['mode']}{modelled}"
        + (f", {replicas} replicas" if replicas > 1 else ""),
        f"Hit rate: {report['hit_rate']:.1%} of {report['requests']:,} requests. Last minute: {lately}.",
        *(f"{name} is left out: {cause}" for name, cause in report["missing"].items()),
    ]


def _tables(report: JsonObject, rows: int) -> Iterator[RenderableType]:
    if tenants := report["tenants"][:rows]:
        cells = [(t["tenant"], where(t), f"{t['requests']:,}", f"{t['hit_rate']:.1%}") for t in tenants]
        yield table(("Tenant", "Cached tokens", "Requests", "Hit rate"), cells, text_columns=2)
    is_stage = len(report["replicas"]) + len(report["missing"]) > 1
    for kind, title in zip(_ORDERS, ("Hottest prefix", "Largest prefix", "Hold", "Named cache"), strict=True):
        if listed := [_cells(row, is_stage) for row in report[kind]]:
            headings = (title, *list(listed[0])[1:])
            yield table(headings, (row.values() for row in listed), text_columns=len(headings) - 3)


def _cells(row: JsonObject, is_stage: bool) -> dict[str, str]:
    """A prefix, a hold or a named cache, by column. The last three columns hold figures."""
    owners, more = row["owners"][:_SHOWN_OWNERS], len(row["owners"]) - _SHOWN_OWNERS
    cells = {
        "Name": _name(row),
        "Owner": ", ".join(owners) + (f" and {more:,} more" if more > 0 else "") or "-",
        **({"Replica": row["replica"]} if is_stage else {}),
        "Where": where(row),
        "Tokens": f"{row['tokens']:,}",
    }
    if "prefix" in row:
        return cells | {"Requests": f"{row['requests']:,}", "Idle": _span(row["idle_s"])}
    return cells | {"Kept on": row["kept_on"] or "-", "Ends in": _span(row["expires_in_s"])}


def _name(row: JsonObject) -> str:
    if "kind" in row:
        return f"{row['kind']} {row['name'] or ''}".rstrip()
    return row.get("prefix") or f"{row['name'].rpartition('/')[2]} {row['display_name']}".rstrip()


def _span(seconds: float | None) -> str:
    return "never" if seconds is None else str(timedelta(seconds=int(seconds)))
