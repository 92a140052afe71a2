"""Turns a command line into a settings document: our file, SGLang's flags and our own few options.

The command line overrides SGLang's own `--config` file, which overrides our file.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, get_args

import click
from pydantic import JsonValue

from radixkv.config import ConfigError
from radixkv.config.document import Document
from radixkv.config.flags import Flags, canonical
from radixkv.config.loader import all_keys, flag_paths, path_or_name
from radixkv.config.parallel import Parallelism
from radixkv.config.section import spelling
from radixkv.config.settings import DEFAULT_TIERS, Tier
from radixkv.engine import flag_review
from radixkv.engine.flag_review import TypedFlags
from radixkv.launch import hicache
from radixkv.launch.report import say

# Our options, each with its key, its placeholder and its help.
OPTIONS = {
    "mode": ("kv-cache.mode", "MODE", "prod (the default), shadow, stock or off."),
    "tiers": ("kv-cache.tiers", "LIST", "As in gpu,host-memory,nvme."),
    "gpu-size": ("kv-cache.gpu.size", "SIZE", "The engine's KV pool, as in 40GiB or '200k tokens'."),
    "host-memory-size": ("kv-cache.host-memory.size", "SIZE", "The host-memory tier's size."),
    "nvme-size": ("kv-cache.nvme.size", "SIZE", "Adds the nvme tier, with this size."),
    "nvme-path": ("kv-cache.nvme.path", "FOLDER", "Adds the nvme tier, in this folder."),
    "remote-url": ("kv-cache.remote.url", "URL", "Adds the remote tier, on this Valkey or Redis server."),
}
CONTEXT = {"help_option_names": ["-h", "--help"], "ignore_unknown_options": True}
_TYPED = "the command line"
_TOP_LEVEL = {"model", "host", "port"}  # SGLang's file may hold these too
_OUR_SECTIONS = {"release", *(key.split(".")[0] for key in all_keys())} - _TOP_LEVEL

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_options(command: _Command) -> _Command:
    """Gives a click command the parameters that `read` takes."""
    for name, (_, placeholder, text) in reversed(OPTIONS.items()):
        click.option(f"--{name}", metavar=placeholder, help=text)(command)
    text = "The same as FILE, or a file of flags as SGLang's own --config takes."
    click.option("--config", metavar="FILE", type=click.Path(path_type=Path), help=text)(command)
    return click.argument("words", metavar="[FILE] [SGLANG FLAGS]", nargs=-1, type=click.UNPROCESSED)(command)


def read(
    words: Sequence[str], config: Path | None, options: Mapping[str, str | None], *, review_file: bool
) -> Document:
    """The settings that a command line gives. The faults found so far are in the document.

    SGLang's parser takes seconds to load, so our file's flags go through it only if `review_file` is set.
    The engine checks them anyway as it starts.
    """
    files, typed = _split(words)
    theirs = Document()
    if config and _holds_sglang_flags(Document(config)):
        theirs = Document(config, under=("sglang",))
    elif config:
        files.append(config)
    if len(files) > 1 or not (files or typed or theirs.data):
        raise click.UsageError("give one settings file, as FILE or as --config FILE, or give SGLang's flags")
    document = Document(*files)
    document.faults += theirs.faults
    from_their_file = [
        (name, _words(value)) for name, value in theirs.data.items() if not (value is None or value is False)
    ]

    def place(name: str) -> str:
        is_theirs = name in theirs.data and name not in dict(typed)
        return theirs.place(f"sglang.{name}") if is_theirs else _TYPED

    flags = _review(document, from_their_file + typed, place, review_file)
    for name, (key, _, _) in OPTIONS.items():
        if (value := options.get(name.replace("-", "_"))) is not None:
            document.override(
                key, os.path.abspath(os.path.expanduser(value)) if name == "nvme-path" else value, _TYPED
            )
    _translate_hicache(document, flags)
    _add_tiers(document, options)
    for name, value in flags.items():
        _set_flag(document, name, value, place(name))
    return document


def _split(words: Sequence[str]) -> tuple[list[Path], TypedFlags]:
    """The files, which come first, and then each flag with its values."""
    files: list[Path] = []
    typed: TypedFlags = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            # Not echoed, because a key may be stuck to the flag's name.
            if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
                raise click.UsageError("write each flag as --name value or as --name=value")
            typed.append((spelling(name), [value] if equals else []))
        elif typed:
            typed[-1][1].append(word)
        else:
            files.append(Path(word))
    return files, typed


def _holds_sglang_flags(document: Document) -> bool:
    return _OUR_SECTIONS.isdisjoint(document.data) and bool(document.data.keys() - _TOP_LEVEL)


def _words(value: object) -> list[str]:
    """A value from SGLang's own file, as it would be typed."""
    items = [] if value is True else value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _flags_in(document: Document) -> Flags:
    section = document.get("sglang")
    return {name: v for name, v in section.items() if v is not None} if isinstance(section, dict) else {}


