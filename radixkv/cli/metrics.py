"""`radixkv metrics`: the stats of a server or a stage, as tables."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import sleep

import click
import msgspec
from rich.console import Group, RenderableType
from rich.live import Live

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import expecting_our_format, stats_at
from radixkv.cli._terminal import BadInput, console, echo_json, plain, table
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes
from radixkv.shadow import comparison
from radixkv.stage import totals

_INTERVAL_S = 2


@click.command("metrics")
@click.argument("urls", metavar="[URL]...", nargs=-1)
@click.option(
    "--watch", "watching", is_flag=True, help=f"Refresh every {_INTERVAL_S} seconds until interrupted."
)
@click.option("--json", "as_json", is_flag=True, help="Print the server's JSON instead.")
def command(urls: tuple[str, ...], watching: bool, as_json: bool) -> None:
    """Show a running server's hit rates, tiers and times to first token.

    Given a router, or several replicas, it sums them and compares their releases.
    If the server wants an API key, put it in RADIXKV_API_KEY.
    """
    if watching and as_json:
        raise click.UsageError("--watch and --json do not go together")
    servers = [ServerClient(url) for url in urls or ["http://127.0.0.1:30000"]]
    stats = stats_at(servers)
    if as_json:
        echo_json(stats)
    elif watching:
        watch(_view(stats), partial(_refreshed, servers, stats))
    else:
        console().print(_view(stats))


def watch(view: RenderableType, refreshed: Callable[[], RenderableType]) -> None:
    """Shows a view, and a new one every few seconds, until it is interrupted."""
    screen = console()
    with suppress(KeyboardInterrupt), Live(console=screen, auto_refresh=False) as live:
        while True:
            if screen.is_terminal:
                live.update(view, refresh=True)
            else:
                screen.print(view, "")
            sleep(_INTERVAL_S)
            try:
                view = refreshed()
            except BadInput as error:  # a restart should not end the watch
                view = plain(f"{error.message}; trying again", "red")


def _refreshed(servers: list[ServerClient], latest: JsonObject) -> RenderableType:
    """Fetches the stats again, and keeps them in `latest` for the next refresh."""
    stats = stats_at(servers)
    view = Group(_view(stats), "", plain(_since(latest, stats)))
    latest.update(stats)
    return view


def _since(before: JsonObject, now: JsonObject) -> str:
    requests, prompt_tokens, matched_tokens = (
        now.get(key, 0) - before.get(key, 0) for key in ("requests", "prompt_tokens", "matched_tokens")
    )
    if requests <= 0 or prompt_tokens <= 0:
        return "No requests since the last refresh."
    return f"Since the last refresh: {requests:,} requests, hit rate {matched_tokens / prompt_tokens:.1%}."


def _view(stats: JsonObject) -> RenderableType:
    if stats.get("replicas") == 0:
        return plain("No host behind the router has stats; see `radixkv hosts`.")
    if stats["mode"] in ("off", "stock"):
        return plain(f"The server is in mode {stats['mode']}, which records nothing.")
    with expecting_our_format():
        tables = [tier_table(stats), _first_tokens(stats), _misses(stats)]
        if len(stats.get("releases", ())) > 1:
            tables.append(_releases(stats))
        if stats["mode"] == "shadow":
            tables += _verdict(stats)
        return Group(*map(plain, _summary(stats)), *(part for shown in tables for part in ("", shown)))


def _summary(stats: JsonObject) -> list[str]:
    lines = [
        f"{stats['engine'].get('model', 'radixkv')}, mode {stats['mode']}, "
        f"up {timedelta(seconds=int(stats['uptime_s']))}",
        f"{stats['requests']:,} requests, {stats['prompt_tokens']:,} prompt tokens",
    ]
    if stats["mode"] == "shadow":
        lines.append(
            f"Hit rate {stats['hit_rate']:.1%} in prod (modelled, as are the tiers), "
            f"{stats['engine_hit_rate']:.1%} today: {stats['gain_tokens']:+,} tokens"
        )
    else:
        lines.append(
            f"Hit rate {stats['hit_rate']:.1%}, {format_bytes(stats['bytes_restored'])} restored, "
            f"about {stats['prefill_ms_saved'] / 1000:,.1f} s of prefill saved"
        )
    if "hosts" in stats:
        lines.append(f"Summed over {stats['replicas']} of {len(stats['hosts'])} hosts")
    if stats["log_dropped"]:
        lines.append(f"{stats['log_dropped']:,} decision log lines were dropped")
    return [*lines, *stats["engine"].get("notices", ())]


def tier_table(stats: JsonObject) -> RenderableType:
    return table(
        ("Tier", "State", "Hit rate", "Hit tokens", "Used", "Capacity", "Evicted tokens"),
        (
            (
                name,
                tier.get("state", ""),
                f"{tier['hit_rate']:.1%}",
                f"{tier['matched_tokens']:,}",
                format_bytes(tier.get("used_bytes", 0)),
                format_bytes(tier.get("capacity_bytes", 0)),
                f"{tier.get('evicted_tokens_total', 0):,}",
            )
            for name, tier in stats["tiers"].items()
        ),
        text_columns=2,
    )


def _verdict(stats: JsonObject) -> list[RenderableType]:
    if "hosts" in stats and "comparison" not in stats:
        return [plain("`radixkv plan` on the router compares radixkv with stock SGLang and HiCache.")]
    if not (compared := stats.get("comparison", {})).get("verdict"):
        return []
    estimates = msgspec.convert(compared["estimates"], dict[str, comparison.Estimate])
    return [table(comparison.COLUMNS, comparison.rows(estimates)), plain(compared["verdict"], "bold")]


def _first_tokens(stats: JsonObject) -> RenderableType:
    percentiles = ("p50", "p90", "p99")
    return table(
        ("Time to first token", "Requests", *percentiles),
        (
            (kind, f"{ms['count']:,}", *(f"{ms[p]:,.0f} ms" if ms["count"] else "-" for p in percentiles))
            for kind, ms in stats["ttft_ms"].items()
        ),
    )


def _misses(stats: JsonObject) -> RenderableType:
    rows = [
        (reason, f"{count:,}", f"{stats['missed_tokens'][reason]:,}")
        for reason, count in stats["misses"].items()
        if count
    ]
    return table(("Miss reason", "Requests", "Tokens"), rows) if rows else plain("No misses.")


def _releases(stats: JsonObject) -> RenderableType:
    canary = stats.get("router", {}).get("canary") or {}
    rows = []
    for release, own in stats["releases"].items():
        ms = totals.latency(list(own["ttft_ms"].values()))
        rows.append(
            (
                release + (f" (canary, {canary['share']:.0%})" if release == canary.get("release") else ""),
                own["mode"],
                own["replicas"],
                f"{own['requests']:,}",
                f"{own['hit_rate']:.1%}",
                *(f"{ms[p]:,.0f} ms" if ms["count"] else "-" for p in ("p50", "p99")),
            )
        )
    headings = ("Release", "Mode", "Replicas", "Requests", "Hit rate", "First token p50", "p99")
    return table(headings, rows, text_columns=2)
