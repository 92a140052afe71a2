"""`radixkv explain`: where prefixes stop matching, why, and at what cost."""

import re
from dataclasses import asdict
from pathlib import Path

import click

from radixkv.cli._server import ServerClient
from radixkv.cli._stage import ask_all
from radixkv.cli._terminal import BadInput, console, echo_json, progress_bar, say, table
from radixkv.config import ConfigError, load
from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.explain import live
from radixkv.explain.diff import Difference
from radixkv.explain.log import LogExplainer
from radixkv.explain.pair import CAUSES, explain_pair
from radixkv.traces.lines import TraceError, read_object, scan_lines
from radixkv.traces.log_reader import UNREADABLE, LogReader
from radixkv.traces.request_log import LoggedRequest, parse_request
from radixkv.traces.request_tokens import EstimatingTokenizer, ModelTokenizer, Tokenizer

_ADDRESS = re.compile(r"https?://.+|[\w.\[\]:-]+:\d+(/.*)?", re.IGNORECASE)
_SHOWN_CHANGES = 5


@click.command("explain")
@click.argument("first", metavar="URL | LOG | EARLIER")
@click.argument("second", metavar="[LATER]", type=click.Path(path_type=Path), required=False)
@click.option(
    "--model", help="Hub name or folder for the tokenizer and template.  [default: estimate tokens]"
)
@click.option(
    "--settings",
    "settings_file",
    type=click.Path(path_type=Path),
    help="A server's settings, for its model, template, parsers and repairs.  [default: prod's defaults]",
)
@click.option(
    "--block-tokens",
    type=click.IntRange(1, 1024),
    metavar="N",
    help=f"The server's block size.  [default: the settings', or {DEFAULT_BLOCK_TOKENS}]",
)
@click.option("--text", "with_text", is_flag=True, help="With a URL, quote an example of each cause.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    first: str,
    second: Path | None,
    model: str | None,
    settings_file: Path | None,
    block_tokens: int | None,
    with_text: bool,
    as_json: bool,
) -> None:
    """Show why requests miss the cache, and the tokens that it costs.

    Give the address of a server or a router, two JSON files that each hold a request's body, or one JSONL log
    of them.
    """
    if _ADDRESS.fullmatch(first.strip()) and not Path(first).exists():
        if second or model or settings_file or block_tokens:
            raise BadInput("a server explains its own traffic, so a URL takes only --text and --json")
        (echo_json if as_json else _print_live)(_live_report(ServerClient(first), with_text))
        return
    try:
        settings = load(settings_file) if settings_file else None
        model = model or (settings.model if settings else None)
        block_tokens = block_tokens or (settings.kv_cache.block_size if settings else DEFAULT_BLOCK_TOKENS)
        pair = (_request(Path(first)), _request(second)) if second else None
        tokenizer = ModelTokenizer(model, settings) if model else EstimatingTokenizer()
        if pair:
            report = _pair_report(*pair, tokenizer, block_tokens)
        else:
            report = _log_report(Path(first), tokenizer, block_tokens)
    except (ValueError, ConfigError) as error:
        raise BadInput(error) from None
    if as_json:
        echo_json(report | {"estimated": not model})
        return
    (_print_pair if second else _print_log)(report)
    for note in report.get("notes", ()):
        say("", f"Note: {note}")
    if not model:
        say("", "Tokens are estimated at 4 bytes each; give --model to count them with its template.")


def _request(path: Path) -> LoggedRequest:
    record = read_object(path)
    try:
        return parse_request(record)
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None


def _describe(change: Difference) -> dict[str, str]:
    return asdict(change.shortened()) | {"advice": CAUSES[change.cause][1]}


def _live_report(server: ServerClient, with_text: bool) -> JsonObject:
    replies = ask_all(server, "GET", f"{live.ROUTE}?text={str(with_text).lower()}")
    answers = replies.answers.values()
    try:
        tenants = live.merged(entry for answer in answers for entry in answer["tenants"])
        for found in (found for entry in tenants for found in entry["findings"]):
            found["advice"] = CAUSES[found["cause"]][1]
        return {
            "tenants": tenants,
            "followed_share": min(answer["followed_share"] for answer in answers),
            "waiting": sum(answer["waiting"] for answer in answers),
            "missing": replies.missing,
        }
    except (KeyError, TypeError):
        raise BadInput(f"{server}{live.ROUTE} is not in this version's format") from None


def _pair_report(
    earlier: LoggedRequest, later: LoggedRequest, tokenizer: Tokenizer, block_tokens: int
) -> JsonObject:
    found, shared_tokens = explain_pair(earlier, later, tokenizer, block_tokens)
    return {
        "cause": found.cause,
        "prompt_tokens": found.prompt_tokens,
        "shared_tokens": shared_tokens,
        "matched_tokens": found.matched_tokens,
        "recomputed_tokens": found.prompt_tokens - found.matched_tokens,
        "avoidable_tokens": found.avoidable_tokens,
        "new_from": found.new_from,
        "changes": [_describe(change) for change in found.changes],
    }


