"""`radixkv reload`: makes a server, or every replica of a stage, read its settings file again."""

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all, expecting_our_format
from radixkv.cli._terminal import echo_json, say
from radixkv.config.settings import DEFAULT_PORT


@click.command("reload")
@click.argument("url", default=f"127.0.0.1:{DEFAULT_PORT}")
@click.option("--json", "as_json", is_flag=True, help="Print each replica's answer as JSON.")
def command(url: str, as_json: bool) -> None:
    """Apply the file's tenants, keys, limits, prices and pins, with no restart.

    URL is a server or a router, and RADIXKV_API_KEY holds its admin key. A file with a fault changes nothing.
    """
    replies = ask_all(ServerClient(url), "POST", "/radixkv/reload", timeout_s=None)
    answers = replies.answers
    with expecting_our_format():
        if as_json:
            echo_json({"replicas": answers, "failed": replies.missing})
        for name, answer in () if as_json else answers.items():
            lines = answer["changed"] or ["no tenant, price or pin has changed"]
            lines += [f"{key}: not applied, since it needs a restart" for key in answer["needs_restart"]]
            say(name, *(f"  {line}" for line in lines + answer["problems"]))
        replies.complete()
        if len({answer["digest"] for answer in answers.values()}) > 1:
            raise click.ClickException(
                "the replicas have read different tenants, keys or prices; reload again once all have the new"
                " files"
            )
        if any(answer["problems"] for answer in answers.values()):
            raise click.ClickException("the settings are in force, but some pins are not held")
