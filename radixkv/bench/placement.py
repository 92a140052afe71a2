"""The router's placement on a trace, with modelled replicas, beside round-robin and one pooled cache."""

from pathlib import Path

import click

from radixkv.harness.options import Refusal
from radixkv.stage.simulation import overlaid, simulate
from radixkv.traces.reader import TraceError, read_trace


@click.command("placement")
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replicas", type=click.IntRange(1, 256), default=8, show_default=True)
@click.option("--capacity-blocks", type=click.IntRange(1), required=True, help="Of each replica.")
@click.option(
    "--copies",
    type=click.IntRange(1, 32),
    default=1,
    show_default=True,
    help="Overlay the trace this many times, with no block in common, to load a larger stage.",
)
def command(trace: Path, replicas: int, capacity_blocks: int, copies: int) -> None:
    """Simulated hit rate and balance of a stage on TRACE."""
    try:
        traffic = overlaid(read_trace(trace), copies)
    except TraceError as error:
        raise Refusal(str(error)) from None
    pooled = simulate(traffic, 1, {"gpu": capacity_blocks * replicas}).hit_ratio
    click.echo(f"{len(traffic):,} requests; one pooled cache hits {pooled:.1%}")
    click.echo("| Placement | Hit rate | Of pooled | Busiest by tokens | By requests | p95 first token |")
    for name in ("radixkv", "round-robin"):
        got = simulate(traffic, replicas, {"gpu": capacity_blocks}, round_robin=name != "radixkv")
        click.echo(
            f"| {name} | {got.hit_ratio:.1%} | {got.hit_ratio / (pooled or 1):.1%} "
            f"| {got.tokens_imbalance:.2f} | {got.requests_imbalance:.2f} | {got.p95_wait_s:.1f} s |"
        )