def _log_report(path: Path, tokenizer: Tokenizer, block_tokens: int) -> JsonObject:
    explainer, log = LogExplainer(tokenizer, block_tokens), LogReader(path, prefer_text=True)
    with progress_bar("Comparing") as progress:
        for number, request in log.requests(scan_lines(path, progress)):
            try:
                explainer.add(number, request)
            except ValueError as error:
                log.skipped.add(number, UNREADABLE, error)
    result, notes = explainer.result(), log.skipped.notes()
    if result.requests < 2:
        raise TraceError(
            " ".join([f"{path} holds fewer than two requests; give a log, or two files.", *notes])
        )
    findings = [asdict(found) | {"example": _describe(found.example)} for found in result.findings]
    return asdict(result) | {"findings": findings, "skipped_lines": log.skipped.lines, "notes": notes}


def _print_change(heading: str, change: dict[str, str]) -> None:
    say("", f"{heading}: {CAUSES[change['cause']][0]}, in {change['where']}")
    _print_excerpts(change)
    say(f"  {change['advice']}")


def _print_excerpts(change: dict[str, str]) -> None:
    if change["before"] or change["after"]:
        say(f"  earlier: {change['before']!r}", f"  later:   {change['after']!r}")


def _print_live(report: JsonObject) -> None:
    tenants = report["tenants"]
    requests, tokens = (sum(entry[name] for entry in tenants) for name in ("requests", "prompt_tokens"))
    say(f"Requests compared: {requests:,}, with {tokens:,} prompt tokens.")
    losses = [(entry, found) for entry in tenants for found in entry["findings"]]
    for entry, found in sorted(losses, key=lambda loss: -loss[1]["avoidable_tokens"]):
        lost, cause = found["avoidable_tokens"], f"{CAUSES[found['cause']][0]} {found['place']}".strip()
        share = lost / max(entry["prompt_tokens"], 1)
        amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
        say(
            "",
            f"{entry['tenant'] or 'The traffic'} loses {amount} of its prompt tokens to {cause}.",
            f"  That is {lost:,} tokens, in {found['requests']:,} of {entry['requests']:,} requests.",
        )
        if example := found.get("example"):
            say(f"  where:   {example['where']!r}")
            _print_excerpts(example)
        say(f"  {found['advice']}")
    if requests and not losses:
        say("What missed was new text. There is nothing to fix.")
    if report["followed_share"] < 1:
        say("", f"Note: to save CPU, as few as {report['followed_share']:.0%} of conversations are followed.")
    if report["waiting"]:
        say("", f"Note: requests that are still to be compared: {report['waiting']:,}.")
    for name, cause in report["missing"].items():
        say("", f"Note: {name} is left out: {cause}")


def _print_pair(report: JsonObject) -> None:
    if report["shared_tokens"] == report["prompt_tokens"]:
        say(f"All {report['prompt_tokens']:,} tokens of the later request match the earlier one.")
        return
    say(
        f"The match ends after {report['shared_tokens']:,} of {report['prompt_tokens']:,} tokens: "
        f"{report['matched_tokens']:,} reused in whole blocks, {report['recomputed_tokens']:,} computed."
    )
    if not report["changes"]:
        say(f"The rest is new, from {report['new_from']} on. There is nothing to fix.")
        return
    say(f"Cost: {report['avoidable_tokens']:,} tokens were sent before and are computed again.")
    for index, change in enumerate(report["changes"][:_SHOWN_CHANGES]):
        _print_change("Then" if index else "Likely cause", change)
    if len(report["changes"]) > _SHOWN_CHANGES:
        say("", f"--json lists {len(report['changes']) - _SHOWN_CHANGES} more.")


def _print_log(report: JsonObject) -> None:
    total = max(report["prompt_tokens"], 1)
    say(
        f"{report['requests']:,} requests, {report['prompt_tokens']:,} prompt tokens. "
        f"A cache that never evicts would reuse {report['matched_tokens'] / total:.1%}."
    )
    if not report["findings"]:
        say("The rest is new text. There is nothing to fix.")
        return
    say(f"Another {report['avoidable_tokens'] / total:.1%} was sent before, but after something changed:", "")
    rows = [
        (
            CAUSES[f["cause"]][0],
            f"{f['requests']:,}",
            f"{f['avoidable_tokens']:,}",
            f"{f['avoidable_tokens'] / total:.1%}",
        )
        for f in report["findings"]
    ]
    console().print(table(("Likely cause", "Requests", "Tokens lost", "Share"), rows))
    for found in report["findings"]:
        _print_change(f"Line {found['line']} against line {found['earlier_line']}", found["example"])
