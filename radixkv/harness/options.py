"""What the commands that start servers of their own have in common."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import yaml
from click.decorators import FC

from radixkv.config.errors import printable, quoted
from radixkv.config.json_types import JsonObject
from radixkv.harness import drafts, seeded
from radixkv.harness.server import ServerError, merged

FLAGS_VARIABLE = "RADIXKV_SGLANG_FLAGS"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED_KINDS = (*seeded.KINDS, "images", *map(str.lower, drafts.ALGORITHMS))
_LONGEST_FLAGS = 10_000


class Refusal(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.splitlines())))


def parse_flags(text: str) -> JsonObject:
    """SGLang flags from a YAML mapping, as they would stand under `sglang:`."""
    try:
        flags = yaml.safe_load(text or "{}") if len(text) <= _LONGEST_FLAGS else None
    except (yaml.YAMLError, RecursionError, ValueError):
        flags = None
    if not isinstance(flags, dict):
        raise click.BadParameter(
            f"expected a YAML mapping of at most {_LONGEST_FLAGS:,} characters, such as '{{dtype: float16}}'"
        )
    return {str(name).lstrip("-").lower().replace("_", "-"): value for name, value in flags.items()}


def model_option(default: str) -> Callable[[FC], FC]:
    text = "A hub name, a folder, or one of these small random models, which need no download: "
    text += f"seeded (a Llama), or seeded:KIND for {', '.join(SEEDED_KINDS)}."
    return click.option("--model", default=default, show_default=True, help=text)


flags_option = click.option(
    "--sglang",
    "flags",
    default="",
    metavar="YAML",
    envvar=FLAGS_VARIABLE,
    show_envvar=True,
    callback=lambda _context, _option, text: parse_flags(text),
    help="Further SGLang flags, such as '{dtype: float16}'.",
)
scratch_option = click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder on the disk to use. What is made there is removed afterwards.",
)


def is_seeded(model: str) -> bool:
    return model.lower().partition(":")[0].strip() == "seeded"


def _seeded_settings(kind: str) -> JsonObject:
    """An algorithm of speculative decoding stands for the Llama with a draft of that kind."""
    if kind not in SEEDED_KINDS:
        raise Refusal(f"there is no seeded model {quoted(kind)}; the kinds are {', '.join(SEEDED_KINDS)}")
    if kind == "images":
        from radixkv.harness import media

        return {"model": str(media.model())}
    if kind.upper() in drafts.ALGORITHMS:
        return merged(seeded.settings(), {"sglang": drafts.flags(kind.upper())})
    return seeded.settings(kind)


def model_settings(model: str, flags: JsonObject) -> JsonObject:
    """The part of a settings file that serves what `--model` names."""
    if is_seeded(model):
        kind = model.lower().partition(":")[2].strip() or "llama"
        return merged(_seeded_settings(kind), {"sglang": flags})
    return {"model": os.path.abspath(model) if os.path.exists(model) else model, "sglang": flags}


@contextmanager
def scratch_folder(parent: Path | None, purpose: str) -> Iterator[Path]:
    """A private folder for servers, removed on any exit. A server's failure becomes a plain message.

    The default parent is the user's cache folder, since the temporary folder is often memory. The path is
    absolute, because servers run in other folders.
    """
    parent = parent or seeded.cache_folder()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f"radixkv-{purpose}-", dir=parent.absolute())
    except OSError as error:
        raise Refusal(
            f"cannot make a folder in {parent}: {error.strerror}; choose one with --scratch"
        ) from None
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with scratch as folder:
            yield Path(folder)
    except ServerError as error:
        raise Refusal(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
