"""The `radixkv` command."""

from importlib import import_module
from typing import Any

import click


class LazyGroup(click.Group):
    """Imports a subcommand's module only when it is asked for, so that no command pays for torch.

    Each module exposes its command as `command`.
    """

    def __init__(self, name: str, *, package: str, names: list[str], **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self._package = package
        self._names = names

    def list_commands(self, ctx: click.Context) -> list[str]:
        return self._names

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._names:
            return None
        return import_module(f"{self._package}.{cmd_name}").command


@click.group(
    cls=LazyGroup,
    package=__name__,
    names=[
        "bench",
        "demo",
        "explain",
        "hosts",
        "init",
        "lookup",
        "metrics",
        "offboard",
        "plan",
        "probe",
        "reload",
        "replicas",
        "route",
        "selftest",
        "simulate",
        "stage",
        "store",
        "top",
        "usage",
    ],
)
@click.version_option(package_name="radixkv")
def main() -> None:
    """Size, watch and check a radixkv cache. To serve, run `python -m radixkv.launch FILE`."""
