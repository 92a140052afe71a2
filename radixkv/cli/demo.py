"""`radixkv demo`."""

from pathlib import Path

import click

from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu
from radixkv.harness import options, seeded
from radixkv.harness.server import Server, merged
from radixkv.harness.walk import TAIL_TOKENS, logprob_gap, served_by, tier_settings, walk

_PREFIX_TOKENS = 2048
_ROW = "{:<16} {:>7} {:>12} {:>9}  {}"


@click.command("demo")
@options.model_option(options.SMOLLM2)
@options.flags_option
@options.scratch_option
def command(model: str, flags: JsonObject, scratch: Path | None) -> None:
    """Start a server, walk a prefix through every tier, and print what was measured."""
    settings = merged(options.model_settings(model, flags), tier_settings(2 * _PREFIX_TOKENS))
    prompt = seeded.prompt(0, _PREFIX_TOKENS + TAIL_TOKENS)
    click.echo(f"Starting a server on the {'GPU' if has_gpu() else 'CPU'}...")
    with options.scratch_folder(scratch, "demo") as folder, Server(settings, folder) as server:
        # A first pass pays for compiling kernels and touching memory, which is no tier's cost.
        list(walk(server, seeded.prompt(1, len(prompt)), 2))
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
