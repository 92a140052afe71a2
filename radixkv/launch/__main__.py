"""The launcher's command: read the settings, check them, and either print them or serve."""

import asyncio
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from radixkv.config import ConfigError, Settings
from radixkv.config.document import Document
from radixkv.config.flags import (
    Flags,
    canonical,
    other_ports,
    pool_follows_size,
    server_flags,
    without_secrets,
)
from radixkv.config.key_files import with_keys
from radixkv.config.loader import checked
from radixkv.config.origin import Origin
from radixkv.config.parallel import Parallelism
from radixkv.config.section import HIDING
from radixkv.core import namespaces
from radixkv.engine import cpu, cuda, home
from radixkv.launch import checkpoint, checks, command_line, model, sizes, supervisor
from radixkv.launch.report import reporting_faults, say

# SGLang gives these models the page size that they need only when none is given, and else fails.
_CHOOSE_THEIR_PAGE_SIZE = ("MiniMaxM3", "Step5")


@click.command(context_settings=command_line.CONTEXT)
@command_line.with_options
@click.option("--check", is_flag=True, help="Report every fault, or print the resolved settings as JSON.")
def main(words: tuple[str, ...], config: Path | None, check: bool, **options: str | None) -> None:
    """Serve the model that the YAML settings in FILE, SGLang's flags, or both describe.

    Any flag of sglang.launch_server may follow, as in --model-path MODEL --tp 8.
    """
    with reporting_faults(), ExitStack() as cleanup:
        on_cpu = not cuda.has_gpu()
        document = command_line.read(words, config, options, review_file=check)
        new_home = {} if check else _stand_in_home(cleanup)
        settings, flags = checked(document, lambda settings: _check(settings, on_cpu))
        os.environ.update(new_home)  # only now, so that the state and the store never default to it
        try:
            sys.exit(_print(settings, document) if check else _serve(settings, flags, document, on_cpu))
        except ConfigError as error:
            error.place = error.place or document.place(error.key)
            raise


def _stand_in_home(cleanup: ExitStack) -> dict[str, str]:
    """The variables for a temporary home folder, if the real one cannot be written."""
    if home.is_usable():
        return {}
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="radixkv-home-"))
    say(f"warning: HOME is not writable, so SGLang's caches go to {folder} and last only for this run")
    variables = home.moved_to(folder)
    os.environ["HF_HOME"] = variables["HF_HOME"]  # the checks load the hub's client, which reads it once
    return variables


def _check(settings: Settings, on_cpu: bool) -> tuple[Settings, Flags]:
    """All that can be checked without writing or downloading anything."""
    settings = asyncio.run(with_keys(settings))
    flags = server_flags(settings, cpu.FLAGS if on_cpu else None)
    namespaces.check_ids(settings)
    checks.check_paths(settings)
    checks.check_extras(settings, flags)
    folder = checkpoint.folder_of(settings.model, flags.get("revision"))
    draft, revision = flags.get("speculative-draft-model-path"), flags.get("speculative-draft-model-revision")
    is_here = folder and (not draft or checkpoint.folder_of(draft, revision))
    sizes.check(settings, flags, on_cpu, model.layout(settings, flags) if is_here else None, folder)
    return settings, flags


def _print(settings: Settings, document: Document) -> int:
    for warning in checks.warnings(settings, document):
        say(f"warning: {warning}")
    resolved = settings.model_dump(mode="json", by_alias=True, context=HIDING)
    resolved["sglang"] = without_secrets(settings.sglang)
    if not settings.tenants:
        del resolved["tenants"]  # an empty section would be refused if the output were loaded again
    nvme = resolved["kv-cache"]["nvme"]
    nvme["drive-writes-per-day"] = nvme["drive-writes-per-day"] or "unlimited"
    click.echo(json.dumps(resolved, indent=2))
    return 0


def _serve(settings: Settings, flags: Flags, document: Document, on_cpu: bool) -> int:
    checks.check_sglang_release()
    checks.check_ports(settings.host, {"port": settings.port} | other_ports(settings, flags))
    with ExitStack() as held:
        locks = [held.enter_context(checks.folder_lock(folder)) for folder in checks.make_folders(settings)]
        flags = _with_model(settings, flags, on_cpu)
        for notice in checks.notices(settings, on_cpu):
            say(notice)
        for warning in checks.warnings(settings, document):
            say(f"warning: {warning}")
        places = {f"sglang.{canonical(name)}": document.place(f"sglang.{name}") for name in settings.sglang}
        start = click.get_current_context().obj or supervisor.spawn  # harness.warm brings its own
        outcome = supervisor.serve(settings, flags, places, locks, start, Origin.of(document))
    if outcome.problem:
        say(f"error: {outcome.problem}")
    return outcome.status


def _with_model(settings: Settings, flags: Flags, on_cpu: bool) -> Flags:
    """Fetches the model's config, checks the sizes against it, and sets the flags that depend on it."""
    cache, flags = settings.kv_cache, dict(flags)
    layout = model.layout(settings, flags)
    folder = checkpoint.folder_of(settings.model, flags.get("revision"))
    sizes.check(settings, flags, on_cpu, layout, folder)
    is_default_page = not cache.block_size_is_set and settings.sglang.get("page-size") is None
    if is_default_page and checkpoint.architecture(folder).startswith(_CHOOSE_THEIR_PAGE_SIZE):
        flags.pop("page-size", None)
    if cache.gpu.size is None or not pool_follows_size(settings, on_cpu):
        return flags
    if layout is None and cache.gpu.size.unit == "bytes":
        raise ConfigError("the bytes per token of this model are not known; give tokens", "kv-cache.gpu.size")
    token_bytes = layout.token_bytes if layout else 1
    tokens = sizes.group_pool_tokens(cache.gpu.size, token_bytes, Parallelism.of(flags).groups)
    return flags | {"max-total-tokens": max(1, tokens // cache.block_size) * cache.block_size}


if __name__ == "__main__":
    main(prog_name="python -m radixkv.launch")
