"""The command line."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from radixkv.config import ConfigError, Settings
from radixkv.config.document import Document
from radixkv.config.errors import printable
from radixkv.config.flags import (
    Flags,
    canonical,
    other_ports,
    pool_follows_size,
    server_flags,
    without_secrets,
)
from radixkv.config.loader import settings_from
from radixkv.config.section import HIDING
from radixkv.engine import cpu, cuda
from radixkv.launch import checks, sizes, supervisor
from radixkv.launch.model import bytes_per_token


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--config", metavar="FILE", type=click.Path(path_type=Path), help="The same as FILE.")
@click.option("--check", is_flag=True, help="Validate, print the resolved settings as JSON, and stop.")
def main(file: Path | None, config: Path | None, check: bool) -> None:
    """Serve the model that the YAML settings in FILE describe."""
    path = file or config
    if path is None or (file and config):
        raise click.UsageError("give one settings file, as FILE or as --config FILE")
    try:
        document = Document(path)
        with document.locating_errors():
            status = _run(document, check)
    except ConfigError as error:
        _say(f"error: {error}")
        status = 2
    sys.exit(status)


def _run(document: Document, check_only: bool) -> int:
    settings = settings_from(document)
    on_cpu = not cuda.has_gpu()
    flags = server_flags(settings, cpu.FLAGS if on_cpu else None)
    checks.check_paths(settings)
    checks.check_extras(settings, flags)
    sizes.check(settings, flags, on_cpu, token_bytes=None)
    if check_only:
        resolved = settings.model_dump(mode="json", by_alias=True, context=HIDING)
        resolved["sglang"] = without_secrets(settings.sglang)
        if not settings.tenants:
            del resolved["tenants"]  # an empty section would be refused if the output were loaded again
        nvme = resolved["kv-cache"]["nvme"]
        nvme["drive-writes-per-day"] = nvme["drive-writes-per-day"] or "unlimited"
        click.echo(json.dumps(resolved, indent=2))
        return 0

    checks.check_sglang_release()
    checks.check_ports(settings.host, {"port": settings.port} | other_ports(settings, flags))
    with ExitStack() as held:
        locks = [held.enter_context(checks.folder_lock(folder)) for folder in checks.make_folders(settings)]
        flags = _with_model_sizes(settings, flags, on_cpu)
        for notice in checks.notices(settings, document, on_cpu):
            _say(notice)
        places = {f"sglang.{canonical(name)}": document.place(f"sglang.{name}") for name in settings.sglang}
        start = click.get_current_context().obj or supervisor.spawn  # bench.warm brings its own
        outcome = supervisor.serve(settings, flags, places, locks, start)
    if outcome.problem:
        _say(f"error: {outcome.problem}")
    return outcome.status


def _with_model_sizes(settings: Settings, flags: Flags, on_cpu: bool) -> Flags:
    """Checks the sizes again, now that bytes and tokens convert, and sets the engine's pool."""
    cache = settings.kv_cache
    token_bytes = bytes_per_token(settings, flags)
    sizes.check(settings, flags, on_cpu, token_bytes)
    if cache.gpu.size is None or not pool_follows_size(settings, on_cpu):
        return flags
    if token_bytes is None and cache.gpu.size.unit == "bytes":
        raise ConfigError("the bytes per token of this model are not known; give tokens", "kv-cache.gpu.size")
    blocks = max(1, cache.gpu.size.tokens(token_bytes or 1) // cache.block_size)
    return flags | {"max-total-tokens": blocks * cache.block_size}


def _say(message: str) -> None:
    click.echo(f"radixkv: {printable(message)}", err=True)


if __name__ == "__main__":
    main(prog_name="python -m radixkv.launch")
