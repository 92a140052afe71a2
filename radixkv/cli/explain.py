"""`radixkv explain`: where prefixes stop matching, why, and at what cost."""

from dataclasses import asdict
from pathlib import Path

import click

from radixkv.cli._terminal import BadInput, console, echo_json, progress_bar, say, table
from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.explain.diff import Difference
from radixkv.explain.log import LogExplainer
from radixkv.explain.pair import CAUSES, explain_pair
from radixkv.traces.lines import TraceError, read_object, scan_lines
from radixkv.traces.log_reader import UNREADABLE, LogReader
from radixkv.traces.request_log import LoggedRequest, parse_request
from radixkv.traces.request_tokens import EstimatingTokenizer, ModelTokenizer, Tokenizer

_EXCERPT_CHARS = 90
_SHOWN_CHANGES = 5


@click.command("explain")
@click.argument("first", metavar="LOG | EARLIER", type=click.Path(path_type=Path))
@click.argument("second", metavar="[LATER]", type=click.Path(path_type=Path), required=False)
@click.option(
    "--model", help="Hub name or folder for the tokenizer and template.  [default: estimate tokens]"
)
@click.option(
    "--block-tokens",
    type=click.IntRange(1, 1024),
    default=DEFAULT_BLOCK_TOKENS,
    show_default=True,
    metavar="N",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(first: Path, second: Path | None, model: str | None, block_tokens: int, as_json: bool) -> None:
    """Show why requests miss the cache, and the tokens that it costs.

    Give two JSON files that each hold a request's body, or one JSONL log of them.
    """
    try:
        if second:
            pair = _request(first), _request(second)
            report = _pair_report(*pair, _tokenizer(model), block_tokens)
        else:
            report = _log_report(first, _tokenizer(model), block_tokens)
    except ValueError as error:
        raise BadInput(error) from None
    if as_json:
        echo_json(report | {"estimated": not model})
        return
    (_print_pair if second else _print_log)(report)
    for note in report.get("notes", ()):
        say("", f"Note: {note}")
    if not model:
        say("", "Tokens are estimated at 4 bytes each; give --model to count them with its template.")


def _tokenizer(model: str | None) -> Tokenizer:
    return ModelTokenizer(model) if model else EstimatingTokenizer()


def _request(path: Path) -> LoggedRequest:
    record = read_object(path)
    try:
        return parse_request(record)
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None


def _describe(change: Difference) -> dict[str, str]:
    before, after = (
        text if len(text) <= _EXCERPT_CHARS else text[: _EXCERPT_CHARS - 3] + "..."
        for text in (change.before, change.after)
    )
    return asdict(change) | {"before": before, "after": after, "advice": CAUSES[change.cause][1]}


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
    if change["before"] or change["after"]:
        say(f"  earlier: {change['before']!r}", f"  later:   {change['after']!r}")
    say(f"  {change['advice']}")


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
