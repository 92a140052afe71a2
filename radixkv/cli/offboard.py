"""`radixkv offboard`: erases a tenant that has left the settings file, or lists those that have."""

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all, expecting_our_format
from radixkv.cli._terminal import BadInput, console, echo_json, say, table
from radixkv.config.errors import quoted
from radixkv.config.json_types import JsonObject
from radixkv.config.settings import DEFAULT_PORT
from radixkv.config.tenants import LOCAL_TIERS


@click.command("offboard")
@click.argument("url", default=f"127.0.0.1:{DEFAULT_PORT}")
@click.option("--tenant", metavar="NAME", help="Erase this tenant, or this entry of the list.")
@click.option("--json", "as_json", is_flag=True, help="Print each replica's answer as JSON.")
def command(url: str, tenant: str | None, as_json: bool) -> None:
    """List what no tenant owns, or erase a tenant that has left the file from every tier.

    URL is a server or a router, and RADIXKV_API_KEY holds its admin key. The ledger keeps the tenant's rows.
    """
    method, body = ("GET", None) if tenant is None else ("POST", {"tenant": tenant})
    replies = ask_all(ServerClient(url), method, "/radixkv/offboard", body, timeout_s=None)
    with expecting_our_format():
        if as_json:
            echo_json({"replicas": replies.answers, "failed": replies.missing})
        elif tenant is None:
            _print_unowned(replies.answers)
        else:
            say(*(f"{name}: {_erased(answer)}" for name, answer in replies.answers.items()))
        answers = replies.complete().values()
        if tenant is not None and not any(answer["found"] for answer in answers):
            raise BadInput(f"nothing is on record for {quoted(tenant)}; leave out --tenant to list what is")


def _erased(answer: JsonObject) -> str:
    if not answer["found"]:
        return "nothing was on record"
    removed = answer["removed"]
    counts = {name: len(value) if isinstance(value, list) else value for name, value in removed.items()}
    also = "".join(f", {name.replace('_', ' ')}: {count}" for name, count in counts.items() if count)
    flush = "; in this mode its KV stays in SGLang's cache until /flush_cache" * answer["needs_flush"]
    return f"erased{also}{flush}"


def _print_unowned(answers: dict[str, JsonObject]) -> None:
    rows = [
        [entry["tenant"], name, *(f"{entry['tokens'].get(tier, 0):,}" for tier in LOCAL_TIERS)]
        for name, answer in answers.items()
        for entry in answer["unowned"]
    ]
    if rows:
        headings = ["Tenant", "Replica", *(f"Tokens on {tier}" for tier in LOCAL_TIERS)]
        console().print(table(headings, sorted(rows), text_columns=2))
    else:
        say("Nothing is left of any former tenant.")
