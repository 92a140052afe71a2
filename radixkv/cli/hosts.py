"""`radixkv hosts`: a line for each replica of a stage."""

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import expecting_our_format, hosts_at
from radixkv.cli._terminal import console, echo_json, say, table
from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes

_HEADINGS = ("Host", "Health", "Release", "Mode", "Tiers and their fill", "NVMe", "Hit rate", "Requests")


@click.command("hosts")
@click.argument("urls", metavar="[URL]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
def command(urls: tuple[str, ...], as_json: bool) -> None:
    """List the replicas behind a router, or those named: release, tiers, NVMe, fill and health.

    If they want a key, put the admin key in RADIXKV_API_KEY.
    """
    hosts = hosts_at([ServerClient(url) for url in urls or ["http://127.0.0.1:30000"]])
    if as_json:
        echo_json(hosts)
        return
    with expecting_our_format():
        console().print(table(_HEADINGS, map(_row, hosts), text_columns=6))
        say(*(f"{host['name']}: {host['problem']}" for host in hosts if host.get("problem")))


def _row(host: JsonObject) -> tuple[str, ...]:
    stats = host["stats"] or {}
    tiers, recorded = stats.get("tiers", {}), stats.get("mode") in ("prod", "shadow")
    mode = "not radixkv" if host.get("kind") == "other" else stats.get("mode")
    nvme = tiers.get("nvme")
    return (
        host["name"],
        host["state"],
        host.get("release") or "-",
        ", ".join(filter(None, (mode, host.get("role")))) or "-",
        ", ".join(_tier(name, tier) for name, tier in tiers.items()) or "-",
        format_bytes(nvme.get("capacity_bytes", 0)) if nvme else "-",
        f"{stats['hit_rate']:.1%}" if recorded else "-",
        f"{stats['requests']:,}" if recorded else "-",
    )


def _tier(name: str, tier: JsonObject) -> str:
    capacity, state = tier.get("capacity_tokens"), tier.get("state", "ok")
    fill = f" {tier['used_tokens'] / capacity:.0%}" if capacity else ""
    return name + fill + ("" if state == "ok" else f" ({state})")
