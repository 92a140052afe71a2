"""`radixkv bench`: each benchmark lives in `radixkv.bench` under its own name."""

import click

from radixkv.cli import LazyGroup


@click.group(
    "bench",
    cls=LazyGroup,
    package="radixkv.bench",
    names=[
        "breakpoints",
        "client",
        "fp8",
        "gpu",
        "overhead",
        "placement",
        "policy",
        "remote",
        "replay",
        "restore",
        "route",
        "semantic",
        "serve",
        "store",
        "tenancy",
        "tree",
        "ttft",
    ],
)
def command() -> None:
    """Measure radixkv beside its peers on this machine."""
