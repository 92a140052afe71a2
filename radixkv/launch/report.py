"""How the launcher speaks to the operator: one line of plain text for each message."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from radixkv.config import ConfigError
from radixkv.config.errors import printable
from radixkv.config.loader import MOST_FAULTS


def say(message: str) -> None:
    click.echo(f"radixkv: {printable(message)}", err=True)


@contextmanager
def reporting_faults() -> Iterator[None]:
    """Prints a line for each ConfigError, and exits with status 2."""
    try:
        yield
    except* ConfigError as faults:
        for fault in faults.exceptions:
            say(f"error: {fault}")
        if len(faults.exceptions) >= MOST_FAULTS:
            say(f"the check stopped after {MOST_FAULTS} faults")
    else:
        return
    sys.exit(2)
