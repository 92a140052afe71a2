"""`radixkv selftest`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import click
from rich.console import Console
from rich.table import Table

from radixkv.config import ConfigError, Settings, load
from radixkv.config.flags import canonical
from radixkv.config.geometry import DEFAULT_BLOCK_TOKENS
from radixkv.config.json_types import JsonObject
from radixkv.harness import options, quality, selftest
from radixkv.harness.server import merged
from radixkv.harness.walk import TIERS

# The test sizes the pools itself, runs one server alone, and speaks plain HTTP on loopback.
_DROPPED_FLAGS = (
    "max-total-tokens",
    "disaggregation-",
    "kv-events-config",
    "ssl-",
    "enable-ssl-",
    "incremental-streaming-output",
)


def _test_settings(settings: Settings) -> JsonObject:
    """What shapes KV and its path through the tiers. The operator's port, store, log and trace stay out."""
    cache = settings.kv_cache
    flags = {
        name: value
        for name, value in settings.sglang.items()
        if not canonical(name).startswith(_DROPPED_FLAGS)
    }
    kept: JsonObject = {
        "eviction": cache.eviction,
        "compression": cache.compression,
        "nvme": {"read-timeout-s": cache.nvme.read_timeout_s},
    }
    if cache.block_size_is_set:
        kept["block-size"] = cache.block_size
    return {"model": settings.model, "sglang": flags, "kv-cache": kept}


def _beside(store: Path) -> Path:
    return next(parent for parent in (*store.parents, store) if parent.is_dir())


class _Subject(NamedTuple):
    settings: JsonObject
    tiers: Sequence[str] = TIERS
    block_tokens: int = DEFAULT_BLOCK_TOKENS
    scratch: Path | None = None


def _subject(config: str) -> _Subject:
    if options.is_seeded(config) and not Path(config).is_file():
        return _Subject(options.model_settings(config, {}))
    try:
        settings = load(Path(config))
    except ConfigError as error:
        raise options.Refusal(str(error)) from None
    cache = settings.kv_cache
    if "remote" in cache.tiers:
        click.echo("The remote tier is left out, since other replicas use it.", err=True)
    tiers = [tier for tier in cache.tiers if tier != "remote"]
    scratch = _beside(cache.nvme.path) if "nvme" in tiers else None
    return _Subject(_test_settings(settings), tiers, cache.block_size, scratch)


def _table(checks: list[selftest.Verdict]) -> Table:
    table = Table("Check", "Tokens from", "Same\nblocks", "Same\nanswers", "Logprob\ngap", "", box=None)
    for check in checks:
        table.add_row(
            check.name,
            "\n".join(f"{tier} {tokens:,}" for tier, tokens in check.served_tokens.items()) or "-",
            f"{check.blocks_compared - check.blocks_changed}/{check.blocks_compared}",
            f"{check.same_tokens}/{check.requests}",
            f"{check.logprob_gap:.1e}",
            "FAILED" if check.problems else "ok",
        )
    return table


def _quality_table(scores: list[quality.Score]) -> Table:
    table = Table("KV", "Same next token", "KL", "Facts recalled", box=None)
    for score in filter(lambda score: score.tokens, scores):
        same = f"{score.same_tokens / score.tokens:.2%} of {score.tokens:,}"
        table.add_row(score.name, same, f"{score.kl:.5f}", f"{score.recalled_facts} of {score.facts}")
    return table


@click.command("selftest")
@click.argument("config", type=click.Path())
@click.option(
    "--prefix-tokens",
    type=click.IntRange(256, 65_536),
    default=512,
    show_default=True,
    help="The longest prefix; rounded up to two blocks.",
)
@click.option(
    "--quality/--no-quality",
    "scores_quality",
    default=None,
    help="Also score int8 and FP8 against exact KV.  [default: if CONFIG has compression]",
)
@click.option(
    "--quality-tokens",
    type=click.IntRange(256, 65_536),
    default=4096,
    show_default=True,
    help="The length of the prompts that are scored; cut to what the model takes.",
)
@options.flags_option
@options.scratch_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    config: str,
    prefix_tokens: int,
    scores_quality: bool | None,
    quality_tokens: int,
    flags: JsonObject,
    scratch: Path | None,
    as_json: bool,
) -> None:
    """Check that CONFIG's model answers the same from every tier.

    Starts the model with `mode: off`, then in prod with small tiers, and asks for the same prompts alone,
    under load and after a restart. Restored bytes must equal stored bytes; in float32, tokens and logprobs
    must agree too, unless KV is compressed. The configured store is never opened: a scratch folder is made
    beside it. In place of a file, CONFIG may be `seeded` or `seeded:KIND`, as for `radixkv demo --model`.
    Exits 1 if a check fails.
    """
    subject = _subject(config)
    settings, tiers = merged(subject.settings, {"sglang": flags}), subject.tiers
    prefix_tokens += -prefix_tokens % (2 * subject.block_tokens)
    if scores_quality is None:
        scores_quality = settings.get("kv-cache", {}).get("compression") == "int8"
    checks, scores = [], []
    with options.scratch_folder(scratch or subject.scratch, "selftest") as folder:
        click.echo("Starting the model without a cache, then with one...", err=True)
        for check in selftest.run(settings, folder, tiers=tiers, prefix_tokens=prefix_tokens):
            click.echo(f"{check.name}: {'; '.join(check.problems) or 'ok'}", err=True)
            checks.append(check)
        if scores_quality:
            click.echo("Scoring int8 and FP8 against exact KV...", err=True)
            quality_tokens += -quality_tokens % max(256, subject.block_tokens)
            for score in quality.run(settings, folder, prompt_tokens=quality_tokens):
                click.echo(f"{score.name}: {score.problem or 'scored'}", err=True)
                scores.append(score)
    # FP8 is there only for comparison.
    passed = not any(check.problems for check in checks) and not any(
        s.problem for s in scores if s.name != "fp8"
    )
    if as_json:
        report = {"ok": passed, "checks": list(map(asdict, checks)), "quality": list(map(asdict, scores))}
        click.echo(json.dumps(report, indent=2))
    else:
        Console(markup=False, highlight=False).print(_table(checks))
        if not checks[0].answers_judged:
            click.echo("Only bytes were judged: with compression or outside float32, the rounding differs.")
        if scores:
            Console(markup=False, highlight=False).print(_quality_table(scores))
        click.echo("Passed." if passed else "FAILED: see the causes above.")
    if not passed:
        raise SystemExit(1)
