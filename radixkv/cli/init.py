"""`radixkv init`: the settings file that equals a command line of SGLang's."""

from pathlib import Path

import click
import yaml
from pydantic import JsonValue

from radixkv.config.document import Document
from radixkv.config.flags import SECRETS, server_flags
from radixkv.config.loader import checked
from radixkv.engine import cpu
from radixkv.launch import command_line
from radixkv.launch.report import reporting_faults, say

_ORDER = ("model", "host", "port", "sglang", "kv-cache")


class _FlagsCommand(click.Command):
    """Takes our options after the `--` too, where they stand among SGLang's flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [word for word in args if word != "--"])


@click.command("init", cls=_FlagsCommand, context_settings=command_line.CONTEXT)
@command_line.with_options
def command(words: tuple[str, ...], config: Path | None, **options: str | None) -> None:
    """Print the settings file that equals SGLang's flags, with HiCache's flags turned into tiers.

    For example: radixkv init -- --model-path MODEL --tp 8 > settings.yaml

    It checks the flags, but not whether they fit this machine. Keys become environment variables.
    """
    with reporting_faults():
        document = command_line.read(words, config, options, review_file=False)
        if document.path:
            raise click.UsageError("give SGLang's flags, not a settings file of radixkv's")
        on_cpu = document.get("sglang.device") == "cpu"
        checked(document, lambda settings: server_flags(settings, cpu.FLAGS if on_cpu else None))
    variables = {key: "RADIXKV_" + key.split(".")[-1].upper().replace("-", "_") for key in _secrets(document)}
    document.data = {name: _escaped(document.data[name]) for name in _ORDER if name in document.data}
    for key, variable in variables.items():
        document.override(key, f"${{{variable}}}", "")
        say(f"the file reads {key} from the environment; set {variable}")
    click.echo(yaml.safe_dump(document.data, sort_keys=False, allow_unicode=True), nl=False)


def _secrets(document: Document) -> list[str]:
    keys = [f"sglang.{name}" for name in (*SECRETS, "watermark-key", "watermark-key-b", "watermark-keys")]
    if "@" in str(document.get("kv-cache.remote.url")):
        keys.append("kv-cache.remote.url")
    return [key for key in keys if document.get(key) is not None]


def _escaped(value: JsonValue) -> JsonValue:
    """Escapes text that the file would take for a variable."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_escaped, value)]
    return value.replace("${", "$${") if isinstance(value, str) else value
