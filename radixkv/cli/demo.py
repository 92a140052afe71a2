"""`radixkv demo`."""

from collections.abc import Iterator
from pathlib import Path

import click

from radixkv.config.json_types import JsonObject
from radixkv.config.size import format_bytes
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import (
    LONG_TAIL_TOKENS,
    logprob_gap,
    plain_prompt,
    reusable_tokens,
    served_by,
    tier_settings,
    walk,
)

_PREFIX_TOKENS = 2048
_ROW = "{:<16} {:>7} {:>12} {:>9}  {}"


def _particulars(server: Server, tokens: int) -> Iterator[str]:
    """Says how this model's reuse differs from that of one with plain KV."""
    engine = server.stats()["engine"]
    if engine["point_bytes"]:
        yield (
            f"This model keeps {format_bytes(engine['point_bytes'])} of windows or states at a resume point. "
            f"A prefix is reused only up to such a point: here {reusable_tokens(server, tokens):,} tokens."
        )
    if engine["lookahead_tokens"]:
        yield "The draft model looks a token ahead, so a block is reused only if the token after it matches."
    if engine["groups"] > 1:
        yield f"Each of {engine['groups']} data-parallel groups has tiers of its own."
    yield from engine["notices"]


@click.command("demo")
@options.model_option(options.SMOLLM2)
@options.flags_option
@options.scratch_option
def command(model: str, flags: JsonObject, scratch: Path | None) -> None:
    """Start a server, walk a prefix through every tier, and print what was measured."""
    settings = merged(options.model_settings(model, flags), tier_settings(2 * _PREFIX_TOKENS))
    prompt = plain_prompt(0, _PREFIX_TOKENS + LONG_TAIL_TOKENS)
    click.echo(f"Starting a server on the {'GPU' if has_gpu() else 'CPU'}...")
    with options.scratch_folder(scratch, "demo") as folder, Server(settings, folder) as server:
        # A first pass pays for compiling kernels and touching memory, which is no tier's cost.
        list(walk(server, plain_prompt(1, len(prompt)), 2))
        for line in _particulars(server, len(prompt)):
            click.echo(line)
        click.echo(f"One prompt of {len(prompt):,} tokens, pushed down a tier before each request:\n")
        click.echo(_ROW.format("Prefix from", "Reused", "First token", "Speed-up", "Answer"))
        cold = None
        for step in walk(server, prompt, restart=True):
            reply = step.reply
            cold = cold or reply
            verdict = "same tokens" if reply.tokens == cold.tokens else "OTHER TOKENS"
            click.echo(
                _ROW.format(
                    step.name,
                    f"{served_by(server, reply).get(step.tier or '', 0):,}",
                    f"{reply.first_token_s * 1000:,.0f} ms",
                    f"{cold.first_token_s / reply.first_token_s:.1f}x",
                    "" if reply is cold else f"{verdict}, logprobs within {logprob_gap(reply, cold):.0e}",
                ).rstrip()
            )
    click.echo("\nEach time is one request; `radixkv bench ttft` repeats them beside stock SGLang.")
    if not has_gpu():
        click.echo("Here 'gpu' is the engine's own pool, and a CPU's slow prefill inflates the speed-up.")
