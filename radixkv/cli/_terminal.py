"""What the reporting commands share: errors, tables, JSON and progress bars."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import click
import orjson
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from radixkv.config.errors import printable


class BadInput(click.ClickException):
    exit_code = 2

    def __init__(self, cause: object) -> None:
        super().__init__(printable(str(cause)))


def plain(value: object, style: str = "") -> Text:
    """Text that neither rich nor the terminal will interpret."""
    return Text(printable(str(value)), style)


def console() -> Console:
    """Piped output is not squeezed into 80 columns."""
    screen = Console(highlight=False)
    return screen if screen.is_terminal else Console(highlight=False, width=120)


def say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def table(headings: Iterable[str], rows: Iterable[Iterable[object]], *, text_columns: int = 1) -> Table:
    """The first columns hold words, and the rest figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def echo_json(value: object) -> None:
    click.echo(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done. The bar is on stderr, and only on a terminal."""
    errors = Console(stderr=True)
    # Redrawn by the caller and not by a thread, so that the caller may fork.
    with Progress(console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=100)

        def show(fraction: float) -> None:
            if int(fraction * 100) > bar.tasks[0].completed:
                bar.update(task, completed=int(fraction * 100), refresh=True)

        yield show