def _review(document: Document, typed: TypedFlags, place: Callable[[str], str], review_file: bool) -> Flags:
    """Returns the sound typed flags by their full names, and records the faults in the document."""
    in_file = _flags_in(document) if review_file else {}
    if not typed and not in_file:
        return {}
    found = flag_review.review(typed, {canonical(name): value for name, value in in_file.items()})
    for name in in_file:
        if cause := found.file_faults.get(canonical(name)):
            document.faults.append(
                ConfigError(cause, f"sglang.{name}", place=document.place(f"sglang.{name}"))
            )
            document.remove(f"sglang.{name}")
    for name, cause in found.typed_faults.items():
        document.faults.append(ConfigError(cause, f"sglang.{name}", place=place(name)))
    return found.flags


def _translate_hicache(document: Document, flags: Flags) -> None:
    """Sets the keys that HiCache's flags stand for, unless the operator has. Prod takes those flags away."""
    mode = spelling(str(document.get("kv-cache.mode") or "prod"))
    if mode not in ("prod", "shadow"):
        return
    with_storage = document.get("kv-cache.tiers") is None
    in_file = {canonical(name): value for name, value in _flags_in(document).items()}
    try:
        keys = hicache.settings_for(flags, Parallelism.of(in_file | flags).ranks, with_storage=with_storage)
    except ConfigError as error:
        keys = {}
        # In shadow mode the engine keeps its store, and the model goes without one.
        if mode == "prod" and "hicache" in error.key:
            document.faults.append(ConfigError(error.cause, error.key, place=_TYPED))
    if document.get("kv-cache.host-memory.size"):
        keys.pop("kv-cache.host-memory.ratio", None)
    keys = {key: value for key, value in keys.items() if document.get(key) is None}
    for key, value in keys.items():
        document.override(key, value, _TYPED)
    if keys:
        say(f"HiCache's flags set {', '.join(keys)}")
    if mode == "prod" and (names := [*filter(hicache.is_hicache_flag, flags)]):
        say(f"radixkv runs the tiers, so SGLang does not get {', '.join(names)}")
        for name in names:
            del flags[name]


def _add_tiers(document: Document, options: Mapping[str, str | None]) -> None:
    """An option for a tier asks for that tier, unless `--tiers` lists them."""
    given = [spelling(name) for name, value in options.items() if value]
    wanted = {tier for tier in get_args(Tier) for name in given if name.startswith(tier)}
    if options.get("tiers") or wanted <= {"gpu"}:
        return
    listed = document.get("kv-cache.tiers") or list(DEFAULT_TIERS)
    names = [spelling(str(name)) for name in (listed if isinstance(listed, list) else str(listed).split(","))]
    if {*names} <= {*get_args(Tier)}:  # else the loader reports the file's list
        tiers = [tier for tier in get_args(Tier) if tier in wanted or tier in names]
        document.override("kv-cache.tiers", tiers, _TYPED)


def _set_flag(document: Document, name: str, value: JsonValue, place: str) -> None:
    if name == "model-path":
        document.override("model", path_or_name(str(value), Path.cwd()), place)
    elif name in _TOP_LEVEL:
        document.override(name, _with_numbers(value), place)
    else:
        for written in _flags_in(document):
            if canonical(written) == name:
                document.remove(f"sglang.{written}")
        document.override(f"sglang.{name}", _with_numbers(flag_paths(name, value, Path.cwd())), place)


def _with_numbers(value: JsonValue) -> JsonValue:
    """Turns words into numbers as a file does: only where that keeps their spelling."""
    if isinstance(value, list):
        return [*map(_with_numbers, value)]
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", value):
        number = float(value) if "." in value else int(value)
        return number if str(number) == value else value
    return value
