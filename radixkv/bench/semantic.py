"""`radixkv bench semantic`: false hits and recall against the threshold, on labelled pairs of questions."""

import json
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import click
from rich.console import Console
from rich.progress import track

from radixkv.config.errors import printable
from radixkv.config.json_types import JsonObject
from radixkv.config.semantic import SemanticCache
from radixkv.harness.options import Refusal
from radixkv.semantic import EmbedderError, missing_extra
from radixkv.semantic.embedder import Embedder
from radixkv.traces.lines import TraceError, at_line, read_lines

# Written and labelled by a language model.
BUNDLED = Path(__file__).with_name("semantic_pairs.jsonl")

_MOST_PAIRS = 100_000
_THRESHOLDS = [percent / 100 for percent in (*range(70, 90, 2), *range(90, 101))]


class LabelledPair(NamedTuple):
    a: str
    b: str
    same_answer: bool

    @property
    def half(self) -> str:
        """By the first question, so that its variants cannot fall on both sides."""
        return "held_out" if zlib.crc32(self.a.encode()) % 2 else "tuning"


class Scored(NamedTuple):
    pair: LabelledPair
    similarity: float  # -1 where the cache would be bypassed
    refused: bool


def read_pairs(path: Path) -> list[LabelledPair]:
    """Raises TraceError."""
    pairs = []
    for number, record in read_lines(path):
        with at_line(path, number):
            match record:
                case {"a": str(a), "b": str(b), "same_answer": bool(same)} if a.strip() and b.strip():
                    pairs.append(LabelledPair(a, b, same))
                case _:
                    raise ValueError('expected {"a": QUESTION, "b": QUESTION, "same_answer": true or false}')
            if len(pairs) > _MOST_PAIRS:
                raise ValueError(f"more than the limit of {_MOST_PAIRS:,} pairs")
    if len({(pair.half, pair.same_answer) for pair in pairs}) < 4:
        raise TraceError(f"{path} has too few pairs: each half needs some of both labels")
    return pairs


def score(pairs: Iterable[LabelledPair], embedder: Embedder) -> list[Scored]:
    from radixkv.semantic.guards import objection

    scored = []
    for pair in pairs:
        a, b = embedder.embed(pair.a), embedder.embed(pair.b)
        if a is None or b is None:
            scored.append(Scored(pair, -1.0, False))
        else:
            scored.append(
                Scored(pair, round(float(a @ b), 4), objection(pair.a, pair.b, embedder) is not None)
            )
    return scored


def tally(scored: Sequence[Scored], half: str, threshold: float) -> JsonObject:
    result: JsonObject = {"threshold": threshold}
    for same, total, name in ((True, "same", "hits"), (False, "different", "false_hits")):
        group = [one for one in scored if one.pair.half == half and one.pair.same_answer == same]
        close = [one for one in group if one.similarity >= threshold]
        result |= {
            total: len(group),
            name: sum(not one.refused for one in close),
            f"unguarded_{name}": len(close),
        }
    return result


def choose(scored: Sequence[Scored], most_false: float) -> float | None:
    """The lowest threshold that keeps the tuning half's false hits within the limit."""
    rows = (tally(scored, "tuning", threshold) for threshold in _THRESHOLDS)
    return next(
        (row["threshold"] for row in rows if row["false_hits"] <= most_false * row["different"]), None
    )


def _print_curve(title: str, rows: list[JsonObject]) -> None:
    click.echo(
        f"\n{title}: {rows[0]['same']} pairs with the same answer, {rows[0]['different']} with different ones"
    )
    click.echo("threshold   recall  false hits   without guards: recall  false hits")
    for row in rows:
        same, different = row["same"], row["different"]
        click.echo(
            f"{row['threshold']:9.2f} {row['hits'] / same:8.1%} {row['false_hits'] / different:11.1%}"
            f" {row['unguarded_hits'] / same:24.1%} {row['unguarded_false_hits'] / different:11.1%}"
        )


@click.command("semantic")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", default=SemanticCache().model, show_default=True, help="The embedding model.")
@click.option(
    "--most-false",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    help="The share of the pairs with different answers that may hit, in the tuning half.",
)
@click.option("--json", "as_json", is_flag=True)
def command(files: tuple[Path, ...], model: str, most_false: float, as_json: bool) -> None:
    """False hits and recall of the semantic cache, by threshold, with and without its guards.

    Each line of FILES is {"a": QUESTION, "b": QUESTION, "same_answer": true or false}. With no file, the
    bundled pairs are used, which are model-labelled. One half of the pairs chooses a threshold, and the
    other is reported.
    """
    if problem := missing_extra():
        raise Refusal(problem)
    import torch

    try:
        sets = {str(path): read_pairs(path) for path in files} or {
            "bundled, model-labelled": read_pairs(BUNDLED)
        }
        embedder = Embedder(model)
    except (TraceError, EmbedderError) as error:
        raise Refusal(str(error)) from None
    torch.set_num_threads(1)  # as in the server
    errors, started_s = Console(stderr=True), time.process_time()
    scores = {
        name: score(
            track(pairs, "Embedding", console=errors, transient=True, disable=not errors.is_terminal),
            embedder,
        )
        for name, pairs in sets.items()
    }
    pooled = [one for scored in scores.values() for one in scored]
    cpu_ms = round((time.process_time() - started_s) * 1000 / (2 * len(pooled)), 1)
    chosen = choose(pooled, most_false)
    curves = {
        name: {half: [tally(scored, half, t) for t in _THRESHOLDS] for half in ("tuning", "held_out")}
        for name, scored in scores.items()
    }
    if as_json:
        result = {"model": model, "threshold": chosen, "cpu_ms_per_question": cpu_ms, "sets": curves}
        click.echo(json.dumps(result, indent=2))
        return
    for name, halves in curves.items():
        _print_curve(f"{printable(name)}, held-out half", halves["held_out"])
    click.echo(
        f"\nLowest threshold with at most {most_false:.1%} false hits in the tuning half: {chosen or 'none'}"
    )
    click.echo(f"CPU time per question: {cpu_ms} ms")
