"""`radixkv probe`: what a server supports, and whether it reuses prefixes."""

import click
import httpx

from radixkv.cli._server import ServerClient
from radixkv.cli._terminal import BadInput, echo_json, say
from radixkv.config.json_types import JsonObject
from radixkv.stage.probe import Probe, ProbeError

_TIMEOUT = httpx.Timeout(120, connect=10)


@click.command("probe")
@click.argument("url")
@click.option("--model", help="The default is the first that the server lists.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
def command(url: str, model: str | None, as_json: bool) -> None:
    """Tell what a radixkv, SGLang, vLLM or other OpenAI-compatible server supports.

    It sends up to 16 short requests, among them one random prefix twice. If the server wants an API key,
    put it in RADIXKV_API_KEY.
    """
    server = ServerClient(url)
    headers = server.headers() | {"x-radixkv-semantic-cache": "off"}
    try:
        with httpx.Client(base_url=str(server), headers=headers, timeout=_TIMEOUT) as client:
            found = Probe(client, model).run()
    except PermissionError:
        raise server.key_problem() from None
    except ProbeError as error:
        raise BadInput(f"{server}: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise BadInput(f"cannot reach {server}: {error}") from None
    if as_json:
        echo_json(found)
    else:
        say(*(f"{label:<14}{text}" for label, text in _lines(found) if text))


def _lines(found: JsonObject) -> list[tuple[str, str]]:
    prefix, supports = found["prefix"], found["supports"]
    engine = f"{found['engine']} {found['version'] or ''}".strip()
    times = f"{prefix['first_ms']:,.0f} ms, then {prefix['second_ms']:,.0f} ms"
    if prefix["evidence"] == "usage":
        reuse = "yes" if prefix["reused"] else "no"
        reuse += f": {prefix['cached_tokens']:,} of {prefix['prompt_tokens']:,} tokens cached; {times}"
    else:
        reuse = f"{'probably' if prefix['reused'] else 'not seen'}: {times}; it reports no cached tokens"
    salt = {True: "keeps prefixes apart", False: "does NOT keep prefixes apart", None: ""}
    return [
        ("Server", f"radixkv in mode {found['mode']}, on {engine}" if found["mode"] else engine),
        ("Model", found["model"]),
        ("Release", found["release"]),
        ("Tiers", ", ".join(map(str, found["tiers"]))),
        ("Supports", ", ".join(name for name in supports if supports[name])),
        ("Lacks", ", ".join(name for name in supports if not supports[name])),
        ("Prefix reuse", reuse),
        ("cache_salt", salt[prefix["cache_salt_isolates"]]),
    ]
