"""`radixkv lookup`: how much of a request's prompt is cached, and where."""

from pathlib import Path
from urllib.parse import urlencode

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all, expecting_our_format
from radixkv.cli._terminal import BadInput, console, echo_json, say, table
from radixkv.cli.top import DEFAULT_URL, where
from radixkv.config.json_types import JsonObject
from radixkv.traces.lines import read_object

_APIS = ("chat", "completions", "messages", "responses", "generate")


@click.command("lookup")
@click.argument("file", metavar="REQUEST.json", type=click.Path(path_type=Path))
@click.argument("url", default=DEFAULT_URL)
@click.option("--tenant", metavar="NAME", help="Whose cache to look in. Needed if the server has tenants.")
@click.option(
    "--api", type=click.Choice(_APIS, case_sensitive=False), help="The request's API.  [default: as it shows]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(file: Path, url: str, tenant: str | None, api: str | None, as_json: bool) -> None:
    """Say how much of a request's prompt a server, or each replica behind a router, has cached.

    Nothing is generated, and the cache stays as it is. The admin key, if any, goes in RADIXKV_API_KEY.
    """
    try:
        record = read_object(file)
    except ValueError as error:
        raise BadInput(error) from None
    # A line of a request log wraps the body.
    body = next((record[key] for key in ("request", "body") if isinstance(record.get(key), dict)), record)
    query = urlencode({name: value.strip() for name, value in (("tenant", tenant), ("api", api)) if value})
    answers, missing = ask_all(ServerClient(url), "POST", f"/radixkv/lookup?{query}", body)
    with expecting_our_format():
        best = max(answers, key=lambda name: answers[name]["cached_tokens"])
        if as_json:
            echo_json(answers[best] | {"replica": best, "replicas": answers, "missing": missing})
            return
        is_stage = len(answers) + len(missing) > 1
        say(_sentence(answers[best], f" on {best}" if is_stage else ""))
        if is_stage:
            rows = [(name, where(found), f"{found['cached_tokens']:,}") for name, found in answers.items()]
            console().print("", table(("Replica", "Where", "Cached tokens"), rows, text_columns=2))
        say(*_notes(answers[best]), *(f"{name} is left out: {cause}" for name, cause in missing.items()))


def _sentence(found: JsonObject, place: str) -> str:
    cached, tokens = found["cached_tokens"], found["prompt_tokens"]
    verb = "would be cached in prod (modelled)" if found["mode"] == "shadow" else "are cached"
    tiers = f": {where(found)}" if cached else ""
    return f"{cached:,} of {tokens:,} prompt tokens ({cached / max(tokens, 1):.0%}) {verb}{place}{tiers}."


def _notes(found: JsonObject) -> list[str]:
    notes = [f"The {tier} tier did not answer, and may hold more." for tier in found["silent_tiers"]]
    if tokens := found["no_resume_point_tokens"]:
        notes.append(f"{tokens:,} more are cached, but no resume point follows them.")
    return notes
