"""Asks SGLang's own parser about flags, in a short-lived process, to keep the launcher small."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr

import msgspec

from radixkv.config import ConfigError
from radixkv.config.errors import did_you_mean
from radixkv.config.flags import Flags, may_be_secret
from radixkv.engine import cpu, home
from radixkv.engine.arguments import command_line, sglang_parser

# Flags as a command line has them: each name, which may be abbreviated, with the words that follow it.
TypedFlags = list[tuple[str, list[str]]]


class FlagReview(msgspec.Struct):
    flags: Flags  # the sound ones among the typed flags, by their full names
    typed_faults: dict[str, str]  # the cause, by the flag's name
    file_faults: dict[str, str]


def review(typed: TypedFlags, in_file: Flags) -> FlagReview:
    """Resolves the typed flags, and finds every fault among them and among those of a file."""
    # Importing SGLang writes caches, and `--check` must leave no trace.
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=msgspec.json.encode([typed, in_file]),
            capture_output=True,
            env=cpu.ENVIRONMENT | os.environ | home.moved_to(folder),
        )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"SGLang could not be loaded to check its flags: {last_line}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=FlagReview)


def review_with(parser: argparse.ArgumentParser, typed: TypedFlags, in_file: Flags) -> FlagReview:
    found = FlagReview({}, {}, {})
    for name, words in typed:
        try:
            name, action = _resolve(parser, name)
            value = _value(action, words)
            _try(parser, name, value)
            found.flags[name] = value
        except ConfigError as error:
            found.typed_faults[name] = error.cause
    for name, value in in_file.items():
        try:
            _try(parser, name, value)
        except ConfigError as error:
            found.file_faults[name] = error.cause
    return found


def _try(parser: argparse.ArgumentParser, name: str, value: object) -> None:
    """Parses one flag, since some are refused only then, such as one that a release has removed."""
    words = command_line(parser, {"model-path": "any", name: value})
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            parser.parse_args(words)
        except SystemExit:
            cause = complaint.getvalue().rpartition("error: ")[2].strip()
            raise ConfigError(cause if cause and not may_be_secret(name) else "SGLang refuses it") from None


def _resolve(parser: argparse.ArgumentParser, name: str) -> tuple[str, argparse.Action]:
    """The flag that a name stands for. As in argparse, that is an exact match or the only one it starts."""
    actions = {option[2:]: action for option, action in parser._option_string_actions.items()}
    matches = [name] if name in actions else [full for full in actions if full.startswith(name)]
    if not matches:
        raise ConfigError(f"SGLang has no such flag{did_you_mean(name, actions)}")
    if len(matches) > 1:
        raise ConfigError(f"it could be {' or '.join(matches[:5])}")
    action = actions[matches[0]]
    first = next(option[2:] for option in action.option_strings if option.startswith("--"))
    return matches[0] if matches[0].startswith("no-") else first, action


def _value(action: argparse.Action, words: list[str]) -> object:
    if action.nargs in ("+", "*"):
        return words
    if not words and action.nargs in (0, "?"):
        return True
    if len(words) == 1 and action.nargs != 0:
        return words[0]
    if not words:
        raise ConfigError("it needs a value")
    takes = "no value" if action.nargs == 0 else "one value"
    raise ConfigError(f"it takes {takes}; a settings file goes before SGLang's flags")


if __name__ == "__main__":
    question = msgspec.json.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(review_with(sglang_parser(), *question)))
